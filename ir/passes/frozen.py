"""Find the tensors that are the same in every call, since they depend on frozen inputs alone."""

from __future__ import annotations

from sferic.ir.codes import UNPACK
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol, Effect, Level, variables_of
from sferic.ir.trace import Trace


def frozen_tensors(trace: Trace) -> set[TensorProxy]:
    """The frozen inputs and all that follows from them alone, also inside calls. Empty if there are none.

    What an executor's `prepare` computes from these with ATen's operators is computed once, unless it is
    much larger than they are.
    """
    results = (result for op in frozen_operators(trace) for result in op.results)
    return {proxy for proxy in (*trace.frozen, *results) if isinstance(proxy, TensorProxy)}


def frozen_operators(trace: Trace) -> list[BoundSymbol]:
    """The operators that make frozen tensors, in order."""
    if not trace.frozen:
        return []
    operators = [op for bound in trace.bound_symbols for op in bound.operators()]
    written = {tensor.storage for op in (*trace.bound_symbols, *operators) for tensor in op.writes}
    frozen, found = set(trace.frozen), []
    for op in operators:
        if (
            frozen.issuperset(op.operands)
            and _is_repeatable(op)
            and all(isinstance(p, TensorProxy) and p.storage not in written for p in op.results)
        ):
            frozen.update(op.results)
            found.append(op)
    return found


def _is_repeatable(op: BoundSymbol) -> bool:
    """Whether torch gives the same results for the same operands, whenever it is asked."""
    if op.sym.level is Level.CALL or op.sym.executor is not None or not op.results:
        return False
    if op.sym is UNPACK:  # which would undo the packing
        return False
    has_effects = op.writes or op.differentiable or op.effects & ~Effect.RAISES
    return not (has_effects or op.nested_traces or variables_of([op]))
