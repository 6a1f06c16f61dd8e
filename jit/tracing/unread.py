"""The variables of a resumed call, which need no guard for as long as the program does not read them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.tracing.deferred import Deferred, place
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Variables(list[Any]):
    """A frame's variables, some of which are guarded only when they are first read."""

    def __init__(self, m: Tracer, values: list[Any]) -> None:
        super().__init__(values)
        self._m = m
        self.sources: dict[int, Source] = {}  # of what an earlier piece of the call has left

    def __getitem__(self, index: Any) -> Any:
        value, index = super().__getitem__(index), index % len(self)
        if (source := self.sources.pop(index, None)) is not None:
            super().__setitem__(index, value := self._adopt(value, source))
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        self.sources.pop(index, None)
        super().__setitem__(index, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _adopt(self, value: Any, source: Source) -> Any:
        m, key = self._m, (str(source), "length")
        if type(value) is not tuple or not m.variation.has_changed(key, len(value)):
            return m.provenance.adopt_varying(value, source)
        m.provenance.check_type(source, tuple)
        return Deferred(m, key, value, source=source)


@lookaside(operator.add, stage=BEFORE_C, arity=TWO)
def _grow(m: Tracer, items: Any, added: Any) -> Any:
    """A loop may add to a tuple without looking at what an earlier piece has left in it."""
    if type(items) is not Deferred or items.cls is not tuple or type(added) is not tuple:
        return DECLINED
    return Deferred(m, place(m), (), operator.add, items, added)
