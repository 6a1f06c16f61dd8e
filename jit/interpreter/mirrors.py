"""Real frame objects that describe interpreted frames, for tracebacks and for code that inspects the stack.

CPython makes frames only for code that it runs, so a mirror is the frame of a stub that has the
program's names and position.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from sferic.interpreter.bytecode import location_table
from sferic.interpreter.frame import Frame

_INTERPRETER = os.path.dirname(__file__) + os.sep
# Calls its one constant. The frame of such code has whatever dict it is given as its variables.
with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    _CALLING_CONSTANT = compile("''()", "<mirror>", "eval")


def _suspended() -> Iterator[None]:
    yield


def _calling(inner: Any, /) -> Any:
    return inner()


@functools.lru_cache(maxsize=1024)
def _stub(template: types.CodeType, code: types.CodeType, filename: str, position: dis.Positions) -> Any:
    """`filename` is part of the key, since code objects compare equal without it."""
    return template.replace(
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=filename,
        co_firstlineno=code.co_firstlineno,
        co_linetable=location_table(template, code.co_firstlineno, position),
    )


def _function(template: Any, frame: Frame) -> Any:
    code = _stub(template.__code__, frame.code, frame.code.co_filename, frame.instruction.position)
    return types.FunctionType(code, frame.globals)


def mirror(frame: Frame) -> types.FrameType:
    return _function(_suspended, frame)().gi_frame


def mirror_with_callers(frame: Frame | None) -> types.FrameType:
    """Real calls, one inside another, are the only way to link frames by `f_back`."""
    return _under(frame, sys._getframe)()


def _under(frame: Frame | None, call: Any) -> Any:
    while frame is not None:
        call, frame = functools.partial(_function(_calling, frame), call), frame.caller
    return call


def call_from(frame: Frame, call: functools.partial[Any]) -> Any:
    """Code that looks at its callers, as logging does, finds their lines, and this frame's variables."""
    stub = _stub(_CALLING_CONSTANT, frame.code, frame.code.co_filename, frame.instruction.position)
    innermost = functools.partial(
        eval, stub.replace(co_consts=(call,)), frame.globals, frame.visible_variables()
    )
    try:
        return _under(frame.caller, innermost)()
    except BaseException as error:  # the interpreter adds each of these frames as the error leaves it
        traceback = _TRACEBACK.__get__(error)
        while traceback is not None and traceback.tb_frame.f_code.co_code != stub.co_code:
            traceback = traceback.tb_next
        _TRACEBACK.__set__(error, traceback and traceback.tb_next)
        raise


def settle_traceback(error: BaseException, frame: Frame | None) -> None:
    """Drop the interpreter's own frames, which keep the program's values alive, and add that of `frame`."""
    traceback = _TRACEBACK.__get__(error)
    while traceback is not None and traceback.tb_frame.f_code.co_filename.startswith(_INTERPRETER):
        traceback = traceback.tb_next
    if frame is not None:
        traceback = types.TracebackType(traceback, mirror(frame), 0, frame.instruction.line)
    _TRACEBACK.__set__(error, traceback)


_TRACEBACK = BaseException.__dict__["__traceback__"]
