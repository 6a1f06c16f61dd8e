"""Spell what a call does to the lists, dicts and objects among its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.exporting import holders
from sferic.exporting.folder import ExportError
from sferic.ir.names import Names
from sferic.ir.sizes import Symbolic, SymbolicShape

_MISSING = object()


class Updates:
    """Made before the call's writes, and asked for its `lines` after them.

    `passed` has the place of each holder that those, or the result, need. Its values are their variables.
    """

    def __init__(self, named: dict[str, Any]) -> None:
        self.passed: dict[str, str] = {}
        self._given: dict[int, tuple[str, Any, dict[Any, Any]]] = {}  # a holder's place, it, and its contents
        for place, value in holders.places(named).items():
            if holders.kind_of(value) in holders.MUTABLE:
                self._given.setdefault(id(value), (place, value, holders.contents(value)))
        self._made: dict[int, str] = {}
        self._lines: list[str] = []
        self._names = Names()

    def variable(self, value: Any) -> str | None:
        """For a holder that the call was given, or that it has put in one."""
        if id(value) not in self._given:
            return self._made.get(id(value))
        place = self._given[id(value)][0]
        if place not in self.passed:
            self.passed[place] = self._new_variable(place)
        return self.passed[place]

    def changed(self) -> list[tuple[str, Any, dict[Any, Any]]]:
        return [each for each in self._given.values() if _differ(each[2], holders.contents(each[1]))]

    def lines(self, leaf: Callable[[Any, str], str]) -> list[str]:
        """`leaf` spells a tensor or a constant, given its place for errors."""
        for place, holder, before in self.changed():
            self._update(place, holder, before, leaf)
        return self._lines

    def _new_variable(self, place: str) -> str:
        return "_" + self._names.like(f"at_{place}")  # no variable of a trace begins with an underscore

    def _update(self, place: str, holder: Any, before: dict[Any, Any], leaf: Any) -> None:
        variable, now = self.variable(holder), holders.contents(holder)

        def spell(key: Any) -> str:
            return self._spell(now[key], holders.place_in(holder, place, key), leaf)

        if type(holder) is list:
            self._lines.append(f"{variable}[:] = [{', '.join(map(spell, now))}]")
            return
        if holders.kind_of(holder) == "other":
            raise ExportError(f"the call gives {place} a key that is no number or string")
        table = variable if type(holder) is dict else f"{variable}.__dict__"
        slots = holders.slots_of(type(holder))
        # Keys keep the order in which they were set, so one that has moved is removed first.
        count = next((i for i, (old, new) in enumerate(zip(before, now)) if old != new), len(now))
        kept = dict(list(before.items())[:count])
        for key in (key for key in before if key not in kept):
            spelled = leaf(key, place)
            line = f"object.__delattr__({variable}, {spelled})" if key in slots else f"del {table}[{spelled}]"
            self._lines.append(line)
        for key in (key for key in now if kept.get(key, _MISSING) is not now[key]):
            spelled, value = leaf(key, place), spell(key)
            line = f"object.__setattr__({variable}, {spelled}, {value})"
            self._lines.append(line if key in slots else f"{table}[{spelled}] = {value}")

    def _spell(self, value: Any, place: str, leaf: Any) -> str:
        """It stays in the caller's hands, so it may lose nothing, as a result may."""
        kind = holders.kind_of(value)
        if known := self.variable(value):
            return known
        if kind in ("tensor", "constant") or type(value) in (Symbolic, SymbolicShape):
            return leaf(value, place)
        if kind == "code":
            return f"code({holders.code_name(value)!r})"
        if kind == "tuple":
            items = "".join(f"{self._spell(x, f'{place}[{i}]', leaf)}, " for i, x in enumerate(value))
            fields = getattr(value, "_fields", None)
            return f"named_tuple({type(value).__name__!r}, {fields!r})({items})" if fields else f"({items})"
        if kind == "other":
            raise ExportError(f"the call puts a {type(value).__name__} at {place}, and an export cannot")
        self._made[id(value)] = variable = self._new_variable(place)
        blank = f"instance({holders.class_name(value)!r})" if kind == "object" else repr(type(value)())
        self._lines.append(f"{variable} = {blank}")  # filled afterwards, since it may contain itself
        self._update(place, value, {}, leaf)
        return variable


def _differ(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return list(before) != list(now) or any(now[key] is not item for key, item in before.items())
