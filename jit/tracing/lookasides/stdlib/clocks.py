"""Clocks. The trace reads one where the program did, and the reading is a symbolic number."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.ir.sizes import NO_LIMITS
from sferic.ir.symbolic.traced import traced
from sferic.ir.symbols import Effect, Symbol
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.generators import is_fixed

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_NAMES = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_CLOCKS = [getattr(time, name + unit) for name in _NAMES for unit in ("", "_ns")]
_MOST_READINGS = 1_000


class _Readings(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._variables: list[Any] = []  # None for a reading that had to be a constant

    def take(self, clock: Any) -> Any:
        recorder, value = self.m.recorder, clock()
        if not recorder.has_values or len(self._variables) >= _MOST_READINGS:
            raise Abort(Reason.CLOCK_UNTRACEABLE)
        variable = recorder.numbers.new_variable()
        if not self.m.reads_symbolically or self.m.must_be_fixed(variable.hint):
            self._variables.append(None)
            return value
        self._variables.append(variable)
        recorder.emit(Symbol(clock.__name__, clock).bind(output=variable).replace(effects=Effect.NUMBERS))
        known = recorder.numbers.known_values.get(variable.hint)
        return traced(
            recorder.numbers.from_data(variable, known if type(known) is type(value) else value, NO_LIMITS)
        )

    def finish(self) -> None:
        if is_fixed(self.m, self._variables):
            raise Abort(Reason.CLOCK_FORMATTED)


lookaside(*_CLOCKS, arity=range(1), with_original=True)(lambda fn, m: m.ambient.tracker(_Readings).take(fn))
