"""Custom autograd.Function classes, with the user's forward and backward run by the recorder's host."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir import torch_private
from sferic.ir.recording.recorder import Recorder
from sferic.ir.symbols import Symbol
from sferic.ir.tree import leaves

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
        recorder.abort(f"{cls.__name__}.apply is given keywords")

    def run_forward(ctx: Any, *_: Any) -> Any:
        ctx.set_materialize_grads = host.trusted(functools.partial(_set_wants_zeros, ctx))
        result = host.invoke(forward, *args) if has_setup else host.invoke(forward, ctx, *args)
        if has_setup:
            host.invoke(setup, ctx, args, result)
        # Autograd must track the stand-ins, where the user's code has named the real inputs.
        for name in ("to_save", "dirty_tensors", "non_differentiable"):
            if getattr(ctx, name):
                setattr(ctx, name, tensors.stand_ins(getattr(ctx, name)))
        results = [
            _stand_in(recorder, value) for value in (result if isinstance(result, tuple) else [result])
        ]
        with torch_private.no_torch_function():
            ctx.result_layouts = [
                (r.shape, r.dtype, r.device) if isinstance(r, torch.Tensor) else (None,) * 3 for r in results
            ]
        return tuple(results) if isinstance(result, tuple) else results[0]

    def run_backward(ctx: Any, *gradients: Any) -> Any:
        name = "backward" if host.attribute(cls, "vjp") is Function.vjp else "vjp"
        result = host.invoke(host.attribute(cls, name), ctx, *tensors.visible(gradients))
        return tuple(
            _stand_in(recorder, value) for value in (result if isinstance(result, tuple) else [result])
        )

    members = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    traced: Any = type(cls.__name__, (Function,), members)
    host.class_created(torch_private.context_class(traced))

    def run() -> Any:
        effects = host.effect_count()
        result = traced.apply(*(_stand_in(recorder, arg) for arg in args))
        recorder.keeps_autograd &= host.effect_count() == effects  # calling it again would repeat them
        return tensors.visible(result) if isinstance(result, (tuple, torch.Tensor)) else result

    if all(isinstance(leaf, _CONSTANT) for leaf in leaves(args)):
        syntax = functools.partial(_apply_syntax, cls)
        symbol = Symbol(cls.__name__, cls.apply, syntax=syntax, runs_users_code=True)
        return recorder.record(symbol, run, host.freeze(args), {})
    recorder.keeps_autograd = False
    return run()


def _stand_in(recorder: Recorder, value: Any) -> Any:
    return recorder.tensors.stand_in(value) if isinstance(value, torch.Tensor) else value


def _set_wants_zeros(ctx: Any, value: bool) -> None:
    ctx.wants_zeros = value


def _apply_syntax(cls: type, printer: Any, bound: Any) -> str:
    return f"{printer.value(cls)}.apply({printer.arguments(bound.args)})"
