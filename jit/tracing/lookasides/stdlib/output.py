"""Printing and logging: effects that wait for the epilogue, where tensors have values."""

from __future__ import annotations

import functools
import io
import logging
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.attributes import real_dict
from sferic.interpreter.frame import Frame
from sferic.interpreter.lookasides.table import ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.tree import leaves, rebuild_tuple
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.context_variables import ContextVariables

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_emit = logging.Logger._log  # what `info` and its kin call once they know that the level is enabled


class Formatted:
    """What an object looked like when it was printed."""

    def __init__(self, as_str: str, as_repr: str) -> None:
        self._str, self._repr = as_str, as_repr

    def __str__(self) -> str:
        return self._str

    def __repr__(self) -> str:
        return self._repr


class _PrintedTensors(Tracker):
    """The epilogue shows the values that they have at the end, so those must be the ones from back then."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._printed: list[tuple[TensorProxy, int]] = []  # each with the length of the trace at the time

    def add(self, tensor: torch.Tensor) -> None:
        self._printed.append((self.m.recorder.proxy(tensor), len(self.m.recorder.bound_symbols)))

    def finish(self) -> None:
        for proxy, position in self._printed:
            later = self.m.recorder.bound_symbols[position:]
            if proxy.storage.may_alias({tensor.storage for bound in later for tensor in bound.writes}):
                raise Abort(Reason.PRINTED_TENSOR_CHANGED)


def _snapshot(m: Tracer, value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """Something that the epilogue formats as the value looks now."""
    if kinds.is_tensor(value):
        m.ambient.tracker(_PrintedTensors).add(value)
        return value
    if kinds.is_value(value) or is_traced(value):
        return value
    if id(value) in enclosing:
        raise Abort(Reason.CYCLE_PRINTED)
    inner = functools.partial(_snapshot, m, enclosing=(*enclosing, id(value)))
    if isinstance(value, tuple) and not real_dict(value):
        return rebuild_tuple(type(value), list(map(inner, tuple.__iter__(value))))
    if type(value) is list:
        return list(map(inner, m.invoke(list, value)))
    if type(value) is dict:
        return {key: inner(item) for key, item in m.invoke(dict.items, value)}
    if m.provenance.find(value) is not None:  # the epilogue repeats the changes to it in order
        m.exposure.deeply(value)
        for tensor in leaves(value, torch.Tensor):
            inner(tensor)
        return value
    return Formatted(operations.to_text(m, str, value), operations.to_text(m, repr, value))


@lookaside(print)
def _print(m: Tracer, /, *values: Any, **options: Any) -> None:
    if options.get("file") is not None and m.provenance.find(options["file"]) is None:
        raise Abort(Reason.PRINT_TARGET)
    m.ambient.tracker(ContextVariables).record(print, *(_snapshot(m, value) for value in values), **options)


def caller(m: Tracer, stacklevel: int) -> Frame:
    frame = m.frame
    assert frame is not None
    while frame.code.co_filename == logging.__file__ and frame.caller is not None:
        frame = frame.caller
    for _ in range(stacklevel - 1):
        frame = frame.caller or frame
    return frame


def _calling_from(frame: Frame) -> Callable[..., Any]:
    """A function that calls its first argument, and that `logging` takes for the frame's current line."""
    code, line = frame.code, frame.instruction.line
    template = (lambda fn, *args, **kwargs: fn(*args, **kwargs)).__code__
    place = template.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line)
    function = types.FunctionType(place, {})
    function.__qualname__ = "log"
    return function


@lookaside(logging.basicConfig)
def _configure_logging(m: Tracer, **options: Any) -> None:
    m.journal.record(logging.basicConfig, **options)


@lookaside(_emit)
def _log(m: Tracer, logger: Any, level: int, message: Any, args: Any, /, **options: Any) -> None:
    if options.get("exc_info") or options.get("stack_info"):
        raise Abort(Reason.STACK_LOGGED)
    call = _calling_from(caller(m, options.pop("stacklevel", 1)))
    if type(options.get("extra")) is dict:
        options["extra"] = m.invoke(dict, options["extra"])
    m.ambient.tracker(ContextVariables).record(
        call, _emit, logger, level, _snapshot(m, message), _snapshot(m, args), **options
    )


@lookaside(io.TextIOWrapper.write, io.StringIO.write, arity=TWO, with_original=True)
def _write(fn: Any, m: Tracer, stream: Any, text: Any) -> int:
    if m.provenance.find(stream) is None or type(text) is not str:
        return m.call_native(fn, (stream, text), {})
    m.journal.record(fn, stream, text)
    return len(text)


@lookaside(io.TextIOWrapper.flush, io.StringIO.flush, arity=ONE, with_original=True)
def _flush(fn: Any, m: Tracer, stream: Any) -> None:
    m.journal.record(fn, stream)
