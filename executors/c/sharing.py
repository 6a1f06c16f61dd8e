"""Estimate a nest's work, to decide into how many tasks it is cut and how many threads take them."""

from __future__ import annotations

from sferic.executors.kernels.costs import total_price
from sferic.executors.kernels.form import Nest
from sferic.ir.sizes import Size, hint, is_static

WORK_PER_THREAD = 3 * 2**15  # in the unit of prices; less is not worth waking a thread for
_FEWEST_BANDS, _FEWEST_SYMBOLIC_BANDS, _MOST_BANDS = 8, 16, 128
_LEAST_ROWS_IN_BAND, _MOST_ROWS_IN_BAND = 32, 256
_LEAST_WORK_IN_BAND = 4 * WORK_PER_THREAD  # handing the sums on to the next band takes half a microsecond


def work_of(nest: Nest) -> Size:
    loops = sum(loop.length * total_price(loop.body) for loop in nest.loops)
    return nest.rows * (total_price(nest.body) + loops)


def band_count(nest: Nest) -> int:
    """For column sums. Short bands occupy more cores, and keep each sum of floats short."""
    rows = hint(nest.rows)
    by_work = min(rows // _LEAST_ROWS_IN_BAND, hint(work_of(nest)) // _LEAST_WORK_IN_BAND)
    fewest = _FEWEST_BANDS if is_static(nest.rows) else _FEWEST_SYMBOLIC_BANDS  # there may be many more rows
    return min(_MOST_BANDS, max(fewest, by_work, rows // _MOST_ROWS_IN_BAND))
