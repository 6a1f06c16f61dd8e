"""Who may compile, and when: the locks between threads, and the switch that stops it."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

# Tracing changes outside objects for a moment, so only one thread traces at a time, and a fork waits for it.
# Passes and builds need only their function's lock.
tracing_lock: Any = threading.RLock()
_function_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()
_compiling_threads: set[int] = set()
_is_allowed = True

_RARELY = 100_000


def set_compiling(allowed: bool) -> None:
    """With False, no jitted function in the process compiles. A call that no trace fits runs eagerly."""
    global _is_allowed
    if not isinstance(allowed, bool):
        raise TypeError(f"set_compiling takes True or False, got {allowed!r}")
    _is_allowed = allowed


def is_compiling_allowed() -> bool:
    return _is_allowed


@contextlib.contextmanager
def turn_to_compile(function: Any) -> Iterator[None]:
    """A thread that is compiling already waits for no other, which may be waiting for it."""
    thread = threading.get_ident()
    if thread in _compiling_threads or tracing_lock._is_owned():
        yield
        return
    with _function_locks.setdefault(function, threading.Lock()), _collecting_rarely():
        try:
            _compiling_threads.add(thread)
            yield
        finally:
            _compiling_threads.discard(thread)


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Compiling makes many objects that live on, and a full collection walks all of torch's too.

    Of threads that overlap, only the one that has raised the threshold puts it back.
    """
    before = gc.get_threshold()
    try:
        if 0 < before[0] < _RARELY:
            gc.set_threshold(_RARELY, *before[1:])
        yield
    finally:
        if 0 < before[0] < _RARELY:
            gc.set_threshold(*before)


def _forget_other_threads() -> None:
    _function_locks.clear()
    _compiling_threads.intersection_update([threading.get_ident()])
    tracing_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=tracing_lock.acquire,
        after_in_parent=tracing_lock.release,
        after_in_child=_forget_other_threads,
    )
