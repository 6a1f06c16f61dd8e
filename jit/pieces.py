"""Finish a call that a trace has suspended, by running one piece after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.entry import Entry
from sferic.interpreter.suspension import Suspended
from sferic.ir.reasons import Reason
from sferic.ir.runtime.operator_log import Log
from sferic.tracing.cuts import Cuts

_MOST_MISSES_IN_A_ROW = 16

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


class Pieces:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts = cuts
        self._runs: dict[Entry, int] = {}  # in the last call that was suspended

    def runs_up_to(self, last: Entry) -> dict[Entry, int]:
        """How often each trace ran in the last call, given the one that ran last."""
        runs = {entry: count for entry, count in self._runs.copy().items() if entry is not None}
        return runs if last in runs else {last: 1}

    def finish(self, function: Any, suspended: Suspended, log: Log, is_hit: bool) -> Any:
        """`function` is the jitted one. It caches a piece like any trace, and falls back in the same way."""
        call: Callable[..., Any] = function.call
        self._runs = runs = {function.last: 1}
        counts, misses, before = function.stats, 0, function.stats.compiles
        try:
            while True:
                compiles = counts.compiles
                result = call(suspended.site, (suspended,), {}, log)
                if suspended.values is None:  # it has been finished without a trace
                    return result
                runs[function.last] = runs.get(function.last, 0) + 1
                if type(result) is not Suspended:
                    counts.hits += is_hit and counts.compiles == before
                    return result
                misses = misses + 1 if counts.compiles > compiles and result.site is suspended.site else 0
                suspended.take_values()  # a caller may still hold the object
                suspended = result
                if misses == _MOST_MISSES_IN_A_ROW:  # each iteration needs a trace of its own
                    self.cuts.unrolled.add(suspended.site.places[-1].code)
                    function.forget_traces()
        except BaseException:
            if suspended.values is not None:
                suspended.site.abandon(suspended)
            raise
