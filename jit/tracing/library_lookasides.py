"""Lookasides for the standard library and torch, which only tracing needs."""

from __future__ import annotations

import contextvars
import functools
import importlib
import importlib.util
import inspect
import logging
import operator
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import attributes, operations
from sferic.interpreter.builtin_lookasides import Lookaside
from sferic.interpreter.frame import MISSING
from sferic.ir import torch_private
from sferic.ir.errors import Abort
from sferic.ir.tree import leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

LOOKASIDES: dict[Any, Lookaside] = {}


def lookaside(*functions: Any) -> Callable[[Lookaside], Lookaside]:
    """The lookaside gets the function that was called, then the tracer and the arguments."""

    def register(stand_in: Lookaside) -> Lookaside:
        LOOKASIDES.update({fn: functools.partial(stand_in, fn) for fn in functions})
        return stand_in

    return register


# ----- Effects, which wait for the epilogue


def _printable(m: Tracer, value: Any) -> Any:
    """Tensors stay, to be formatted once they have values. Anything else may change, and is formatted now."""
    if kinds.container_base(value):
        m.natives.expose(value, formats=True)
    tensors = leaves(value, torch.Tensor)
    m.printed += [(m.recorder.proxy(tensor), len(m.recorder.bound_symbols)) for tensor in tensors]
    if tensors or kinds.is_value(value):
        return value if kinds.container_base(value) is None else m.invoke(type(value), value)
    return operations.to_text(m, str, value)


@lookaside(print)
def _print(fn: Any, m: Tracer, *values: Any, **options: Any) -> None:
    if options.get("file") is not None and m.provenance.find(options["file"]) is None:
        raise Abort("`print` writes to an object made during the call")
    m.journal.record(fn, *(_printable(m, value) for value in values), **options)


_Logger = logging.Logger


@lookaside(_Logger.debug, _Logger.info, _Logger.warning, _Logger.error, _Logger.critical, _Logger.log)
@lookaside(logging.debug, logging.info, logging.warning, logging.error, logging.critical, logging.log)
def _log(fn: Any, m: Tracer, *args: Any, **options: Any) -> None:
    if options.get("exc_info"):
        raise Abort("an exception is logged")
    for value in args:
        if not isinstance(value, _Logger):
            _printable(m, value)
    m.journal.record(fn, *args, **options)


@lookaside(warnings.warn)
def _warn(
    fn: Any, m: Tracer, message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **more: Any
) -> None:
    frame = m.frame
    assert frame is not None
    for _ in range(stacklevel - 1):
        frame = frame.caller or frame
    if isinstance(message, Warning):
        message, category = operations.to_text(m, str, message), type(message)
    where = frame.code.co_filename, frame.instruction.line
    m.journal.record(_warn_from, message, category or UserWarning, *where, frame.globals)


def _warn_from(
    message: str, category: type[Warning], filename: str, line: int, globals_: dict[str, Any]
) -> None:
    registry = globals_.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, globals_.get("__name__"), registry)


# ----- Functions without effects, which the prologue calls again


@lookaside(
    _Logger.isEnabledFor,
    _Logger.getEffectiveLevel,
    logging.getLogger,
    weakref.ref.__call__,
    sys.getrecursionlimit,
)
@lookaside(torch.cuda.is_available, torch.cuda.device_count, torch.cuda.current_device, torch.get_num_threads)
@lookaside(
    torch.cuda.get_device_capability, torch.cuda.is_bf16_supported, torch.cuda.is_current_stream_capturing
)
def poll(fn: Any, m: Tracer, *args: Any, **kwargs: Any) -> Any:
    with m.recorder.paused():
        return m.provenance.poll(fn, args, kwargs)


@lookaside(id)
def _id(fn: Any, m: Tracer, value: Any) -> int:
    return id(value) if m.provenance.find(value) is None else m.provenance.poll(id, (value,), {})


@lookaside(importlib.import_module, importlib.util.find_spec)
def _import(fn: Any, m: Tracer, *args: Any, **kwargs: Any) -> Any:
    with m.recorder.paused():
        found = fn(*args, **kwargs)
    return found if found is None else m.provenance.pin(found).value


@lookaside(re.compile, re.match, re.fullmatch, re.search, re.findall, re.split, re.escape, re.sub)
def _on_values(fn: Any, m: Tracer, *args: Any, **kwargs: Any) -> Any:
    if any(map(callable, (*args, *kwargs.values()))):
        raise Abort(f"re.{fn.__name__} is given a function")
    return fn(*args, **kwargs)


@lookaside(inspect.signature)
def _signature(fn: Any, m: Tracer, target: Any, **options: Any) -> Any:
    """A fresh object, made natively once the function's code and defaults are guarded."""
    function = target.__func__ if type(target) is types.MethodType else target
    while type(function) is types.FunctionType:
        m.enter(function)
        m.natives.expose([m.read_field(function, name) for name in ("__defaults__", "__kwdefaults__")])
        if (function := attributes.find(m, function, "__wrapped__")) is MISSING:
            return fn(target, **options)
    return m.call_function(fn, (target,), options)


lookaside(torch_private.log_api_usage)(lambda fn, m, *args: None)


@lookaside(*torch_private.HAS_TORCH_FUNCTION)
def _has_torch_function(fn: Any, m: Tracer, *args: Any) -> bool:
    """The tracer's own mode must not show."""
    values = operations.each(m, args[0]) if fn is torch.overrides.has_torch_function else args
    hooks = [m.lookup(m.type_of(v), "__torch_function__") for v in values if m.type_of(v) is not torch.Tensor]
    return any(hook is not MISSING and hook is not torch_private.disabled_torch_function for hook in hooks)


# ----- Context variables, which a program sets and resets around a block


@lookaside(contextvars.ContextVar.get)
def _get_context(fn: Any, m: Tracer, variable: Any, *default: Any) -> Any:
    if variable not in m.context_tokens or not m.context_tokens[variable]:
        m.provenance.poll(fn, (variable, MISSING), {})
        if fn(variable, MISSING) is MISSING and not default:
            return m.provenance.poll(fn, (variable,), {})
    return fn(variable, *default)


@lookaside(contextvars.ContextVar.set)
def _set_context(fn: Any, m: Tracer, variable: Any, value: Any) -> Any:
    m.context_tokens.setdefault(variable, []).append(token := fn(variable, value))
    return token


@lookaside(contextvars.ContextVar.reset)
def _reset_context(fn: Any, m: Tracer, variable: Any, token: Any) -> None:
    if m.context_tokens.get(variable, [])[-1:] != [token]:
        raise Abort("a context variable is reset out of order")
    fn(variable, m.context_tokens[variable].pop())


# ----- Callable objects written in C, by their class


def _getter(fetch: Any) -> Lookaside:
    def call(getter: Any, m: Tracer, value: Any) -> Any:
        is_outside = m.provenance.find(getter) is not None
        keys = (
            m.provenance.poll(type(getter).__reduce__, (getter,), {}) if is_outside else getter.__reduce__()
        )[1]
        results = tuple(fetch(m, value, key) for key in keys)
        return results[0] if len(results) == 1 else results

    return call


def _dotted(m: Tracer, value: Any, path: str) -> Any:
    return functools.reduce(functools.partial(attributes.get, m), path.split("."), value)


BY_CLASS: dict[type, Lookaside] = {
    # The cache answers the prologue's call, so the function's body and its effects run as often as in eager.
    type(functools.lru_cache(len)): poll,
    weakref.ref: lambda reference, m: poll(weakref.ref.__call__, m, reference),
    operator.itemgetter: _getter(operations.get_item),
    operator.attrgetter: _getter(_dotted),
}
