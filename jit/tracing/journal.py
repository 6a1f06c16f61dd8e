"""Writes to outside objects. They happen at once, so later reads see them, and are undone when tracing ends."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from sferic.tracing import kinds
from sferic.tracing.provenance import Outside, Provenance, contents


class Call(NamedTuple):
    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def refill(container: Any, items: list[Any]) -> None:
    """Give a container these `contents`, without running a subclass's methods."""
    base = kinds.container_base(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _restore(container: Any, items: list[Any]) -> None:
    if not isinstance(container, dict) or isinstance(container, collections.OrderedDict):
        refill(container, items)
        return
    # Another thread may be reading these globals or attributes, so the dict is never emptied.
    current = list(dict.keys(container))
    kept = next(
        (i for i, (a, (b, _)) in enumerate(zip(current, items)) if a is not b), min(len(current), len(items))
    )
    for key in current[kept:]:
        dict.__delitem__(container, key)
    dict.update(container, items)


class Journal:
    def __init__(self, provenance: Provenance) -> None:
        self.calls: list[Call] = []  # what the epilogue does, in order
        self._provenance = provenance
        self._undo: list[Callable[[], Any]] = []

    def record(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:
        self.calls.append(Call(fn, args, kwargs))

    def on_undo(self, fn: Any, *args: Any) -> None:
        self._undo.append(functools.partial(fn, *args))

    def before_change(self, container: Outside) -> None:
        if container.original is None:
            container.original = contents(container.value)
            self._provenance.distinguish(container.value)
            self.on_undo(_restore, container.value, container.original)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
