"""Finish a call that a trace has suspended, by running one piece after another."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sferic.entry import Entry
from sferic.interpreter.suspension import Site, Suspended
from sferic.ir.runtime import spare_room
from sferic.ir.runtime.operator_log import Log, run_eagerly
from sferic.runtime.branches import Path
from sferic.tracing.cuts import Cuts

_MOST_MISSES_IN_A_ROW = 16
_LEAST_BRANCHES = 3  # two have four combinations, which take fewer traces whole than in pieces


class Pieces:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self._runs: dict[Entry, int] = {}  # in the last call that was suspended
        self._call_count = 0

    def call_number(self, site: Site | None) -> int:
        """The same for all pieces of one call."""
        self._call_count += site is None
        return self._call_count

    def consider_forking(self, path: Path, entries: Iterable[Entry]) -> None:
        """A call has left a trace, and needs a new one. That is cut at its branches, if that saves work."""
        if (branch := path.branch) is None or not self.cuts.is_enabled:
            return
        others = (other for entry in entries for other in entry.branches.of_program)
        multiplies = any(other[:2] == branch[:2] and other.key != branch.key for other in others)
        if branch.follows_much_work or (multiplies and path.branch_count >= _LEAST_BRANCHES):
            self.cuts.forks.add(branch.location)

    def without_superseded(self, entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        """Traces from before a fork was cut would still start the call again there."""
        found, self.cuts.new_forks = self.cuts.new_forks, {}
        fresh = {location for cut, location in found.items() if self.cuts.verdicts[cut]}
        return tuple(e for e in entries if fresh.isdisjoint(b.location for b in e.branches.of_program))

    def runs_up_to(self, last: Entry) -> dict[Entry, int]:
        """How often each trace ran in the last call, given the one that ran last."""
        runs = {entry: count for entry, count in self._runs.copy().items() if entry is not None}
        return runs if last in runs else {last: 1}

    @spare_room.settling()
    def finish(self, function: Any, suspended: Suspended, log: Log, is_hit: bool) -> Any:
        """`function` is the jitted one. It caches a piece like any trace, and falls back in the same way."""
        call: Callable[..., Any] = function.call
        self._runs = runs = {function.last: 1}
        counts, misses, before = function.stats, 0, function.stats.compiles
        self._call_count += 1
        try:
            while True:
                compiles, site = counts.compiles, suspended.site
                if self.cuts.is_break(site):
                    spare_room.settle()
                    result = run_eagerly(log, site.run_line, suspended, self.cuts.site)
                else:
                    result = call(site, (suspended,), {}, log)
                    if suspended.values is None:  # it has been finished without a trace
                        return result
                    runs[function.last] = runs.get(function.last, 0) + 1
                if type(result) is not Suspended:
                    counts.hits += is_hit and counts.compiles == before
                    return result
                misses = misses + 1 if counts.compiles > compiles and result.site is site else 0
                suspended.take_values()  # a caller may still hold the object
                suspended = result
                if misses == _MOST_MISSES_IN_A_ROW:  # each iteration needs a trace of its own
                    self.cuts.unrolled.add(suspended.site.places[-1].code)
                    function.forget_traces()
        except BaseException:
            spare_room.settle()
            if suspended.values is not None:
                suspended.site.abandon(suspended)
            raise
