"""Time a function's candidates on the GPU, and remember the fastest on disk."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton

from sferic.executors.kernels import choices
from sferic.executors.triton.function import Blocks, Function

_TURNS = 9
_LEAST_GAIN = 1.02  # over the first candidate, so that noise does not choose


def is_wanted(function: Function) -> bool:
    return choices.may_measure() and len(function.candidates) > 1 and not function.writes


def record_of(function: Function, device: int, *question: str) -> Path:
    function = function.tuned_as or function
    sizes = [elements.bit_length() for _, elements in function.traffic]
    facts = function.source, function.signature(False), function.candidates, sizes, *question
    return choices.record_for("triton", facts, torch.cuda.get_device_name(device), triton.__version__)


def recall(function: Function, device: int) -> Blocks | None:
    """A record that is missing or damaged names no candidate."""
    recalled = choices.recall(record_of(function, device))
    return next((blocks for blocks in function.candidates if repr(blocks).encode() == recalled), None)


def remember(function: Function, device: int, blocks: Blocks) -> None:
    choices.remember(record_of(function, device), repr(blocks).encode())


def fastest(launches: Sequence[Callable[[], None]], device: int) -> int:
    """The position of the launch to keep."""
    times = milliseconds(launches, device)
    best = min(range(len(times)), key=times.__getitem__)
    return best if times[best] * _LEAST_GAIN < times[0] else 0


def milliseconds(launches: Sequence[Callable[[], None]], device: int) -> list[float]:
    """Overwriting the cache before each launch also keeps the GPU busy while Python queues the launch."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.empty(max(2**27, 2 * cache_bytes), dtype=torch.uint8, device=torch.device("cuda", device))
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in launches]
    for _ in range(_TURNS):
        for launch, own in zip(launches, spans):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            filler.zero_()
            start.record()
            launch()
            end.record()
            own.append((start, end))
    end.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own) for own in spans]
