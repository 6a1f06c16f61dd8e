"""Capture the launches of a function, and leave torch usable if that fails."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sferic.ir.private import cuda_private

_lock = threading.Lock()  # torch allows one capture at a time


def capture(run: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Nothing runs. The tensors that `run` returns get their values from each replay of the graph."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    with _lock, _undisturbed(), torch.cuda.stream(side):
        side.wait_stream(current)
        try:
            return _capture(run, device)
        except Exception:
            # Random operators refuse to run until some capture has ended properly.
            with contextlib.suppress(Exception):
                _capture(lambda: torch.zeros(1, device=device), device)
            raise
        finally:
            current.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(run: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # The generator's state for graphs is made here, and written in any mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return graph, run()
    finally:
        try:
            graph.capture_end()
        except Exception:
            cuda_private.abandon_pool(device.index, pool)
            raise


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting garbage may free a graph or unload a kernel, either of which would spoil a capture.

    cuBLAS gets a workspace inside the graph's own memory, where nobody else can use or free it. Autocast
    casts each weight anew, since a graph would go on reading a cached cast after that had been freed.
    """
    was_collecting, was_caching = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    cuda_private.forget_cublas_workspaces()
    torch.cuda.empty_cache()  # during a capture, the allocator cannot give memory back to make room
    try:
        yield
    finally:
        cuda_private.forget_cublas_workspaces()
        torch.set_autocast_cache_enabled(was_caching)
        if was_collecting:
            gc.enable()
