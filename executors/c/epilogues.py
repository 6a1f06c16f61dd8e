"""Print what becomes of a product's sums, as a function of one block of them: template.h's `Store`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.expressions import TYPES
from sferic.executors.c.nests import Body, NestEmitter
from sferic.executors.c.streaming import CACHE_LINE
from sferic.executors.kernels.form import Expr, Kernel, Nest, Product, Store
from sferic.executors.kernels.index import Var
from sferic.ir.sizes import fixed, hint, is_one, is_static, is_zero

_SHORTEST_TURNED_RUN = 4
_MOST_SHORT_COLUMNS, _FEWEST_SHORT_ROWS = 256, 1024


def is_turned(product: Product) -> bool:
    """Whether memory lies more along the rows than along the columns, as that of an NCHW image does."""
    rows, columns, body = product.epilogue.row, product.epilogue.column, product.epilogue.body
    if not product.weights or not rows or hint(rows[-1].extent) < _SHORTEST_TURNED_RUN:
        return False

    def gaps(var: Var) -> int:
        accesses = [s for s in body if isinstance(s, Store) or s.op == "load"]
        strides = [(s.index.stride(var), isinstance(s, Store)) for s in accesses if s.index is not None]
        return sum(1 + is_store for stride, is_store in strides if not is_one(stride) and not is_zero(stride))

    return not columns or gaps(rows[-1]) < gaps(columns[-1])


def _has_short_rows(product: Product) -> bool:
    """So many that it pays to print the epilogue twice."""
    is_one_run = bool(product.weights) and len(product.epilogue.column) == 1 and is_static(product.columns)
    return is_one_run and product.columns <= _MOST_SHORT_COLUMNS and hint(product.rows) >= _FEWEST_SHORT_ROWS


class EpilogueEmitter(NestEmitter):
    def __init__(self, kernel: Kernel, product: Product, lines: Body, room: LocalArrays) -> None:
        super().__init__(kernel, Nest((), []), lines, room)
        self._product = product

    def emit(self) -> None:
        batch, rows, columns, body = self._product.epilogue
        roles = [("row", rows), ("column", columns)]
        (across, slow), (along, fast) = roles[::-1] if is_turned(self._product) else roles
        kind = TYPES[self._product.sums[0].dtype][0]
        self.lines.add("const Block block = *given;")
        self.unflatten("block.batch", batch)
        if along == "column" and _has_short_rows(self._product):
            self._whole_rows(kind)
        with self.block(f"for (i64 line = 0; line < block.{across}s; line++)"):
            self.unflatten(f"(block.{across} + line)", slow)
            with self.block(f"for (i64 done = 0, run; done < block.{along}s; done += run)"):
                self.lines.add(
                    f"const {kind} *sums = (const {kind} *)given_sums + line * block.pitch + done;"
                )
                self._run(f"(block.{along} + done)", f"block.{along}s - done", fast, body)

    def _whole_rows(self, kind: str) -> None:
        """Loops of known lengths, which leave no element to scalar code that a narrower vector can take."""
        _, rows, (column,), body = self._product.epilogue
        count = fixed(column.extent)
        cuts = sorted({0, count // 32 * 32, count // 16 * 16, count})
        with self.block(f"if (block.columns == {count})"):
            self.lines.add(f"enum {{ start = 0, run = {count} }};")
            with self.block("for (i64 line = 0; line < block.rows; line++)"):
                self.unflatten("(block.row + line)", rows)
                self.lines.add(f"const {kind} *sums = (const {kind} *)given_sums + line * block.pitch;")
                self._fetch_ahead(column, body)
                for first, end in itertools.pairwise(cuts):
                    with self.block(f"for (i64 lane = {first}; lane < {end}; lane++)"):
                        self._statements(column, body)
            self.lines.add("return;")

    def _statements(self, fast: Var, body: list[Expr | Store]) -> None:
        self.lines.add(f"i64 {fast.name} = start + lane;")
        for statement in body:
            self.statement(statement)

    def _run(self, first: str, left: str, variables: Sequence[Var], body: list[Expr | Store]) -> None:
        """As far as only the fastest variable changes."""
        *outer, fast = variables or [Var(1, "only")]
        start = Var(fast.extent, "start")
        self.unflatten(first, [*outer, start])
        self.lines.add(f"run = {left};")
        if outer:
            self.lines.add(
                f"if (run > {self.spell(fast.extent)} - start) run = {self.spell(fast.extent)} - start;"
            )
        self._fetch_ahead(fast, body)
        with self.block("for (i64 lane = 0; lane < run; lane++)"):
            self._statements(fast, body)

    def _fetch_ahead(self, fast: Var, body: list[Expr | Store]) -> None:
        """The same places of the next block, which lies further down, arrive while that is multiplied."""
        for statement in body:
            index, rows = statement.index, self._product.epilogue.row
            tensor = statement.tensor if isinstance(statement, Store) else statement.detail
            is_memory = isinstance(statement, Store) or statement.op == "load"
            if is_memory and index and rows and is_one(index.stride(fast)) and rows[-1] in index.free:
                further = f"{self.address(index)} + {self.spell(index.stride(rows[-1]))} * block.rows"
                step = f"{fast.name} += {CACHE_LINE // tensor.dtype.itemsize}"
                with self.block(f"for (i64 {fast.name} = start; {fast.name} < start + run; {step})"):
                    self.lines.add(f"FETCH({self._tensors[tensor]} + {further});")

    def _value(self, expr: Expr) -> str:
        if expr.op != "sums":
            return super()._value(expr)
        position = self._product.sums.index(expr.detail)
        return f"sums[{position} * block.apart + lane]" if position else "sums[lane]"
