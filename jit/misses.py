"""Notice that a function keeps missing for one reason, so that compiling for it stops early."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

from sferic.entry import Miss
from sferic.interpreter.suspension import Site
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.runtime.branches import Path
from sferic.tracing import kinds

_MOST_REMEMBERED = 1024  # values, for each reason
_FAILURES_THAT_SUFFICE = 2


@dataclasses.dataclass
class Streak:
    """The misses on one guard."""

    last: Miss
    calls: set[int] = dataclasses.field(default_factory=set)  # by number, since one may miss in each layer
    values: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    is_untraceable: bool = False


class Misses:
    """Once one guard has cost `limit` traces, a value has to come that often to get another."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._streaks: dict[Site | None, dict[Hashable, Streak]] = collections.defaultdict(dict)
        self._failures: collections.Counter[Hashable] = collections.Counter()

    def note(self, site: Site | None, miss: Miss, call_number: int, failure: Hashable | None) -> None:
        """A call has been traced. `failure` is why that gave no trace, if it gave none."""
        self._failures[failure] += failure is not None
        if (key := _key(miss)) is not None:
            streak = self._streaks[site].setdefault(key, Streak(miss))
            streak.last, streak.is_untraceable = miss, self._failures[failure] >= _FAILURES_THAT_SUFFICE
            streak.calls.add(call_number)

    def not_worth_tracing(self, site: Site | None, call: tuple[Any, Any, Any], path: Path) -> Streak | None:
        """The streak that the call goes on with. This evaluates one guard for each, and no whole prologue."""
        for streak in self._streaks[site].values():
            if 1 + len(streak.calls) < self.limit and not streak.is_untraceable:
                continue
            if (value := _offending_value(streak.last, call, path)) is not None:
                if len(streak.values) > _MOST_REMEMBERED:
                    streak.values.clear()
                streak.values[value] += 1
                if streak.values[value] < self.limit:
                    return streak
        return None


def _key(miss: Miss) -> Hashable | None:
    return miss.location if miss.failed is None else str(miss.failed.subject)


def _offending_value(miss: Miss, call: tuple[Any, Any, Any], path: Path) -> Hashable | None:
    """What the call has in the place that made an earlier one miss. None if it is not concerned."""
    if miss.failed is None:
        return path.reason if path.location == miss.location else None
    try:
        value = miss.failed.subject_for(*call)
    except Exception as error:  # the call has no such thing
        pass_on_if_from_signal(error)
        return None
    return _fingerprint(value)


def _fingerprint(value: Any) -> Hashable:
    """It keeps nothing alive, and runs no code of the user's."""
    if type(value) in (tuple, list):
        return tuple(map(_fingerprint, value))
    if kinds.is_value(value):
        return hash(repr(value))
    # Addresses are used again. An object has one plain weak reference at a time, which tells them apart.
    reference = weakref.ref(value) if type(value).__weakrefoffset__ else object()
    return _ByIdentity(reference)


@dataclasses.dataclass(eq=False)
class _ByIdentity:
    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _ByIdentity and self.value is other.value
