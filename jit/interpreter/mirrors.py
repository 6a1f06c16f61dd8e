"""Real frame objects that describe interpreted frames, for tracebacks and for code that inspects the stack.

CPython makes frames only for code that it runs, so a mirror is the frame of a stub that has the
program's names and position.
"""

from __future__ import annotations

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
_MOST_STUBS = 1024

_stubs: dict[tuple[int, int, int], tuple[types.CodeType, types.CodeType]] = {}
# Calls its one constant. The frame of such code has whatever dict it is given as its variables.
with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    _CALLING_CONSTANT = compile("''()", "<mirror>", "eval")


def _suspended() -> Iterator[None]:
    yield


def _calling(inner: Any, /) -> Any:
    return inner()


def _stub(template: types.CodeType, frame: Frame) -> types.CodeType:
    """Looked up by identity, since hashing code is slow and leaves out its file."""
    code = frame.code
    if (found := _stubs.get(key := (id(template), id(code), frame.position))) is None:
        if len(_stubs) >= _MOST_STUBS:
            _stubs.clear()
        stub = template.replace(
            co_name=code.co_name,
            co_qualname=code.co_qualname,
            co_filename=code.co_filename,
            co_firstlineno=code.co_firstlineno,
            co_linetable=location_table(template, code.co_firstlineno, frame.instruction.position),
        )
        found = _stubs[key] = stub, code  # which keeps the id valid
    return found[0]


def _function(template: Any, frame: Frame) -> Any:
    return types.FunctionType(_stub(template.__code__, frame), frame.globals)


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
    stub = _stub(_CALLING_CONSTANT, frame)
    innermost = functools.partial(
        eval, stub.replace(co_consts=(call,)), frame.globals, frame.visible_variables()
    )
    try:
        return _under(None if _is_method_in_c(call.func) else frame.caller, innermost)()
    except BaseException as error:  # the interpreter adds each of these frames as the error leaves it
        traceback = _TRACEBACK.__get__(error)
        while traceback is not None and traceback.tb_frame.f_code.co_code != stub.co_code:
            traceback = traceback.tb_next
        _TRACEBACK.__set__(error, traceback and traceback.tb_next)
        raise


def _is_method_in_c(fn: Any) -> bool:
    """Such as `list.append`, which looks no further up than its own caller."""
    return type(fn) is types.BuiltinMethodType and not isinstance(fn.__self__, types.ModuleType)


def settle_traceback(error: BaseException, frame: Frame | None) -> None:
    """Drop the interpreter's own frames, which keep the program's values alive, and add that of `frame`."""
    traceback = _TRACEBACK.__get__(error)
    while traceback is not None and traceback.tb_frame.f_code.co_filename.startswith(_INTERPRETER):
        traceback = traceback.tb_next
    if frame is not None:
        traceback = types.TracebackType(traceback, mirror(frame), 0, frame.instruction.line)
    _TRACEBACK.__set__(error, traceback)


_TRACEBACK = BaseException.__dict__["__traceback__"]
