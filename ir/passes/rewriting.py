"""Replace some proxies by others throughout bound symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import map_leaves


class Substitution:
    """A view of a replaced tensor lives in the replacement's storage, so it gets a new proxy too."""

    def __init__(self) -> None:
        self._proxies: dict[Proxy, Proxy] = {}
        self._storages: dict[Storage, Storage] = {}

    def replace(self, old: Proxy, new: Proxy) -> None:
        self._proxies[old] = new
        if isinstance(old, TensorProxy) and isinstance(new, TensorProxy) and old.storage is not new.storage:
            self._storages[old.storage] = new.storage

    def __call__(self, proxy: Any) -> Any:
        if proxy not in self._proxies and getattr(proxy, "storage", None) in self._storages:
            self._proxies[proxy] = moved_to(proxy, self._storages[proxy.storage])
        return self._proxies.get(proxy, proxy)

    def apply(self, bound: BoundSymbol) -> BoundSymbol:
        if all(self(proxy) is proxy for proxy in (*bound.operands, *bound.results)):
            return bound
        return swap_proxies(bound, self, tuple(map(self.apply, bound.subsymbols)))


def moved_to(tensor: TensorProxy, storage: Storage) -> TensorProxy:
    return TensorProxy(tensor.layout, storage, tensor.hint)


def swap_proxies(bound: BoundSymbol, swap: Callable[[Any], Any], subsymbols: Any = ()) -> BoundSymbol:
    args, kwargs, output, writes = map_leaves(
        swap, (bound.args, bound.kwargs, bound.output, bound.writes), Proxy
    )
    return bound.replace(args=args, kwargs=kwargs, output=output, writes=writes, subsymbols=subsymbols)
