"""Spell guards as a table for another process, which finds the objects that they pin as it goes along.

The first guard that pins an object, such as `type(x) is Block`, says where the other process has its own.
That one must have the same fingerprint, and later guards then test it as they tested the original.
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.checking.walking import as_function
from sferic.interpreter.native import class_dict, describe
from sferic.interpreter.suspension import Site
from sferic.ir.printer import Constant
from sferic.ir.private import torch_private
from sferic.ir.runtime.overlap import LieApart
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.storing import identities
from sferic.storing.identities import class_behind, fingerprint, kind_of, route_to, unfindable
from sferic.tracing import kinds
from sferic.tracing.guard_list import KEY_ADDRESS
from sferic.tracing.prologue import Guards
from sferic.tracing.sources import Source

_CHECK = -1  # in place of the slot for a row's result
_LITERALS = {*kinds.VALUES, bool, type(None), type(...), type(NotImplemented)}
_LITERALS |= {LieApart, torch.dtype, torch.layout, torch.memory_format, torch.qscheme}


class Findings(NamedTuple):
    values: list[Any]  # by slot
    loaded: tuple[Any, ...]  # what the prologue would have returned


@dataclasses.dataclass
class Table:
    """A row has a template's number, the slot for its result, and the slots of its operands."""

    reads_subclasses: bool
    slots: list[Any]  # the prologue's parameters and the `Cuts` come first. Only constants are filled in.
    templates: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)
    rows: list[tuple[int, int, tuple[int, ...]]] = dataclasses.field(default_factory=list)
    results: list[int] = dataclasses.field(default_factory=list)

    def walk(self, *call: Any) -> Findings | int:
        """The number of the row that fails, if one does."""
        functions = [as_function(*template) for template in self.templates]
        values = [*call, *self.slots[len(call) :]]
        get, number = values.__getitem__, 0
        with torch_private.no_subclass_function() if self.reads_subclasses else contextlib.nullcontext():
            try:
                for number, (template, target, operands) in enumerate(self.rows):
                    result = functions[template](*map(get, operands))
                    if target != _CHECK:
                        values[target] = result
                    elif not result:
                        return number
            except Exception as error:  # something that it looks for is gone
                pass_on_if_from_signal(error)
                return number
        return Findings(values, tuple(map(get, self.results)))


class Survey:
    """Builds the table. `needs` has, for each row, the guard that it serves or words for it."""

    def __init__(self, guards: Guards) -> None:
        self.table = Table(guards.reads_subclasses, [None] * (len(guards.parameters) + 1))
        self._cuts = len(guards.parameters)
        self.needs: list[Source | str] = []
        self.addresses: set[int] = set()  # which the other process replaces in the guards, and nowhere else
        self.sites: list[Site] = []  # at which the trace ends
        self._need: Source | str = ""
        self._sources = {source: slot for slot, source in enumerate(guards.parameters)}
        self._constants: dict[int, int] = {}
        self._objects: dict[int, tuple[int, Any]] = {}  # by id: the slot, and the object to keep the id valid
        self._classes: dict[int, int] = {}  # the slots of classes, by `class_behind`
        self._own = identities.own_objects()
        for self._need in guards.conditions:
            self._bind(self._need)
            self._add(self._need.template, _CHECK, [*map(self.slot, self._need.operands)])
        self._need = "its inputs and all that it calls are there"
        self.table.results = [*map(self.slot, guards.results)]

    def knows(self, value: Any) -> bool:
        return id(value) in self._objects or id(value) in self._own

    def finish(self) -> Table:
        """The trace may have asked which of its objects are the same."""
        self._need = "the objects that were distinct still are"
        slots = [slot for slot, value in self._objects.values() if type(value) is not types.MappingProxyType]
        self._add("{}({})", _CHECK, [self._constant(_are_distinct), self._tuple(slots)])
        return self.table

    def slot(self, operand: Any) -> int:
        """Where the other process will have its counterpart of a guard's operand, or of any such object."""
        if type(operand) is Source:
            if operand not in self._sources:
                self._sources[operand] = self._compute(operand.template, *map(self.slot, operand.operands))
            return self._sources[operand]
        value = operand.value if type(operand) is Constant else operand
        if id(value) in self._objects:
            return self._objects[id(value)][0]
        if is_literal(value) or (type(operand) is list and all(map(is_literal, operand))):  # as a query gives
            return self._constant(value)
        if type(value) is tuple:
            return self._tuple([*map(self.slot, value)])
        self._identify(value, slot := self._find(value))
        return slot

    def call(self, function: Any, *arguments: Any) -> int:
        """The slot of what one of Sferic's functions gives for these constants."""
        holes = ", ".join(["{}"] * len(arguments))
        return self._compute(f"{{}}({holes})", *map(self._constant, (function, *arguments)))

    # ----- Rows

    def _add(self, template: str, target: int, operands: Sequence[int]) -> None:
        number = self.table.templates.setdefault((template, len(operands)), len(self.table.templates))
        self.table.rows.append((number, target, tuple(operands)))
        self.needs.append(self._need)

    def _new_slot(self, content: Any = None) -> int:
        self.table.slots.append(content)
        return len(self.table.slots) - 1

    def _compute(self, template: str, *operands: int) -> int:
        self._add(template, slot := self._new_slot(), operands)
        return slot

    def _tuple(self, slots: list[int]) -> int:
        return self._compute(f"({'{}, ' * len(slots)})", *slots)

    def _constant(self, value: Any) -> int:
        if id(value) not in self._constants:
            self._constants[id(value)] = self._new_slot(value)
        return self._constants[id(value)]

    # ----- Objects

    def _bind(self, guard: Source) -> None:
        if guard.template == KEY_ADDRESS:
            subject, address = guard.operands
            self.addresses.add(address.value)
            return self._identify(address.value, self._compute("id({})", self.slot(subject)))
        pins_class = guard.template.startswith("type({}) is {}")
        if not pins_class and guard.template not in ("{} is {}", "{}.__globals__ is {}"):
            return
        subject, pinned = guard.operands[:2]
        value = pinned.value if type(pinned) is Constant else pinned
        if type(subject) is Source and not self.knows(value) and kind_of(value) is not None:
            self._identify(value, self._compute(guard.template.partition(" is ")[0], self.slot(subject)))

    def _find(self, value: Any) -> int:
        if type(value) is Site:
            self.sites.append(value)
            return self._compute("{}.stored_site({})", self._cuts, self.slot(tuple(map(tuple, value.places))))
        if type(value) is types.CodeType and (place := self._place_among_constants(value)) is not None:
            return self._compute("{}.co_consts[{}]", self.slot(place[0]), self._constant(place[1]))
        if type(value) is types.MappingProxyType and class_behind(value) in self._classes:
            return self._compute("{}({})", self._constant(_attributes), self._classes[class_behind(value)])
        if (owner := getattr(value, "__objclass__", None)) and class_dict(owner).get(value.__name__) is value:
            names = self._compute("{}({})", self._constant(_attributes), self.slot(owner))
            return self._compute("{}[{}]", names, self._constant(value.__name__))
        if (route := self._own.get(id(value)) or (kind_of(value) and route_to(value))) is None:
            raise unfindable(value)
        return self.call(identities.follow, *route)

    def _place_among_constants(self, code: types.CodeType) -> tuple[types.CodeType, int] | None:
        """For a function that the call has defined: the code that did, and an index."""
        outers = [value for _, value in self._objects.values() if type(value) is types.CodeType]
        for outer in outers:
            for index, constant in enumerate(outer.co_consts):
                if constant is code:
                    return outer, index
                if type(constant) is types.CodeType:
                    outers.append(constant)
        return None

    def _identify(self, value: Any, slot: int) -> None:
        if id(value) in self._objects:
            self._add("{} is {}", _CHECK, [slot, self._objects[id(value)][0]])
            return
        self._objects[id(value)] = slot, value
        if (kind := kind_of(value)) is None:
            return
        outer, self._need = self._need, f"{_name(value)} is unchanged"
        expected = self._constant(fingerprint(value))
        self._add("{}({}) == {}", _CHECK, [self._constant(fingerprint), slot, expected])
        if issubclass(type(value), type):
            self._classes[class_behind(class_dict(value))] = slot
        for template, part in [("type({})", type(value)), *kind.parts(value)]:
            if id(part) in self._objects:
                self._add(f"{template} is {{}}", _CHECK, [slot, self._objects[id(part)][0]])
            elif kind_of(part) is not None:
                self._identify(part, self._compute(template, slot))
        self._need = outer


def is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return type(value) in _LITERALS or kinds.is_numpy_scalar(value) or kinds.is_numpy_dtype(type(value))


def _name(value: Any) -> str:
    if type(value) is types.CodeType:
        return f"the code of {value.co_qualname}"
    if type(value) is Site:
        return f"the code at {value.location}"
    if type(value) is dict:
        return f"the module {value.get('__name__')}"
    return f"the module {value.__name__}" if isinstance(value, types.ModuleType) else describe(value)


def _attributes(cls: type) -> Any:
    return class_dict(cls)


def _are_distinct(objects: tuple[Any, ...]) -> bool:
    return len(set(map(id, objects))) == len(objects)
