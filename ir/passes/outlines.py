"""Tell which lines do the same to tensors of the same layouts, as those of a model's layers do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.layout import Layout
from sferic.ir.location import Location
from sferic.ir.passes.copying import Copier
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import signature


class Outline(NamedTuple):
    """In two with the same number, the lines and the tensors correspond one by one."""

    number: int
    lines: list[BoundSymbol]  # with their subsymbols, at any depth
    tensors: list[TensorProxy]

    def copier_to(self, other: Outline) -> Copier:
        """For what has been made from these lines, to get the same for the other's."""
        pairs = [*zip(self.lines, other.lines)]
        moved: dict[int, Location | None] = {id(old.location): new.location for old, new in pairs}
        copier = Copier(lambda location: moved.get(id(location), location))
        copier.counterparts.update(pairs)
        for old, new in zip(self.tensors, other.tensors):
            copier.counterparts[old], copier.counterparts[old.storage] = new, new.storage
        return copier


class Outlines:
    """It holds on to all that it has seen, so it is for the length of one pass."""

    def __init__(self) -> None:
        self._outlines: dict[BoundSymbol, Outline] = {}
        self._numbers: dict[Any, int] = {}
        self._layouts: dict[int, tuple[int, Layout]] = {}  # by id, since most are shared and slow to hash

    def of(self, bound: BoundSymbol) -> Outline:
        if (outline := self._outlines.get(bound)) is None:
            tensors: dict[TensorProxy, int] = {}

            def describe(leaf: Any) -> Any:
                if type(leaf) is TensorProxy:
                    return (tensors.setdefault(leaf, len(tensors)),)
                return (id, leaf if type(leaf) in (str, torch.device) else id(leaf))

            symbol = bound.sym
            own = (
                (symbol.name, id(symbol.fn), id(symbol.level), id(symbol.executor)),
                signature((bound.args, bound.kwargs, bound.output, bound.writes), describe),
                (bound.mode, id(bound.effects), bound.differentiable),
                *[self._layout_number(tensor.layout) for tensor in tensors],
            )
            outline = self._outlines[bound] = self._joined(own, [bound], tensors, bound.subsymbols)
        return outline

    def of_all(self, lines: Sequence[BoundSymbol], marked: Iterable[Any]) -> Outline:
        """For lines together, of whose tensors some are set apart, such as those that others read."""
        tensors = {tensor: number for number, tensor in enumerate(marked)}
        return self._joined(len(tensors), [], tensors, lines)

    def _joined(
        self,
        own: Any,
        lines: list[BoundSymbol],
        tensors: dict[TensorProxy, int],
        parts: Sequence[BoundSymbol],
    ) -> Outline:
        key = [own]
        for part in map(self.of, parts):
            key.append((part.number, *[tensors.setdefault(tensor, len(tensors)) for tensor in part.tensors]))
            lines += part.lines
        storages: dict[Storage, int] = {}
        key += [2 * storages.setdefault(t.storage, len(storages)) + t.storage.is_input for t in tensors]
        return Outline(self._number(tuple(key)), lines, list(tensors))

    def _number(self, key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _layout_number(self, layout: Layout) -> int:
        if (known := self._layouts.get(id(layout))) is None:
            known = self._layouts[id(layout)] = self._number(layout), layout
        return known[0]
