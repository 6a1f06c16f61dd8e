"""Group fusible operations into regions.

A fusible operation waits until something outside its region needs a result, or overwrites an operand.
Whatever waits depends only on what has run or on its own region, so regions form no cycles.
Views wait too: a region that can read through a view takes a copy of it, and torch makes the view
only if something else asks for it. So does an operation whose result is only returned, such as a weight's
gradient, if running it now would cut a region in two. An operation that leads a region, such as a product,
waits only until the next one comes up that reads other tensors.

A fusible write waits too, and meanwhile only its own region touches its storage. So the updates of many
tensors may take turns in the program, and yet each falls into one region. A write to an input changes places
with nothing that may raise.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sferic.executors.api import FusionExecutor, Region
from sferic.executors.results import describe_work
from sferic.executors.writes import can_follow, prims_of, read_storages
from sferic.ir.passes.views import Views
from sferic.ir.proxies import Proxy, Storage, TensorProxy, with_inner
from sferic.ir.sizes import hint, is_one
from sferic.ir.symbols import RETURN, BoundSymbol, Effect

# Bounds the time that an executor takes to plan one region.
_MOST_OPERATIONS = 64
_LONGEST_VIEW_CHAIN = 32  # every reader walks the chain, so torch makes the view that would lengthen it
_MOST_OWN_READERS = 2  # of a scalar that belongs to one update, as a count of steps does
_SEVERAL_PASSES = "its region takes more than one pass over memory"


class Assignment(NamedTuple):
    bound: BoundSymbol
    fuser: FusionExecutor | None
    replaced: BoundSymbol | None = None  # what an executor has claimed, and put `bound` in the place of


Fuse = Callable[[FusionExecutor, Region], Sequence[BoundSymbol]]
CanFuse = Callable[[FusionExecutor, BoundSymbol], bool]


@dataclasses.dataclass(eq=False)
class _OpenRegion:
    fuser: FusionExecutor
    is_inference: bool
    members: list[BoundSymbol]
    factors: set[Proxy] = dataclasses.field(default_factory=set)  # what the members that lead it read


def form_regions(assignments: Sequence[Assignment], fuse: Fuse, can_fuse: CanFuse) -> list[BoundSymbol]:
    return _Planner(assignments, fuse, can_fuse).plan()


class _Planner:
    def __init__(self, assignments: Sequence[Assignment], fuse: Fuse, can_fuse: CanFuse) -> None:
        self._assignments, self._fuse, self._can_fuse = assignments, fuse, can_fuse
        self._position = {assignment.bound: i for i, assignment in enumerate(assignments)}
        self._updates_inputs = any(t.storage.is_input for a in assignments if a.fuser for t in a.bound.writes)
        self._planned: list[BoundSymbol] = []
        self._group_of: dict[Proxy, _OpenRegion] = {}  # the results that wait
        self._waiting: dict[BoundSymbol, _OpenRegion] = {}
        self._writer: dict[Storage, BoundSymbol] = {}  # the last write that waits
        self._touching: dict[Storage, list[BoundSymbol]] = collections.defaultdict(list)  # some have run
        self._raising: list[BoundSymbol] = []  # as have some of these
        self._views = Views()  # those that wait
        self._postponed: list[BoundSymbol] = []
        self._readers: dict[Proxy, set[BoundSymbol]] = collections.defaultdict(set)  # through views too
        for bound, *_ in assignments:
            can_wait = bound.is_view and bound.sym.executor is None and not bound.differentiable
            if can_wait and len(self._views.chain(bound.operands[0])) < _LONGEST_VIEW_CHAIN:
                self._views.add(bound)
            else:
                for operand in bound.operands:
                    self._readers[self._views.base(operand)].add(bound)

    def plan(self) -> list[BoundSymbol]:
        for bound, fuser, _ in self._assignments:
            if bound in self._views:
                continue
            # An operation that is there only for its error has nothing to fuse into.
            fuser = fuser if bound.writes or any(self._readers[result] for result in bound.results) else None
            if bound.differentiable or bound.effects & ~(Effect.RANDOM | Effect.NUMBERS):
                writes = [write for storage, write in self._writer.items() if storage.is_input]
                self._run_all(writes, f"{describe_work(bound)} may raise")
            if (fuser is None or fuser.leads_region(bound)) and self._is_better_later(bound):
                self._postponed.append(bound)
                continue
            if fuser is not None:
                self._defer(bound, fuser)
                continue
            reads_clock = Effect.NUMBERS in bound.effects and not bound.args
            if bound.writes or bound.sym is RETURN or Effect.OPAQUE in bound.effects or reads_clock:
                self._run_all(list(self._waiting), f"{describe_work(bound)} may write to memory")
            self._add(bound)
        return self._planned

    def _run_all(self, members: Sequence[BoundSymbol], cause: str, but: _OpenRegion | None = None) -> None:
        """`but` is still being formed, so none may take it along as a sibling."""
        for member in members:
            if (group := self._waiting.get(member, but)) is not but:
                self._run(group, cause, alone=but is not None)  # type: ignore[arg-type]

    def _add(self, bound: BoundSymbol) -> None:
        for operand in bound.operands:
            self._demand(operand, bound)
        self._planned.append(bound)

    def _is_better_later(self, bound: BoundSymbol) -> bool:
        readers = {reader for result in bound.results for reader in self._readers[result]}
        if (
            not bound.is_pure
            or bound.differentiable
            or not readers
            or self._writes_before(bound)
            or any(r.sym is not RETURN for r in readers)
        ):
            return False
        return any(
            self._position[reader] > self._position[bound]
            and self._fuser_of(reader) is group.fuser
            and self._may_join(reader)
            for group in self._awaited_by(bound)
            for member in group.members
            for result in member.results
            for reader in self._readers[result]
        )

    def _awaited_by(self, bound: BoundSymbol) -> list[_OpenRegion]:
        return [group for operand in bound.operands if (group := self._maker_of(operand))]

    def _maker_of(self, proxy: Proxy) -> _OpenRegion | None:
        """The region that must run before a value is in memory."""
        write = self._writer.get(getattr(proxy, "storage", None))  # type: ignore[arg-type]
        return self._group_of.get(self._views.base(proxy)) if write is None else self._waiting[write]

    def _writes_before(self, bound: BoundSymbol) -> list[BoundSymbol]:
        return [self._writer[storage] for storage in _storages(bound) if storage in self._writer]

    def _fuser_of(self, bound: BoundSymbol) -> FusionExecutor | None:
        return self._assignments[self._position[bound]].fuser

    def _may_join(self, reader: BoundSymbol) -> bool:
        return (fuser := self._fuser_of(reader)) is not None and not fuser.leads_region(reader)

    def _demand(self, proxy: Proxy, reader: BoundSymbol) -> None:
        if group := self._maker_of(proxy):
            self._run(group, f"{describe_work(reader)} needs its result")
        self._planned += self._views.demand(proxy)

    def _reads_through(self, fuser: FusionExecutor, views: list[BoundSymbol]) -> bool:
        return all(self._can_fuse(fuser, view) for view in views)

    def _open(self, bound: BoundSymbol, fuser: FusionExecutor) -> _OpenRegion:
        for operand in bound.operands:
            if not self._reads_through(fuser, self._views.chain(operand)):
                self._demand(operand, bound)
        return _OpenRegion(fuser, bool(bound.mode and bound.mode.inference), [bound])

    def _defer(self, bound: BoundSymbol, fuser: FusionExecutor) -> None:
        group = self._open(bound, fuser)
        if fuser.leads_region(bound):
            self._make_way(group, bound)
        if bound.writes:
            self._prepare_target(bound)
        unfit = [write for write in self._writes_before(bound) if not self._can_follow(bound, write, fuser)]
        self._run_all(unfit, f"{describe_work(bound)} needs what it writes")
        # If not all operands can join, the largest have most to gain.
        for operand in sorted(
            bound.operands, key=lambda p: -hint(p.numel()) if isinstance(p, TensorProxy) else 0
        ):
            other = self._maker_of(operand)
            if other is None or other is group:
                continue
            obstacle = "many updates read its result" if self._is_common_factor(operand) else None
            if (obstacle := obstacle or self._join(group, other)) is not None:
                self._run(other, obstacle, alone=True)
        self._group_of.update(dict.fromkeys(bound.results, group))
        for storage in (target.storage for target in bound.writes):
            for other in map(self._waiting.get, self._touching.pop(storage, [])):
                if other is not None and other is not group and (other.factors or self._join(group, other)):
                    self._run(other, f"{describe_work(bound)} overwrites its input", alone=True)
            if storage.is_input:
                self._run_all(self._raising, f"it may raise before {describe_work(bound)}", group)
                self._raising = [member for member in self._raising if member in self._waiting]
            self._writer[storage] = bound
        self._waiting[bound] = group
        self._raising += [bound] if bound.effects else []
        for storage in _storages(bound):
            self._touching[storage].append(bound)

    def _is_common_factor(self, operand: Proxy) -> bool:
        """Such as a rate. It would tie all updates into one region, to be cut wherever that gets full."""
        base = self._views.base(operand)
        is_made_scalar = base in self._group_of and isinstance(base, TensorProxy) and is_one(base.numel())
        return self._updates_inputs and is_made_scalar and len(self._readers[base]) > _MOST_OWN_READERS

    def _can_follow(self, bound: BoundSymbol, write: BoundSymbol, fuser: FusionExecutor) -> bool:
        (target,), base = write.writes, self._views.base
        is_same_base = all(base(t) is base(target) for t in bound.writes if t.storage is target.storage)
        return self._fuser_of(write) is fuser and is_same_base and can_follow(bound, write)

    def _prepare_target(self, write: BoundSymbol) -> None:
        """It must be in memory. What only shares its region, as the tensor in `zeros_like` does, waits on."""
        (target,), cause = write.writes, f"{describe_work(write)} writes to its result"
        while reader := next((b for b in self._postponed if target.storage in _storages(b)), None):
            self._run(self._awaited_by(reader)[0], cause)
        if (group := self._group_of.get(self._views.base(target))) is None:
            return
        if group.fuser.fuses_writes and not any(member.writes for member in group.members):
            group = self._split_off(group, target.storage)
        self._run(group, cause, alone=True)

    def _split_off(self, group: _OpenRegion, made: Storage) -> _OpenRegion:
        """A new group of the members that lead to a tensor."""
        needed, part = {made}, dataclasses.replace(group, members=[])
        for member in sorted(group.members, key=self._position.__getitem__, reverse=True):
            if any(result.storage in needed for result in member.results):  # type: ignore[attr-defined]
                needed |= read_storages(member)
                group.members.remove(member)
                part.members.append(member)
        for member in list(part.members):
            unread = [p for p in member.operands if self._maker_of(p) is group and p.storage not in needed]  # type: ignore[attr-defined]
            for operand in unread:
                self._readers[self._views.base(operand)].discard(member)
            if unread:  # its prims do without them
                lines = [prim.replace(mode=member.mode) for prim in prims_of(member)]
                self._position |= dict.fromkeys(lines, self._position[member])
                part.members = [*(other for other in part.members if other is not member), *lines]
                del self._waiting[member]
        return part

    def _make_way(self, group: _OpenRegion, leader: BoundSymbol) -> None:
        """Earlier leaders run first, or they would keep operands alive. Those that share one may merge."""
        group.factors = set(map(self._views.base, leader.operands))
        while awaited := self._awaited_by(leader):
            self._run(awaited[0], f"{describe_work(leader)} needs its result")
        while earlier := [g for g in self._group_of.values() if g.factors and not g.factors & group.factors]:
            self._run(earlier[0], f"{describe_work(leader)} starts another region")

    def _join(self, group: _OpenRegion, other: _OpenRegion) -> str | None:
        """Move the other group's members into a group, or say why that cannot be."""
        if (other.fuser, other.is_inference) != (group.fuser, group.is_inference):
            return "its reader has another executor, or another inference mode"
        if len(other.members) + len(group.members) > _MOST_OPERATIONS:
            return f"a region has at most {_MOST_OPERATIONS} operations"
        group.members += other.members
        group.factors |= other.factors
        self._group_of.update((result, group) for member in other.members for result in member.results)
        self._waiting.update(dict.fromkeys(other.members, group))
        return None

    def _largest_inputs(self, group: _OpenRegion) -> set[Proxy]:
        bases = {self._views.base(operand) for member in group.members for operand in member.operands}
        sizes = {p: hint(p.numel()) for p in bases if isinstance(p, TensorProxy) and p not in self._group_of}
        return {proxy for proxy, size in sizes.items() if size == max(sizes.values())}

    def _join_siblings(self, group: _OpenRegion) -> None:
        """Groups that read the same large tensor can do so in one pass.

        One that a later operation could still join stays behind, or its result would have to reach memory.
        """
        shared = self._largest_inputs(group)
        readers = sorted(
            {r for proxy in shared for r in self._readers[proxy]}, key=self._position.__getitem__
        )
        for other in dict.fromkeys(self._group_of.get(result) for r in readers for result in r.results):
            if other is not None and other is not group and shared & self._largest_inputs(other):
                later = {r for member in other.members for p in member.results for r in self._readers[p]}
                if not any(map(self._may_join, later - {*other.members})):
                    self._join(group, other)

    def _run(self, group: _OpenRegion, cause: str, alone: bool = False) -> None:
        if group.fuser.joins_siblings and not alone:
            self._join_siblings(group)
        members = set(group.members)
        chains = [self._views.chain(operand) for member in members for operand in member.operands]
        views = {view for chain in chains if self._reads_through(group.fuser, chain) for view in chain}
        ordered = sorted([*views, *group.members], key=self._position.__getitem__)
        defined = {result for bound in ordered for result in bound.results}
        inputs = dict.fromkeys(p for bound in ordered for p in bound.operands if p not in defined)
        results = [result for bound in ordered if bound in members for result in bound.results]
        for result in results:
            self._group_of.pop(result, None)
        for member in members:
            self._waiting.pop(member, None)
            for target in member.writes:
                self._writer.pop(target.storage, None)
        outputs = tuple(result for result in results if not self._readers[result] <= members)
        kernels = self._fuse(group.fuser, Region(tuple(ordered), tuple(inputs), outputs))
        # Each kernel's note is for its readers: those of the same region, or else those of a later one.
        read = {p for kernel in kernels if kernel.sym.executor is group.fuser for p in kernel.operands}
        for kernel in kernels:
            is_internal = not read.isdisjoint(kernel.results)
            self._planned.append(kernel.replace(note=_SEVERAL_PASSES if is_internal else cause))
        while ready := next((bound for bound in self._postponed if not self._awaited_by(bound)), None):
            self._postponed.remove(ready)
            if (fuser := self._fuser_of(ready)) is None:
                self._add(ready)
            else:
                self._run(self._open(ready, fuser), "its result is only returned", alone=True)


def _storages(bound: BoundSymbol) -> dict[Storage, None]:
    return {p.storage: None for p in with_inner(bound.operands) if isinstance(p, TensorProxy)}
