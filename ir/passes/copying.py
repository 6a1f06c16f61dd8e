"""Copy lines for other values: each proxy and storage that they make gets a new one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.ir.location import Location
from sferic.ir.proxies import Proxy, Storage, SubclassTensorProxy, TensorProxy
from sferic.ir.sizes import are_same
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import map_leaves


class Copier:
    """One copy. Whatever the lines take from elsewhere has to be paired with its counterpart first."""

    def __init__(self, relocate: Callable[[Location | None], Location | None]) -> None:
        self.counterparts: dict[Any, Any] = {}  # of proxies, storages and lines
        self.made: list[Proxy] = []
        self._paired: set[Proxy | Storage] = set()
        self._relocate = relocate

    def pair(self, old: Any, new: Any) -> bool:
        """Whether `new` can stand for `old`: it has its layout, and is related to the others as that is."""
        if old in self.counterparts:
            return self.counterparts[old] is new
        if type(old) is not type(new) or new in self._paired:
            return False
        self.counterparts[old] = new
        self._paired.add(new)
        if type(old) is Storage:
            return old.is_input == new.is_input and are_same([old.nbytes], [new.nbytes])
        if not old.layout.is_same(new.layout):
            return False
        if type(old) is TensorProxy:
            return self.pair(old.storage, new.storage)
        is_alike = old.cls is new.cls and list(old.inner) == list(new.inner)
        return is_alike and all(map(self.pair, old.inner.values(), new.inner.values()))

    def proxy(self, old: Any) -> Any:
        if (new := self.counterparts.get(old)) is not None:
            return new
        if type(old) is TensorProxy:
            if (storage := self.counterparts.get(old.storage)) is None:
                storage = self.counterparts[old.storage] = Storage(old.storage.nbytes)
                self._paired.add(storage)
            new = self.counterparts[old] = TensorProxy(old.layout, storage, old.hint)
        elif type(old) is not SubclassTensorProxy:
            return old  # a variable, which both have in common
        else:
            inner = self._swapped(old.inner)
            new = self.counterparts[old] = SubclassTensorProxy(old.cls, old.layout, inner, old.attributes)
            new.hint, new.construction = old.hint, old.construction and self.line(old.construction)
        self._paired.add(new)
        self.made.append(new)
        return new

    def line(self, old: BoundSymbol) -> BoundSymbol:
        if (new := self.counterparts.get(old)) is None:
            new = self.counterparts[old] = BoundSymbol(
                old.sym,
                self._swapped(old.args),
                self._swapped(old.kwargs) if old.kwargs else {},
                self._swapped(old.output),
                tuple(map(self.line, old.subsymbols)),
                tuple(map(self.proxy, old.writes)),
                old.effects,
                old.differentiable,
                old.mode,
                self._relocate(old.location),
                old.note,
            )
        return new

    def _swapped(self, tree: Any) -> Any:
        return map_leaves(self.proxy, tree, Proxy)
