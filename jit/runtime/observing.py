"""Let a profiler, or the command line's report, see into the traces that run.

Each gets a program of its own, so a call that nobody observes pays only for asking.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sferic.executors.launchers import called_by_trace
from sferic.executors.torch_executor import torch_executor
from sferic.ir.passes.nesting import all_lines
from sferic.ir.private import profiler_private
from sferic.ir.symbols import Symbol
from sferic.ir.trace import Program, Trace
from sferic.runtime.linking import WatchableProgram, linked


class Observer:
    """Told of what every jitted function does, outside its cached calls. This one ignores it all."""

    def instrument(self, trace: Trace) -> Trace:
        """The trace to run in the place of a final one."""
        return trace

    def compiled(self, function: Any, entry: Any) -> None:
        """The jitted function has a new version, and the last of its `compilations` says why."""

    def ran_eagerly(self, function: Any) -> None:
        """A call to the jitted function has no version to run."""


observer = Observer()


def compile_observed(trace: Trace, consumes_arguments: bool = False) -> Program:
    instrumented = observer.instrument(trace)
    kernels = [bound.sym for bound in all_lines(trace) if bound.sym.executor not in (None, torch_executor)]
    make_labelled = functools.partial(_compile_with_labels, instrumented, kernels, consumes_arguments)
    if instrumented is not trace or not kernels:
        return make_labelled()
    return WatchableProgram(linked(trace) or trace, consumes_arguments, make_labelled)


def _compile_with_labels(trace: Trace, kernels: list[Symbol], consumes_arguments: bool) -> Program:
    program = trace.compile(consumes_arguments)
    labels = {id(called_by_trace(symbol)): f"sferic::{symbol.name}" for symbol in kernels}
    names = program.function.__globals__
    names.update({name: _labelled(fn, labels[id(fn)]) for name, fn in names.items() if id(fn) in labels})
    return program


def _labelled(kernel: Callable[..., Any], label: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with profiler_private.labelled_range(label):
            return kernel(*args, **kwargs)

    return run
