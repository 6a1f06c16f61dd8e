"""The passes between the interpreted trace and the one that runs."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sferic.executors.api import Executor, ExecutorUnavailableError, OperatorExecutor
from sferic.executors.claiming import claim
from sferic.executors.registry import resolve_executors
from sferic.ir.passes.common_subexpressions import remove_common_subexpressions
from sferic.ir.passes.dead_code import remove_dead_code
from sferic.ir.passes.functionalize import functionalize
from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.passes.verifier import verify
from sferic.ir.trace import Trace

Transform = Callable[[Trace], Trace]


@dataclasses.dataclass(frozen=True)
class Options:
    executors: tuple[Executor, ...]
    strict: bool
    transforms: tuple[Transform, ...]

    @classmethod
    def checked(
        cls, executors: Iterable[Executor | str] | None, strict: bool, dynamic: bool | None, transforms: Any
    ) -> Options:
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, got {strict!r}")
        if dynamic is not None and not isinstance(dynamic, bool):
            raise TypeError(f"dynamic must be True, False or None, got {dynamic!r}")
        if dynamic:
            raise ValueError(
                "dynamic=True needs symbolic sizes, which Sferic lacks: each new shape is compiled"
            )
        if callable(transforms) or not all(map(callable, transforms := tuple(transforms))):
            raise TypeError(
                f"transforms must be a list of functions from a trace to a trace, got {transforms!r}"
            )
        return cls(resolve_executors(executors), strict, transforms)

    def replaced_functions(self) -> list[Any]:
        return [
            fn for e in self.executors if isinstance(e, OperatorExecutor) for fn in e.replaced_functions()
        ]


def optimize(trace: Trace, options: Options) -> list[Trace]:
    """Every stage of the trace, from this one to the one to run."""
    traces = [trace]
    for transform in options.transforms:
        traces.append(_transformed(traces[-1], transform))
    for step in (functionalize, remove_common_subexpressions, remove_dead_code):
        traces.append(step(traces[-1]))
    traces.append(_claim_with_available(traces[-1], options.executors))
    return [*traces, delete_after_last_use(traces[-1])]


def _transformed(trace: Trace, transform: Transform) -> Trace:
    name = getattr(transform, "__name__", type(transform).__name__)
    result = transform(trace.derive(trace.bound_symbols, f"Made by the transform {name!r}"))
    if not isinstance(result, Trace):
        raise TypeError(f"the transform {name} must return a Trace, and returned {result!r}")
    result.name_proxies()
    verify(result)
    return result


def _claim_with_available(trace: Trace, executors: Sequence[Executor]) -> Trace:
    try:
        return claim(trace, executors)
    except ExecutorUnavailableError as error:
        _warn_once(f"Sferic: {error}. Torch runs those operations instead, without fusion.")
        remaining = [executor for executor in executors if executor is not error.executor]
    return _claim_with_available(trace, remaining)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
