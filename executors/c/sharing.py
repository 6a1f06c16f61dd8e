"""Estimate a nest's work, to decide into how many tasks it is cut and how many threads take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.executors.kernels.form import Nest
from sferic.executors.kernels.loops import EXPENSIVE
from sferic.ir.sizes import Size, hint, is_static

WORK_PER_THREAD = 3 * 2**15  # cheap statements; fewer are not worth waking a thread for
_FEWEST_BANDS, _FEWEST_SYMBOLIC_BANDS, _MOST_BANDS = 8, 16, 128
_LEAST_ROWS_IN_BAND, _MOST_ROWS_IN_BAND = 32, 256
_LEAST_WORK_IN_BAND = 4 * WORK_PER_THREAD  # handing the sums on to the next band takes half a microsecond


def work_of(nest: Nest) -> Size:
    def cost(body: Sequence[Any]) -> int:
        return sum(12 if getattr(statement, "op", None) in EXPENSIVE else 1 for statement in body)

    return nest.rows * (cost(nest.body) + sum(loop.length * cost(loop.body) for loop in nest.loops))


def band_count(nest: Nest) -> int:
    """For column sums. Short bands occupy more cores, and keep each sum of floats short."""
    rows = hint(nest.rows)
    by_work = min(rows // _LEAST_ROWS_IN_BAND, hint(work_of(nest)) // _LEAST_WORK_IN_BAND)
    fewest = _FEWEST_BANDS if is_static(nest.rows) else _FEWEST_SYMBOLIC_BANDS  # there may be many more rows
    return min(_MOST_BANDS, max(fewest, by_work, rows // _MOST_ROWS_IN_BAND))
