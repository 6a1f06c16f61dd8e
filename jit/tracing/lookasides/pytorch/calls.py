"""Which of torch's callables are recorded as one call, and which the tracer sees through."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.suspension import passes_result_on
from sferic.ir.errors import Abort
from sferic.ir.printer import Constant
from sferic.ir.private import module_private, torch_private
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(of_class=kinds.TORCH_OPERATOR_KINDS, when=kinds.is_torch_operator)
def _operator(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call_torch(fn, args, kwargs)


@lookaside(of_class=torch.library.CustomOpDef)
def _custom_operator(definition: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call_torch(m.provenance.poll(torch_private.custom_op_overload, (definition,), {}), args, kwargs)


@lookaside(of_class=types.FunctionType, when=kinds.is_torch_python_function)
def _function(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """A trace cannot keep an object of options as an argument, so then the function's body is traced."""
    return DECLINED if any(map(_is_record, (*args, *kwargs.values()))) else m.call_torch(fn, args, kwargs)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and not kinds.is_tensor(value)


@lookaside(of_class=type, when=lambda cls: cls in kinds.TORCH_VALUES)
def _make_value(cls: type, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call_native(cls, args, kwargs)


@lookaside(of_class=types.FunctionType, when=torch_private.is_dynamos_bookkeeping)
def _skip(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> None:
    pass


@lookaside(of_class=types.FunctionType, when=torch_private.is_dynamos_wrapper)
def _unwrap(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return m.call(m.attribute(fn, "__wrapped__"), args, kwargs)
    except Abort as abort:
        abort.is_expected |= torch_private.is_hidden_from_compilers(fn)
        raise


@lookaside(module_private.call)
@passes_result_on
def _call_module(m: Tracer, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It passes by what `Module.compile` has made of the module."""
    return m.call(m.attribute(module, module_private.PLAIN_CALL), args, kwargs)


@lookaside(torch.compile, with_original=True)
def _compile(fn: Any, m: Tracer, /, model: Any = None, **options: Any) -> Any:
    """This only makes a wrapper, so one serves for all calls. A function that the call makes needs none."""
    if model is None:
        return m.invoke(functools.partial, fn, **options)
    if not callable(model):
        return DECLINED
    if issubclass(type(model), torch.nn.Module):
        m.exposure.deeply(options)
        with m.recorder.paused():
            return fn(model, **options)  # the program may use it as a module, but the epilogue refuses it
    if type(model) is not types.FunctionType or (outside := m.provenance.find(model)) is None:
        return model
    m.provenance.check("{} is {}", outside.source, Constant(model, model.__name__))
    m.exposure.deeply(options)
    with m.recorder.paused():
        return m.provenance.pin(fn(model, **options)).value


@lookaside(of_class=types.FunctionType, when=torch_private.lifts_dynamos_limit)
def _without_limit(fn: Any, m: Tracer) -> Any:
    return m.call(contextlib.nullcontext, (), {})
