"""Replace calls on tensor subclasses by what their handlers did, so that executors see plain tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.proxies import Proxy, SubclassTensorProxy
from sferic.ir.subclasses import CTOR, INNER
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import Trace


def needs_flattening(bound: BoundSymbol) -> bool:
    """Whether running the bound symbol as it stands would run Python of the user's."""
    if bound.sym.runs_users_code or any(
        type(p) is SubclassTensorProxy for p in (*bound.operands, *bound.results)
    ):
        return True
    return bound.sym.level is Level.CALL and any(map(needs_flattening, bound.subsymbols))


def flattened(bound_symbols: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    """Wrappers that nothing returns are left for dead code removal."""
    for bound in bound_symbols:
        if bound.sym is CTOR and bound.output.construction is not None:
            yield bound.output.construction.replace(location=bound.location)
        elif bound.sym.runs_users_code or (
            bound.subsymbols and bound.sym.level is Level.CALL and needs_flattening(bound)
        ):
            yield from flattened(bound.subsymbols)
        elif bound.sym is not INNER:
            yield bound


def flatten_subclasses(trace: Trace, inputs: Sequence[Proxy]) -> Trace:
    """`inputs` are the plain tensors, inner ones included, and then the subclasses that hold some of them.

    The subclasses stay arguments only if one of them is returned, alone or inside another.
    """
    body = list(flattened(trace.bound_symbols))
    used = {proxy for bound in live_bound_symbols(body) for proxy in bound.operands}
    plain = tuple(proxy for proxy in inputs if type(proxy) is not SubclassTensorProxy)
    args = plain if used.isdisjoint(inputs[len(plain) :]) else tuple(inputs)
    return dataclasses.replace(trace, args=args, bound_symbols=body, origin="Made by flattening subclasses")
