"""Finish a call that a trace has suspended, by running one piece after another."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from sferic.entry import Entry
from sferic.interpreter.suspension import Site, Suspended
from sferic.ir.runtime.operator_log import Log, run_eagerly
from sferic.tracing.cuts import Cuts

_MOST_MISSES_IN_A_ROW = 16
MOST_CALLS_THAT_MISS = 8  # at one site after a break, whose line may well give new values each time


class Pieces:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self._runs: dict[Entry, int] = {}  # in the last call that was suspended
        self._calls_that_missed: collections.Counter[Site] = collections.Counter()

    def keeps_missing(self, site: Site | None) -> bool:
        return (
            bool(self.cuts.breaks)
            and site is not None
            and self._calls_that_missed[site] >= MOST_CALLS_THAT_MISS
        )

    def runs_up_to(self, last: Entry) -> dict[Entry, int]:
        """How often each trace ran in the last call, given the one that ran last."""
        runs = {entry: count for entry, count in self._runs.copy().items() if entry is not None}
        return runs if last in runs else {last: 1}

    def finish(self, function: Any, suspended: Suspended, log: Log, is_hit: bool) -> Any:
        """`function` is the jitted one. It caches a piece like any trace, and falls back in the same way."""
        call: Callable[..., Any] = function.call
        self._runs = runs = {function.last: 1}
        counts, misses, before = function.stats, 0, function.stats.compiles
        missed: set[Site] = set()
        try:
            while True:
                compiles, site = counts.compiles, suspended.site
                if self.cuts.is_break(site):
                    result = run_eagerly(log, site.run_line, suspended, self.cuts.site)
                else:
                    result = call(site, (suspended,), {}, log)
                    if suspended.values is None:  # it has been finished without a trace
                        return result
                    runs[function.last] = runs.get(function.last, 0) + 1
                if counts.compiles > compiles and site not in missed:
                    missed.add(site)
                    self._calls_that_missed[site] += 1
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
            if suspended.values is not None:
                suspended.site.abandon(suspended)
            raise
