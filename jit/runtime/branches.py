"""What one call has found out about its data, on its way through the traces that it had to leave."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from sferic.ir.codes import PACK
from sferic.ir.control import DEFINITION
from sferic.ir.errors import has_plain_message
from sferic.ir.location import Location
from sferic.ir.passes.conditions import checked_condition
from sferic.ir.runtime import exits
from sferic.ir.runtime.exits import CodesExit, ConditionExit, Exit, GuardExit, outcome_key
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.trace import Trace


class _Check(NamedTuple):
    condition: Condition
    guards_before: int  # on tensors' values
    key: int  # the same in every trace that reaches this check by the same branches


class Branches:
    """The path through the program that one trace was made for."""

    def __init__(self, trace: Trace, outcomes: list[Any], conditions: Sequence[Condition]) -> None:
        self.outcomes, self.outcome_keys = outcomes, [outcome_key(outcome) for outcome in outcomes]
        self.guard_locations: list[Location | None] = []
        self.checks: dict[int, _Check] = {}
        key = 0
        for bound in trace.bound_symbols:
            if bound.sym.fn is exits.guard:
                key = hash((key, outcome_key(bound.args[1])))
                self.guard_locations.append(bound.location)
            elif bound.sym.fn is DEFINITION.fn:
                key = hash((key, bound.args[0].fill(lambda variable: variable.hint)))
            elif (number := checked_condition(bound)) is not None:
                key = hash((key, conditions[number].spelling.fill(lambda variable: variable.hint)))
                self.checks[number] = _Check(conditions[number], len(self.guard_locations), key)
        self.packing_key = _packing_key(trace)
        self.keys = frozenset([self.packing_key, *(check.key for check in self.checks.values())])

    def __bool__(self) -> bool:
        return bool(self.outcomes or self.checks)


def _packing_key(trace: Trace) -> int:
    """The same in every trace that assumes the same of its frozen codes."""
    position = {arg: i for i, arg in enumerate(trace.args)}
    packings = (op for op in trace.preparation.bound_symbols if op.sym is PACK) if trace.preparation else ()
    return hash((-1, *(position.get(arg, arg) for op in packings for arg in op.args)))


@dataclasses.dataclass
class Path:
    outcomes: list[Any] = dataclasses.field(default_factory=list)  # of the first guards on tensors' values
    # Numbers as generated kernels gave them. A new trace starts from these, since torch may round otherwise.
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)
    reason: str | None = None  # why the last trace was left
    location: Location | None = None  # and where
    failed_assertion: str | None = None
    _failed: set[int] = dataclasses.field(default_factory=set)

    def rules_out(self, branches: Branches) -> bool:
        """A trace that suspends the call may end before the last of the branches that are known."""
        differs = any(outcome_key(mine) != its for mine, its in zip(self.outcomes, branches.outcome_keys))
        return differs or not self._failed.isdisjoint(branches.keys)

    def leave(self, branches: Branches, exit_: Exit) -> bool:
        """False if this has taught nothing, so that another trace would end in the same way."""
        if isinstance(exit_, GuardExit):
            self.outcomes = [*branches.outcomes[: exit_.position], exit_.value]
            self.location = branches.guard_locations[exit_.position]
            self.reason = f"a tensor's value read at {self.location} was {exit_.value!r:.60}"
            return True
        if isinstance(exit_, CodesExit):
            self.reason, self.location = "frozen codes no longer fit in four bits, or have zero points", None
            return self._note_failure(branches.packing_key)
        assert isinstance(exit_, ConditionExit)
        condition, guards_before, key = branches.checks[exit_.number]
        pairs = list(zip(condition.variables, exit_.values))
        values = ", ".join(f"{variable.name} = {value!r}" for variable, value in pairs)
        self.reason = f"`{condition}`, which {condition.location} assumed, does not hold for {values}"
        self.location = condition.location
        if condition.is_assertion:
            self.failed_assertion = (
                f"The runtime assertion `{condition}` failed for {values} at {condition.location}."
            )
        self.outcomes = branches.outcomes[:guards_before]
        self.numbers |= {variable.hint: value for variable, value in pairs if variable.is_from_data}  # type: ignore[misc]
        return self._note_failure(key)

    def _note_failure(self, key: int) -> bool:
        is_new = key not in self._failed
        self._failed.add(key)
        return is_new

    def annotate(self, error: Exception) -> None:
        """Eager has raised its own error where an assertion failed. Say which one that was."""
        if self.failed_assertion is None:
            return
        if has_plain_message(error):
            error.args = (f"{error}\n{self.failed_assertion}",)
        else:
            error.add_note(self.failed_assertion)
