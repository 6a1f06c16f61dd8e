"""Have the prologue read the counters that `ir/recording/counters.py` finds among the inputs."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.tracing.ambient import Tracker
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Counts(Tracker):
    """Counters that are equal share one variable, so all parameters share one bias correction."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._numbers: dict[TensorProxy, Any] = {}
        self._first: dict[str, tuple[Any, Source]] = {}  # by their values
        self._keys: set[Hashable] = set()
        self._written: set[Storage] = set()

    def read(self, counter: TensorProxy, value: float, written: Collection[Storage]) -> Any:
        if counter not in self._numbers:
            source = Source("{}.item()", self.m.source_of(self.m.recorder.tensors.inputs[counter]))
            if self.m.must_be_fixed(key := (str(source), "count")):
                return None
            self._keys.add(key)
            self._numbers[counter] = self._variable(key, value, source)
        self._written.update(written)
        return self._numbers[counter]

    def _variable(self, key: Hashable, value: float, source: Source) -> Any:
        if repr(value) not in self._first:
            self._first[repr(value)] = self.m.variation.new_input(key, value, source), source
        number, first = self._first[repr(value)]
        if source is not first:
            self.m.provenance.check("{} == {}", source, first)
        return number

    def finish(self) -> None:
        """Guard that no write to another input has reached a counter."""
        if not self._numbers:
            return
        reals = self.m.recorder.tensors.inputs
        counters = [reals[proxy] for proxy in self._numbers]
        others = [
            real
            for proxy, real in reals.items()
            if type(proxy) is TensorProxy and proxy.storage in self._written and proxy not in self._numbers
        ]
        with self.m.recorder.paused():
            if not lie_apart(counters, others):
                raise NeedsConcrete(self._keys, "a counter that shares its memory", None)
        lists = [Source(f"({'{}, ' * len(x)})", *map(self.m.source_of, x)) for x in (counters, others)]
        self.m.provenance.check("{}({}, {})", lie_apart, *lists, label="no counter shares its memory")


def lie_apart(counters: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    places = sorted({counter.untyped_storage().data_ptr() for counter in counters})
    for other in others:
        start = (memory := other.untyped_storage()).data_ptr()
        if bisect.bisect_left(places, start) != bisect.bisect_left(places, start + memory.nbytes()):
            return False
    return len(places) == len(counters)
