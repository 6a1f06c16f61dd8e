"""Give every operation of a trace to the first executor that wants it, or its parts."""

from __future__ import annotations

from collections.abc import Sequence

from sferic.executors.api import Executor, FusionExecutor
from sferic.executors.regions import Assignment, form_regions
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import RETURN, Trace


def claim(trace: Trace, executors: Sequence[Executor]) -> Trace:
    """`executors` ends with one that takes anything."""
    *choosy, last_resort = executors
    for executor in choosy:
        trace = executor.prepare(trace)
    assignments: list[Assignment] = []
    for bound in trace.bound_symbols:
        is_offered = bound.sym is not RETURN and not bound.differentiable
        assignments += _assign(bound, choosy) if is_offered else [Assignment(bound, None)]
    live = set(live_bound_symbols([assignment.bound for assignment in assignments]))
    claimed = []
    for bound in form_regions([assignment for assignment in assignments if assignment.bound in live]):
        is_done = bound.sym is RETURN or bound.sym.executor is not None
        claimed.append(bound if is_done else last_resort.claim(bound) or bound)
    for executor in executors:
        executor.finish([bound for bound in claimed if bound.sym.executor is executor])
    return trace.derive(claimed, f"Made by the executors {', '.join(e.name for e in executors)}")


def _assign(bound: BoundSymbol, executors: Sequence[Executor]) -> list[Assignment]:
    """An assignment with no fuser holds an operation that is claimed already, or that nobody wants."""
    if bound.sym.executor is not None:
        return [Assignment(bound, None)]
    for position, executor in enumerate(executors):
        whole = Assignment(claimed, None) if (claimed := executor.claim(bound)) else None
        if whole is None and isinstance(executor, FusionExecutor) and not bound.is_view and not bound.writes:
            whole = Assignment(bound, executor) if executor.can_fuse(bound) else None
        if whole is not None:
            return _assign_parts(bound, executors[:position], executors) or [whole]
    return _assign_parts(bound, executors, executors) or [Assignment(bound, None)]


def _assign_parts(
    bound: BoundSymbol, preferred: Sequence[Executor], executors: Sequence[Executor]
) -> list[Assignment] | None:
    """Split an operation if a preferred executor replaces one of its parts, or all its parts can fuse."""
    if not preferred or bound.sym.level is not Level.CALL:
        return None
    parts = live_bound_symbols(bound.subsymbols, bound.results)
    assignments = [assignment for part in parts for assignment in _assign(part, executors)]
    working = [a for a in assignments if not a.bound.is_view]
    is_replaced = any(a.bound.sym.executor in preferred for a in assignments)
    is_fused = all(a.fuser is not None for a in working) and any(a.fuser in preferred for a in working)
    return assignments if is_replaced or is_fused else None
