"""Build kernels on several cores."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def results_in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], most_threads: int | None = None
) -> list[Result]:
    """What fails is tried again alone: Python 3.11 fails now and then if two threads parse at once."""
    attempts = zip(items, in_parallel(work, items, most_threads))
    return [work(item) if outcome.exception() else outcome.result() for item, outcome in attempts]


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], most_threads: int | None = None
) -> list[Future[Result]]:
    """The finished outcome for each item. They are begun in order, and the calling thread takes its share.

    Python's own pools take no work once the main script has ended, though other threads may run on.
    """
    outcomes: list[Future[Result]] = [Future() for _ in items]
    waiting = collections.deque(zip(items, outcomes))

    def serve() -> None:
        with contextlib.suppress(IndexError):  # nothing is waiting
            while True:
                item, outcome = waiting.popleft()
                try:
                    outcome.set_result(work(item))
                except Exception as error:
                    outcome.set_exception(error)

    helpers: list[threading.Thread] = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            for _ in range(min(len(items), os.cpu_count() or 1, most_threads or len(items)) - 1):
                (helper := threading.Thread(target=serve, name="sferic-build")).start()
                helpers.append(helper)
        serve()
    finally:
        waiting.clear()  # after an interrupt, only what has begun is finished
        for helper in helpers:
            helper.join()
    return outcomes
