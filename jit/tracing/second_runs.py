"""Give up what would leave a call without a second run, unless the function is `strict`.

Only the backward pass shows whether one is needed, as for `create_graph=True`, and then it is too late to run
eagerly. Only the end of a trace shows whether one is possible, so constructs announce themselves on the way.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from sferic.ir.errors import Abort, UntraceableBackward
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker

if TYPE_CHECKING:
    from sferic.ir.recorded import Recorded
    from sferic.tracing.tracer import Tracer


class SecondRuns(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.is_derivative = False  # which has a further derivative in place of a second run
        self._of_the_call: str | None = None
        self._avoidable: Hashable | None = None

    def risked_by_call(self, construct: str) -> None:
        """For what acts on other lines, which a break would leave in another trace."""
        self._of_the_call = construct

    def risked_by_line(self, construct: str) -> None:
        if construct in self.m.opaque_backwards:
            raise Abort(Reason.NO_SECOND_RUN, construct)
        self.risked_by(construct)

    def risked_by(self, key: Hashable) -> None:
        """The next attempt finds `key` among the `opaque_backwards`. The last before the loss is blamed."""
        if self.m.recorder.keeps_autograd or self._avoidable is None:
            self._avoidable = key

    def require(self, recorded: Recorded) -> None:
        segments = recorded.backward.segments if recorded.backward else ()
        may_be_asked_for = any(segment.error is None for segment in segments) and not self.is_derivative
        if recorded.repeatable is not None or not may_be_asked_for:
            return
        if self._of_the_call is not None:
            raise Abort(Reason.NO_SECOND_RUN, self._of_the_call)
        if self._avoidable is not None:
            raise UntraceableBackward(self._avoidable)
