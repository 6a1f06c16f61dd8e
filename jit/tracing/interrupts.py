"""Keep signal handlers out of tracing, which changes the user's objects and must get to change them back."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Interrupted(BaseException):
    """Ends a tracing attempt so that a signal's handler can run. If that returns, tracing starts again."""


@contextmanager
def signals_deferred(stop: Callable[[BaseException], None], served: set[int]) -> Iterator[None]:
    """Run the handlers of signals when the block ends, and hasten that end with `stop`.

    A signal in `served` has ended an attempt before. It waits, or a timer would never let tracing finish.
    A second SIGINT is delivered at once, for a block that is stuck.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = signal.valid_signals() if is_main else ()
    handlers: dict[int, Any] = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    pending: dict[int, Any] = {}

    def defer(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in pending:
            try:
                handlers[number](number, frame)
            except BaseException as error:
                stop(error)  # whatever the program catches
                raise
        pending[number] = frame
        if number not in served:
            served.add(number)
            stop(Interrupted())

    def deliver(number: int) -> None:
        if number in pending:
            handlers[number](number, pending.pop(number))

    with ExitStack() as stack:  # which goes on to the others if one handler raises
        for number in handlers:
            stack.callback(deliver, number)
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, defer)
        yield
