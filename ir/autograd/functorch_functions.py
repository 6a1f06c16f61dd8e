"""Custom autograd.Function classes under the transforms of torch.func.

Torch applies a twin of the class, level by level. The twin's methods have the recorder's host run the user's.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir.autograd.functions import apply_function
from sferic.ir.private import functorch_private
from sferic.ir.recording.recorder import Recorder


def apply_under_transforms(recorder: Recorder, cls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    host = recorder.host
    methods = {
        name: method
        for name in ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
        if (method := host.attribute(cls, name)) is not getattr(Function, name)
    }
    if "setup_context" in methods:
        bound = inspect.signature(methods["forward"]).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    members: dict[str, Any] = {
        name: staticmethod(_hosted(recorder, name, fn)) for name, fn in methods.items()
    }
    members["generate_vmap_rule"] = host.attribute(cls, "generate_vmap_rule")
    members["apply"] = classmethod(functools.partial(_apply_twin, recorder, cls))
    members["__module__"] = __name__
    twin: Any = type(cls.__name__, (Function,), members)
    return recorder.functorch.run(cls.__name__, twin.apply, host.freeze(args), kwargs)


def _apply_twin(recorder: Recorder, cls: Any, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Beneath the last transform it is a custom function like any other."""
    if functorch_private.is_active():
        return super(twin, twin).apply(*args, **kwargs)
    args = tuple(functorch_private.unwrap_if_dead(a) if isinstance(a, torch.Tensor) else a for a in args)
    return recorder.tensors.stand_ins(apply_function(recorder, cls, args, kwargs))


def _hosted(recorder: Recorder, name: str, method: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "forward":  # its operators join the trace without the backward that belongs to them
            recorder.keeps_autograd = False
        if args and isinstance(
            ctx := functorch_private.real_context(args[0]), torch.autograd.function.FunctionCtx
        ):
            recorder.host.class_created(type(ctx))
        with recorder.seeing_calls():
            return recorder.tensors.stand_ins(recorder.host.invoke(method, *args, **kwargs))

    return call
