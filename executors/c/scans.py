"""Print a nest with running totals along its rows.

A total goes element by element. So a row is taken in chunks, and what comes before and after a total has
loops of its own over the chunk, which can be vectorized.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from sferic.executors.c.expressions import TYPES
from sferic.executors.c.nests import ByRows
from sferic.executors.kernels.form import Expr, Loop, Store

_CHUNK = 64


class ByScannedRows(ByRows):
    carry_lane = "0"

    def _loop(self, loop: Loop) -> None:
        if not loop.scans:
            super()._loop(loop)
            return
        length = self.spell(loop.length)
        steps = [list(step) for _, step in itertools.groupby(loop.body, loop.scans.__contains__)]
        passed = _passed_on(loop, steps)
        self.declare_kept_rows(loop)
        self.start_reductions(loop, _CHUNK, 0)
        with self.block(""):  # another loop may make the same totals
            self.start_scans(loop, 1)
            with self.block(f"for (i64 first = 0; first < {length}; first += {_CHUNK})"):
                self.lines.add(f"i64 width = {length} - first < {_CHUNK} ? {length} - first : {_CHUNK};")
                self.lines.add(
                    *(f"{TYPES[expr.dtype][0]} {self.variable(expr)}[{_CHUNK}];" for expr in passed)
                )
                self.arrays.update(passed)
                with self._chunk(loop):
                    self.take_reused(loop)
                for step in steps:
                    with self._chunk(loop):
                        for statement in step:
                            self.statement(statement)
                with self._chunk(loop):
                    self.add_terms(loop)
                    self.keep(loop)
                self.arrays.difference_update(passed)
        self.finish_reductions(loop, _CHUNK)

    @contextmanager
    def _chunk(self, loop: Loop) -> Iterator[None]:
        with self.block("for (i64 lane = 0; lane < width; lane++)"):
            self.lines.add(f"i64 {loop.variables[0].name} = first + lane;")
            yield


def _passed_on(loop: Loop, steps: list[list[Expr | Store]]) -> list[Expr]:
    """The values that another step than their own reads."""
    wanted = {*loop.keeps, *(reduction.args[0] for reduction in loop.reductions)}
    passed: list[Expr] = []
    for step in reversed(steps):
        passed += [statement for statement in step if isinstance(statement, Expr) and statement in wanted]
        wanted.update(part for s in step for part in ([s.value] if isinstance(s, Store) else s.inputs))
    return [*passed, *loop.reuses]
