"""Do work a little later in another thread, so that it delays no first result, and at the latest on exit."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable

from sferic.turns import tracing_lock

_SECONDS_OF_DELAY = 3.0

_jobs: collections.deque[Callable[[], None]] = collections.deque()
_has_thread = threading.Lock()


def later(job: Callable[[], None]) -> None:
    _jobs.append(job)
    _start()


def finish() -> None:
    """Do now what is waiting. While a job runs, no thread traces, and none forks."""
    while True:
        with tracing_lock:
            if not _jobs:
                return
            _jobs.popleft()()


def _start() -> None:
    if _jobs and _has_thread.acquire(blocking=False):
        try:
            threading.Thread(target=_work, name="sferic-storing", daemon=False).start()
        except RuntimeError:  # no thread can start while Python shuts down
            _has_thread.release()
            finish()


def _work() -> None:
    """Python waits for this thread on exit, also in a multiprocessing worker, which skips atexit."""
    try:
        threading.main_thread().join(_SECONDS_OF_DELAY)
        finish()
    finally:
        _has_thread.release()
    _start()  # for a job that has come in between


def _leave_to_parent() -> None:
    global _has_thread
    _jobs.clear()
    _has_thread = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
