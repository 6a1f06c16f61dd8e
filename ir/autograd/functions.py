"""Custom autograd.Function classes, with the user's forward and backward run by the recorder's host."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir.autograd.engine import CustomBackward
from sferic.ir.errors import Abort, UntraceableBackward
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.recorder import Recorder
from sferic.ir.symbolic.nodes import SYMBOLIC_TYPES
from sferic.ir.symbols import Symbol
from sferic.ir.tree import leaves

OWN_ATTRIBUTES = ("set_materialize_grads", "sferic_backward")  # of a ctx
_CONSTANT = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Tensor, type)


def apply_function(recorder: Recorder, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    host, tensors = recorder.host, recorder.tensors
    forward, setup = host.attribute(cls, "forward"), host.attribute(cls, "setup_context")
    has_setup = setup is not Function.setup_context
    if has_setup:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        recorder.abort(Reason.APPLY_KEYWORDS, cls.__name__)

    def run_forward(ctx: Any, *_: Any) -> Any:
        name = "backward" if cls.vjp is Function.vjp else "vjp"
        custom = adopt_context(recorder, ctx, CustomBackward(cls, trace_backward, _as_it_is(cls, name)))
        result = host.invoke(forward, *args) if has_setup else host.invoke(forward, ctx, *args)
        if has_setup:
            host.invoke(setup, ctx, args, result)
        results = [
            _stand_in(recorder, value) for value in (result if isinstance(result, tuple) else [result])
        ]
        complete_context(recorder, ctx, custom, results)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def trace_backward(ctx: Any, *gradients: Any) -> Any:
        name = "backward" if host.attribute(cls, "vjp") is Function.vjp else "vjp"
        return interpret_backward(recorder, cls, host.attribute(cls, name), ctx, gradients)

    traced: Any = type(cls.__name__, (Function,), {"forward": staticmethod(run_forward)})

    def run() -> Any:
        before = host.side_effect_count()
        stand_ins = [_stand_in(recorder, arg) for arg in args]
        result = recorder.custom_function(functools.partial(traced.apply, *stand_ins))
        recorder.keeps_autograd &= host.side_effect_count() == before  # calling it again would repeat them
        return tensors.visible(result) if isinstance(result, (tuple, torch.Tensor)) else result

    if all(map(is_constant, leaves(args))):
        syntax = functools.partial(_apply_syntax, cls)
        symbol = Symbol(cls.__name__, cls.apply, syntax=syntax, runs_users_code=True)
        return recorder.record(symbol, run, host.freeze(args), {})
    recorder.keeps_autograd = False
    return run()


def adopt_context(recorder: Recorder, ctx: Any, custom: CustomBackward) -> CustomBackward:
    """Prepare a node for the user's code, which is about to fill it."""
    recorder.host.class_created(type(ctx))
    ctx.sferic_backward = custom
    ctx.set_materialize_grads = recorder.host.trusted(functools.partial(_set_wants_zeros, custom))
    return custom


def complete_context(recorder: Recorder, ctx: Any, custom: CustomBackward, results: list[Any]) -> None:
    if getattr(ctx, "output_grad_dtypes", None) is not None:
        recorder.abort(Reason.GRADIENT_DTYPES, torch_private.function_of(ctx).__name__)
    # Autograd must track the stand-ins, where the user's code has named the real inputs.
    for name in ("to_save", "dirty_tensors", "non_differentiable"):
        if getattr(ctx, name):
            setattr(ctx, name, recorder.tensors.stand_ins(getattr(ctx, name)))
    with torch_private.no_torch_function():
        custom.result_layouts = [
            (r.shape, r.dtype, r.device) if isinstance(r, torch.Tensor) else None for r in results
        ]


def interpret_backward(recorder: Recorder, key: Any, backward: Any, ctx: Any, gradients: Any) -> Any:
    """After the call has returned, a backward may neither have effects nor read values."""
    host, tensors = recorder.host, recorder.tensors
    before, is_after_the_call = host.side_effect_count(), not recorder.has_values
    try:
        result = host.invoke(backward, ctx, *tensors.visible(gradients))
    except Abort:
        if not is_after_the_call:
            raise
        raise UntraceableBackward(key) from None
    if is_after_the_call and host.side_effect_count() != before:
        raise UntraceableBackward(key)
    return tensors.stand_ins(result)


def _as_it_is(cls: Any, name: str) -> Callable[..., Any]:
    """As in eager, the method is looked up when the backward pass runs."""
    return lambda *args: getattr(cls, name)(*args)


def is_constant(value: Any) -> bool:
    kinds = (*_CONSTANT, *SYMBOLIC_TYPES, *distributed_private.PROCESS_GROUPS)
    return isinstance(value, kinds) or distributed_private.is_description(type(value))


def _stand_in(recorder: Recorder, value: Any) -> Any:
    return recorder.tensors.stand_in(value) if isinstance(value, torch.Tensor) else value


def _set_wants_zeros(custom: CustomBackward, value: bool) -> None:
    custom.wants_zeros = value


def _apply_syntax(cls: type, printer: Any, bound: Any) -> str:
    return f"{printer.value(cls)}.apply({printer.arguments(bound.args)})"
