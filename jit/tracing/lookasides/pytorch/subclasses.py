"""Lookasides for the functions with which tensor subclasses are written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_LAYOUT_OPTIONS = {
    "size",
    "strides",
    "storage_offset",
    "memory_format",
    "dtype",
    "layout",
    "device",
    "requires_grad",
    "pin_memory",
}


@lookaside(torch_private.make_wrapper_subclass)
def _make_wrapper(m: Tracer, cls: type, *args: Any, **options: Any) -> Any:
    if unknown := [name for name, value in options.items() if name not in _LAYOUT_OPTIONS and value]:
        raise Abort(Reason.WRAPPER_OPTION, cls.__name__, unknown[0])
    m.exposure.deeply((args, options))
    m.recorder.tensors.traceable(cls)
    with torch_private.no_torch_function():
        return m.recorder.tensors.add_wrapper(torch_private.make_wrapper_subclass(cls, *args, **options))


@lookaside(torch_private.correct_aliasing)
def _correct_aliasing(m: Tracer, func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """This touches only the wrappers, which hold no data."""
    args, kwargs, out = m.recorder.tensors.stand_ins((args, kwargs, out))
    with torch_private.no_torch_function():
        return m.recorder.tensors.visible(torch_private.correct_aliasing(func, args, kwargs, out))


@lookaside(torch_private.disabled_torch_function)
def _without_handlers(m: Tracer, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch_private.no_subclass_function():
        return m.call(func, m.invoke(tuple, args), m.invoke(dict, kwargs or {}))


# Libraries ask these to learn whether another compiler is tracing. A stand-in must pass for a real tensor.
lookaside(*torch_private.IS_ANOTHER_COMPILERS_TENSOR)(lambda m, tensor: False)

lookaside(torch_private.no_subclass_function)(lambda m: torch_private.no_subclass_function())
lookaside(torch_private.no_subclass_function.__enter__)(lambda m, guard: m.ambient.enter(guard))
lookaside(torch_private.no_subclass_function.__exit__)(lambda m, guard, *error: m.ambient.leave(guard))
