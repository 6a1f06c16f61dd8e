"""Choose whether the lanes of a vector run along a nest's inner loops, or along its last outer variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.executors.c.staging import accesses, has_gaps, tensor_of
from sferic.executors.c.streaming import CACHE_LINE
from sferic.executors.kernels.costs import total_price
from sferic.executors.kernels.form import Nest
from sferic.executors.kernels.index import Var, iterations
from sferic.executors.kernels.loops import without_reuse
from sferic.ir.sizes import can_rely_on, hint, is_static

SCALAR = 10  # the price of an instruction, however few of its lanes are used
_SHORT_VECTOR, _NARROW, _LONG = 8, 32, 256  # elements
_STRIDED = 12  # to put an element in its lane, or take it from there; twice that from a cache line of its own
_REDUCTION = 160  # to combine the lanes' partial results
_LATENCY = 3  # instructions that could run while a running total waits for the one before
_LEAD = 0.8  # rows share out better among threads
_LEAST_TELLING_WORK = 2**14


def runs_by_columns(nest: Nest) -> bool:
    if not nest.outer or not nest.loops:
        return bool(nest.outer)
    column = nest.outer[-1]
    columns = _supposed(column, nest)
    by_rows = float(SCALAR * total_price(s for s in nest.body if s not in nest.loops))
    by_columns = _pass_over([s for s in nest.body if s not in nest.loops], column, columns) / columns
    for loop in nest.loops:
        *slow, fast = loop.variables
        repeats, length = hint(iterations(slow)), _supposed(fast, nest)
        steps = [*loop.body, *loop.reductions]
        one_by_one = SCALAR * length * (total_price(steps) if loop.scatters else _LATENCY * len(loop.scans))
        by_rows += repeats * (_pass_over(steps, fast, length) + one_by_one) + _REDUCTION * len(
            loop.reductions
        )
        steps = [*without_reuse(loop).body, *loop.reductions * 3]  # the partial results are in memory
        by_columns += repeats * length * _pass_over(steps, column, columns) / columns
    return by_columns < _LEAD * by_rows


def _supposed(var: Var, nest: Nest) -> int:
    """A symbolic extent counts as short only in a large nest, and under a guard."""
    is_telling = hint(nest.rows) * max(hint(loop.length) for loop in nest.loops) >= _LEAST_TELLING_WORK
    if is_static(var.extent) or (is_telling and can_rely_on(var.extent, "<=", _NARROW)):
        return max(1, hint(var.extent))
    if is_static(nest.rows) and nest.rows >= _LEAST_TELLING_WORK:  # so many short rows deserve another kernel
        can_rely_on(var.extent, ">=", _SHORT_VECTOR)
    return max(hint(var.extent), _LONG)


def _pass_over(body: Sequence[Any], var: Var, length: int) -> int:
    if length < _SHORT_VECTOR:
        lanes = SCALAR * length.bit_count()
    else:
        lanes = SCALAR * -(-length // _SHORT_VECTOR) if length < _NARROW else length + SCALAR * (length % 4)
    return (
        lanes * total_price(body)
        + length * sum(_scattering(each, var) for each in accesses(body))
        + 2 * SCALAR
    )


def _scattering(access: Any, var: Var) -> int:
    gap = abs(hint(access.index.stride(var))) * tensor_of(access).dtype.itemsize
    return has_gaps(access, var) * _STRIDED * (1 if 0 < gap < CACHE_LINE else 2)
