"""Remove operations whose results nothing uses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sferic.ir.proxies import Proxy
from sferic.ir.symbols import RETURN, BoundSymbol
from sferic.ir.trace import Trace


def live_bound_symbols(
    bound_symbols: Sequence[BoundSymbol], needed: Iterable[Proxy] = ()
) -> list[BoundSymbol]:
    live, kept = set(needed), []
    for bound in reversed(bound_symbols):
        if bound.sym is RETURN or not bound.is_pure or not live.isdisjoint(bound.results):
            live.update(bound.operands)
            kept.append(bound)
    return kept[::-1]


def remove_dead_code(trace: Trace) -> Trace:
    return trace.derive(live_bound_symbols(trace.bound_symbols), "Made by dead code removal")
