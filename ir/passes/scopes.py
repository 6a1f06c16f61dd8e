"""Make every call self-contained: its subsymbols see only its operands, and only its results are used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from sferic.ir.proxies import Proxy, SubclassTensorProxy, with_inner
from sferic.ir.subclasses import CTOR, INNER
from sferic.ir.symbols import BoundSymbol, Level

Split = Callable[[BoundSymbol], Sequence[BoundSymbol]]


def close_calls(
    bound_symbols: Sequence[BoundSymbol], args: Iterable[Proxy], split: Split
) -> list[BoundSymbol]:
    """A call that is not self-contained gives way to `split(call)`. Inner tensors are fetched before use."""
    closed = _close(bound_symbols, set(), split)
    defined, holders, result = set(), {}, []  # type: ignore[var-annotated]

    def define(proxy: Proxy) -> None:
        defined.add(proxy)
        for wrapper in with_inner([proxy]):
            if isinstance(wrapper, SubclassTensorProxy):
                holders.update(
                    (inner, (wrapper, name)) for name, inner in wrapper.inner.items() if inner not in holders
                )

    def fetch(proxy: Proxy, user: BoundSymbol) -> None:
        if proxy not in defined and proxy in holders:
            fetch(holders[proxy][0], user)
            result.append(INNER.bind(*holders[proxy], output=proxy).replace(location=user.location))
            defined.add(proxy)

    for proxy in args:
        define(proxy)
    for bound in closed:
        for proxy in bound.operands:
            fetch(proxy, bound)
        result.append(bound)
        for proxy in bound.results:
            define(proxy)
    return result


def made_inside(call: BoundSymbol) -> set[Proxy]:
    made = set()
    for part in call.subsymbols:
        made.update(part.results)
        if part.sym.level is Level.CALL:
            made |= made_inside(part)
    return made


def _with_stray_views_after(call: BoundSymbol) -> list[BoundSymbol]:
    """After a write to a view of a subclass, autograd makes that view again from its base.

    The base is no operand of the call. With those lines moved out, the call stays whole for a second run.
    """
    if call.sym.level is not Level.CALL or not any(isinstance(p, SubclassTensorProxy) for p in call.operands):
        return [call]
    seen, own, strays = set(with_inner(call.operands)), [], []
    for part in call.subsymbols:
        if seen.issuperset(part.operands):
            own.append(part)
            seen.update(with_inner(part.results), made_inside(part))
        else:
            strays.append(part)
    if strays and seen.issuperset(call.results) and all(part.is_view or part.sym is CTOR for part in strays):
        return [call.replace(subsymbols=tuple(own)), *strays]
    return [call]


def _close(bound_symbols: Sequence[BoundSymbol], needed: set[Proxy], split: Split) -> list[BoundSymbol]:
    """`needed` holds what later operations use, and gains what these use."""
    closed: list[BoundSymbol] = []
    for bound in reversed([line for call in bound_symbols for line in _with_stray_views_after(call)]):
        if bound.sym.level is Level.CALL and bound.subsymbols:
            inside = made_inside(bound)
            taken = needed & inside
            used = taken | set(bound.results)
            parts = tuple(_close(bound.subsymbols, used, split))
            bound = bound if parts == bound.subsymbols else bound.replace(subsymbols=parts)
            if not (
                taken <= set(with_inner(bound.results)) and used - inside <= set(with_inner(bound.operands))
            ):
                closed += reversed(split(bound))
                needed |= used
                continue
        needed.update(bound.operands)
        closed.append(bound)
    return closed[::-1]
