"""Raise where a thread would wait for a lock that Sferic holds on its behalf.

A trace holds a lock for the whole call, so also while a logging handler or a custom operator runs. Nothing
can intercept a wait in C. So this looks ahead, at each line of Python that takes a lock which it names.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sferic.interpreter.bytecode import Instruction, decode
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason

_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")


@contextmanager
def watching(locks: Collection[Any]) -> Iterator[None]:
    """`locks` are held by this thread, and are not reentrant."""

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        for path in _acquisitions(frame.f_code).get(frame.f_lineno, ()):
            if event == "line" and any(_follow(frame, path) is lock for lock in locks):
                raise Abort(Reason.SELF_WAIT, f"{frame.f_code.co_filename}:{frame.f_lineno}", ".".join(path))
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, event, argument: on_line if _acquisitions(frame.f_code) else None)
    try:
        yield
    finally:
        sys.settrace(previous)


@functools.lru_cache(maxsize=4096)
def _acquisitions(code: types.CodeType) -> dict[int, list[list[str]]]:
    """By line, what is entered or acquired with no timeout, such as ["self", "lock"]."""
    found, path = collections.defaultdict(list), []  # type: ignore[var-annotated]
    for step, following in itertools.pairwise(decode(code).instructions):
        if path and _acquires(step, following):
            found[step.line].append(path)
        if step.name in _VARIABLE_LOADS:
            path = [step.value]
        else:
            path = [*path, step.value] if path and step.name == "LOAD_ATTR" else []
    return dict(found)


def _acquires(step: Instruction, following: Instruction) -> bool:
    is_bare_call = following.name in ("PRECALL", "CALL") and not following.arg
    is_method = step.name in ("LOAD_ATTR", "LOAD_METHOD") and step.value in ("acquire", "__enter__")
    return step.name == "BEFORE_WITH" or following.name == "LOAD_SPECIAL" or (is_method and is_bare_call)


def _follow(frame: types.FrameType, path: list[str]) -> Any:
    """Without running a property."""
    value = frame.f_locals.get(path[0], frame.f_globals.get(path[0]))
    for name in path[1:]:
        found = inspect.getattr_static(value, name, None)
        value = getattr(value, name, None) if type(found) is types.MemberDescriptorType else found
    return value
