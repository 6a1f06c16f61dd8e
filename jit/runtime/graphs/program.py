"""Run a trace as one graph, or else as several with the lines that no graph can hold between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any

from sferic.ir.proxies import NumberProxy, Proxy, SubclassTensorProxy, TensorProxy
from sferic.ir.symbols import DELETE, BoundSymbol, numbers_in
from sferic.ir.trace import Program, Trace
from sferic.ir.tree import leaves
from sferic.runtime.graphs import safety
from sferic.runtime.graphs.runner import GraphedTrace
from sferic.runtime.graphs.splitting import split
from sferic.runtime.observing import compile_observed

_CALLS_OF_A_RESTLESS_NUMBER = 4  # in a row, each with a value that it has not had
_MOST_REMEMBERED = 256  # values of one number


class _Watch:
    """Tells a number that changes with each call, as an optimizer's count does."""

    def __init__(self) -> None:
        self._seen, self._streak = set[Any](), 0

    def is_restless(self, value: Any) -> bool:
        self._streak = 0 if value in self._seen else self._streak + 1
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(value)
        return self._streak >= _CALLS_OF_A_RESTLESS_NUMBER


class GraphedProgram:
    """It has the interface of the trace's `Program`."""

    def __init__(self, trace: Trace, consumes_arguments: bool = False) -> None:
        self._trace, self._consumes_arguments = trace, consumes_arguments
        self._programs: list[Program] = []
        self._parts: list[GraphedTrace] = []
        self._refusal: str | None = None
        self._restless: set[Proxy] = set()
        self._watches = {position: _Watch() for position in _positions_of_plain_numbers(trace)}
        self._plan()

    def function(self, *args: Any) -> Any:
        return self.consume(list(args))

    def consume(self, arguments: list[Any]) -> Any:
        if restless := [i for i, watch in self._watches.items() if watch.is_restless(arguments[i])]:
            self._watches = {i: watch for i, watch in self._watches.items() if i not in restless}
            self._restless.update(self._trace.args[i] for i in restless)
            self._plan()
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
        trace, self._parts = self._trace, []
        if not safety.launch_count(trace.bound_symbols):
            self._refusal, self._run, self._watches = "it launches nothing", self._compile(trace), {}
            return
        self._refusal = safety.why_no_graph(trace)
        self._left_out = {} if self._refusal else safety.lines_to_leave_out(trace, self._restless)
        has_subclasses = leaves((trace.args, trace.output), SubclassTensorProxy)
        if self._refusal:
            self._run = self._compile(trace)
        elif self._left_out or self._restless or has_subclasses:
            self._run = self._compile(split(trace, self._left_out, self._add_part))
        else:
            self._run = self._add_part(trace).consume
        if not self._parts:
            self._refusal = self._refusal or next(iter(self._left_out.values()), "it launches too little")
            self._watches = {}
            warnings.warn(
                f"Sferic runs `{trace.name}` without a CUDA graph, because {self._refusal}", stacklevel=2
            )

    def _add_part(self, trace: Trace) -> GraphedTrace:
        prepared = self._trace.args[len(self._trace.given_args) :]
        self._parts.append(GraphedTrace(trace, self._compile(trace, is_part=True), prepared))
        return self._parts[-1]

    def _compile(self, trace: Trace, is_part: bool = False) -> Callable[[list[Any]], Any]:
        program = compile_observed(trace, self._consumes_arguments)
        self._programs.insert(0 if is_part else len(self._programs), program)
        return program.consume if self._consumes_arguments else lambda args: program.function(*args)


def _positions_of_plain_numbers(trace: Trace) -> list[int]:
    """Not those of sizes, which tend to come again."""
    tensors = leaves(
        [(b.operands, b.results) for b in trace.bound_symbols if b.sym is not DELETE], TensorProxy
    )
    sizes = {variable for number in numbers_in(tensors) for variable in number.spelling().variables}
    return [i for i, arg in enumerate(trace.args) if type(arg) is NumberProxy and arg not in sizes]
