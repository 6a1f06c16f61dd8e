"""Objects that are read from a stored entry only when somebody looks at them.

A first result needs the printed functions alone. The guards follow in the second call, and the traces only
for an error, a backward pass, frozen weights or a person who asks.
"""

from __future__ import annotations

import functools
import pickle
import threading
from typing import Any

from sferic.executors.launchers import Launcher
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace
from sferic.tracing.prologue import Guards

_TIERS: dict[type, int] = {Guards: 1, Trace: 2, BoundSymbol: 3, Launcher: 3}
LAST_TIER = max(_TIERS.values())
# What a shell has from the start.
EARLY_FIELDS: dict[type, tuple[str, ...]] = {Guards: ("find_locks",)}

_REST = "_sferic_rest"


def tier_of(cls: type) -> int:
    """Which of an entry's pickles has the state of an instance."""
    return next((tier for base, tier in _TIERS.items() if issubclass(cls, base)), 0)


class Rest:
    """The pickles of an entry that have not been read yet. Each is a list of shells with their states."""

    def __init__(self, unpickler: pickle.Unpickler) -> None:
        self._unpickler, self._tier = unpickler, 0
        self._lock = threading.RLock()

    def new_shell(self, cls: type, early: dict[str, Any] | None = None) -> Any:
        shell: Any = object.__new__(_shell_class(cls))
        _fields(shell).update(early or (), **{_REST: self})
        return shell

    def read_up_to(self, tier: int) -> None:
        with self._lock:
            while self._tier < tier:
                for shell, state in self._unpickler.load():
                    _fields(shell).update(state)
                    shell.__class__ = type(shell).__base__
                    del shell.__dict__[_REST]
                self._tier += 1


def _fields(shell: Any) -> dict[str, Any]:
    return object.__getattribute__(shell, "__dict__")


@functools.cache
def _shell_class(cls: type) -> type:
    def read(shell: Any, name: str) -> Any:
        fields = _fields(shell)
        if name not in fields and (rest := fields.get(_REST)) is not None:
            rest.read_up_to(tier_of(cls))
        return object.__getattribute__(shell, name)

    return type(cls.__name__, (cls,), {"__slots__": (), "__getattribute__": read})
