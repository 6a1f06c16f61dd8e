"""Give every operation of a trace to the first executor that wants it, or its parts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sferic.executors.api import ClaimAgain, Executor, ExecutorUnavailableError, FusionExecutor, Region
from sferic.executors.regions import Assignment, form_regions
from sferic.executors.repeats import Repeats
from sferic.executors.results import blame, describe_work
from sferic.ir.decompositions.scatters import spell_scatter
from sferic.ir.errors import InvalidTraceError
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.hoisting import hoist_frozen
from sferic.ir.plain_numbers import fix_sizes_held_by
from sferic.ir.proxies import Proxy, Storage
from sferic.ir.sizes import Symbolic, is_static
from sferic.ir.stopwatch import stage
from sferic.ir.symbolic.conditions import assuming_for
from sferic.ir.symbols import RETURN, BoundSymbol, Level, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

# From a region, and what an executor has made of it, to those lines with any that are to run around them.
Audit = Callable[[Region, Sequence[BoundSymbol]], Sequence[BoundSymbol]]
Refused = set[tuple[Executor, Proxy | BoundSymbol]]  # by their results, or themselves if they have none


@stage("claiming and fusing")
def claim(
    trace: Trace,
    executors: Sequence[Executor],
    audit: Audit = lambda region, made: made,
    offers_writes: bool = True,
) -> Trace:
    """`executors` ends with one that takes anything."""
    while True:
        with suppress(ClaimAgain):
            return _claim_once(trace, executors, audit, offers_writes)


def _claim_once(trace: Trace, executors: Sequence[Executor], audit: Audit, offers_writes: bool) -> Trace:
    *choosy, last_resort = executors
    for executor in choosy:
        trace = dataclasses.replace(executor.prepare(trace), frozen=trace.frozen)
    trace = hoist_frozen(trace, lambda call: any(_replaces(executor, call) for executor in choosy))
    assignments, planned = _plan(trace, _Assigner(choosy, trace.apart if offers_writes else None), audit)
    replaced = {assignment.bound: assignment.replaced for assignment in assignments}
    claimed = []
    for bound in planned:
        is_done = bound.sym is RETURN or bound.sym.executor is not None
        if not (original := replaced.get(bound)):
            claimed.append(bound if is_done else last_resort.claim(bound) or bound)
        else:
            inputs = tuple(dict.fromkeys(original.operands))
            claimed += audit(Region((original,), inputs, tuple(original.results)), [bound])
    for executor in choosy:
        claimed = executor._arrange(claimed)
    for executor in executors:
        share = [bound for bound in claimed if bound.sym.executor is executor]
        with stage(f"building for {executor.name}"):
            executor.finish(share)
    return trace.derive(claimed, f"Made by the executors {', '.join(e.name for e in executors)}")


def _replaces(executor: Executor, call: BoundSymbol) -> bool:
    with _asking(executor, call):
        return executor.claim(call) is not None


def _plan(trace: Trace, assigner: _Assigner, audit: Audit) -> tuple[list[Assignment], list[BoundSymbol]]:
    """When an executor refuses a region, start again without offering it those operations."""
    refused, repeats = assigner.refused, Repeats(assigner.executors)
    while True:
        assign = assigner.assign if refused else functools.partial(repeats.assign, assign=assigner.assign)
        assignments: list[Assignment] = []
        for bound in trace.bound_symbols:
            is_offered = bound.sym is not RETURN and not bound.differentiable
            assignments += assign(bound) if is_offered else [Assignment(bound, None)]
        live = set(live_bound_symbols([assignment.bound for assignment in assignments]))
        refused_before, fuse = len(refused), functools.partial(_fuse, repeats, audit, refused)
        planned = form_regions([a for a in assignments if a.bound in live], fuse, repeats.can_fuse)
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


def _fuse(
    repeats: Repeats, audit: Audit, refused: Refused, executor: FusionExecutor, region: Region
) -> list[BoundSymbol]:
    with _asking(executor, *region.bound_symbols):
        made = repeats.fuse(
            executor, region if executor.takes_symbolic_sizes else region.with_plain_numbers()
        )
    if made is None:
        # The others are offered again, once the first leader or else the writes are gone.
        leaders = [bound for bound in region.bound_symbols if executor.leads_region(bound)]
        writes = [bound for bound in region.bound_symbols if bound.writes]
        culprits = leaders[:1] or writes or region.bound_symbols
        refused.update((executor, result) for bound in culprits for result in _keys(bound))
        return []
    is_list = isinstance(made, Sequence) and all(isinstance(bound, BoundSymbol) for bound in made)
    if not is_list or not {p for bound in made for p in bound.results}.issuperset(region.outputs):
        raise InvalidTraceError(
            f"the {executor.name} executor must fuse {describe_work(*region.bound_symbols)} into a list "
            f"of bound symbols that make {list(region.outputs)}, and gave {made!r}"
        )
    if not executor.takes_symbolic_sizes and variables_of(region.bound_symbols):
        fix_sizes_held_by(getattr(bound.sym.fn, "__wrapped__", bound.sym.fn) for bound in made)
    return list(audit(region, made))


def _keys(bound: BoundSymbol) -> Sequence[Proxy | BoundSymbol]:
    return bound.results or [bound]


class _Assigner:
    """`apart` are the inputs that a kernel may write. With None, torch makes all the program's writes."""

    def __init__(self, executors: Sequence[Executor], apart: frozenset[Storage] | None) -> None:
        self.executors, self._apart = executors, apart
        self._spell_scatter = functools.cache(spell_scatter)
        self.refused: Refused = set()

    def assign(self, bound: BoundSymbol) -> list[Assignment]:
        """An assignment with no fuser holds an operation that is claimed already, or that nobody wants."""
        if bound.sym.executor is not None:
            return [Assignment(bound, None)]
        for position, executor in enumerate(self.executors):
            with _asking(executor, bound):
                whole = [] if self._is_refused(bound, executor) else self._offer(bound, executor)
            if whole:
                return self._assign_parts(bound, self.executors[:position]) or whole
        return self._assign_parts(bound, self.executors) or [Assignment(bound, None)]

    def _is_refused(self, bound: BoundSymbol, executor: Executor) -> bool:
        return any((executor, key) in self.refused for key in _keys(bound))

    def _offer(self, bound: BoundSymbol, executor: Executor) -> list[Assignment]:
        if claimed := executor.claim(bound):
            return [Assignment(claimed, None, bound)]
        if not isinstance(executor, FusionExecutor) or bound.is_view:
            return []
        numbers = () if executor.takes_symbolic_sizes else leaves((bound.args, bound.kwargs), Symbolic)
        if not all(is_static(number) for number in numbers if number.is_float):
            return []  # it would get a trace for each value, and a rate or a bias correction never repeats
        if not all(executor.fuses_writes and self._may_write(tensor.storage) for tensor in bound.writes):
            return []
        if executor.can_fuse(bound):
            return [Assignment(bound, executor)]
        lines = self._spell_scatter(bound) if executor.fuses_writes else ()
        if all(executor.can_fuse(line) and not self._is_refused(line, executor) for line in lines):
            return [Assignment(line, None if line.is_view else executor) for line in lines]
        return []

    def _may_write(self, storage: Storage) -> bool:
        return self._apart is not None and (storage in self._apart or not storage.is_input)

    def _assign_parts(self, bound: BoundSymbol, preferred: Sequence[Executor]) -> list[Assignment] | None:
        """Split an operation if a preferred executor replaces a part, or fuses parts to some gain."""
        if not preferred or bound.sym.level is not Level.CALL:
            return None
        parts = live_bound_symbols(bound.subsymbols, bound.results)
        assignments = [assignment for part in parts for assignment in self.assign(part)]
        working = [a for a in assignments if not a.bound.is_view]
        is_replaced = any(a.bound.sym.executor in preferred for a in assignments)
        fused = [a for a in working if a.fuser is not None]
        made = {result for a in fused for result in a.bound.results}
        gains = len(fused) == len(working) or any(not made.isdisjoint(a.bound.operands) for a in fused)
        gains = gains or any(a.fuser.leads_region(a.bound) for a in fused if a.fuser)
        return assignments if is_replaced or (gains and any(a.fuser in preferred for a in fused)) else None
