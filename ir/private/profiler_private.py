"""The private names of torch's profiler that Sferic uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

# Unlike `record_function`, this adds no microseconds of its own to what it measures.
labelled_range: Any = torch._C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def call_on_change(listener: Callable[[], None]) -> None:
    """Call `listener` whenever a profiler has started or stopped."""

    def then_listener(hook: Callable[[], None]) -> Callable[[], None]:
        def both() -> None:
            hook()
            listener()

        return both

    for name in ("_run_on_profiler_start", "_run_on_profiler_stop"):
        setattr(profiler, name, then_listener(getattr(profiler, name)))
