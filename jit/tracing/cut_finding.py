"""Watch a frame run, to find where its loops and its branches are to be cut.

A piece that runs from a cut round the loop to the same cut serves every iteration. The cut lies just before
the loop's last branch on data, so a piece that has guessed that branch wrong has hardly begun.
"""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING, Any

from sferic.interpreter import flow, opcodes
from sferic.interpreter.bytecode import Instruction
from sferic.interpreter.frame import Frame
from sferic.interpreter.iterators import RANGE_ITERATOR, Counting, Rows
from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.suspension import (
    passes_result_on,
)
from sferic.ir.control import GUARD
from sferic.ir.location import Location
from sferic.ir.symbolic.traced import TracedInt, concrete, is_traced
from sferic.tracing.cuts import Cut, CutsChanged

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_BOUNDS = {Counting: ("count", "stop"), Rows: ("index", "count")}  # of the iterators that may be symbolic


class Watch:
    """Takes the place of the table of opcodes for a frame with loops, and sees each instruction run."""

    def __init__(self, m: Tracer, code: CodeType) -> None:
        self._m, self._code, self._loops = m, code, flow.loops(code) if m.cutter.cuts.may_cut(code) else {}
        self._breaks = m.cutter.breaks_in(code)
        self._verdicts = m.cutter.cuts.verdicts
        self._has_forks = m.cutter.cuts.has_forks(code) and m.cutter.cuts.may_cut(code)
        self._cuts = {cut.position for cut, is_cut in self._verdicts.items() if is_cut and cut.code == code}
        self._branches: list[int] = []  # the positions that have branched on data, in the order of time
        self._comparisons: list[int] = []  # and those that have compared a symbolic number
        self._operations: dict[int, int] = {}  # how many the trace had when each position last ran
        self._repeated: set[int] = set()  # the heads of the loops that have gone round

    def __getitem__(self, name: str) -> Any:
        return self.step

    @passes_result_on
    def step(self, f: Frame, i: Instruction) -> Any:
        position, recorder = f.position - 1, self._m.recorder
        if position in self._cuts or position in self._breaks:
            self._m.cutter.suspend_unless_first(f, position in self._breaks)
        if i.name.startswith("COMPARE") and any(map(is_traced, f.stack[-2:])):
            self._comparisons.append(position)
        self._operations[position] = len(recorder.bound_symbols)
        outcomes, conditions = len(recorder.outcomes), len(self._conditions())
        outcome = opcodes.HANDLERS[i.name](f, i)
        on_data = any(c.depends_on_data and c.defines is None for c in self._conditions()[conditions:])
        if on_data or len(recorder.outcomes) > outcomes:
            self._branches.append(position)
            if self._has_forks:
                self._fork(Cut(self._code, position), Location(self._code.co_filename, i.line), conditions)
        elif len(self._conditions()) > conditions and ("JUMP" in i.name or i.name == "TO_BOOL"):
            self._comparisons.append(position)  # of a counter, which is a tensor
        if (loop := self._loops.get(position)) is not None and f.position == loop.head:
            self._go_round(f, loop)
        return outcome

    def _fork(self, cut: Cut, location: Location, known_conditions: int) -> None:
        """The instruction has branched, or has called something that did."""
        m, lines = self._m, self._m.recorder.bound_symbols
        places = [c.location for c in self._conditions()[known_conditions:] if c.is_programs_own]
        places += [line.location for line in lines[-1:] if line.sym is GUARD]
        if location in places and cut not in self._verdicts and m.cutter.can_suspend():
            self._verdicts[cut] = True
            m.cutter.cuts.new_forks[cut] = location
            raise CutsChanged

    def _conditions(self) -> Any:
        numbers = self._m.recorder.numbers
        return numbers.solver.conditions if numbers.keys else ()

    def _go_round(self, f: Frame, loop: flow.Loop) -> None:
        m, is_first = self._m, loop.head not in self._repeated
        self._repeated.add(loop.head)
        if m.roller.watches(f, loop):
            return
        if is_first and any(map(loop.holds, self._cuts)):
            return  # the piece is on its way to that cut
        wanted = (Cut(self._code, position) for position in self._where_to_cut(f, loop))
        cut = next((cut for cut in wanted if cut not in self._verdicts), None)
        if cut is not None and m.cutter.can_suspend():
            self._verdicts[cut] = True
            raise CutsChanged
        for name in _BOUNDS.get(type(f.stack[-1]), ()) if loop.is_for else ():
            concrete(m.attribute(f.stack[-1], name))  # or each iteration would add a guard

    def _where_to_cut(self, f: Frame, loop: flow.Loop) -> list[int]:
        """The best place first. None for a loop that runs equally often in all calls that pass the guards."""
        kind = type(f.stack[-1]) if loop.is_for else None
        may_end_on_data = not loop.is_for or (kind in (RANGE_ITERATOR, Counting) and loop.leaves_early)
        if may_end_on_data and (branches := list(filter(loop.holds, self._branches))):
            return [branches[-1], loop.head]
        is_symbolic = kind in _BOUNDS or (not loop.is_for and any(map(loop.holds, self._comparisons)))
        has_work = len(self._m.recorder.bound_symbols) > self._operations.get(loop.head, -1)
        return [loop.head] if is_symbolic and has_work else []


@lookaside(range, arity=range(1, 4))
@passes_result_on
def _count(m: Tracer, *args: Any) -> Any:
    """A real range would fix its bounds."""
    is_symbolic = TracedInt in map(type, args[:2]) and all(type(arg) in (int, TracedInt) for arg in args)
    if not is_symbolic or not _begins_a_loop(m) or (step := concrete(args[2]) if args[2:] else 1) == 0:
        return DECLINED
    return Counting(args[0], args[1], step) if args[1:] else Counting(0, args[0], step)


def _begins_a_loop(m: Tracer) -> bool:
    frame, cuts = m.frame, m.cutter.cuts
    if frame is None or (loop := loop_over_result(frame)) is None:
        return False
    if m.roller.expects(loop):
        return True
    is_wanted = cuts.verdicts.get(Cut(frame.code, flow.for_loop(*loop).head), True)
    return loop.code is frame.code and cuts.may_cut(frame.code) and is_wanted and m.cutter.can_suspend()


def cuts_rows(m: Tracer, code: CodeType, count: int) -> bool:
    """Whether to try to cut a loop over a tensor's rows. It is faster unrolled until their number changes."""
    cuts = m.cutter.cuts
    if not (cuts.is_enabled and m.has_changed(("rows", m.location()), count)):
        return False
    if code not in cuts.over_rows:
        cuts.over_rows.add(code)
        raise CutsChanged
    return True


def loop_over_result(frame: Frame) -> Cut | None:
    found = flow.loop_over_result(frame.code, frame.position, frame.stack)
    return None if found is None else Cut(*found)
