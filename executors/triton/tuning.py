"""Time a function's candidates on the GPU, and remember the fastest on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton

from sferic.executors.kernels.cache import cache_folder
from sferic.executors.triton.function import Blocks, Function

_TURNS = 9
_LEAST_GAIN = 1.02  # over the first candidate, so that noise does not choose


def is_wanted(function: Function) -> bool:
    """Block sizes decide the order of a sum, so timings must not choose them when runs have to repeat."""
    is_allowed = os.environ.get("SFERIC_AUTOTUNE") != "0" and not torch.are_deterministic_algorithms_enabled()
    return is_allowed and len(function.candidates) > 1 and not function.writes


def _record(function: Function, device: int) -> Path:
    sizes = [elements.bit_length() for _, elements in function.traffic]
    facts = function.source, function.signature(False), function.candidates, sizes
    key = repr((facts, torch.cuda.get_device_name(device), triton.__version__))
    return cache_folder("triton") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.choice"


def recall(function: Function, device: int) -> Blocks | None:
    """A record that is missing or damaged names no candidate."""
    with contextlib.suppress(OSError):
        return {repr(b).encode(): b for b in function.candidates}.get(_record(function, device).read_bytes())
    return None


def remember(function: Function, device: int, blocks: Blocks) -> None:
    record = _record(function, device)
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as draft:
            draft.write(repr(blocks))
        os.replace(draft.name, record)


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
