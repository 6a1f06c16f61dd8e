"""Stop tracing if C calls a special method that the interpreter has not seen.

Such a method could read or change anything, unguarded. Lookasides prevent the usual cases, and this
catches the rest before the method's first line runs.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sferic.interpreter.native import class_dict, is_builtin_class, mro
from sferic.interpreter.operations import BINARY
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason

_PROTOCOLS = (
    "iter next reversed len bool contains missing getitem setitem index int float bytes hash array "
    "divmod rdivmod round abs"
)
_CALLED_BY_C = (
    "keys",
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(name for op in BINARY.values() for name in (op.method, op.reflected) if name),
)


class Tripwire:
    def __init__(self, callers: Collection[str]) -> None:
        """`callers` are the names of the modules that call C, whose frames are the last before C's."""
        self._callers = callers
        self.allowed: set[types.CodeType] = set()
        self._methods: dict[type, set[types.CodeType]] = {}
        self._watched: set[types.CodeType] | None = None

    @contextmanager
    def around_call(self) -> Iterator[None]:
        outer, self._watched, previous = self._watched, set(), sys.gettrace()
        try:
            yield
        finally:
            if self._watched:
                sys.settrace(previous)
            self._watched = outer

    def watch(self, cls: type) -> None:
        """C is about to be given an instance of this class."""
        if self._watched is None or is_builtin_class(cls):
            return
        if cls not in self._methods:
            entries = (class_dict(base).get(name) for base in mro(cls) for name in _CALLED_BY_C)
            self._methods[cls] = {entry.__code__ for entry in entries if type(entry) is types.FunctionType}
        if unseen := self._methods[cls] - self.allowed:
            self._watched |= unseen
            sys.settrace(self._on_call)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        is_from_c = caller is not None and caller.f_globals.get("__name__") in self._callers
        if is_from_c and self._watched and code in self._watched and code not in self.allowed:
            raise Abort(Reason.C_CALLS_BACK, code.co_qualname)
