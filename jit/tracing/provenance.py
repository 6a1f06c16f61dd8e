"""Know which objects came from outside the call, and guard what the program reads from them.

Every outside object that the program holds was adopted when it was read, so any other object is fresh.
Values are guarded as they are adopted. Mutable objects are guarded by class, and then read by read.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from sferic.interpreter.attributes import is_empty
from sferic.interpreter.frame import MISSING
from sferic.interpreter.native import class_dict, mro
from sferic.ir.errors import Abort
from sferic.ir.location import Location
from sferic.ir.names import identifier
from sferic.ir.printer import Constant, is_plain_name
from sferic.ir.private.torch_private import MEMBER_TABLES
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete
from sferic.ir.tree import leaves, signature
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred
from sferic.tracing.guard_list import GuardList, lacks_all
from sferic.tracing.kinds import contents
from sferic.tracing.sources import Source

_SUBSCRIPTABLE = (dict, collections.OrderedDict, types.MappingProxyType)
VARYING = (int, float, str, bytes)


@dataclasses.dataclass(eq=False)
class Outside:
    """`original` holds a container's contents from before the program first changed it."""

    value: Any
    source: Any  # a Source, or a Constant
    known: set[Any] = dataclasses.field(default_factory=set)  # keys and fields that need no guard any more
    is_fully_known: bool = False
    original: Any = None
    is_namespace: bool = False
    # By key or field: what the program got in place of a number, a string or a tuple that varies.
    substitutes: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def overwrite(self, key: Any) -> None:
        self.known.add(key)
        self.substitutes.pop(key, None)

    def recall(self, key: Any, value: Any, may_vary: bool) -> Any:
        if key in self.substitutes and not may_vary:
            _guard_by_value(self.substitutes[key])
        return self.substitutes.get(key, value) if may_vary else value


def _guard_by_value(substitutes: Any) -> None:
    for leaf in leaves(substitutes):
        if type(leaf) is Deferred:
            leaf.refuse()
        concrete(leaf)


class Provenance(GuardList):
    def __init__(self, vary: Callable[[Any, Source], Any], locate: Callable[[], Location | None]) -> None:
        """`vary` gives what stands for a number or a string, or None for a constant."""
        super().__init__(locate)
        self._vary = vary
        self.originals: dict[int, Outside] = {}  # of containers, by the ids of their twins
        self._outside: dict[int, Outside] = {}
        self._fresh_classes: dict[int, Any] = {}
        self._class_dicts: dict[type, Any] = {}
        self._presence: dict[tuple[int, Any], Source] = {}
        self._polled: set[Any] = set()
        self._absences: dict[Outside, list[Source]] = collections.defaultdict(list)  # guards of missing names
        self._distinguished: set[type] = set()

    def find(self, value: Any) -> Outside | None:
        outside = self._outside.get(id(value))
        if (
            outside is None
            and isinstance(value, (type, types.ModuleType))
            and id(value) not in self._fresh_classes
        ):
            return self.pin(value)
        return outside

    def pin(self, value: Any, name: str | None = None) -> Outside:
        if id(value) not in self._outside:
            name = name or getattr(value, "__name__", None) or type(value).__name__
            self._outside[id(value)] = Outside(value, Constant(value, str(name)))
        return self._outside[id(value)]

    def add_fresh_class(self, cls: Any) -> None:
        self._fresh_classes[id(cls)] = cls
        self._outside.pop(id(cls), None)

    def adopted(self, cls: type) -> list[Any]:
        """The outside objects of a class."""
        return [outside.value for outside in self._outside.values() if cls in mro(type(outside.value))]

    def position(self) -> dict[int, int]:
        """The order in which objects were adopted, by their ids."""
        return {key: position for position, key in enumerate(self._outside)}

    # ----- Adopting

    def adopt(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if kind in kinds.SINGLETONS:
            self.check("{} is {}", source, value)
        elif kinds.is_value(value):
            self.check_equal(value, source)
        elif kinds.is_pinned(value):
            self.check("{} is {}", source, self.pin(value).source)
        elif id(value) in self._outside and kind not in (tuple, frozenset):
            self.check("{} is {}", source, self._outside[id(value)].source)
        else:
            self.check_type(source, kind)
            self._outside.setdefault(id(value), Outside(value, source))
            self._adopt_parts(value, source)
        return value

    def adopt_varying(self, value: Any, source: Source) -> Any:
        """For a reader that goes on with the result, in which numbers and strings may be unknown."""
        kind = type(value)
        if kind in VARYING and (substitute := self._vary(value, source)) is not None:
            return substitute
        if kind not in (tuple, torch.Size) or not any(type(item) in VARYING for item in value):
            return self.adopt(value, source)
        self.check_type(source, kind)
        self.check("len({}) == {}", source, len(value))
        items = [self.adopt_varying(item, Source("{}[{}]", source, i, key=i)) for i, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value)):
            return kind(items)
        self._outside.setdefault(id(value), Outside(value, source))
        return value

    def _adopt_member(self, owner: Outside, key: Any, value: Any, source: Source, may_vary: bool) -> Any:
        seen = self.adopt_varying(value, source) if may_vary else self.adopt(value, source)
        if seen is not value:
            owner.substitutes[key] = seen
        return seen

    def adopt_unchecked(self, value: Any, source: Source) -> Outside:
        """For a mutable object whose class goes without saying."""
        if id(value) in self._outside:
            self.adopt(value, source)
        return self._outside.setdefault(id(value), Outside(value, source))

    def _adopt_parts(self, value: Any, source: Source) -> None:
        for cls in mro(type(value)):
            for name in kinds.PARTS.get(cls, ()):
                self.read_field(value, name)
            if cls in kinds.SCALAR_BASES:
                self.check("{}({}) == {}", cls.__repr__, source, cls.__repr__(value), label="{1} is {2}")
        if isinstance(value, weakref.ref):  # which C follows to compare it
            follow = weakref.ref.__call__
            self.distinguish(self.adopt(follow(value), Source("{}({})", follow, source, label="{1}()")))
        if isinstance(value, (tuple, frozenset)):
            base: Any = tuple if isinstance(value, tuple) else frozenset
            items = (
                source
                if type(value) is tuple
                else Source("tuple({}({}))", base.__iter__, source, label="{1}")
            )
            self._adopt_items(list(base.__iter__(value)), items)

    def _adopt_items(self, items: list[Any], sequence: Source, varying_in: Outside | None = None) -> None:
        self.check("len({}) == {}", sequence, len(items))
        for index, item in enumerate(items):
            source = Source("{}[{}]", sequence, index, key=index)
            if varying_in is None:
                self.adopt(item, source)
            else:
                self._adopt_member(varying_in, index, item, source, may_vary=True)

    def operand(self, value: Any) -> Any:
        """How a guard can refer to a value, or MISSING if it was made during the call."""
        if kinds.is_value(value):
            return value
        if type(value) is tuple:
            parts = [self.operand(part) for part in value]
            return (
                MISSING
                if any(part is MISSING for part in parts)
                else Source(f"({'{}, ' * len(parts)})", *parts)
            )
        outside = self.pin(value) if kinds.is_pybind_enum(value) else self.find(value)
        if outside is None and type(value) is weakref.ref and (target := self.find(value())) is not None:
            return Source("{}({})", weakref.ref, target.source)
        return MISSING if outside is None else outside.source

    def poll(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function that has no effect, and have the prologue call it again."""
        operands = [self.operand(argument) for argument in (fn, *args, *kwargs.values())]
        operands[0] = (
            Constant(fn, getattr(fn, "__name__", "query")) if operands[0] is MISSING else operands[0]
        )
        if any(operand is MISSING for operand in operands) or not all(map(is_plain_name, kwargs)):
            raise Abort(Reason.QUERY_OF_NEW_OBJECT, getattr(fn, "__qualname__", fn))
        holes = ["{}"] * len(args) + [f"{name}={{}}" for name in kwargs]
        value, key = (
            fn(*args, **kwargs),
            (id(fn), signature(args, lambda a: a if kinds.is_value(a) else id(a))),
        )
        if kwargs or key not in self._polled:
            self._polled.add(key)
            self.adopt(value, Source(f"{{}}({', '.join(holes)})", *operands))
        return value

    # ----- Reading

    def read_field(self, value: Any, name: str, descriptor: Any = None, may_vary: bool = False) -> Any:
        outside = self.find(value)
        if outside is None or (Source, name) in outside.known:
            content = getattr(value, name) if descriptor is None else descriptor.__get__(value)
            return content if outside is None else outside.recall((Source, name), content, may_vary)
        outside.known.add((Source, name))
        is_direct = descriptor is None or (
            is_plain_name(name) and _finds_directly(type(value), name, descriptor)
        )
        if is_direct:
            label = "{0}" if name == "cell_contents" else None
            source = Source(f"{{}}.{name}", outside.source, label=label)
        else:
            source = Source("{}.__get__({})", descriptor, outside.source, label=f"{{1}}.{name}", key=name)
        try:
            content = getattr(value, name) if descriptor is None else descriptor.__get__(value)
        except (AttributeError, ValueError):  # an empty slot or cell
            self.check("{}({}, {})", is_empty, outside.source, descriptor)
            raise
        return self._adopt_member(outside, (Source, name), content, source, may_vary)

    def class_dict(self, cls: type) -> Any:
        if cls not in self._class_dicts:
            self._class_dicts[cls] = entries = class_dict(cls)
            if id(cls) not in self._fresh_classes:
                self.pin(entries, f"{cls.__name__}_attributes").is_namespace = True
                if type(cls).__getattribute__ is type.__getattribute__:
                    self.check("{}.__bases__ == {}", self.pin(cls).source, Constant(cls.__bases__, "bases"))
        return self._class_dicts[cls]

    def instance_dict(self, value: Any, own: dict[str, Any]) -> None:
        outside = self.find(value)
        if outside is None or (Source, "__dict__") in outside.known:
            return
        outside.known.add((Source, "__dict__"))
        if isinstance(value, types.ModuleType):
            self.pin(own, own.get("__name__")).is_namespace = True
            return
        hook = next(
            class_dict(c)["__getattribute__"] for c in mro(type(value)) if "__getattribute__" in class_dict(c)
        )
        if type(hook) is types.WrapperDescriptorType or isinstance(value, threading.local):
            source = Source("{}.__dict__", outside.source, label="{0}")
        else:
            source = Source("object.__getattribute__({}, '__dict__')", outside.source, label="{0}")
        self.adopt_unchecked(own, source).is_namespace = True

    def read_key(self, mapping: Any, key: Any, only_presence: bool = False, may_vary: bool = False) -> Any:
        value = (
            mapping.get(key, MISSING)
            if type(mapping) is types.MappingProxyType
            else dict.get(mapping, key, MISSING)
        )
        outside = self._outside.get(id(mapping))
        if outside is None or outside.is_fully_known or key in outside.known:
            return value if outside is None or only_presence else outside.recall(key, value, may_vary)
        operand = self.operand(key)
        if operand is MISSING:
            self.read_all(outside)
        elif value is not MISSING and not only_presence:
            outside.known.add(key)
            value = self._adopt_member(outside, key, value, self._item(outside, key, operand), may_vary)
            if type(mapping) in _SUBSCRIPTABLE and (id(mapping), key) in self._presence:
                self.drop(self._presence[id(mapping), key])  # the lookup fails without the key
        elif (id(mapping), key) not in self._presence:
            negation = "not " if value is MISSING else ""
            test = "{} %sin {}" if type(mapping) in _SUBSCRIPTABLE else "{} %sin dict.keys({})"
            guard = self._presence[id(mapping), key] = self.check(test % negation, operand, outside.source)
            if value is MISSING and type(key) is str and type(mapping) in _SUBSCRIPTABLE:
                self._absences[outside].append(guard)
        return value

    def forget_absence(self, mapping: Any, key: str) -> None:
        """For a name that a `__getattr__` is about to fill in, once and for all."""
        if (guard := self._presence.pop((id(mapping), key), None)) is not None:
            self.drop(guard)
            self._absences[self._outside[id(mapping)]].remove(guard)

    def _item(self, mapping: Outside, key: Any, operand: Any) -> Source:
        is_name = type(key) is str
        label = "{0}" if is_name and key in MEMBER_TABLES else "{0}[{1}]"
        if mapping.is_namespace and is_plain_name(key) and key not in MEMBER_TABLES:
            label = f"{{0}}.{key}"
        step = key if type(key) in (str, int) and not (is_name and key in MEMBER_TABLES) else None
        if type(mapping.value) in _SUBSCRIPTABLE:
            return Source("{}[{}]", mapping.source, operand, label=label, key=step)
        return Source("dict.get({}, {}, {})", mapping.source, operand, MISSING, label=label, key=step)

    def read_length(self, outside: Outside) -> None:
        if outside.original is not None:
            self.read_all(outside)
        elif not outside.is_fully_known and (Source, len) not in outside.known:
            outside.known.add((Source, len))
            base = kinds.container_base(outside.value)
            size = base.__len__(outside.value)
            if type(outside.value) is not base:
                self.check("{}({}) == {}", base.__len__, outside.source, size, label="len({1}) == {2}")
            elif size:
                self.check("len({}) == {}", outside.source, size)
            else:
                self.check_empty(outside.source)

    def read_all(self, outside: Outside, may_vary: bool = False) -> None:
        """Guard all that a container held when the call began. Items that `may_vary` get substitutes."""
        if outside.is_fully_known:
            return _guard_by_value(outside.substitutes)
        outside.is_fully_known = True
        if not may_vary:
            outside.substitutes.clear()  # each is now guarded by its value
        container, source = outside.value, outside.source
        items = contents(container) if outside.original is None else outside.original
        is_mapping = hasattr(kinds.container_base(container), "items")
        if type(container) is list:
            self._adopt_items(items, source, outside if may_vary else None)
        elif type(container) in _SUBSCRIPTABLE and all(type(key) is str for key, _ in items):
            self.check(
                "tuple({}) == {}", source, tuple(key for key, _ in items), label="the keys of {0} are {1}"
            )
            for key, value in items:
                if key not in outside.substitutes:
                    self._adopt_member(outside, key, value, self._item(outside, key, key), may_vary)
        else:
            listed = Source(
                "{}({})", contents, source, label="list({1}.items())" if is_mapping else "list({1})"
            )
            self._adopt_items(items, listed)

    # ----- Identity

    def distinguish(self, value: Any) -> None:
        """The trace relies on which outside objects of this one's class are the same object."""
        outside = self._outside.get(id(value))
        if outside is not None:
            self._distinguished.add(type(value))

    def finish(self) -> list[Source]:
        """All guards, in an order in which each is safe to evaluate."""
        groups = collections.defaultdict(list)
        for outside in self._outside.values():
            if type(outside.value) in self._distinguished and type(outside.value) not in (tuple, frozenset):
                groups[type(outside.value)].append(outside.source)
        for cls, sources in groups.items():
            if len(sources) > 1 and any(type(source) is Source for source in sources):
                template = f"len(set(map(id, ({'{}, ' * len(sources)})))) == {len(sources)}"
                self.check(template, *sources, label=f"no {identifier(cls.__name__)} is reached in two ways")
        for outside, guards in self._absences.items():
            if len(guards) > 1 and (guard := _all_absent(outside, guards)) is not None:
                self.replace(guards, guard)
        return self.remaining()


def _all_absent(mapping: Outside, guards: list[Source]) -> Source | None:
    """One guard that implies all of these, each of which says that the mapping lacks a name."""
    if type(mapping.source) is Constant:  # a class's attributes, or a module's
        return lacks_all(mapping.source, guards)
    was_empty = not mapping.is_namespace and not mapping.value and mapping.original is None
    return Source("not {}", mapping.source, label="{0} is empty") if was_empty else None


def _finds_directly(cls: type, name: str, descriptor: Any) -> bool:
    """Whether `value.name` reaches the descriptor without running any Python."""
    entries = [class_dict(base) for base in mro(cls)]
    first, hook = (next((e[key] for e in entries if key in e), None) for key in (name, "__getattribute__"))
    return first is descriptor and type(hook) is types.WrapperDescriptorType
