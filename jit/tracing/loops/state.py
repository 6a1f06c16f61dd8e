"""All that an iteration can change in the call's own objects, laid out so that two can be compared."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sferic.interpreter.attributes import CELL_CONTENTS, filled_slots, is_empty, real_dict, set_field
from sferic.interpreter.frame import MISSING, NULL
from sferic.interpreter.native import is_builtin_class, mro
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.tree import rebuild_tuple
from sferic.tracing import kinds
from sferic.tracing.deferred import is_unknown

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

Path = tuple[Any, ...]
Member = tuple[Any, Any, Callable[[Any], Any] | None]  # its key, its value, and how to set it

_PARTS = kinds.PARTS | {types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__")}
_SEEN_THROUGH = {object, types.SimpleNamespace, types.CellType, *_PARTS}


class Unsuitable(Exception):
    """Its message completes "a loop that"."""


class State:
    """`roots` are members of no object. The leaves at the paths in `new` are replaced on the way."""

    def __init__(self, m: Tracer, roots: list[Member], new: Mapping[Path, Any] | None = None) -> None:
        self.leaves: dict[Path, Any] = {}
        self.writes: dict[Path, int] = {}  # so far, to the tensors that the call has made
        self.objects: dict[Path, Any] = {}  # the mutable ones, each at the first path that leads to it
        self.outline: list[Any] = []  # equal for two states that differ only in leaves and in identities
        self._m, self._new, self._paths = m, new or {}, dict[int, Path]()
        self._visit_all(iter(roots), ())

    def _visit_all(self, members: Iterator[Member], path: Path) -> None:
        for key, value, put in members:
            if (new := self._visit(value, (*path, key))) is not value:
                if put is None:
                    raise Unsuitable("changes an object that cannot be set")
                put(new)

    def _visit(self, value: Any, path: Path) -> Any:
        if issubclass(type(value), tuple):
            self.outline.append((path, type(value)))
            items = [self._visit(item, (*path, i)) for i, item in enumerate(tuple.__iter__(value))]
            is_same = all(map(operator.is_, items, tuple.__iter__(value)))
            return value if is_same else rebuild_tuple(type(value), items)
        if self._is_leaf(value):
            self.outline.append(path)
            self.leaves[path] = value = self._new.get(path, value)
            if type(value) is StandIn:
                self.writes[path] = self._m.recorder.write_counts[value.sferic_proxy.storage]
                self._visit_all(_items(vars(value)), path)
            return value
        self.outline.append((path, type(value), first := self._paths.setdefault(id(value), path)))
        if first is path:
            self.objects[path] = value
            self._visit_all(_members(value), path)
        return value

    def _is_leaf(self, value: Any) -> bool:
        """A write to an outside object shows in the journal."""
        is_plain = value is MISSING or value is NULL or is_unknown(value) or kinds.is_value(value)
        if is_plain or kinds.is_tensor(value):
            return True
        is_part_of_program = kinds.is_pinned(value) and not issubclass(
            type(value), (type, types.FunctionType)
        )
        return is_part_of_program or self._m.provenance.find(value) is not None


def _members(value: Any) -> Iterator[Member]:
    base = next(cls for cls in mro(type(value)) if is_builtin_class(cls))
    if (container := kinds.container_base(value)) is not None and hasattr(container, "items"):
        yield from _items(value)
    elif container is not None:
        for index, item in enumerate(kinds.contents(value)):
            yield (
                index,
                item,
                functools.partial(list.__setitem__, value, index) if container is list else None,
            )
    elif base not in _SEEN_THROUGH:
        raise Unsuitable(f"uses a {base.__name__}, whose state cannot be followed")
    yield from ((name, getattr(value, name), None) for name in _PARTS.get(base, ()))
    has_content = base is types.CellType and not is_empty(value, CELL_CONTENTS)
    for slot in [CELL_CONTENTS] if has_content else filled_slots(value):
        yield slot, slot.__get__(value), functools.partial(set_field, value, slot)
    if own := real_dict(value):
        yield "__dict__", own, None


def _items(mapping: Any) -> Iterator[Member]:
    for key, value in kinds.contents(mapping):
        put = functools.partial(dict.__setitem__, mapping, key) if isinstance(mapping, dict) else None
        yield (type(key), key if type(key) in (str, int) else id(key)), value, put
