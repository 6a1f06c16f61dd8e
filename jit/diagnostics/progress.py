"""Time a compilation, and show on a terminal how a long one is getting on."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from sferic.ir.stopwatch import Stopwatch

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_UPDATES = 0.1
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def compiling(name: str) -> Iterator[Stopwatch]:
    stopwatch, done, stream = Stopwatch("tracing"), threading.Event(), sys.stderr
    display = threading.Thread(target=_display, args=(name, stopwatch, done, stream), daemon=True)
    if _is_terminal(stream):
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            display.start()
    try:
        with stopwatch.running():
            yield stopwatch
    finally:
        done.set()
        if display.is_alive():
            display.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


def _display(name: str, stopwatch: Stopwatch, done: threading.Event, stream: TextIO) -> None:
    started = time.perf_counter()
    if done.wait(_QUIET_SECONDS):
        return
    with contextlib.suppress(OSError, ValueError):
        while not done.is_set():
            line = f"Sferic is compiling {name}: {time.perf_counter() - started:.0f} s, {stopwatch.stage}"
            line = line if line.isprintable() else ascii(line)
            print(
                _CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=stream, flush=True
            )
            done.wait(_SECONDS_BETWEEN_UPDATES)
        print(_CLEAR_LINE, end="", file=stream, flush=True)
