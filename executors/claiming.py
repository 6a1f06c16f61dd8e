"""Give every operation of a trace to the first executor that wants it, or its parts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sferic.executors.api import Executor, ExecutorUnavailableError, FusionExecutor, Region
from sferic.executors.regions import Assignment, form_regions
from sferic.executors.results import blame, describe_work
from sferic.ir.errors import InvalidTraceError
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.hoisting import hoist_frozen
from sferic.ir.proxies import Proxy
from sferic.ir.stopwatch import stage
from sferic.ir.symbolic.conditions import assuming_for
from sferic.ir.symbols import RETURN, BoundSymbol, Level
from sferic.ir.trace import Trace

# From a region, and what an executor has made of it, to further operations that are to run after those.
Audit = Callable[[Region, Sequence[BoundSymbol]], Sequence[BoundSymbol]]
Refused = set[tuple[Executor, Proxy]]


@stage("claiming and fusing")
def claim(trace: Trace, executors: Sequence[Executor], audit: Audit = lambda region, made: ()) -> Trace:
    """`executors` ends with one that takes anything."""
    *choosy, last_resort = executors
    for executor in choosy:
        trace = dataclasses.replace(executor.prepare(trace), frozen=trace.frozen)
    trace = hoist_frozen(trace, lambda call: any(_replaces(executor, call) for executor in choosy))
    assignments, planned = _plan(trace, choosy, audit)
    replaced = {assignment.bound: assignment.replaced for assignment in assignments}
    claimed = []
    for bound in planned:
        is_done = bound.sym is RETURN or bound.sym.executor is not None
        claimed.append(bound if is_done else last_resort.claim(bound) or bound)
        if original := replaced.get(bound):
            inputs = tuple(dict.fromkeys(original.operands))
            claimed += audit(Region((original,), inputs, tuple(original.results)), [bound])
    for executor in executors:
        share = [bound for bound in claimed if bound.sym.executor is executor]
        with stage(f"building for {executor.name}"):
            executor.finish(share)
    return trace.derive(claimed, f"Made by the executors {', '.join(e.name for e in executors)}")


def _replaces(executor: Executor, call: BoundSymbol) -> bool:
    with _asking(executor, call):
        return executor.claim(call) is not None


def _plan(
    trace: Trace, executors: Sequence[Executor], audit: Audit
) -> tuple[list[Assignment], list[BoundSymbol]]:
    """When an executor refuses a region, start again without offering it those operations."""
    refused: Refused = set()
    while True:
        assignments: list[Assignment] = []
        for bound in trace.bound_symbols:
            is_offered = bound.sym is not RETURN and not bound.differentiable
            assignments += _assign(bound, executors, refused) if is_offered else [Assignment(bound, None)]
        live = set(live_bound_symbols([assignment.bound for assignment in assignments]))
        refused_before, fuse = len(refused), functools.partial(_fuse, audit, refused)
        planned = form_regions([a for a in assignments if a.bound in live], fuse)
        if len(refused) == refused_before:
            return assignments, planned


@contextmanager
def _asking(executor: Executor, *about: BoundSymbol) -> Iterator[None]:
    try:
        with assuming_for(about[-1]):
            yield
    except ExecutorUnavailableError:
        raise
    except Exception as error:
        blame(error, f"the {executor.name} executor, asked about {describe_work(*about)},")
        raise


def _fuse(audit: Audit, refused: Refused, executor: FusionExecutor, region: Region) -> list[BoundSymbol]:
    with _asking(executor, *region.bound_symbols):
        made = executor.fuse(region)
    if made is None:
        refused.update((executor, result) for bound in region.bound_symbols for result in bound.results)
        return []
    is_list = isinstance(made, Sequence) and all(isinstance(bound, BoundSymbol) for bound in made)
    if not is_list or not {p for bound in made for p in bound.results}.issuperset(region.outputs):
        raise InvalidTraceError(
            f"the {executor.name} executor must fuse {describe_work(*region.bound_symbols)} into a list "
            f"of bound symbols that make {list(region.outputs)}, and gave {made!r}"
        )
    return [*made, *audit(region, made)]


def _assign(bound: BoundSymbol, executors: Sequence[Executor], refused: Refused) -> list[Assignment]:
    """An assignment with no fuser holds an operation that is claimed already, or that nobody wants."""
    if bound.sym.executor is not None:
        return [Assignment(bound, None)]
    for position, executor in enumerate(executors):
        if any((executor, result) in refused for result in bound.results):
            continue
        with _asking(executor, bound):
            whole = _offer(bound, executor)
        if whole is not None:
            return _assign_parts(bound, executors[:position], executors, refused) or [whole]
    return _assign_parts(bound, executors, executors, refused) or [Assignment(bound, None)]


def _offer(bound: BoundSymbol, executor: Executor) -> Assignment | None:
    if claimed := executor.claim(bound):
        return Assignment(claimed, None, bound)
    if isinstance(executor, FusionExecutor) and not bound.is_view and not bound.writes:
        return Assignment(bound, executor) if executor.can_fuse(bound) else None
    return None


def _assign_parts(
    bound: BoundSymbol, preferred: Sequence[Executor], executors: Sequence[Executor], refused: Refused
) -> list[Assignment] | None:
    """Split an operation if a preferred executor replaces a part, or fuses parts to some gain."""
    if not preferred or bound.sym.level is not Level.CALL:
        return None
    parts = live_bound_symbols(bound.subsymbols, bound.results)
    assignments = [assignment for part in parts for assignment in _assign(part, executors, refused)]
    working = [a for a in assignments if not a.bound.is_view]
    is_replaced = any(a.bound.sym.executor in preferred for a in assignments)
    fused = [a for a in working if a.fuser is not None]
    made = {result for a in fused for result in a.bound.results}
    gains = len(fused) == len(working) or any(not made.isdisjoint(a.bound.operands) for a in fused)
    gains = gains or any(a.fuser.leads_region(a.bound) for a in fused if a.fuser)
    return assignments if is_replaced or (gains and any(a.fuser in preferred for a in fused)) else None
