"""The functions given to `register_autograd` are interpreted, so that what they read is guarded.

Torch's dispatcher calls them from an autograd.Function that it generates, out of the interpreter's sight.
The recorder is called from inside that function's forward, and this takes over from there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sferic.ir.autograd import functions
from sferic.ir.autograd.engine import CustomBackward
from sferic.ir.private import torch_private
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def follow(m: Tracer, op: torch_private.OpOverload, result: Any, caller: Any) -> None:
    """`op` has just given `result`, and `caller` is the frame that has dispatched it."""
    found = torch_private.registered_gradient(op, caller)
    if found is None:
        return
    ctx, registration = found
    recorder, function = m.recorder, torch_private.function_of(ctx)

    def trace_backward(ctx: Any, *gradients: Any) -> Any:
        return functions.interpret_backward(
            recorder, function, m.attribute(function, "backward"), ctx, gradients
        )

    def trace_setup(**arguments: Any) -> None:
        before = m.side_effect_count()
        with recorder.seeing_calls():
            m.call(setup, (), recorder.tensors.visible(arguments))
        recorder.keeps_autograd &= m.side_effect_count() == before  # a second run would repeat them
        complete()

    def complete() -> None:
        functions.complete_context(recorder, ctx, custom, leaves(result))

    custom = functions.adopt_context(
        recorder, ctx, CustomBackward(function, trace_backward, function.backward)
    )
    setup = m.attribute(m.provenance.pin(registration).value, torch_private.SETUP_CONTEXT)
    if setup is None:
        complete()
    else:
        torch_private.divert_setup_context(registration, ctx, trace_setup)
