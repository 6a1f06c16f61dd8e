"""The private names of torch's profiler that Sferic uses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

# Unlike `record_function`, this adds no microseconds of its own to what it measures.
labelled_range: Any = torch._C._profiler._RecordFunctionFast

# Every call of a trace with kernels asks this, so it has no Python frame.
is_profiling: Callable[[], bool] = functools.partial(getattr, profiler, "_is_profiler_enabled")
