"""Describe the values in one call of a layer, so that those of another call can be matched with them."""

from __future__ import annotations

import collections
import contextvars
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.interpreter.frame import MISSING
from sferic.interpreter.native import is_builtin_class, mro
from sferic.ir.private.torch_private import TensorBase
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.tree import rebuild_tuple
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred
from sferic.tracing.provenance import Provenance

_COMPARED = (int, float, complex, str, bytes, range, torch.Size, torch.device)
# Classes written in C of whose instances the tracer has to ask for all that the program can learn.
_TRANSPARENT = {object, tuple, frozenset, TensorBase, typing.Generic, types.SimpleNamespace}
_TRANSPARENT |= {types.FunctionType, types.CellType}
_TRANSPARENT |= {collections.defaultdict, contextvars.ContextVar, *kinds.CONTAINERS, *kinds.PARTS}


class Unrepeatable(Exception):
    """The call does something that a script cannot hold."""


class Bindings(dict["Pattern", Any]):
    """The object that each pattern stands for in one call. No two stand for the same."""

    def __init__(self, provenance: Provenance, shared: Sequence[Any]) -> None:
        self.provenance, self.taken = provenance, set(map(id, shared))

    def bind(self, pattern: Pattern, value: Any) -> Any:
        self[pattern] = value
        self.taken.add(id(value))
        return value


class Pattern:
    is_late = False  # the value exists only once some of the call has run
    is_fixed = False  # it is the same in each call

    def matches(self, value: Any, bindings: Bindings) -> bool:
        return bindings[self] is value

    def build(self, bindings: Bindings) -> Any:
        return bindings[self]


class Same(Pattern):
    """The very object, or an equal number or string."""

    is_fixed = True

    def __init__(self, value: Any) -> None:
        self.value = value

    def matches(self, value: Any, bindings: Bindings) -> bool:
        own = self.value
        if value is own or type(value) is not type(own):
            return value is own
        if is_traced(own):
            return is_traced(value) and value.node.content is own.node.content
        return type(own) in _COMPARED and kinds.is_value(value) and value == own and repr(value) == repr(own)

    def build(self, bindings: Bindings) -> Any:
        return self.value


class Anything(Pattern):
    """A value that the call only passes on."""

    def matches(self, value: Any, bindings: Bindings) -> bool:
        return bindings.setdefault(self, value) is value and value is not MISSING


class Listed(Pattern):
    """A list of values, which is no object of the program's."""

    def __init__(self, items: list[Pattern]) -> None:
        self.items = items
        self.is_late, self.is_fixed = any(p.is_late for p in items), all(p.is_fixed for p in items)
        self._values = [getattr(item, "value", None) for item in items]
        self._open = [(index, item) for index, item in enumerate(items) if type(item) is not Same]

    def matches(self, value: Any, bindings: Bindings) -> bool:
        return len(value) == len(self.items) and all(
            item.matches(each, bindings) for item, each in zip(self.items, value)
        )

    def build(self, bindings: Bindings) -> list[Any]:
        values = self._values.copy()
        for index, item in self._open:
            values[index] = item.build(bindings)
        return values


class Found(Pattern):
    """An object that the call has come upon. Another may stand for it, if it gives the same answers."""

    def __init__(self, cls: type, is_outside: bool, parts: Listed, is_late: bool) -> None:
        self.cls, self.is_outside, self.parts = cls, is_outside, parts
        self.is_late = is_late or parts.is_late

    def matches(self, value: Any, bindings: Bindings) -> bool:
        if self in bindings:
            return bindings[self] is value
        if type(value) is not self.cls or id(value) in bindings.taken or is_disguised(value):
            return False
        bindings.bind(self, value)
        is_outside = bindings.provenance.find(value) is not None
        return is_outside == self.is_outside and self.parts.matches(_parts_of(value), bindings)


class Made(Pattern):
    """A container or a bound method that the call has made."""

    is_late = True

    def __init__(self, make: Callable[[list[Any]], Any], parts: Listed) -> None:
        self._make, self._parts = make, parts

    def build(self, bindings: Bindings) -> Any:
        if self not in bindings:
            bindings.bind(self, self._make(self._parts.build(bindings)))
        return bindings[self]


class Computed(Pattern):
    """A tensor that the call has computed. It gets a stand-in only if something needs one."""

    is_late = True

    def __init__(self, proxy: Any) -> None:
        self.proxy, self.is_needed = proxy, False
        self.hint: str | None = None  # as it is when the call returns, before the caller has named it


def is_disguised(value: Any) -> bool:
    """Whether it is a stand-in that passes for an instance of a subclass."""
    return type(value) is StandIn and value.sferic_class is not torch.Tensor


def flat_contents(container: Any) -> list[Any]:
    items = kinds.contents(container)
    is_mapping = hasattr(kinds.container_base(container), "items")
    return [part for item in items for part in item] if is_mapping else items


def _parts_of(value: Any) -> list[Any]:
    """What the interpreter reads without asking."""
    parts = [getattr(value, name) for cls in mro(type(value)) for name in kinds.PARTS.get(cls, ())]
    base = next((base for base in (tuple, frozenset) if issubclass(type(value), base)), None)
    return parts if base is None else [*parts, *base.__iter__(value)]


class Descriptions:
    """The pattern of each object in the call that is being watched."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._patterns: dict[int, tuple[Pattern, Any]] = {}  # by id, each with its object to keep that valid
        self.shared: list[Any] = []  # objects that every call finds without asking, such as globals

    def get(self, value: Any) -> Any:
        return self._patterns.get(id(value), (None,))[0]

    def add(self, value: Any, pattern: Pattern) -> Any:
        self._patterns[id(value)] = pattern, value
        return pattern

    def found(self, value: Any, is_late: bool = False) -> Pattern:
        """For an argument or an answer."""
        if (pattern := self._fixed(value)) is not None:
            return pattern
        cls, is_outside = type(value), self._provenance.find(value) is not None
        is_transparent = all(base in _TRANSPARENT for base in mro(cls) if is_builtin_class(base))
        if not is_transparent or is_disguised(value) or self._provenance.find(cls) is None:
            raise Unrepeatable(f"it is given a {cls.__name__}")
        parts = Listed([self.found(part, is_late) for part in _parts_of(value)])
        return self.add(value, Found(cls, is_outside, parts, is_late))

    def answer(self, value: Any, asked_about: Listed) -> Pattern:
        if asked_about.is_fixed and self.get(value) is None and self._provenance.find(value) is not None:
            return self.share(value)
        return self.found(value, asked_about.is_late)

    def used(self, value: Any) -> Pattern:
        """For a value that the call asks about, passes on or returns."""
        if (pattern := self._fixed(value)) is not None:
            return pattern
        cls = type(value)
        if self._provenance.find(value) is not None:
            return self.share(value)
        if cls is types.MethodType:
            make, parts = lambda parts: cls(*parts), _parts_of(value)
        elif cls is dict:
            make, parts = lambda parts: dict(zip(parts[::2], parts[1::2])), flat_contents(value)
        elif cls is list:
            make, parts = list, value
        elif issubclass(cls, tuple) and not cls.__dictoffset__:
            make, parts = lambda parts: rebuild_tuple(cls, parts), _parts_of(value)
        else:
            raise Unrepeatable(f"it hands on a {cls.__name__} that it has made")
        self.add(value, _UNFINISHED)
        return self.add(value, Made(make, Listed([*map(self.used, parts)])))

    def share(self, value: Any) -> Pattern:
        """For a value that every call finds without asking."""
        if (pattern := self._fixed(value)) is None:
            self.shared.append(value)
            pattern = self.add(value, Same(value))
            for part in _parts_of(value):
                self.share(part)
        if type(pattern) is not Same:
            raise Unrepeatable(f"it finds a {type(value).__name__} in two ways")
        return pattern

    def _fixed(self, value: Any) -> Pattern | None:
        """The one that it has already, or the one for a value that has to be the same in each call."""
        if (pattern := self.get(value)) is _UNFINISHED:
            raise Unrepeatable("it hands on a container that holds itself")
        if type(value) is Deferred:
            raise Unrepeatable("it meets a value that only the epilogue has")
        if type(pattern) is Computed:
            pattern.is_needed = True
        if pattern is not None:
            return pattern
        if value is MISSING or is_traced(value) or kinds.is_value(value):
            return Same(value)
        may_be_new = type(value) is types.FunctionType or issubclass(type(value), type)
        if kinds.is_pinned(value) and not (may_be_new and self._provenance.find(value) is None):
            return Same(value)
        return None


_UNFINISHED = Pattern()
