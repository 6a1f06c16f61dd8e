"""End a trace at a cut by suspending the call, and begin the next one there.

The rest of the call is traced as a function of its own, a piece, whose argument is the suspended call.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import generators, opcodes
from sferic.interpreter.frame import Frame
from sferic.interpreter.suspension import (
    Place,
    Site,
    Suspended,
    Suspending,
    frames_are_whole,
    remade_generator,
    resume,
)
from sferic.tracing import places, resuming
from sferic.tracing.cut_finding import Watch
from sferic.tracing.cuts import Break, Cut, Cuts
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_BACKWARD_PASSES = frozenset({"backward", "grad"})


class Cutter:
    """Runs one traced call, as far as its end or a cut."""

    def __init__(self, m: Tracer) -> None:
        self.cuts = Cuts(is_enabled=False)
        self.cut: Cut | None = None  # at which the trace ends
        self.refused_breaks: set[Cut] = set()  # by earlier attempts at this trace
        self.is_resumed = False
        self._passed: set[Cut] = set()  # the calls that an earlier piece has begun
        self._m = m
        self._watches: dict[Frame, Watch] = {}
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
            self._watches[frame] = Watch(self._m, frame.code)
        return self._watches[frame]

    def can_suspend(self, must: bool = False) -> bool:
        """To be called by a method of `Watch` that its `step` has called, or as far from a call."""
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
