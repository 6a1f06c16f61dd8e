"""Ask the GPU for a test's outcome only once for each set of sizes, if it depends on nothing else.

A model may test positions that it has just made with `arange`. Each such test would make the host wait.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from sferic.executors.api import Region
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import Symbolic
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol
from sferic.ir.tree import leaves

_MOST_REMEMBERED = 256  # sets of sizes


def testing_once(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    written = {t.storage for bound in lines for op in (bound, *bound.operators()) for t in op.writes}
    known: dict[Proxy, BoundSymbol] = {}  # the tensors that follow from sizes, with their operators
    changed = []
    for bound in lines:
        if bound.sym.fn is bool and bound.operands[0] in known:
            bound = _remembering(bound, list(dict.fromkeys(known.values())))
        for op in bound.operators():
            if _is_repeatable(op) and all(operand in known for operand in op.operands):
                tensors = leaves(op.results, TensorProxy)
                known |= {tensor: op for tensor in tensors if tensor.storage not in written}
        changed.append(bound)
    return changed if changed == list(lines) else live_bound_symbols(changed)


def _is_repeatable(op: BoundSymbol) -> bool:
    """Not with a float, since 0.0 would be taken for -0.0, nor with a real tensor, which may be written."""
    is_torchs = op.sym.level is Level.PRIM or getattr(op.sym.fn, "namespace", None) == "aten"
    given = leaves((op.args, op.kwargs), (Symbolic, torch.Tensor))
    takes_sizes = all(type(each) is Symbolic and not each.is_float for each in given)
    return is_torchs and takes_sizes and not op.writes and not op.effects & ~Effect.RAISES


def _remembering(read: BoundSymbol, operators: list[BoundSymbol]) -> BoundSymbol:
    """Torch computes the outcome from the operators, which may have been fused with other work."""
    needed, behind = set(read.operands), [read]
    for op in reversed(operators):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            behind.insert(0, op)
    region = Region(tuple(behind), (), (read.output,))
    compute = region.as_trace().compile().function
    recall = functools.lru_cache(_MOST_REMEMBERED)(lambda *sizes: compute(*sizes)[0])
    return read.replace(sym=Symbol("known_test", recall), args=region.arguments, kwargs={}, subsymbols=())
