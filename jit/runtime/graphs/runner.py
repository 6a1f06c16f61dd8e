"""Decide, call by call, whether to replay a trace's graph, to capture one, or to launch as usual.

The first call launches as usual, which loads and tunes the kernels. The second captures. An argument that has
moved between two calls is from then on copied into a buffer, unless it is anchored: a parameter, a frozen
copy, a saved activation, or a tensor that the trace writes. When one of those moves and stays, the trace is
captured again.
"""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import is_static
from sferic.ir.trace import Trace
from sferic.runtime.graphs import safety
from sferic.runtime.graphs.graph import Graph, addresses
from sferic.runtime.graphs.results import is_lent

MOST_GRAPHS = 16  # of one trace: each set of sizes has its own, with its own memory
_MOST_REMEMBERED = 256  # sets of sizes that have no graph yet
_REPLAYS_PER_CAPTURE = 32  # that earn another capture, beyond the first ones


@dataclasses.dataclass
class _Series:
    """The calls that have the same sizes and numbers."""

    addresses: dict[int, int]  # of the tensors, by position, in the last call
    copied: set[int] = dataclasses.field(default_factory=set)
    anchored: set[int] = dataclasses.field(default_factory=set)
    graph: Graph | None = None


def _library_settings() -> tuple[Any, ...]:
    """These choose among a library's kernels when an operator is called, and a graph keeps the choice."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        cuda.matmul.fp32_precision,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


class GraphedTrace:
    """Stands in for `run`, which takes a list of the trace's arguments and may empty it."""

    def __init__(self, trace: Trace, run: Callable[[list[Any]], Any], prepared: Collection[Proxy]) -> None:
        self.captures = self.replays = 0
        self.refusal: str | None = None  # why no call is replayed
        self.hindrances: dict[str, int] = {}  # why some were not, and how many
        self._trace, self._run = trace, run
        self._tied = safety.tied_to_their_memory(trace) | {
            i for i, arg in enumerate(trace.args) if arg in prepared
        }
        self._numbers = [i for i, arg in enumerate(trace.args) if not isinstance(arg, TensorProxy)]
        self._resizable = [
            position
            for position, arg in enumerate(trace.args)
            if isinstance(arg, TensorProxy) and not all(map(is_static, (*arg.shape, *arg.strides)))
        ]
        self._series: dict[Any, _Series] = {}
        self._lock = threading.RLock()
        if (reason := safety.why_results_are_awkward(trace)) is not None:
            self._refuse(reason)

    def __call__(self, *args: Any) -> Any:
        return self.consume(list(args))

    def consume(self, arguments: list[Any]) -> Any:
        if self.refusal is None and not torch.cuda.is_current_stream_capturing():
            with self._lock:
                if (graph := self._graph_for(arguments)) is not None:
                    self.replays += 1
                    return graph.replay(arguments)
        return self._run(arguments)

    def describe(self) -> list[str]:
        if self.refusal is not None:
            return [f"A graph is off, because {self.refusal}"]
        return [f"{count} calls launched as usual: {reason}" for reason, count in self.hindrances.items()]

    def _graph_for(self, args: Sequence[Any]) -> Graph | None:
        key = (
            _library_settings(),
            *(repr(args[position]) for position in self._numbers),
            *((args[position].shape, args[position].stride()) for position in self._resizable),
        )
        series = self._series.get(key)
        if series is None:
            if len(self._series) >= _MOST_REMEMBERED:
                self._series = {key: kept for key, kept in self._series.items() if kept.graph is not None}
            self._series[key] = _Series(addresses(args))
            return None
        if series.graph is not None and series.graph.fits(args):
            series.addresses, hindrance = series.graph.addresses, None
        else:
            hindrance = self._capture(series, args)
        if hindrance is None and series.graph is not None:
            hindrance = series.graph.hindrance(args)
        if hindrance is None:
            return series.graph
        self.hindrances[hindrance] = self.hindrances.get(hindrance, 0) + 1
        return None

    def _capture(self, series: _Series, args: Sequence[Any]) -> str | None:
        """Give the series a graph that fits these arguments, or say why not."""
        before, series.addresses = series.addresses, addresses(args)
        lent = {position for position in before if is_lent(args[position])}
        moved = {position for position in before if series.addresses[position] != before[position]} - lent
        series.anchored |= lent | self._tied | {i for i in before if isinstance(args[i], torch.nn.Parameter)}
        if moved & series.anchored:
            return "an argument that the graph reads in place had moved"
        if series.graph is None and sum(s.graph is not None for s in self._series.values()) >= MOST_GRAPHS:
            return f"it has {MOST_GRAPHS} graphs for other sizes or numbers, which is the limit"
        if self.captures >= 2 * MOST_GRAPHS + self.replays // _REPLAYS_PER_CAPTURE:
            return "its arguments move too often for captures to pay"
        series.copied, series.graph = (series.copied | moved) - series.anchored, None
        (device,) = safety.gpus_of(self._trace)
        try:
            series.graph = Graph(self._trace, self._run, args, device, series.copied)
        except Exception as error:
            first = error.__context__ or error  # ending a spoilt capture raises too
            message, _, _ = str(first).partition("\n")
            self._refuse(f"capturing it raised {type(first).__name__}: {message}")
            return self.refusal
        self.captures += 1
        return None

    def _refuse(self, reason: str) -> None:
        self.refusal, self._series = reason, {}
        warnings.warn(
            f"Sferic runs `{self._trace.name}` without a CUDA graph, because {reason}", stacklevel=2
        )
