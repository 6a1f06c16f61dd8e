"""Follow views back to the tensors that they look at, and put off making them."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from sferic.ir.proxies import Proxy
from sferic.ir.symbols import BoundSymbol


class Views:
    """Operations that only give another look at their first operand. The caller chooses which ones count."""

    def __init__(self, views: Iterable[BoundSymbol] = ()) -> None:
        self._makers: dict[Proxy, BoundSymbol] = {}
        self._bases: dict[Proxy, Proxy] = {}
        self._made: set[BoundSymbol] = set()
        for view in views:
            self.add(view)

    def add(self, view: BoundSymbol) -> None:
        """In the order of the trace."""
        self._makers.update(dict.fromkeys(view.results, view))
        self._bases.update(dict.fromkeys(view.results, self.base(view.operands[0])))

    def __contains__(self, view: BoundSymbol) -> bool:
        return bool(view.results) and view.results[0] in self._makers

    def base(self, proxy: Any) -> Any:
        """Whatever is not a view is its own base."""
        return self._bases.get(proxy, proxy)

    def chain(self, proxy: Proxy) -> list[BoundSymbol]:
        """The operations that lead from the proxy's base to the proxy."""
        return self._back_from(proxy, until=())

    def demand(self, proxy: Proxy) -> list[BoundSymbol]:
        """For a pass that delays each view until it is read: the part of the chain that must run now."""
        due = self._back_from(proxy, until=self._made)
        self._made.update(due)
        return due

    def _back_from(self, proxy: Proxy, until: Container[BoundSymbol]) -> list[BoundSymbol]:
        found = []
        while (view := self._makers.get(proxy)) is not None and view not in until:
            found.append(view)
            proxy = view.operands[0]
        return found[::-1]
