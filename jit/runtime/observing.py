"""Let a profiler, or the command line's report, see into the traces that run.

Both change the program itself while they are on, so a call that nobody observes checks for nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from sferic.executors.launchers import called_by_trace
from sferic.executors.torch_executor import torch_executor
from sferic.ir.private import profiler_private
from sferic.ir.trace import Program, Trace
from sferic.runtime.linking import LinkedProgram, linked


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

# For each program, the globals that are kernels: without a label, and with one.
_kernels: weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], dict[str, Any]]] = weakref.WeakKeyDictionary()


def compile_observed(trace: Trace, consumes_arguments: bool = False) -> Program:
    instrumented = observer.instrument(trace)
    make_plain = functools.partial(_compile_with_labels, instrumented, trace, consumes_arguments)
    fast = linked(trace) if instrumented is trace else None
    if fast is None:
        return make_plain()
    return LinkedProgram(fast, consumes_arguments, make_plain, profiler_private.is_profiling)


def _compile_with_labels(instrumented: Trace, trace: Trace, consumes_arguments: bool) -> Program:
    program = instrumented.compile(consumes_arguments)
    symbols = {
        id(called_by_trace(b.sym)): b.sym
        for b in trace.bound_symbols
        if b.sym.executor not in (None, torch_executor)
    }
    plain = {name: fn for name, fn in program.function.__globals__.items() if id(fn) in symbols}
    if plain:
        _listen_to_profiler()
        labelled = {name: _labelled(fn, f"sferic::{symbols[id(fn)].name}") for name, fn in plain.items()}
        _kernels[program.function] = plain, labelled
        _relabel(program.function)
    return program


def _labelled(kernel: Callable[..., Any], label: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with profiler_private.labelled_range(label):
            return kernel(*args, **kwargs)

    return run


def _relabel(*functions: Any) -> None:
    for function in functions:
        function.__globals__.update(_kernels[function][profiler_private.is_profiling()])


@functools.cache
def _listen_to_profiler() -> None:
    profiler_private.call_on_change(lambda: _relabel(*[f for ref in _kernels.keyrefs() if (f := ref())]))
