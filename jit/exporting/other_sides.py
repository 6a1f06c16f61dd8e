"""The branches on data that a trace takes, and how to have a trace take the other side of one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sferic.checking.walking import as_function
from sferic.exporting.calls import Forced
from sferic.ir.location import Location
from sferic.ir.runtime import exits
from sferic.ir.sizes import Spelling
from sferic.ir.trace import Trace

_LITERAL = re.compile(r"\d+\.?\d*(?:e[-+]?\d+)?")


class Decision(NamedTuple):
    """`condition` is on numbers that the trace has read. Without it, a value was read and is `outcome`."""

    location: Location | None
    outcome: Any
    condition: Spelling | None = None

    @property
    def key(self) -> str:
        if self.condition is None:
            return exits.outcome_key(self.outcome)
        return self.condition.fill(lambda variable: variable.hint)

    @property
    def is_an_operators(self) -> bool:
        return self.condition is not None and self.location is not None and self.location.operator is not None

    def __str__(self) -> str:
        where = self.location and f" at {os.path.basename(self.location.filename)}:{self.location.line}"
        if self.condition is None:
            return f"the value read from a tensor{where or ''} is {self.key:.60}"
        return f"`{self.key}` holds{where or ''}, for a number that comes from a tensor"


def decisions_of(trace: Trace) -> list[Decision]:
    """Assertions are none, since the program raises where one fails."""
    return [
        Decision(line.location, line.args[1])
        if line.sym.fn is exits.guard
        else Decision(line.location, True, line.args[0])
        for line in trace.bound_symbols
        if line.sym.fn in (exits.guard, exits.branch)
    ]


def parting(first: Sequence[Decision], second: Sequence[Decision]) -> int | None:
    """The position of the first branch at which two traces take different sides."""
    for position, (mine, its) in enumerate(zip(first, second)):
        if mine.location != its.location:
            break
        if mine.key != its.key:
            return position
    return None


def other_side(taken: Sequence[Decision], position: int, values: dict[str, Any]) -> Forced | None:
    """`values` has those of the trace's variables. None for a value that is more than a yes or a no."""
    *before, last = taken[: position + 1]
    outcomes = [decision.outcome for decision in before if decision.condition is None]
    conditions = [decision.condition for decision in before if decision.condition is not None]
    numbers = {v.hint: values[v.hint] for each in conditions for v in each.variables if v.is_from_data}
    if last.condition is None:
        return Forced((*outcomes, not last.outcome), numbers) if type(last.outcome) is bool else None
    changes = _changes_that_break([last.condition], conditions, values)
    return next((Forced(tuple(outcomes), numbers | change) for change in changes), None)


def has_third_side(taken: Sequence[Decision], position: int, other: Decision, values: dict[str, Any]) -> bool:
    """As a loop over a number has. Two traces then do not cover the branch."""
    if (mine := taken[position].condition) is None or other.condition is None:
        return type(other.outcome) is not bool
    before = [decision.condition for decision in taken[:position] if decision.condition is not None]
    return any(_changes_that_break([mine, other.condition], before, values))


def _changes_that_break(
    broken: list[Spelling], kept: list[Spelling], values: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Each gives one variable a value beside one of the numbers that the conditions compare."""
    compared = [float(text) for each in broken for text in _LITERAL.findall(each.template)]
    compared += [values[variable.hint] for variable in broken[0].variables]
    near = [sign * number + step for number in compared for sign in (1, -1) for step in (0, 1, -1, 2, -2)]
    for name in (variable.hint for variable in broken[0].variables if variable.is_from_data):
        for number in (*near, *(number / 2 for number in near), 0):
            with contextlib.suppress(ArithmeticError, ValueError, KeyError):
                changed = values | {name: type(values[name])(number)}
                if not any(_holds(c, changed) for c in broken) and all(_holds(c, changed) for c in kept):
                    yield {name: changed[name]}


def _holds(condition: Spelling, values: dict[str, Any]) -> bool:
    function = as_function(condition.template, len(condition.variables))
    return function(*(values[variable.hint] for variable in condition.variables))
