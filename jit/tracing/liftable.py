"""Whether a trace can run under the transforms of torch.func that are around the call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sferic.ir.errors import Abort
from sferic.ir.proxies import SubclassTensorProxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recorded import Recorded
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves
from sferic.tracing.lookasides.pytorch.autograd import Hooks

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def require_liftable(m: Tracer, recorded: Recorded) -> None:
    for obstacle in _obstacles(m, recorded):
        raise Abort(Reason.AROUND_FUNCTORCH, obstacle)


def _obstacles(m: Tracer, recorded: Recorded) -> Iterator[str]:
    trace = [recorded.computation, *recorded.transformed][-1]
    writes = any(storage.is_input for storage in trace.written_storages())
    effects = [line.effects for line in trace.bound_symbols]
    is_repeatable = not any(effect & (Effect.RANDOM | Effect.OPAQUE) for effect in effects)
    made = [p.storage for p in dict.fromkeys(leaves(trace.output, TensorProxy)) if p not in trace.args]
    if recorded.repeatable is not trace or m.ambient.tracker(Hooks).tensors:
        yield "has a hook or a backward pass of its own"
    if m.reshapes_an_input:
        yield "changes the shape of an input"
    if any(p not in trace.args for p in leaves(trace.output, SubclassTensorProxy)):
        yield "returns a tensor subclass"
    if recorded.catches_operator_errors and (writes or not is_repeatable):
        yield "handles the errors of operators"
    if set(m.levels) != {"Vmap"}:  # a node or a tangent is hung on each result by itself
        if writes:
            yield "writes to an input"
        if len(set(made)) < len(made) or any(storage.is_input for storage in made):
            yield "returns a view of an input or of another result"
    if "Grad" in m.levels and not is_repeatable:  # the backward pass runs it again
        yield "draws random numbers or calls a custom operator"
