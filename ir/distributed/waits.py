"""Move each wait down to where its result is first needed, so that other work overlaps with communication."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from sferic.ir.distributed import collectives
from sferic.ir.proxies import Proxy, Storage, TensorProxy, with_inner
from sferic.ir.symbols import RETURN, BoundSymbol, Effect
from sferic.ir.trace import Trace


@dataclasses.dataclass
class _Sinking:
    bound_symbols: list[BoundSymbol]  # the wait, then views of its result
    filling: set[Storage]
    reading: set[Storage]
    groups: set[str]  # empty if the collective began before the call

    def must_precede(self, bound: BoundSymbol) -> bool:
        if bound.sym is RETURN or (Effect.OPAQUE in bound.effects and not _only_communicates(bound)):
            return True
        if not _groups(bound) <= self.groups:  # NCCL may hang if two groups are at work at once
            return True
        return (
            any(storage.may_alias(self.filling) for storage in _storages(bound.operands))
            or any(tensor.storage.may_alias(self.reading) for tensor in bound.writes)
            or not self.filling | self.reading  # a barrier is there for its timing
        )

    def is_viewed_by(self, bound: BoundSymbol) -> bool:
        return bound.is_view and any(bound.operands[0] in held.results for held in self.bound_symbols)


def has_waits(trace: Trace) -> bool:
    return any(Effect.OPAQUE in bound.effects and _is_wait(bound) for bound in trace.bound_symbols)


def sink_waits(trace: Trace) -> Trace:
    """Nothing else moves, apart from views of what is awaited."""
    started: dict[Proxy | Storage, BoundSymbol] = {}  # by their work object, or the memory of their result
    sinking: list[_Sinking] = []
    body: list[BoundSymbol] = []
    for bound in trace.bound_symbols:
        if bound.is_view:
            owner = next((wait for wait in sinking if wait.is_viewed_by(bound)), None)
            (owner.bound_symbols if owner else body).append(bound)
            continue
        for wait in [wait for wait in sinking if wait.must_precede(bound)]:
            sinking.remove(wait)
            body += wait.bound_symbols
        if _is_wait(bound):
            sinking.append(_begin_sinking(bound, started))
            continue
        if _only_communicates(bound):
            started.update((getattr(p, "storage", p), bound) for p in (*bound.results, *bound.writes))
        body.append(bound)
    return trace.derive(body, "Made by moving each wait down to its first use")


def _begin_sinking(wait: BoundSymbol, started: dict[Proxy | Storage, BoundSymbol]) -> _Sinking:
    awaited = wait.operands[0]
    start = started.get(getattr(awaited, "storage", awaited))
    groups = set() if start is None else _groups(start)
    if not isinstance(awaited, TensorProxy):
        return _Sinking([wait], _storages(wait.writes), _storages(wait.operands), groups)
    # A collective from before the call may be reading any input.
    reading = {Storage(0, is_input=True)} if start is None else _storages(start.operands)
    return _Sinking([wait], {awaited.storage}, reading, groups)


def _groups(bound: BoundSymbol) -> set[str]:
    operators = bound.operators() if Effect.OPAQUE in bound.effects else ()
    return {collectives.group_name(op) for op in operators if collectives.is_collective(op.sym.fn)}


def _storages(proxies: Iterable[Proxy]) -> set[Storage]:
    return {proxy.storage for proxy in with_inner(proxies) if isinstance(proxy, TensorProxy)}


def _is_wait(bound: BoundSymbol) -> bool:
    return all(collectives.is_wait(op.sym.fn) for op in bound.operators())


def _only_communicates(bound: BoundSymbol) -> bool:
    functions = [op.sym.fn for op in bound.operators() if Effect.OPAQUE in op.effects]
    return bool(functions) and all(collectives.is_collective(f) or collectives.is_wait(f) for f in functions)
