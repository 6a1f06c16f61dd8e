"""Printing and logging: effects that wait for the epilogue, where tensors have values."""

from __future__ import annotations

import io
import logging
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import Frame
from sferic.interpreter.lookasides.table import DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.operations import SCALARS
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.ir.tree import leaves
from sferic.tracing.deferred import Deferred, place
from sferic.tracing.lookasides.stdlib.context_variables import ContextVariables
from sferic.tracing.snapshots import snapshot

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_emit = logging.Logger._log  # what `info` and its kin call once they know that the level is enabled


def text_later(m: Tracer, convert: Any, value: Any) -> Any:
    """`convert(value)`. With a tensor in it that is an effect, since the call may change print options."""
    if not m.recorder.has_values or m.is_inspected(key := place(m)):
        return DECLINED
    kept = snapshot(m, value)
    if all(m.type_of(leaf) in SCALARS for leaf in leaves(kept)):
        return Deferred(m, key, "...", convert, kept)
    if not m.has_own_python:
        return DECLINED
    m.ambient.tracker(ContextVariables).record(convert, kept)
    return m.journal.give_result(Deferred(m, key, "...", made_from=kept))


@lookaside(print)
def _print(m: Tracer, /, *values: Any, **options: Any) -> None:
    if options.get("file") is not None and m.provenance.find(options["file"]) is None:
        raise Abort(Reason.PRINT_TARGET)
    m.ambient.tracker(ContextVariables).record(print, *(snapshot(m, value) for value in values), **options)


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
        call, _emit, logger, level, snapshot(m, message), snapshot(m, args), **options
    )


@lookaside(io.TextIOWrapper.write, io.StringIO.write, arity=TWO, with_original=True)
def _write(fn: Any, m: Tracer, stream: Any, text: Any) -> Any:
    if m.provenance.find(stream) is None or m.type_of(text) is not str:
        return m.call_native(fn, (stream, text), {})
    m.journal.record(fn, stream, text)
    return len(text) if type(text) is str else Deferred(m, place(m), 0, len, text)


@lookaside(io.TextIOWrapper.flush, io.StringIO.flush, arity=ONE, with_original=True)
def _flush(fn: Any, m: Tracer, stream: Any) -> None:
    m.journal.record(fn, stream)
