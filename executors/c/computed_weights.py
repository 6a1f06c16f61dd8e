"""Print a product whose weight is computed on the fly.

Where the weight's formula is simple, vectors of it go from the load to the multiplication in registers.
Any other formula fills a small buffer with ordinary loops, which product.h then multiplies. Either way, the
sums of a band of the weight go to the epilogue together.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.compiler import header
from sferic.executors.c.expressions import is_rounding
from sferic.executors.c.nests import Body, ByRows
from sferic.executors.c.nibbles import nibble_taken_by, nibbles_behind
from sferic.executors.kernels.form import Expr, Kernel, Loop, Nest, Store
from sferic.executors.kernels.index import Affine, Var
from sferic.ir.layout import dtype_name
from sferic.ir.sizes import fixed, hint, is_static

_TILE_ROWS, _FEWEST_LANES, _MOST_LANES = 4, 8, 16  # as in product.h
_BLOCKS = 4, 8  # rows of x that are multiplied together: BLOCK_ROWS, for each width of vector
_BAND = 24  # rows of the weight that stay in the cache while each block of x passes over them
_MOST_STEPS = 4

_LOADABLE = (torch.int8, torch.uint8, torch.bfloat16, torch.float32)
_INTEGERS = {torch.int8: "wrap_i8", torch.uint8: "wrap_u8", torch.int32: ""}  # all held in 32 bits
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "bitwise_and": "&",
    "bitwise_xor": "^",
    "shift_right": ">>",
    "shift_left": "<<",
}


class _ProductEmitter(ByRows):
    def __init__(self, kernel: Kernel, nest: Nest, lines: Body, room: LocalArrays) -> None:
        super().__init__(kernel, nest, lines, room)
        assert kernel.product is not None
        self.product = product = kernel.product
        self.columns, self.length = fixed(product.columns), fixed(product.length)
        self.x = f"{self._tensors[product.x.tensor]} + {self.spell(product.x.offset)}"
        # The largest tensor behind the weight, which is worth fetching ahead.
        loaded = [s.detail for s in nest.statements() if isinstance(s, Expr) and s.op == "load"]
        self.packed = max(
            loaded, key=lambda t: hint(t.layout.span) * t.dtype.itemsize, default=product.x.tensor
        )

    @contextmanager
    def bands(self) -> Iterator[None]:
        """The block fills `totals`, for the rows of the weight from `band_top` to `band_end`."""
        rows = self.product.rows
        self.lines.add(self.room.declare("float", "totals", rows * _BAND))
        with self.tasks([Var(-(-self.columns // _BAND), "band")]):
            self.lines.add(
                f"i64 band_top = {_BAND} * band, band_end = LESSER(band_top + {_BAND}, {self.columns});"
            )
            yield
            block = f"totals, {_BAND}, 0, 0, 0, {self.spell(rows)}, band_top, band_end - band_top"
            self.lines.add(f"store_block(t, &(Block){{{block}}});")

    def select_row(self, n: str) -> None:
        """Rows past the last repeat it, and their results are dropped."""
        self.lines.add(f"i64 n = {n} < {self.columns} ? {n} : {self.columns - 1};")
        self.unflatten("n", self.nest.outer)

    def along_row(self, store: Store) -> str:
        return self.address(store.index.substitute(dict.fromkeys(self.nest.outer, Affine())))


class ByTiles(_ProductEmitter):
    def emit(self) -> None:
        columns, length = self.columns, self.length
        self.lines.add(self.room.declare("float", "weights", _TILE_ROWS * length))
        with self.bands(), self.block(f"for (i64 top = band_top; top < band_end; top += {_TILE_ROWS})"):
            with self.block(f"for (i64 row = 0; row < {_TILE_ROWS}; row++)"):
                self.select_row("top + row")
                self.row()
            stride = hint(self.packed.layout.span) // columns
            ahead = f"{self._tensors[self.packed]} + {stride} * (top + {_TILE_ROWS})"
            self.lines.add(
                f"multiply_tile({self.spell(self.product.rows)}, {self.x}, weights, {length},",
                f"    totals + (top - band_top), {_BAND}, band_end - top,",
                f"    {ahead}, {_TILE_ROWS * stride * self.packed.dtype.itemsize});",
            )

    def statement(self, statement: Expr | Store) -> None:
        if isinstance(statement, Store):
            position = f"{self.length} * row + {self.along_row(statement)}"
            self.lines.add(f"weights[{position}] = {self.name(statement.value)};")
        else:
            super().statement(statement)


def fits_registers(nest: Nest) -> bool:
    if not nest.loops or any(isinstance(statement, Store) for statement in nest.body):
        return False
    return all(
        loop.variables[-1].extent % _FEWEST_LANES == 0
        and all(_has_vector_form(s, loop.variables[-1]) for s in loop.body)
        for loop in nest.loops
    )


def _widest_vector(nest: Nest) -> int:
    return math.gcd(_MOST_LANES, *(loop.variables[-1].extent for loop in nest.loops))


def library(nest: Nest) -> str:
    """What comes before the kernel's own function."""
    may_be_wide = not fits_registers(nest) or _widest_vector(nest) == _MOST_LANES
    options = "#define MAY_BE_WIDE\n" if may_be_wide else ""
    return options + header("product.h") + "\n"


def _has_vector_form(statement: Expr | Store, fast: Var) -> bool:
    if isinstance(statement, Store):
        return statement.index.stride(fast) == 1 and fast in statement.value.free
    if fast not in statement.free:
        return statement.op != "checked"
    if statement.op == "load":
        return (
            statement.dtype in _LOADABLE
            and not statement.inputs
            and statement.index is not None
            and statement.index.stride(fast) == 1
        )
    is_held = statement.dtype in _INTEGERS or statement.dtype in (torch.float32, torch.bfloat16)
    if statement.op == "cast":
        return is_held and (
            statement.dtype.is_floating_point or not statement.args[0].dtype.is_floating_point
        )
    return is_held and statement.op in _OPERATORS


class InRegisters(_ProductEmitter):
    def emit(self) -> None:
        rows = self.product.rows
        with self.bands():
            if is_static(rows):
                self._known_rows(fixed(rows))
            else:
                self._any_rows(_BLOCKS[0])

    def _known_rows(self, rows: int) -> None:
        block = f"LESSER({rows}, BLOCK_ROWS)"
        self.lines.add(f"enum {{ BLOCK = {block}, PASSES = ({rows} + BLOCK - 1) / BLOCK }};")
        with self.block(f"for (i64 m0 = 0; m0 + BLOCK <= {rows}; m0 += BLOCK)"):
            self._block("BLOCK")
        if any(rows % min(rows, each) for each in _BLOCKS):
            self.lines.add(f"#if {rows} % {block}", f"i64 m0 = {rows} - {rows} % BLOCK;")
            self._block(f"{rows} % BLOCK")
            self.lines.add("#endif")

    def _any_rows(self, block: int) -> None:
        whole, left = self.divided(self.product.rows, block)
        self.lines.add(
            f"enum {{ BLOCK = {block}, PASSES = {max(1, -(-hint(self.product.rows) // block))} }};"
        )
        with self.block(f"for (i64 m0 = 0; m0 < {whole}; m0 += BLOCK)"):
            self._block("BLOCK")
        if left == "0":
            return
        for rest in range(1, block):
            with self.block(f"if ({left} == {rest})"):
                self.lines.add(f"i64 m0 = {whole};")
                self._block(str(rest))

    def _unrolled(self, name: str, count: int | str) -> Any:
        return self.block(f"UNROLLED for (int {name} = 0; {name} < {count}; {name}++)")

    def _block(self, rows: str) -> None:
        """Some rows of x, times a band of the weight, a tile at a time."""
        self.lines.add(f"enum {{ ROWS = {rows}, TILE = LESSER(SUMS / ROWS, TILE_ROWS) }};")
        with self.block("for (i64 top = band_top; top < band_end; top += TILE)"):
            self.lines.add("vector sums[ROWS][TILE] = {0};")
            for loop in self.nest.loops:
                self._vector_loop(loop)
            with self._unrolled("m", "ROWS"), self._unrolled("row", "TILE"):
                self.lines.add(f"totals[{_BAND} * (m0 + m) + top - band_top + row] = total(sums[m][row]);")

    def _vector_loop(self, loop: Loop) -> None:
        *slow, fast = loop.variables
        stores = [statement for statement in loop.body if isinstance(statement, Store)]
        nibbles = nibbles_behind([store.value for store in stores], fast)
        # Several vectors share a prefetch and the loop's counting, which compete with the multiplications.
        steps = math.gcd(fast.extent // _widest_vector(self.nest), _MOST_STEPS)
        opening = f"for (i64 first = 0; first < {fast.extent}; first += {steps} * VECTOR_LANES)"
        with self.counting(slow), self.block(opening), self._unrolled("step", steps):
            self.lines.add(f"i64 {fast.name} = first + VECTOR_LANES * step;")
            self._prefetch(loop, steps)
            self.lines.add(f"vector weights[{len(stores)}][TILE];")
            with self._unrolled("row", "TILE"):
                self.select_row("top + row")
                for expr in (s for s in (*self.nest.body, *loop.body) if isinstance(s, Expr)):
                    if fast in expr.free:
                        kind = "vector" if expr.dtype.is_floating_point else "integers"
                        self.lines.add(
                            f"{kind} {self.name(expr)} = {self._vector_value(expr, bool(nibbles))};"
                        )
                    else:
                        self.statement(expr)
                values = [self.name(store.value) for store in stores]
                for i, (byte, is_high) in enumerate(nibbles or ()):
                    values[i] = f"look_up({values[i]}, {self.name(byte)}{' >> 4' * is_high})"
                self.lines.add(*(f"weights[{i}][row] = {value};" for i, value in enumerate(values)))
            for i, store in enumerate(stores):
                with self._unrolled("m", "ROWS"):
                    position = f"{self.length} * (m0 + m) + {self.along_row(store)}"
                    self.lines.add(f"vector x = load_once({self.x} + {position});")
                    with self._unrolled("row", "TILE"):
                        self.lines.add(f"sums[m][row] = VECTOR_FMA(x, weights[{i}][row], sums[m][row]);")

    def _prefetch(self, loop: Loop, steps: int) -> None:
        """Walk through the memory of the next band, evenly over all the passes that x makes over this one."""
        per_row = hint(self.packed.layout.span) // self.columns * self.packed.dtype.itemsize
        per_tile = f"{per_row} * TILE / ({loop.length} * PASSES)"
        done = f"{per_row} * (m0 / BLOCK * {_BAND} + top - {_BAND} * band) / PASSES"
        start = f"(const char *){self._tensors[self.packed]} + {per_row * _BAND} * (band + 1) + {done}"
        with self.block(
            f"UNROLLED for (int byte = 0; !step && byte < {steps} * VECTOR_LANES * {per_tile}; byte += 64)"
        ):
            self.lines.add(f"FETCH({start} + (u64)({self.position(loop)}) * {per_tile} + byte);")

    def _vector_value(self, expr: Expr, looks_up: bool) -> str:
        if expr.index is not None:
            address = f"{self._tensors[expr.detail]} + {self.address(expr.index)}"
            return f"load_{dtype_name(expr.dtype)}({address})"
        if expr.op != "cast":
            operands = list(map(self.name, expr.args))
            if looks_up and (nibble := nibble_taken_by(expr)):
                operands[0] = f"each_code({operands[0]}, {4 * nibble.is_high}, {_INTEGERS[expr.dtype]})"
            value = f" {_OPERATORS[expr.op]} ".join(operands)
            can_overflow = expr.op in ("add", "sub", "mul", "shift_left")
            wrap = _INTEGERS.get(expr.dtype, "") if can_overflow else ""
            return f"{wrap}({value})"
        (source,) = expr.args
        if expr.dtype in _INTEGERS:
            return f"{_INTEGERS[expr.dtype]}({self.name(source)})"
        if source.dtype in _INTEGERS:
            return f"__builtin_convertvector({self.name(source)}, vector)"
        return f"round_bf16_lanes({self.name(source)})" if is_rounding(expr) else self.name(source)
