"""Choose what each pass over a row fetches ahead.

A nest that passes over a row several times waits for memory in the pass that first reads it and in the one
that writes, and leaves memory idle in between. The idle passes can fetch for the others.
"""

from __future__ import annotations

from typing import NamedTuple

from sferic.executors.c.streaming import is_streamed
from sferic.executors.kernels.costs import total_price
from sferic.executors.kernels.form import Kernel, Loop, Nest, Store
from sferic.executors.kernels.index import Affine
from sferic.ir import TensorProxy
from sferic.ir.sizes import hint, is_one, is_zero

_FEWEST_ELEMENTS = 2**17  # fewer are in the cache anyway
_LONGEST_ROW = 2**16


class Fetch(NamedTuple):
    tensor: TensorProxy
    position: Affine


def fetches(nest: Nest, kernel: Kernel) -> dict[Loop, list[Fetch]]:
    loops = nest.loops
    if len(loops) < 2 or not nest.outer or hint(nest.rows * loops[0].length) < _FEWEST_ELEMENTS:
        return {}
    if any(loop.variables != loops[0].variables for loop in loops) or hint(loops[0].length) > _LONGEST_ROW:
        return {}
    row, fast = nest.outer[-1], loops[0].variables[-1]
    first_use: dict[Fetch, Loop] = {}
    for loop in loops:
        for statement in loop.body:
            is_memory = isinstance(statement, Store) or statement.op == "load"
            index = statement.index
            if (
                is_memory
                and index
                and index.is_plain
                and is_one(index.stride(fast))
                and not is_zero(index.stride(row))
                and not is_streamed(statement, fast, kernel)
            ):
                tensor = statement.tensor if isinstance(statement, Store) else statement.detail
                first_use.setdefault(Fetch(tensor, index), loop)
    chosen: dict[Loop, list[Fetch]] = {loop: [] for loop in loops}
    for fetch, user in first_use.items():
        # The pass with most to compute has most time. One that comes later works for the next row.
        idle = max((loop for loop in loops if loop is not user), key=lambda loop: _spare_time(loop, chosen))
        is_later = loops.index(idle) > loops.index(user)
        chosen[idle].append(
            fetch._replace(position=fetch.position.shifted(fetch.position.stride(row) * is_later))
        )
    return chosen


def _spare_time(loop: Loop, chosen: dict[Loop, list[Fetch]]) -> int:
    return total_price(loop.body) - 4 * len(chosen[loop])
