"""Values that need no guard for as long as the program does not look at them."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from sferic.interpreter import flow
from sferic.interpreter.frame import Frame
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.sizes import current_value
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import concrete, is_traced
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Variables(list[Any]):
    """A frame's variables, some of which are guarded only when they are first read."""

    def __init__(self, m: Tracer, values: list[Any]) -> None:
        super().__init__(values)
        self._m = m
        self.sources: dict[int, Source] = {}  # of what an earlier piece of the call has left
        self.shown: dict[int, list[Any]] = {}  # the symbolic numbers that a text spells out
        self.awaited: list[Any] = []  # those in the text that is about to be stored

    def __getitem__(self, index: Any) -> Any:
        value, index = super().__getitem__(index), index % len(self)
        for number in self.shown.pop(index, ()):
            concrete(number)
        if (source := self.sources.pop(index, None)) is not None:
            super().__setitem__(index, value := self._adopt(value, source))
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        self.sources.pop(index, None)
        self.shown[index], self.awaited = self.awaited, []
        super().__setitem__(index, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _adopt(self, value: Any, source: Source) -> Any:
        m, key = self._m, (str(source), "length")
        if type(value) is not tuple or not m.variation.has_changed(key, len(value)):
            return m.provenance.adopt_varying(value, source)
        m.provenance.check_type(source, tuple)
        return Growing(m, key, source, ())


class Growing:
    """Stands for a tuple that a loop adds to: all that an earlier piece has left, and then `added`.

    The program may pass it around and add to it. Any other use has the piece traced again with the tuple.
    """

    def __init__(self, m: Tracer, key: Hashable, source: Source, added: tuple[Any, ...]) -> None:
        self._m, self._key, self.source, self.added = m, key, source, added

    def plus(self, items: tuple[Any, ...]) -> Growing:
        return Growing(self._m, self._key, self.source, self.added + items)

    def recipe(self) -> tuple[Any, ...]:
        return operator.add, self.source, self.added

    def refuse(self, *_: Any) -> NoReturn:
        recorder, culprit = self._m.recorder, f"a use of the growing tuple {self.source}"
        recorder.failure = recorder.failure or NeedsConcrete([self._key], culprit, self._m.location())
        raise recorder.failure

    __iter__ = __len__ = __bool__ = __repr__ = __eq__ = __hash__ = __reduce_ex__ = refuse


@lookaside(str, format, stage=BEFORE_C, arity=range(1, 3), with_original=True)
def _spell_for_later(fn: Any, m: Tracer, number: Any, spec: Any = "") -> Any:
    """A message is often made before it is known to be needed. Its numbers stay symbolic till then."""
    if not is_traced(number) or spec != "" or m.frame is None or not _is_only_stored(m.frame):
        return DECLINED
    if type(m.frame.variables) is not Variables:
        m.frame.variables = Variables(m, m.frame.variables)
    m.frame.variables.awaited.append(number)
    return fn(current_value(from_torch(number)))


def _is_only_stored(frame: Frame) -> bool:
    """Whether the f-string that is being formatted goes into a variable, at most after another string."""
    found = flow.text_to_variable(frame.code, frame.position - 1)
    return found is not None and (not found.is_added or type(frame.stack[-1 - found.parts_before]) is str)
