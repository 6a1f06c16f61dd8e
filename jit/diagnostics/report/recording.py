"""Collect the jitted functions that a script calls, and time each line of their traces."""

from __future__ import annotations

import collections
import dataclasses
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sferic.entry import Entry
from sferic.function import Compilation, JittedFunction
from sferic.ir.symbols import DELETE, BoundSymbol, Effect, Symbol
from sferic.ir.trace import Trace
from sferic.runtime import observing

_MOST_SAMPLES = 101


class Timing:
    """The time of each operation of a trace, in its latest runs."""

    def __init__(self, trace: Trace) -> None:
        self.runs = 0
        self._trace = trace
        self._samples: list[collections.deque[float]] = [
            collections.deque(maxlen=_MOST_SAMPLES) for _ in trace.bound_symbols
        ]
        self._thread = threading.local()
        devices = {getattr(p, "device", None) for b in trace.bound_symbols for p in (*b.operands, *b.results)}
        self._gpus = [device for device in devices if device is not None and device.type == "cuda"]

    def instrumented(self) -> Trace:
        start, lap = Symbol("start_clock", self._start), Symbol("lap", self._lap)
        body = [start.bind().replace(effects=Effect.OPAQUE)]
        for position, bound in enumerate(self._trace.bound_symbols[:-1]):
            body += [bound] if bound.sym is DELETE else [bound, lap.bind(position)]
        return self._trace.derive([*body, self._trace.bound_symbols[-1]], self._trace.origin)

    def _now(self) -> float:
        for device in self._gpus:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def _start(self) -> None:
        self.runs += 1
        self._thread.since = self._now()

    def _lap(self, position: int) -> None:
        self._samples[position].append(self._now() - self._thread.since)
        self._thread.since = time.perf_counter()

    def seconds(self) -> dict[BoundSymbol, float]:
        """The median for each operation that has run. Of two, the lower, since the first warms up."""
        measured = zip(self._trace.bound_symbols, self._samples)
        return {bound: statistics.median_low(samples) for bound, samples in measured if samples}


@dataclasses.dataclass
class Calls:
    versions: list[tuple[Compilation, Entry]] = dataclasses.field(default_factory=list)
    eager: int = 0


class Recording(observing.Observer):
    def __init__(self) -> None:
        self.functions: dict[JittedFunction, Calls] = {}
        # By the return, which a trace hands down to those derived from it.
        self._timings: dict[BoundSymbol, Timing] = {}

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer, observing.observer = observing.observer, self
        try:
            yield
        finally:
            observing.observer = outer

    def timing(self, trace: Trace) -> Timing:
        if (key := trace.bound_symbols[-1]) not in self._timings:
            self._timings[key] = Timing(trace)
        return self._timings[key]

    def instrument(self, trace: Trace) -> Trace:
        return self.timing(trace).instrumented()

    def compiled(self, function: JittedFunction, entry: Entry) -> None:
        self.functions.setdefault(function, Calls()).versions.append((function.compilations[-1], entry))

    def ran_eagerly(self, function: JittedFunction) -> None:
        self.functions.setdefault(function, Calls()).eager += 1
