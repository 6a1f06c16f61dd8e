"""Run a trace with its executors' launches strung together, unless someone is watching it line by line."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.passes.nesting import map_nested
from sferic.ir.private.profiler_private import is_profiling
from sferic.ir.stopwatch import stage
from sferic.ir.symbols import DELETE, BoundSymbol
from sferic.ir.trace import Program, Trace


@stage("linking")
def linked(trace: Trace) -> Trace | None:
    """None if no executor has anything to link."""
    before = [bound for bound in trace.bound_symbols if bound.sym is not DELETE]
    lines = map_nested(trace.derive(before, trace.origin), lambda body: linked(body) or body).bound_symbols
    executors: Any = dict.fromkeys(bound.sym.executor for bound in before if bound.sym.executor is not None)
    for executor in executors:
        lines = list(executor.link(lines))
    return None if lines == before else delete_after_last_use(trace.derive(lines, trace.origin))


class WatchableProgram(Program):
    """A debugger or a profiler gets the program from `make_watched`, in which each kernel has its line."""

    def __init__(self, trace: Trace, consumes_arguments: bool, make_watched: Callable[[], Program]) -> None:
        self._fast = Program(trace, consumes_arguments)
        self._watched = watched = functools.cache(make_watched)
        fast = self._fast.function

        def function(*args: Any) -> Any:
            return (watched().function if sys.gettrace() or is_profiling() else fast)(*args)

        self.function = function

    def culprit(self, traceback: TracebackType | None) -> BoundSymbol | None:
        return self._fast.culprit(traceback) or self._watched().culprit(traceback)
