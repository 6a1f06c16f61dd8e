"""Results that each read a small window of their input.

A window's elements are strided views of the input, one for each *tap*. Where windows hang over an edge,
the result is joined from pieces that have fewer taps. So nothing is padded, and no load needs a mask.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from sferic.ir.decompositions.images import joined
from sferic.ir.decompositions.value import Value, full, require, where
from sferic.ir.sizes import Size, can_rely_on, hint, is_static, is_zero, surely

# Beyond these, a kernel's code grows too long, and torch's loops do better.
MOST_TAPS, _MOST_PIECES = 27, 9


class Window(NamedTuple):
    """Along one dimension, result `i` reads the positions `i * step + tap * spacing - padding`."""

    width: int
    step: int
    padding: int = 0
    spacing: int = 1

    def offsets(self) -> list[int]:
        return [tap * self.spacing - self.padding for tap in range(self.width)]

    def reversed(self) -> Window:
        """Over the results: those that read some position among the `step` from `i * step` on."""
        back, ahead = max(self.offsets()) // self.step, -(min(self.offsets()) // self.step)
        return Window(back + ahead + 1, 1, back)


class Run(NamedTuple):
    """Consecutive results along one dimension, for which the same offsets fall inside the input.

    An offset is `in_doubt` if a symbolic size decides whether it reads the last position or none.
    """

    start: Size
    length: Size
    offsets: list[int]
    in_doubt: Sequence[int] = ()


def _runs(size: Size, count: Size, window: Window) -> list[Run]:
    step, offsets = window.step, window.offsets()

    def from_start(i: int) -> list[int]:
        return [o for o in offsets if i * step + o >= 0]

    def near_end(i: Size, candidates: list[int]) -> Run:
        inside = [o for o in candidates if not surely(i * step + o, ">=", size)]
        # A guard on these would compile again for each remainder of the size.
        in_doubt = [o for o in inside if not surely(i * step + o, "<", size)]
        require(all(surely(i * step + o, ">=", size - 1) for o in in_doubt))
        return Run(i, 1, inside, in_doubt)

    first = -(min(0, *offsets) // step)
    fitting = (n for n in range(_MOST_PIECES) if surely((count - 1 - n) * step + max(offsets), "<", size))
    last = next(fitting, _MOST_PIECES)
    require(first + last < _MOST_PIECES)
    if is_static(count) and first + last >= count:
        return [near_end(i, from_start(i)) for i in range(hint(count))]
    require(not first + last or can_rely_on(count, ">=", first + last))
    return [
        *(Run(i, 1, from_start(i)) for i in range(first)),
        Run(first, count - first - last, offsets),
        *(near_end(count - n, offsets) for n in range(last, 0, -1)),
    ]


class Stencil:
    """Results at `counts` positions along some `dims`, which read tensors with the shape of `like`."""

    def __init__(
        self, like: Value, dims: Sequence[int], counts: Sequence[Size], windows: Sequence[Window]
    ) -> None:
        require(not is_zero(like.proxy.numel()) and math.prod(w.width for w in windows) <= MOST_TAPS)
        self._dims, self._steps = dims, [window.step for window in windows]
        self._runs = list(map(_runs, [like.shape[dim] for dim in dims], counts, windows))
        require(math.prod(map(len, self._runs)) <= _MOST_PIECES)

    def joined(self, compute: Callable[[Sequence[Run]], list[Value]], *chosen: Run) -> list[Value]:
        """`compute` gives the results for one piece, which is a run along each dimension."""
        if len(chosen) == len(self._dims):
            return compute(chosen)
        parts = [self.joined(compute, *chosen, run) for run in self._runs[len(chosen)]]
        return [joined(each, self._dims[len(chosen)]) for each in zip(*parts)]

    def taps(self, piece: Sequence[Run]) -> list[tuple[int, ...]]:
        return list(itertools.product(*(run.offsets for run in piece)))

    def read(self, x: Value, piece: Sequence[Run], tap: Sequence[int], outside: float = 0) -> Value:
        shape, strides, start = list(x.shape), list(x.proxy.strides), 0
        conditions = []
        for dim, step, run, offset in zip(self._dims, self._steps, piece, tap):
            position = run.start * step + offset
            if offset in run.in_doubt:
                conditions.append(full((), position, torch.int64, x.device) < shape[dim])
                position = shape[dim] - 1
            start += position * strides[dim]
            shape[dim], strides[dim] = run.length, strides[dim] * step
        value = x.view(shape, strides, start)
        for is_inside in conditions:
            value = where(is_inside, value, outside)
        return value
