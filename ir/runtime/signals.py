"""Tell an error of a signal's handler from one of the code that it has interrupted."""

from __future__ import annotations

import itertools
import traceback


def pass_on_if_from_signal(error: BaseException) -> None:
    """For code that is about to swallow an error. A signal's handler may raise anything, at any line.

    Python gives a handler the frame that it interrupts, which is then also its caller.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for caller, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if any(item is caller for item in (value if type(value) is tuple else [value])):
                raise error
