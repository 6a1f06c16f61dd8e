"""Spend less of Python's time on the operators that torch's gradient formulas leave in a claimed trace."""

from __future__ import annotations

import dataclasses
import functools

import torch

from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.passes.views import Views
from sferic.ir.symbols import BoundSymbol, Level, Symbol
from sferic.ir.trace import Trace

aten = torch.ops.aten

# These take the operator's own arguments, and parse them in a fraction of its time.
_FUNCTIONS = {
    aten.mm.default: "torch.mm",
    aten.bmm.default: "torch.bmm",
    aten.t.default: "torch.t",
    aten.transpose.int: "torch.transpose",
    aten.permute.default: "torch.permute",
    aten.unsqueeze.default: "torch.unsqueeze",
    aten.squeeze.dim: "torch.squeeze",
    aten.view.default: "torch.Tensor.view",
    aten.expand.default: "torch.Tensor.expand",
}


def with_shortcuts(trace: Trace) -> Trace:
    """Views that cancel out, such as two transposes of a weight, are dropped."""
    views, substitution, lines = Views(), Substitution(), list[BoundSymbol]()
    for bound in map(substitution.apply, trace.bound_symbols):
        is_torchs = getattr(bound.sym.executor, "name", None) == "torch" and bound.sym.level is Level.ATEN
        if not is_torchs or bound.sym.fn not in _FUNCTIONS:
            lines.append(bound)
            continue
        if bound.is_view:
            views.add(bound)
            earlier = (view.args[0] for view in views.chain(bound.output))
            if same := next((t for t in earlier if t.layout.is_same(bound.output.layout)), None):
                substitution.replace(bound.output, same)
                continue
        lines.append(bound.replace(sym=_as_function(bound.sym)))
    read = (operand for bound in lines if not bound.is_view for operand in bound.operands)
    live = set(live_bound_symbols(lines, read))
    return trace.derive((bound for bound in lines if bound in live or not bound.is_view), trace.origin)


@functools.lru_cache(maxsize=len(_FUNCTIONS))
def _as_function(symbol: Symbol) -> Symbol:
    return dataclasses.replace(symbol, path=_FUNCTIONS[symbol.fn])
