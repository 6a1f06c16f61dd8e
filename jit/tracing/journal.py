"""Writes to outside objects. They happen at once, so later reads see them, and are undone after tracing."""

from __future__ import annotations

import collections
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.interpreter.attributes import set_field
from sferic.interpreter.frame import MISSING
from sferic.tracing import kinds
from sferic.tracing.kinds import contents
from sferic.tracing.provenance import Outside, Provenance

GRADIENT = inspect.getattr_static(torch.Tensor, "grad")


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


def restore_contents(container: Any, items: list[Any]) -> None:
    if isinstance(container, set) and list(map(id, contents(container))) == list(map(id, items)):
        return  # filling it again could change its order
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


def _restore_key(mapping: Any, key: Any, before: Any) -> None:
    base = kinds.container_base(mapping)
    if before is not MISSING:
        base.__setitem__(mapping, key, before)
    elif dict.__contains__(mapping, key):
        base.__delitem__(mapping, key)


def _remove_appended(items: list[Any], start: int, appended: list[Any]) -> None:
    for item in appended:
        places = (i for i in range(start, list.__len__(items)) if list.__getitem__(items, i) is item)
        if (place := next(places, None)) is not None:
            list.__delitem__(items, place)


class Journal:
    """Setting a key and appending are undone one by one, which spares what other threads write meanwhile."""

    def __init__(self, provenance: Provenance) -> None:
        self.calls: list[Call] = []  # what the epilogue does, in order
        self.placeholders: dict[int, Any] = {}  # by a call's position: what the program has for its result
        self.written: set[int] = set()  # the ids of the objects that they change
        self._provenance = provenance
        self._undo: list[Callable[[], Any]] = []
        self._saved_whole: set[Outside] = set()

    def record(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:
        self.calls.append(Call(fn, args, kwargs))
        self.written.update(map(id, args[:1]))

    def merged(self) -> dict[int, Call]:
        """The calls by position, with the writes to one name made one where nothing could see between them.

        `functional_call` swaps tensors into a module and out again, and the trace need not return those.
        Nor need it return the gradients that a training step clears at its end.
        """
        calls: dict[int, Call] = {}
        first: dict[tuple[int, Any], int] = {}  # which keeps the name's place in the dict
        for position, call in enumerate(self.calls):
            is_gradient = call.fn is set_field and call.args[1] is GRADIENT
            if is_gradient or (call.fn is dict.__setitem__ and type(call.args[1]) is str):
                position = first.setdefault((id(call.args[0]), call.args[1]), position)
            elif not (call.fn is list.append and type(call.args[0]) is list):
                first.clear()
            calls[position] = call
        return calls

    def give_result(self, placeholder: Any) -> Any:
        """The program gets this in place of what the last recorded call returns."""
        self.placeholders[len(self.calls) - 1] = placeholder
        return placeholder

    def reaches_handlers(self) -> bool:
        """Whether repeating the effects could run Python of the user's, such as a stream's `write`."""
        functions = (call.fn for call in self.calls if call.fn not in (set_field, refill))
        return any(fn is print or type(fn) is types.FunctionType for fn in functions)

    def on_undo(self, fn: Any, *args: Any) -> None:
        self._undo.append(functools.partial(fn, *args))

    def _touch(self, container: Outside) -> None:
        self.written.add(id(container.value))
        if container.original is None:
            container.original = contents(container.value)
            self._provenance.distinguish(container.value)

    def before_change(self, container: Outside) -> None:
        self._touch(container)
        if container not in self._saved_whole:
            self._saved_whole.add(container)
            self.on_undo(restore_contents, container.value, contents(container.value))

    def before_setting(self, mapping: Outside, key: Any) -> None:
        self._touch(mapping)
        self.on_undo(_restore_key, mapping.value, key, dict.get(mapping.value, key, MISSING))

    def before_appending(self, items: Outside, appended: list[Any]) -> None:
        self._touch(items)
        if items not in self._saved_whole:
            self.on_undo(_remove_appended, items.value, list.__len__(items.value), appended)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
