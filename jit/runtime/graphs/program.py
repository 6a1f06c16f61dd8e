"""Run a trace as one graph, or else as several with the lines that no graph can hold between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any

from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.proxies import SubclassTensorProxy
from sferic.ir.symbols import DELETE, BoundSymbol
from sferic.ir.trace import Program, Trace
from sferic.ir.tree import leaves
from sferic.runtime.graphs import safety
from sferic.runtime.graphs.known_tests import testing_once
from sferic.runtime.graphs.numbers import ChangingNumbers
from sferic.runtime.graphs.ordering import in_fewest_parts
from sferic.runtime.graphs.runner import GraphedTrace
from sferic.runtime.graphs.splitting import FEWEST_LAUNCHES, split
from sferic.runtime.observing import compile_observed


class GraphedProgram:
    """It has the interface of the trace's `Program`."""

    def __init__(self, trace: Trace, consumes_arguments: bool = False) -> None:
        self._trace, self._consumes_arguments = trace, consumes_arguments
        self._programs: list[Program] = []
        self._parts: list[GraphedTrace] = []
        self._refusal: str | None = None
        self._numbers = ChangingNumbers(trace)
        self._lines = [bound for bound in trace.bound_symbols if bound.sym is not DELETE]
        self._left_out: dict[BoundSymbol, str] = {}
        self._is_whole = False
        self._plan()

    def function(self, *args: Any) -> Any:
        return self.consume(list(args))

    def consume(self, arguments: list[Any]) -> Any:
        if self._refusal is None and self._numbers.note(arguments):
            self._follow_numbers()
        return self._run(arguments)

    def culprit(self, traceback: TracebackType | None) -> BoundSymbol | None:
        """A part's program comes before the one that calls it."""
        return next(filter(None, (program.culprit(traceback) for program in self._programs)), None)

    def describe(self) -> list[str]:
        subject = f"The CUDA graphs of `{self._trace.name}`"
        if self._refusal is not None:
            return [f"{subject} are off, because {self._refusal}"]
        captures, replays = sum(p.captures for p in self._parts), sum(p.replays for p in self._parts)
        return [
            f"{subject}: {captures} captured, {replays} replays",
            *(f"  Between graphs: {reason}" for reason in dict.fromkeys(self._left_out.values())),
            *(f"  {line}" for part in self._parts for line in part.describe()),
        ]

    def _plan(self) -> None:
        if not safety.launch_count(self._lines):
            self._refusal, self._run = "it launches nothing", self._compile(self._trace)
        elif reason := safety.why_no_graph(self._trace):
            self._run = self._compile(self._trace)
            self._refuse(reason)
        else:
            self._lines = testing_once(self._lines)
            self._make_parts(*self._arranged())

    def _follow_numbers(self) -> None:
        """The graphs so far are given up only if they depend on a number that has begun to change."""
        lines, left_out = self._arranged()
        if left_out.keys() != self._left_out.keys() or (self._numbers.restless and self._is_whole):
            self._make_parts(lines, left_out)

    def _arranged(self) -> tuple[list[BoundSymbol], dict[BoundSymbol, str]]:
        """The lines to run, and why some of them stay outside the graphs."""
        may_be_a_part = safety.launch_count(self._lines) >= FEWEST_LAUNCHES  # after the numbers' own launch
        lines = self._numbers.through_memory(self._lines) if may_be_a_part else self._lines
        trace = self._trace.derive(lines, self._trace.origin)
        left_out = safety.lines_to_leave_out(trace, self._numbers.restless, self._numbers.stores)
        return in_fewest_parts(trace.bound_symbols, left_out), left_out

    def _make_parts(self, lines: list[BoundSymbol], left_out: dict[BoundSymbol, str]) -> None:
        self._left_out, self._parts = left_out, []
        trace = delete_after_last_use(self._trace.derive(lines, self._trace.origin))
        has_subclasses = leaves((trace.args, trace.output), SubclassTensorProxy)
        self._is_whole = not (self._left_out or self._numbers.restless or has_subclasses)
        if self._is_whole:
            self._run = self._add_part(trace).consume
        else:
            self._run = self._compile(split(trace, self._left_out, self._add_part))
        if not self._parts:
            reasons = (reason for bound, reason in left_out.items() if bound not in self._numbers.stores)
            self._refuse(next(reasons, "it launches too little"))

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        warnings.warn(
            f"Sferic runs `{self._trace.name}` without a CUDA graph, because {reason}", stacklevel=3
        )

    def _add_part(self, trace: Trace) -> GraphedTrace:
        prepared = self._trace.args[len(self._trace.given_args) :]
        self._parts.append(GraphedTrace(trace, self._compile(trace, is_part=True), prepared))
        return self._parts[-1]

    def _compile(self, trace: Trace, is_part: bool = False) -> Callable[[list[Any]], Any]:
        program = compile_observed(trace, self._consumes_arguments)
        self._programs.insert(0 if is_part else len(self._programs), program)
        return program.consume if self._consumes_arguments else lambda args: program.function(*args)
