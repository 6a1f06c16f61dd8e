"""Have the prologue read the counters that `ir/recording/counters.py` finds among the inputs."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.tracing.ambient import Tracker
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Counts(Tracker):
    """Counters that are equal share one variable, so all parameters share one bias correction."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.numbers: dict[TensorProxy, Any] = {}
        self._first: dict[str, tuple[Any, Source]] = {}  # by their values
        self._keys: dict[TensorProxy, Hashable] = {}

    def read(self, counter: TensorProxy, value: float) -> Any:
        if counter not in self.numbers:
            source = Source("{}.item()", self.m.source_of(self.m.recorder.tensors.inputs[counter]))
            if self.m.must_be_fixed(key := (str(source), "count")):
                return None
            self._keys[counter] = key
            self.numbers[counter] = self._variable(key, value, source)
        return self.numbers[counter]

    def _variable(self, key: Hashable, value: float, source: Source) -> Any:
        if repr(value) not in self._first:
            self._first[repr(value)] = self.m.variation.new_input(key, value, source), source
        number, first = self._first[repr(value)]
        if source is not first:
            self.m.provenance.check("{} == {}", source, first)
        return number

    def require_apart(self, shared: Collection[TensorProxy]) -> None:
        """A write to an input that a counter overlaps would go uncounted."""
        if keys := [self._keys[counter] for counter in self.numbers if counter in shared]:
            raise NeedsConcrete(keys, "a counter that shares its memory", None)
