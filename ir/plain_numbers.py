"""Let a transform or an executor that was written for plain ints work on a trace with symbolic sizes.

Such code may format a size, hash it, or keep it for later, and would go wrong without an error. So each size
or number that it reads is fixed, and reaches it as an int or a float. What it does not read stays symbolic.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from sferic.ir.proxies import Storage, SubclassTensorProxy, TensorProxy
from sferic.ir.sizes import Symbolic, fixed
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves

_is_on = contextvars.ContextVar("plain_numbers", default=False)
_patching = threading.RLock()  # two threads would put the attributes back in the wrong order
_OWN_MODULES = ("sferic.", "dataclasses")


def plain(value: Any) -> Any:
    """The value as the user's code is to see it."""
    return map_leaves(fixed, value, Symbolic) if _is_on.get() and leaves(value, Symbolic) else value


class _Fixing:
    """Takes the place of an attribute that holds numbers."""

    def __init__(self, cls: type, name: str) -> None:
        self._name, self._original = name, vars(cls).get(name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        value = vars(instance)[self._name] if self._original is None else self._original.__get__(instance)
        if sys._getframe(1).f_globals.get("__name__", "").startswith(_OWN_MODULES):
            return value
        return (lambda: plain(value())) if callable(value) else plain(value)

    def __set__(self, instance: Any, value: Any) -> None:
        if self._original is None:
            vars(instance)[self._name] = value
        else:
            self._original.__set__(instance, value)


_HOLDERS = {
    TensorProxy: ("layout", "shape", "strides", "numel"),
    SubclassTensorProxy: ("layout",),
    Storage: ("nbytes",),
    BoundSymbol: ("args", "kwargs"),
}


@contextlib.contextmanager
def plain_numbers(is_wanted: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_wanted:
            stack.enter_context(_patching)
            stack.callback(_is_on.reset, _is_on.set(True))
            for cls, names in _HOLDERS.items():
                for name in names:
                    stack.enter_context(mock.patch.object(cls, name, _Fixing(cls, name), create=True))
        yield


def fix_sizes_held_by(functions: Iterable[Any]) -> None:
    """A function that keeps a proxy may read its sizes when it runs, which is too late for a guard."""
    waiting, seen = list(functions), set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (type, types.ModuleType)):
            continue
        seen.add(id(value))
        if isinstance(value, Symbolic):
            fixed(value)
        elif isinstance(value, types.FunctionType):  # whose globals would lead everywhere
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            waiting += gc.get_referents(value)
