"""Keep a loop a loop: find where to cut it, and end the trace there by suspending the call.

The rest of the call is traced as a function of its own, a piece, whose argument is the suspended call. A
piece that runs from a cut round the loop to the same cut serves every iteration. The cut lies just before
the loop's last branch on data, so a piece that has guessed that branch wrong has hardly begun.

A call is cut in the same way around a line that cannot be traced, which `breaks` chooses.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.interpreter import flow, generators, opcodes
from sferic.interpreter.bytecode import Instruction
from sferic.interpreter.frame import Frame
from sferic.interpreter.iterators import RANGE_ITERATOR, Counting, Rows
from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.suspension import (
    Place,
    Site,
    Suspended,
    Suspending,
    frames_are_whole,
    passes_result_on,
    remade_generator,
    resume,
)
from sferic.ir.control import GUARD
from sferic.ir.location import Location
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import TracedInt, concrete, is_traced
from sferic.tracing import places, resuming
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_BOUNDS = {Counting: ("count", "stop"), Rows: ("index", "count")}  # of the iterators that may be symbolic
_BACKWARD_PASSES = frozenset({"backward", "grad"})

# What one piece makes comes from outside for the next. So these may stop a piece, and not the whole call.
DUE_TO_A_CUT = frozenset(
    {
        *(Reason.C_CHANGES_OBJECT, Reason.C_METHOD, Reason.UNGUARDABLE, Reason.SPECIAL_ATTRIBUTE),
        *(Reason.ARRAY_VIEW, Reason.LARGE_ARRAY, Reason.ARRAY_CHANGED, Reason.ARRAYS_TENSOR_CHANGED),
        *(Reason.INPUT_RESHAPED, Reason.INPUT_RESHAPED_BY, Reason.TRACKED_INPUT_RESHAPED),
        *(Reason.BACKWARD_BEYOND_CALL, Reason.GRAD_BEYOND_CALL, Reason.INNER_BACKWARD_INPUT_HOOK),
        *(Reason.BRANCH_AFTER_TRACKED_WRITE, Reason.TRACKED_INPUT_CHANGED, Reason.INPUT_PLACEMENTS),
        *(Reason.SHARED_INPUTS_COPIED, Reason.WARNINGS_RECORDED, Reason.ITERATED_LIST_CHANGED),
    }
)


class Cut(NamedTuple):
    code: CodeType
    position: int  # of the instruction before which calls are suspended


class Break(NamedTuple):
    """Why a line runs as it is."""

    cause: str
    hint: str
    location: Location | None
    is_expected: bool


@dataclasses.dataclass
class Cuts:
    """What one function's traces have found out about its loops, and about lines that cannot be traced."""

    verdicts: dict[Cut, bool] = dataclasses.field(default_factory=dict)  # False where a cut was no use
    unrolled: set[CodeType] = dataclasses.field(default_factory=set)  # whose loops are not to be cut
    over_rows: set[CodeType] = dataclasses.field(default_factory=set)  # of a tensor, whose number has changed
    is_enabled: bool = True
    allows_breaks: bool = False
    allows_rolling: bool = False
    breaks: dict[Cut, Break] = dataclasses.field(default_factory=dict)
    forks: set[Location] = dataclasses.field(default_factory=set)  # whose functions are cut at each branch
    new_forks: dict[Cut, Location] = dataclasses.field(default_factory=dict)  # that the last trace has found
    _sites: dict[Any, Site] = dataclasses.field(default_factory=dict)

    def may_cut(self, code: CodeType) -> bool:
        if not self.is_enabled or generators.suspends(code):
            return False
        counts = "range" in code.co_names or code in self.over_rows
        has_loops = any(not loop.is_for or counts for loop in flow.loops(code).values())
        return (has_loops or self.has_forks(code)) and code not in self.unrolled

    def has_forks(self, code: CodeType) -> bool:
        wanted = {fork.line for fork in self.forks if fork.filename == code.co_filename}
        return bool(wanted) and any(line in wanted for _, _, line in code.co_lines())

    def positions_in(self, code: CodeType) -> list[int]:
        cuts = (*self.breaks, *(cut for cut, is_cut in self.verdicts.items() if is_cut))
        return [cut.position for cut in cuts if cut.code == code]

    def is_break(self, site: Site) -> bool:
        return bool(self.breaks) and Cut(site.places[-1].code, site.places[-1].position) in self.breaks

    def site(self, found: Sequence[Place]) -> Site:
        """The same object for the same places, since a guard compares it by identity."""
        key = tuple(
            (id(place.code), id(place.globals), id(place.builtins), place.position) for place in found
        )
        if key not in self._sites:
            self._sites.setdefault(key, Site(found))  # another thread may have been quicker
        return self._sites[key]

    def stored_site(self, fields: Sequence[tuple[Any, ...]]) -> Site:
        """The one at which a trace from disk ends. Traces that are made here will end there too."""
        last = (found := [Place(*place) for place in fields])[-1]
        if self.is_enabled and not self.may_cut(last.code):
            self.forks.add(Site(found).location)
        if not self.may_cut(last.code) or not self.verdicts.setdefault(Cut(last.code, last.position), True):
            raise LookupError("this process does not cut that loop")
        return self.site(found)


class CutsChanged(BaseException):
    """Tracing begins again."""


class Cutter:
    """Runs one traced call, as far as its end or a cut."""

    def __init__(self, m: Tracer) -> None:
        self.cuts = Cuts(is_enabled=False)
        self.cut: Cut | None = None  # at which the trace ends
        self.refused_breaks: set[Cut] = set()  # by earlier attempts at this trace
        self.is_resumed = False
        self._passed: set[Cut] = set()  # the calls that an earlier piece has begun
        self._m = m
        self._watches: dict[Frame, _Watch] = {}
        self._first: Frame | None = None  # whose next instruction is the cut that the piece begins at
        self._root: Any = None

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], args_source: Source) -> Any:
        m = self._m
        self._root = sys._getframe()
        try:
            if type(fn) is not Site:
                return m.call(fn, args, kwargs)
            frames = resuming.resumed_frames(m, fn, args[0], Source("{}[{}]", args_source, 0))
            self.is_resumed, self._first = True, frames[-1]
            self._passed = {Cut(frame.code, frame.position - 1) for frame in frames[:-1]}
            return resume(m, frames)
        except Suspending as suspending:
            frames = suspending.frames
            site = m.provenance.pin(self.cuts.site([*map(Place.of, frames)]), "site").value
            return Suspended(site, resuming.suspended_values(m, frames))
        finally:
            self._root = None

    def recipe_for_generator(self, generator: Any) -> tuple[Any, ...] | None:
        """A function and its arguments that make it again. For a loop it is better to unroll."""
        frame = generators.frame_of(generator)
        if frame is None or self.cut not in self.cuts.breaks:
            return None
        if generator.gi_running or frame.handling is not None:
            return None
        site = self._m.provenance.pin(self.cuts.site([Place.of(frame)]), "site").value
        values = resuming.suspended_values(self._m, [frame]) if frame.position else tuple(frame.variables)
        return remade_generator, site, values, frame.closure

    def refuse(self) -> bool:
        """The call cannot be suspended after all. False if it was not."""
        if self.cut in self.cuts.breaks:
            self.refused_breaks.add(self.cut)  # which may serve a call that comes another way
        elif self.cut is not None:
            self.cuts.verdicts[self.cut] = False
        return self.cut is not None

    def add_break(self, candidates: Iterable[Cut], why: Break) -> bool:
        """False if none is left to try. Tracing has got past those that are breaks already."""
        cuts = self.cuts
        cut = next((cut for cut in candidates if cut not in cuts.breaks and cut not in self._passed), None)
        if cut is None or not cuts.allows_breaks:
            return False
        cuts.breaks[cut] = why
        return True

    def breaks_in(self, code: CodeType) -> set[int]:
        return {
            cut.position for cut in self.cuts.breaks if cut.code == code and cut not in self.refused_breaks
        }

    def handlers_for(self, frame: Frame) -> Any:
        if frame not in self._watches:
            if not self.cuts.may_cut(frame.code) and not self.breaks_in(frame.code):
                return opcodes.HANDLERS
            self._watches[frame] = _Watch(self._m, frame.code)
        return self._watches[frame]

    def can_suspend(self, must: bool = False) -> bool:
        """To be called by a method of `_Watch` that its `step` has called, or as far from a call."""
        m = self._m
        frames = list(places.frames_from(m.frame))
        names = {name for frame in frames for name in frame.code.co_names}
        # A backward pass inside the call is compiled only if the whole graph is in one trace.
        has_backward = torch.is_grad_enabled() and not names.isdisjoint(_BACKWARD_PASSES)
        if self._root is None or (has_backward and not must):
            return False
        return frames_are_whole(self._root, skipped=2) and all(
            frame.handling is None and not frame.shared_locals and m.provenance.find(frame.globals)
            for frame in frames
        )

    def suspend_unless_first(self, frame: Frame, is_break: bool) -> None:
        if (is_break or frame is not self._first) and self.can_suspend(must=is_break):
            frame.position -= 1
            self.cut = Cut(frame.code, frame.position)
            raise Suspending(list(places.frames_from(frame))[::-1])
        self._first = None


class _Watch:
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
