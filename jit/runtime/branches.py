"""What one call has found out about its data, on its way through the traces that it had to leave."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sferic.ir.codes import PACK
from sferic.ir.control import DEFINITION
from sferic.ir.errors import has_plain_message
from sferic.ir.location import Location
from sferic.ir.passes.conditions import checked_condition
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime import exits
from sferic.ir.runtime.exits import CodesExit, ConditionExit, Exit, GuardExit, outcome_key
from sferic.ir.runtime.numpy_draws import kind_of_draw
from sferic.ir.sizes import hint
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.symbols import DELETE, BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

_WORK_OF_A_CALL = 5_000
_MUCH_WORK = 500_000  # several times what it costs to go from one piece to the next


class _Check(NamedTuple):
    condition: Condition
    guards_before: int  # on tensors' values
    key: int  # the same in every trace that reaches this check by the same branches


class Branch(NamedTuple):
    """One that the program itself takes on a value. An operator's assumptions about sizes are none."""

    location: Location
    turn: int  # how often the trace has branched there before
    key: int  # the same in every trace that comes here by the same branches
    follows_much_work: bool  # which starting the call again would repeat


class Branches:
    """The path through the program that one trace was made for."""

    def __init__(self, trace: Trace, outcomes: list[Any], conditions: Sequence[Condition]) -> None:
        self.outcomes, self.outcome_keys = outcomes, [outcome_key(outcome) for outcome in outcomes]
        self.guard_locations: list[Location | None] = []
        self.checks: dict[int, _Check] = {}
        self.by_exit: dict[tuple[type, int], Branch] = {}  # by its class, and its position or number
        key, work, shapes = 0, 0, set[Any]()
        turns: dict[Location, Iterator[int]] = collections.defaultdict(itertools.count)
        for bound in trace.bound_symbols:
            work += _work_of(bound)
            if bound.location is not None and (exit_ := _exit_of_program(bound, conditions, shapes)):
                self.by_exit[exit_] = Branch(
                    bound.location, next(turns[bound.location]), key, work > _MUCH_WORK
                )
            if bound.sym.fn is exits.geometry or bound.sym.fn is kind_of_draw:
                shapes.add(bound.output)
            elif bound.sym.fn is exits.guard:
                key = hash((key, outcome_key(bound.args[1])))
                self.guard_locations.append(bound.location)
            elif bound.sym.fn is DEFINITION.fn:
                key = hash((key, bound.args[0].fill(lambda variable: variable.hint)))
            elif (number := checked_condition(bound)) is not None:
                key = hash((key, conditions[number].spelling.fill(lambda variable: variable.hint)))
                self.checks[number] = _Check(conditions[number], len(self.guard_locations), key)
        self.packing_key = _packing_key(trace)
        self.keys = frozenset([self.packing_key, *(check.key for check in self.checks.values())])

    @property
    def of_program(self) -> Iterable[Branch]:
        return self.by_exit.values()

    def __bool__(self) -> bool:
        return bool(self.outcomes or self.checks)


def _exit_of_program(bound: BoundSymbol, conditions: Sequence[Condition], shapes: set[Any]) -> Any:
    if bound.sym.fn is exits.guard:
        return None if bound.args[0] in shapes else (GuardExit, bound.args[2])
    is_programs = bound.sym.fn is exits.branch and conditions[bound.args[1]].is_programs_own
    return (ConditionExit, bound.args[1]) if is_programs else None


def _work_of(bound: BoundSymbol) -> int:
    """In elements that are read or made."""
    tensors = (
        [] if bound.is_view or bound.sym is DELETE else leaves((bound.operands, bound.results), TensorProxy)
    )
    return sum(hint(tensor.numel()) for tensor in tensors) + _WORK_OF_A_CALL * bool(tensors)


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
    branch: Branch | None = None  # if that was one of the program's
    branch_count: int = 0  # of that trace
    failed_assertion: str | None = None
    _failed: set[int] = dataclasses.field(default_factory=set)

    def rules_out(self, branches: Branches) -> bool:
        """A trace that suspends the call may end before the last of the branches that are known."""
        differs = any(outcome_key(mine) != its for mine, its in zip(self.outcomes, branches.outcome_keys))
        return differs or not self._failed.isdisjoint(branches.keys)

    def leave(self, branches: Branches, exit_: Exit) -> bool:
        """False if this has taught nothing, so that another trace would end in the same way."""
        number = exit_.position if isinstance(exit_, GuardExit) else getattr(exit_, "number", -1)
        self.branch, self.branch_count = branches.by_exit.get((type(exit_), number)), len(branches.by_exit)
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
