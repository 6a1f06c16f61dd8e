"""Print a nest as C whose innermost loops any compiler can vectorize, for any processor.

Here each thread takes whole rows, and the lanes run along the inner loops. columns.py has the other way.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from sferic.executors.c import expressions, staging
from sferic.executors.c.arrays import LocalArrays
from sferic.executors.c.expressions import TYPES, literal, operation
from sferic.executors.c.prefetching import Fetch, fetches
from sferic.executors.c.sharing import band_count
from sferic.executors.c.streaming import CACHE_LINE, is_streamed
from sferic.executors.kernels.costs import total_price
from sferic.executors.kernels.form import TRANSCENDENTAL, Expr, Kernel, Loop, Nest, Store
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.kernels.text import Lines, format_index, identity, unflatten
from sferic.ir.sizes import Size, Symbolic, can_rely_on, exact_quotient, fixed, hint, is_static

LANES = 32  # independent partial results of a reduction: several vectors, to hide the latency of each
_SHORT_CHUNK, _SHORT_TAIL = 8, 2
_HEAVY = 24  # the price of a loop's body
LONGEST_FLOAT_SUM = 4096  # more terms than this in one lane are summed in double precision


class Body(Lines):
    """The statements of a kernel's function, and which features of prelude.h they use that need closing."""

    is_interleaved = False
    is_streaming = False


class _Lanes(NamedTuple):
    """`var` counts from `start` over so many lanes."""

    var: Var
    start: str
    length: Any


class NestEmitter:
    carry_lane = "lane"  # which of a scan's totals an iteration adds to

    def __init__(self, kernel: Kernel, nest: Nest, lines: Body, room: LocalArrays) -> None:
        self.nest, self.lines, self.room, self.spell = nest, lines, room, kernel.spell
        self._kernel, self._tensors, self._errors = kernel, kernel.names, kernel.errors
        self._chunk_of: dict[Store, str] = {}  # the buffers of the open chunk's streamed stores
        self._staged: dict[Expr | Store, staging.Buffer] = {}  # in the open loop over lanes
        self._codes: set[Expr] = set()  # the innermost block's float16 loads that are stored as they are
        self._numbers: dict[Expr, int] = {}
        self.arrays: set[Expr] = set()  # values that are held for each lane

    def variable(self, expr: Expr, letter: str = "v") -> str:
        return f"{letter}{self._numbers.setdefault(expr, len(self._numbers))}"

    def name(self, atom: Any) -> str:
        if isinstance(atom, Var):
            return atom.name
        if atom.op == "const" and type(atom.detail) is Symbolic:
            return f"({TYPES[atom.dtype][0]}){self.spell(atom.detail)}"
        if atom.op == "const":
            return literal(atom.detail, atom.dtype)
        return self.variable(atom) + ("[lane]" if atom in self.arrays else "")

    def address(self, index: Affine) -> str:
        return format_index(index, self.name, self.spell)

    def unflatten(self, flat: str, variables: Sequence[Var]) -> None:
        self.lines.add(
            *(f"i64 {v.name} = {value};" for v, value in unflatten(flat, variables, "/", self.spell))
        )

    def divided(self, size: Size, step: int) -> tuple[str, str]:
        """The part of a size that whole steps cover, and the rest."""
        if is_static(size) or exact_quotient(size, step) is not None:
            return self.spell(size - size % step), self.spell(size % step)
        return f"({self.spell(size)} / {step} * {step})", f"({self.spell(size)} % {step})"

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        with self.lines.indented(f"{opening} {{".lstrip(), "}"):
            yield
        self._codes.clear()

    @contextmanager
    def counting(self, variables: Sequence[Var]) -> Iterator[None]:
        with ExitStack() as stack:
            for var in variables:
                stack.enter_context(
                    self.block(
                        f"for (i64 {var.name} = 0; {var.name} < {self.spell(var.extent)}; {var.name}++)"
                    )
                )
            yield

    @contextmanager
    def tasks(self, variables: Sequence[Var], tiles: str | None = None) -> Iterator[None]:
        """This thread's share of the iterations of some variables, each of which may have so many tiles."""
        count = self.spell(iterations(variables))
        count = count if tiles is None else f"{count} * {tiles}" if variables else tiles
        with self.block(
            f"for (i64 task = {count} * part / parts, end = {count} * (part + 1) / parts; task < end; task++)"
        ):
            self.unflatten("task" if tiles is None else f"task / {tiles}", variables)
            if tiles is not None:
                self.lines.add(f"i64 tile = task % {tiles};" if variables else "i64 tile = task;")
            yield

    def streamed(self, body: Sequence[Any], var: Var) -> list[Store]:
        return [statement for statement in body if is_streamed(statement, var, self._kernel)]

    def _to_stage(self, body: Sequence[Any], var: Var) -> list[Any]:
        return [] if self._kernel.product else staging.staged(body, var)  # a weight is stored to no memory

    def is_worth_chunking(self, body: Sequence[Any], var: Var, ahead: Sequence[Fetch] = ()) -> bool:
        gains = bool(ahead) or has_long_chains(body) or bool(self.streamed(body, var))
        return (gains or bool(self._to_stage(body, var))) and hint(var.extent) >= 2 * LANES

    @contextmanager
    def over_lanes(self, body: Sequence[Any], var: Var, start: str, count: Any, most: int) -> Iterator[None]:
        """A loop over `count` lanes, of `most` at most, in which `var` counts from `start`."""
        buffers = {
            access: staging.Buffer.of(access, f"run{i}", body, var)
            for i, access in enumerate(self._to_stage(body, var) if most >= LANES else [])
        }
        for access, buffer in buffers.items():
            self.lines.add(self._small_array(buffer.kind, buffer.name, most))
            if isinstance(access, Expr):
                self._transfer(access, buffer, body, _Lanes(var, start, count))
        self._staged = buffers
        with self._lane_loop(_Lanes(var, start, count)):
            yield
        self._staged = {}
        for access, buffer in buffers.items():
            if isinstance(access, Store):
                self._transfer(access, buffer, body, _Lanes(var, start, count))

    @contextmanager
    def _lane_loop(self, lanes: _Lanes) -> Iterator[None]:
        with self.block(f"for (i64 lane = 0; lane < {lanes.length}; lane++)"):
            self.lines.add(f"i64 {lanes.var.name} = {lanes.start} + lane;")
            yield

    def _transfer(self, access: Any, buffer: staging.Buffer, body: Sequence[Any], lanes: _Lanes) -> None:
        """Between a staged access's memory and its buffer."""
        tensor, is_store = self._tensors[staging.tensor_of(access)], isinstance(access, Store)
        if buffer.floats is None:
            with self._lane_loop(lanes):
                for step in staging.locating(access, body):
                    self.statement(step)
                sides = [f"{buffer.name}[lane]", f"{tensor}[{self.address(access.index)}]"]
                self.lines.add(f"{sides[is_store]} = {sides[not is_store]};")
            return
        first = f"{tensor} + {self.address(access.index.substitute({lanes.var: Affine()}))} + {lanes.start}"
        if is_store:
            self.lines.add(
                f"narrow_f16_run({self._chunk_of.get(access, first)}, {buffer.name}, {lanes.length});"
            )
        else:
            self.lines.add(f"widen_f16_run({buffer.name}, {first}, {lanes.length});")

    def _small_array(self, kind: str, name: str, length: int) -> str:
        """A few vectors are meant for registers."""
        return f"{kind} {name}[{length}];" if length <= LANES else self.room.declare(kind, name, length)

    def chunks(
        self,
        whole: str,
        rest: str,
        lanes: int,
        body: Sequence[Any],
        var: Var,
        ahead: Sequence[Fetch] = (),
        start: str = "",
    ) -> Iterator[None]:
        """Opens a loop over `lane` for the whole chunks, and one for the rest. `var` counts from `start`."""

        def chunk_in(tensor: Any, index: Affine) -> str:
            return (
                f"{self._tensors[tensor]} + {self.address(index.substitute({var: Affine()}))} + {start}first"
            )

        streamed = self.streamed(body, var) if lanes == LANES else []
        with self.block(f"for (i64 first = 0; first < {whole}; first += {lanes})"):
            for tensor, index in ahead:
                steps = range(0, lanes, CACHE_LINE // tensor.dtype.itemsize)
                self.lines.add(*(f"FETCH({chunk_in(tensor, index)} + {step});" for step in steps))
            self._chunk_of = {store: f"chunk{i}" for i, store in enumerate(streamed)}
            self.lines.add(*(f"{TYPES[s.tensor.dtype][1]} {c}[{lanes}];" for s, c in self._chunk_of.items()))
            with self.over_lanes(body, var, f"{start}first", lanes, lanes):
                yield
                if lanes == LANES and has_long_chains(body):
                    self.lines.add("INTERLEAVE(lane);")
                    self.lines.is_interleaved = True
            for store, chunk in self._chunk_of.items():
                self.lines.add(f"stream({chunk_in(store.tensor, store.index)}, {chunk}, sizeof {chunk});")
                self.lines.is_streaming = True
            self._chunk_of = {}
        if rest != "0":
            with self.block(f"for (i64 lane = 0; lane < {rest}; lane++)"):
                self.lines.add(f"i64 {var.name} = {start}{whole} + lane;")
                yield

    def statement(self, statement: Expr | Store) -> None:
        if isinstance(statement, Store):
            tensor, address = self._tensors[statement.tensor], self.address(statement.index)
            value = expressions.to_memory(self.name(statement.value), statement.tensor.dtype)
            if statement.value in self._codes and statement.tensor.dtype is torch.float16:
                value = self.variable(statement.value, "code")
            if buffer := self._staged.get(statement):
                value = value if buffer.floats is None else self.name(buffer.floats)
                self.lines.add(f"{buffer.name}[lane] = {value};", about=statement.tensor)
            elif statement in self._chunk_of:
                self.lines.add(f"{self._chunk_of[statement]}[lane] = {value};", about=statement.tensor)
            elif statement.combine:
                value = operation(statement.combine, statement.tensor.dtype, f"{tensor}[{address}]", value)
                self.lines.add(f"{tensor}[{address}] = {value};", about=statement.tensor)
            elif statement.accumulates:
                self.lines.add(f"{tensor}_part[{address}] += {value};", about=statement.tensor)
            else:
                self.lines.add(f"{tensor}[{address}] = {value};", about=statement.tensor)
        elif statement.op != "const":
            self.define(statement, self._value(statement))

    def define(self, expr: Expr, value: str) -> None:
        declaration = "" if expr in self.arrays else f"{TYPES[expr.dtype][0]} "
        self.lines.add(f"{declaration}{self.name(expr)} = {value};", about=expr.origin)

    def _value(self, expr: Expr) -> str:
        operands = [self.name(arg) for arg in expr.args]
        if expr.op == "scan":
            total = f"{self.variable(expr, 'total')}[{self.carry_lane}]"
            return f"{total} = {operation(expr.detail[0], _total_dtype(expr), total, *operands)}"
        if expr.index is not None:
            index = self.address(expr.index)
            if expr.op == "index":
                return index
            return self._loaded(expr, f"{self._tensors[expr.detail]}[{index}]")
        if expr.op == "checked":
            is_valid = f"(u64){operands[0]} < {self.spell(expr.extent)}"
            self.lines.add(f"error |= {is_valid} ? 0 : {self._errors.index(expr.detail) + 1};")
            return f"({is_valid} ? {operands[0]} : 0) | zero"
        if expr.op == "cast":
            return expressions.cast(expr, operands[0])
        return operation(expr.op, expr.args[-1].dtype, *operands)

    def _loaded(self, load: Expr, element: str) -> str:
        if load.dtype is torch.float16 and any(s.value is load for s in self._kernel.stores):
            self._codes.add(load)
            self.lines.add(f"u16 {self.variable(load, 'code')} = {element};", about=load.origin)
        if (buffer := self._staged.get(load)) is None:
            return expressions.from_memory(element, load.dtype)
        held = f"{buffer.name}[lane]"
        return expressions.from_memory(held, load.dtype) if buffer.floats is None else held

    def start_reductions(self, loop: Loop, lanes: int, longest_float_sum: int) -> None:
        for reduction in loop.reductions:
            combine, dtype = reduction.detail[0], reduction.dtype
            is_float_sum = combine == "add" and dtype is torch.float32
            is_long_sum = is_float_sum and not can_rely_on(loop.length, "<=", longest_float_sum)
            partial = self.variable(reduction, "partial")
            start = literal(identity(combine, dtype), dtype)
            kind = "double" if is_long_sum else TYPES[dtype][0]
            self.lines.add(
                self._small_array(kind, partial, lanes),
                f"for (int lane = 0; lane < {lanes}; lane++) {partial}[lane] = {start};",
            )

    def start_scans(self, loop: Loop, lanes: int) -> None:
        for scan in loop.scans:
            total, dtype = self.variable(scan, "total"), _total_dtype(scan)
            start = literal(identity(scan.detail[0], dtype), dtype)
            self.lines.add(
                f"{TYPES[dtype][0]} {total}[{lanes}];",
                f"for (int lane = 0; lane < {lanes}; lane++) {total}[lane] = {start};",
            )

    def accumulate(self, reduction: Expr, value: str) -> str:
        """The value comes first, so that a maximum's test for NaN does not wait for the partial result."""
        partial = f"{self.variable(reduction, 'partial')}[lane]"
        return f"{partial} = {operation(reduction.detail[0], reduction.dtype, value, partial)};"

    def loop_body(self, loop: Loop, counts: str | None = None) -> None:
        for statement in loop.body:
            self.statement(statement)
        self.add_terms(loop, counts)

    def add_terms(self, loop: Loop, counts: str | None = None) -> None:
        """Lanes in which the condition `counts` fails are left out."""
        for reduction in loop.reductions:
            value, dtype = self.name(reduction.args[0]), reduction.dtype
            if counts is not None:
                nothing = literal(identity(reduction.detail[0], dtype), dtype)
                value = f"({operation('where', dtype, counts, value, nothing)})"
            self.lines.add(self.accumulate(reduction, value), about=reduction.origin)


def _total_dtype(scan: Expr) -> torch.dtype:
    return torch.float64 if scan.dtype.is_floating_point else scan.dtype


def has_long_chains(body: Sequence[Any]) -> bool:
    """A processor looks too short a way ahead to overlap one vector's polynomial with the next one's."""
    return any(getattr(s, "op", None) in TRANSCENDENTAL for s in body)


def _tail(loop: Loop, lanes: int) -> int:
    """How many iterations are known to follow the last whole vector, if one is whole."""
    length = loop.variables[-1].extent
    return fixed(length) % lanes if is_static(length) and length > lanes else 0


class ByRows(NestEmitter):
    @functools.cached_property
    def _ahead(self) -> dict[Loop, list[Fetch]]:
        return fetches(self.nest, self._kernel)

    def emit(self) -> None:
        with self.tasks(self.nest.outer):
            self.row()

    def row(self) -> None:
        for statement in self.nest.body:
            if isinstance(statement, Loop):
                self._loop(statement)
            else:
                self.statement(statement)

    def declare_kept_rows(self, loop: Loop) -> None:
        for kept in loop.keeps:
            self.lines.add(self.room.declare(TYPES[kept.dtype][0], self.variable(kept, "row"), loop.length))

    def _loop(self, loop: Loop) -> None:
        self.declare_kept_rows(loop)
        *slow, fast = loop.variables
        ahead = self._ahead.get(loop, [])
        # A tail would be scalar. So the last vector moves back to fit, unless a store must happen only once.
        may_overlap = not any(s.accumulates or self._kernel.writes for s in loop.body if isinstance(s, Store))
        is_short = is_static(fast.extent) and fast.extent < LANES
        if may_overlap and is_short and not loop.reductions and _tail(loop, _SHORT_CHUNK) > _SHORT_TAIL:
            length = fixed(fast.extent)
            with (
                self.counting(slow),
                self.block(f"for (i64 next = 0; next < {length}; next += {_SHORT_CHUNK})"),
            ):
                last = length - _SHORT_CHUNK
                self.lines.add(f"i64 first = next < {last} ? next : {last};")
                with self.block(f"for (i64 lane = 0; lane < {_SHORT_CHUNK}; lane++)"):
                    self.lines.add(f"i64 {fast.name} = first + lane;")
                    self._iteration(loop)
            return
        is_tail_costly = may_overlap and _tail(loop, LANES) > _SHORT_TAIL and total_price(loop.body) >= _HEAVY
        if not (loop.reductions or is_tail_costly or self.is_worth_chunking(loop.body, fast, ahead)):
            with self.counting(loop.variables):
                self._iteration(loop)
            return
        lanes = min(LANES, 1 << (fixed(fast.extent).bit_length() - 1)) if is_static(fast.extent) else LANES
        self.start_reductions(loop, lanes, lanes * LONGEST_FLOAT_SUM)
        whole, rest = self.divided(fast.extent, lanes)
        # For a reduction, even a short tail would take the partial results out of their registers.
        overlaps = may_overlap and _tail(loop, lanes) > (0 if loop.reductions else _SHORT_TAIL)
        with self.counting(slow):
            for _ in self.chunks(whole, "0" if overlaps else rest, lanes, loop.body, fast, ahead):
                self._iteration(loop)
            if overlaps:
                with (
                    self.block(""),
                    self.over_lanes(loop.body, fast, self.spell(fast.extent - lanes), lanes, lanes),
                ):
                    self._iteration(loop, f"(i32)lane >= {lanes - int(rest)}")
        self.finish_reductions(loop, lanes)

    def finish_reductions(self, loop: Loop, lanes: int) -> None:
        for reduction in loop.reductions:
            partial, half = self.variable(reduction, "partial"), lanes // 2
            while half:
                step = self.accumulate(reduction, f"{partial}[lane + {half}]")
                self.lines.add(f"for (int lane = 0; lane < {half}; lane++) {step}")
                half //= 2
            self.define(reduction, f"{partial}[0]")

    def position(self, loop: Loop) -> str:
        """The number of the loop's current iteration."""
        steps = [iterations(loop.variables[i + 1 :]) for i in range(len(loop.variables))]
        return self.address(Affine(0, tuple(zip(loop.variables, steps))))

    def _iteration(self, loop: Loop, counts: str | None = None) -> None:
        self.take_reused(loop)
        self.loop_body(loop, counts)
        self.keep(loop)

    def take_reused(self, loop: Loop) -> None:
        for reused in loop.reuses:
            self.define(reused, f"{self.variable(reused, 'row')}[{self.position(loop)}]")

    def keep(self, loop: Loop) -> None:
        for kept in loop.keeps:
            self.lines.add(f"{self.variable(kept, 'row')}[{self.position(loop)}] = {self.name(kept)};")


class ByBands(ByRows):
    """Threads draw bands of rows, build up each one's column sums, and add them to the result in turn.

    The number of bands does not depend on the threads, and so neither does the rounding.
    """

    def emit(self) -> None:
        rows, bands, sums = self.spell(self.nest.rows), band_count(self.nest), summed(self.nest)
        queue = f"queues + {self._kernel.nests.index(self.nest)}"
        with self.block(f"for (i64 band; (band = draw({queue})) < {bands};)"):
            for tensor in sums:
                part = f"{self._tensors[tensor]}_part"
                self.lines.add(self.room.declare("float", part, tensor.numel()))
                self.lines.add(f"__builtin_memset({part}, 0, {self.spell(tensor.numel())} * sizeof(float));")
            with self.block(
                f"for (i64 row = {rows} * band / {bands}; row < {rows} * (band + 1) / {bands}; row++)"
            ):
                self.unflatten("row", self.nest.outer)
                self.row()
            self.lines.add(f"await_turn({queue}, band);")
            for tensor in sums:
                out = self._tensors[tensor]
                with self.counting([Var(tensor.numel(), "i")]):
                    self.lines.add(f"{out}[i] = (band ? {out}[i] : 0) + {out}_part[i];")
            self.lines.add(f"end_turn({queue});")


def summed(nest: Nest) -> list[Any]:
    return [s.tensor for s in nest.statements() if isinstance(s, Store) and s.accumulates]
