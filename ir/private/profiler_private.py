"""The private names of torch's profiler that Sferic uses."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch.autograd import profiler

from sferic.ir.private.binding import optional

# Unlike `record_function`, this adds no microseconds of its own to what it measures.
labelled_range = optional(
    "torch._C._profiler._RecordFunctionFast",
    "a profile shows kernels as slower than they are",
    profiler.record_function,
)

optional("torch.autograd.profiler._is_profiler_enabled", "a profile does not name kernels")
# Every call of a trace with kernels asks this, so it has no Python frame.
is_profiling: Callable[[], bool] = functools.partial(getattr, profiler, "_is_profiler_enabled", False)
