"""Choose the `for` loops that become one line of the trace, and watch them until they can.

The first iteration is traced like any other code, and shows what changes from one to the next. If that is
only tensors and counters, the rest of the loop is **rolled**. Otherwise it is cut, or unrolled.
"""

from __future__ import annotations

import dataclasses
import operator
import sys
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import flow, iterators
from sferic.interpreter.frame import Frame
from sferic.interpreter.iterators import RANGE_ITERATOR, Rows
from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort, Crash, DeferredError
from sferic.ir.private import torch_private
from sferic.ir.recording.loops import Loop
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.recording.stand_in import class_of
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.sizes import current_value, is_from_data, is_static
from sferic.ir.symbolic.nodes import from_torch
from sferic.tracing.cut_finding import cuts_rows, loop_over_result
from sferic.tracing.cuts import Cut, CutsChanged
from sferic.tracing.loops.iteration import Changes, Iterations, Sight, Unsettled
from sferic.tracing.loops.state import Unsuitable

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

# A loop of fixed length runs faster unrolled, since its iterations fuse. It is rolled if it has both:
_LEAST_ITERATIONS = 32
_LEAST_OPERATIONS = 600
_MOST_WATCHED = 3  # iterations
_REFERENCES_OF_A_TEMPORARY = 2  # from the stack, and as the argument of `getrefcount`


@dataclasses.dataclass
class _Watched:
    iterator: Any
    iterations: Iterations
    sight: Sight
    operations: int  # that the trace had at that sight
    is_committed: bool  # the iterator is no good for unrolling
    number: int = 0  # of iterations so far
    is_rolling: bool = False


class Roller:
    def __init__(self, m: Tracer) -> None:
        self.m = m
        self._watched: dict[tuple[Frame, int], _Watched] = {}
        self._expected: set[Cut] = set()  # loops that were given an iterator which only suits rolling
        self._unrolled: set[Cut] = set()

    def watches(self, frame: Frame, loop: flow.Loop) -> bool:
        return (frame, loop.start) in self._watched

    def expects(self, loop: Cut | None) -> bool:
        """Whether the loop may be rolled. If so, it must be."""
        if loop is None or not self._may_roll(loop):
            return False
        self._expected.add(loop)
        return True

    def _may_roll(self, loop: Cut) -> bool:
        m, cuts = self.m, self.m.cutter.cuts
        is_possible = (
            cuts.allows_rolling and not m.function_modes.stack and not torch_private.is_transformed()
        )
        is_cut = any(flow.for_loop(*loop).holds(position) for position in cuts.positions_in(loop.code))
        is_refused = loop in self._unrolled or m.must_be_fixed(loop)
        return is_possible and not (is_cut or is_refused or flow.for_loop(*loop).leaves_early)

    def at_head(self, frame: Frame) -> None:
        """The frame is about to take a `for` loop's next item."""
        loop, watched = Cut(frame.code, frame.position - 1), self._watched.get((frame, frame.position - 1))
        if watched is None or watched.iterator is not frame.stack[-1]:
            self._begin(frame, loop)
        elif not watched.is_rolling:
            watched.number += 1
            try:
                if self._try_to_roll(watched, loop):
                    del self._watched[frame, loop.position]
                elif watched.number == _MOST_WATCHED:
                    raise Unsuitable("changes more than tensors and counters")
            except Unsuitable as why:
                self._give_up(frame, loop, watched.is_committed, why)

    def _begin(self, frame: Frame, loop: Cut) -> None:
        is_committed = bool(self._expected) and loop in self._expected
        if not is_committed and not (_is_long_range(frame.stack) and self._may_roll(loop)):
            return
        self._expected.discard(loop)
        try:
            if (iterator := iterators.counted(frame.stack[-1])) is None:
                raise Unsuitable("takes its items from more than ranges and tensors")
            frame.stack[-1], iterations = iterator, Iterations(self.m, frame)
            sight, operations = iterations.look(), self.m.recorder.operation_count
            self._watched[frame, loop.position] = _Watched(
                iterator, iterations, sight, operations, is_committed
            )
        except Unsuitable as why:
            self._give_up(frame, loop, is_committed, why)

    def _give_up(self, frame: Frame, loop: Cut, is_committed: bool, why: Unsuitable) -> None:
        if is_committed:
            raise NeedsConcrete([loop], f"a loop that {why}", self.m.location())
        self._watched.pop((frame, loop.position), None)
        self._unrolled.add(loop)
        counting = frame.stack[-1]
        frame.stack[-1] = iter(range(counting.count, counting.stop, counting.step))

    def _try_to_roll(self, watched: _Watched, key: Cut) -> bool:
        """False if the loop is to be watched for another iteration."""
        m, count = self.m, from_torch(watched.iterator.remaining())
        if count <= 0:
            return True
        operations = m.recorder.operation_count - watched.operations
        if not operations or (is_static(count) and count * operations < _LEAST_OPERATIONS):
            raise Unsuitable("has little work")
        earlier, watched.sight = watched.sight, watched.iterations.look()
        watched.operations += operations
        changes = watched.iterations.changes(earlier, watched.sight)
        if changes is None or m.must_be_fixed(attempt := (key, watched.number)):
            return False
        watched.is_rolling = True
        if not _rolls(watched, Loop(m.recorder, key, count), earlier, changes):
            m.fixed.keys.add(attempt)  # the first iterations are often special, as under `if i == 0`
            raise CutsChanged
        return True


def _rolls(watched: _Watched, loop: Loop, earlier: Sight, changes: Changes) -> bool:
    """False if it might after one more iteration. The trace is spoilt either way, unless this succeeds."""
    solver = loop.recorder.numbers.solver
    unsteady_answers = solver.unsteady_answers
    try:
        watched.iterations.roll(loop, earlier, watched.sight, changes)
    except Unsettled:
        return False
    except (Exception, Abort, Crash, DeferredError) as error:
        pass_on_if_from_signal(error)
        if solver.unsteady_answers > unsteady_answers:
            return False
        if isinstance(error, NeedsConcrete) and (loop.key not in error.keys or len(error.keys) == 1):
            raise
        loop.refuse("needs more than its index to be traced")
    return solver.unsteady_answers == unsteady_answers


def _is_long_range(stack: list[Any]) -> bool:
    if type(stack[-1]) is not RANGE_ITERATOR or sys.getrefcount(stack[-1]) != _REFERENCES_OF_A_TEMPORARY:
        return False
    return operator.length_hint(stack[-1]) >= _LEAST_ITERATIONS


@lookaside(torch.Tensor.__iter__, torch.Tensor.unbind, torch.unbind, with_original=True)
def _take_rows(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own would fix the number of rows, and make all of them at once."""
    tensor, *dims = (*args, *kwargs.values())
    dim = dims[0] if dims else 0
    is_plain = class_of(tensor) in (torch.Tensor, torch.nn.Parameter) and kwargs.keys() <= {"dim"}
    if m.frame is None or not is_plain or type(dim) is not int or len(dims) > 1:
        return DECLINED
    if (
        (loop := loop_over_result(m.frame)) is None
        or m.function_modes.stack
        or not -tensor.ndim <= dim < tensor.ndim
    ):
        return DECLINED
    size = from_torch(count := tensor.size(dim))
    is_short = is_static(size) and current_value(size) < _LEAST_ITERATIONS
    if not is_short and m.roller.expects(loop):
        return Rows(tensor, dim, count)
    is_cut = is_from_data(size) and cuts_rows(m, loop.code, current_value(size))
    return Rows(tensor, dim, count) if is_cut else DECLINED
