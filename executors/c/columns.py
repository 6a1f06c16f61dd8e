"""Print a nest whose lanes run along its last outer variable, of which each thread takes tiles.

That suits elementwise nests without inner loops, short inner loops, and reductions across the rows of memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from sferic.executors.c.expressions import TYPES
from sferic.executors.c.nests import LANES, LONGEST_FLOAT_SUM, NestEmitter
from sferic.executors.c.sharing import WORK_PER_THREAD, work_of
from sferic.executors.kernels.form import Expr, Loop, Nest, Store
from sferic.executors.kernels.index import Var
from sferic.executors.kernels.loops import without_reuse
from sferic.ir.sizes import can_rely_on, exact_quotient, fixed, hint, is_one, is_static, is_zero, surely

_ELEMENTWISE_TILE = 2048
_COLUMN_TILE = 512
_FEWEST_TILES = 4  # fewer are made narrower, for more threads to share
_MOST_COLUMNS, _FOLDS = 32, 16  # any number of columns then fills whole vectors
_FEWEST_ROWS = 4 * _FOLDS


class ByColumns(NestEmitter):
    def tile_width(self) -> int:
        columns, width = self.nest.outer[-1].extent, _COLUMN_TILE if self.nest.loops else _ELEMENTWISE_TILE
        is_few_tiles = self.nest.loops and surely(self.nest.rows, "<", _FEWEST_TILES * width)
        if is_few_tiles and hint(work_of(self.nest)) >= _FEWEST_TILES * WORK_PER_THREAD:
            width //= _FEWEST_TILES
        return min(fixed(columns), width) if is_static(columns) else width

    def emit(self) -> None:
        *slow, fast = self.nest.outer
        self._width = width = self.tile_width()
        last = fast.extent + width - 1
        with self.tasks(slow, str(last // width) if is_static(last) else f"({self.spell(last)} / {width})"):
            left = f"{self.spell(fast.extent)} - {width} * tile"
            ragged = f"{left} < {width} ? {left} : {width}"
            self.lines.add(f"i64 width = {ragged if exact_quotient(fast.extent, width) is None else width};")
            straight: list[Expr | Store] = []
            for statement in self.nest.body:
                if isinstance(statement, Loop):
                    self._straight(straight)
                    self._loop(statement)
                    straight = []
                else:
                    straight.append(statement)
            self._straight(straight)

    @contextmanager
    def _lanes(self, body: Sequence[Any] = (), count: str = "width") -> Iterator[None]:
        """`body` is given where its block has no other loop over the lanes."""
        with self.over_lanes(body, self.nest.outer[-1], f"{self._width} * tile", count, self._width):
            yield

    def _hold_for_each_lane(self, exprs: Sequence[Any]) -> None:
        for expr in exprs:
            if isinstance(expr, Expr) and expr.op != "const":
                self.lines.add(self.room.declare(TYPES[expr.dtype][0], self.variable(expr), self._width))
                self.arrays.add(expr)

    def _straight(self, statements: list[Expr | Store]) -> None:
        if statements:
            if self.nest.loops:
                self._hold_for_each_lane(statements)
            for _ in self._each_lane(statements):
                for statement in statements:
                    self.statement(statement)

    def _each_lane(self, statements: list[Expr | Store]) -> Iterator[None]:
        fast = self.nest.outer[-1]
        if self.nest.loops or not self.is_worth_chunking(statements, fast):
            with self._lanes():
                yield
            return
        rest = f"width % {LANES}" if exact_quotient(fast.extent, LANES) is None else "0"
        yield from self.chunks(
            f"(width - {rest})", rest, LANES, statements, fast, start=f"{self._width} * tile + "
        )

    def _loop(self, loop: Loop) -> None:
        self.start_reductions(loop, self._width, LONGEST_FLOAT_SUM)
        loop = without_reuse(loop)  # a tile of rows would not fit in a row buffer
        with self.block("") if loop.scans else nullcontext():  # another loop may make the same totals
            self.start_scans(loop, self._width)
            with self.counting(loop.variables), self._lanes(loop.body):
                self.loop_body(loop)
        self._end_reductions(loop)

    def _end_reductions(self, loop: Loop) -> None:
        if not loop.reductions:
            return
        self._hold_for_each_lane(loop.reductions)
        with self._lanes():
            for reduction in loop.reductions:
                self.define(reduction, f"{self.variable(reduction, 'partial')}[lane]")


def can_fold(nest: Nest) -> bool:
    if not nest.outer or not nest.loops:
        return False
    column = nest.outer[-1]
    return all(_is_dense(without_reuse(loop), column) for loop in nest.loops) and can_rely_on(
        column.extent, "<=", _MOST_COLUMNS
    )


def _is_dense(loop: Loop, column: Var) -> bool:
    """Whether each row follows the one before it in memory, in all that the loop touches."""
    row = loop.variables[-1]
    return hint(row.extent) >= _FEWEST_ROWS and all(
        (isinstance(s, Store) or s.op == "load")
        and s.index.is_plain
        and (is_one(s.index.stride(column)) or is_zero(s.index.stride(column)))
        and surely(s.index.stride(row), "==", s.index.stride(column) * column.extent)
        for s in loop.body
        if s.index is not None
    )


class ByFoldedColumns(ByColumns):
    """For a few columns, as in the sum of many points, which would leave most of a vector's lanes idle.

    Consecutive rows follow each other in memory, so several are taken as one long row.
    """

    def tile_width(self) -> int:
        columns = self.nest.outer[-1].extent
        self._folds = _FOLDS * (2 if surely(columns, "<", 8) else 1)
        return self._folds * (fixed(columns) if is_static(columns) else _MOST_COLUMNS)

    def _loop(self, loop: Loop) -> None:
        loop, folds = without_reuse(loop), self._folds
        *slow, row = loop.variables
        each_copy = f"for (i64 lane = width; lane < {folds} * width; lane++)"
        used = {part for s in loop.body for part in ([s.value] if isinstance(s, Store) else s.inputs)}
        for held in map(self.variable, sorted(used & self.arrays, key=lambda expr: expr.serial)):
            self.lines.add(f"{each_copy} {held}[lane] = {held}[lane - width];")
        self.start_reductions(loop, self._width, folds * LONGEST_FLOAT_SUM)
        left = f"{self.spell(row.extent)} - {row.name}"
        with self.counting(slow), self.block(f"for (i64 {row.name} = 0; {left} > 0; {row.name} += {folds})"):
            self.lines.add(f"i64 span = width * ({left} < {folds} ? {left} : {folds});")
            with self._lanes(loop.body, "span"):
                self.loop_body(loop)
        for reduction in loop.reductions:
            step = self.accumulate(reduction, f"{self.variable(reduction, 'partial')}[lane + half]")
            self.lines.add(
                f"for (i64 half = {folds // 2} * width; half >= width; half /= 2)",
                f"    for (i64 lane = 0; lane < half; lane++) {step}",
            )
        self._end_reductions(loop)
