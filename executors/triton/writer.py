"""Print the statements of a Triton function, for a schedule that says where they go.

Values are blocks of two dimensions, rows by columns, with size 1 in a dimension that they do not depend on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sferic.executors.kernels.form import Expr, Kernel, Store
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.kernels.text import KernelText, Lines
from sferic.executors.kernels.text import identity as starting_value
from sferic.executors.triton import blocks, expressions
from sferic.executors.triton.accesses import Access
from sferic.executors.triton.expressions import ATOMICS, FROM_BYTES, TYPES
from sferic.executors.triton.function import CONSTANTS, MOST_NARROW_EXTENT, Blocks, Function, Variant
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, Symbolic, hint, identity, is_static, simplified

_INDENT = "    "  # of a function's body


class Writer:
    """`scratch` names the tensors that pass partial results between the functions of a kernel."""

    def __init__(self, kernel: Kernel, scratch: dict[TensorProxy, str]) -> None:
        self.names: dict[Any, str] = {}  # of the variables and expressions in scope
        self.carries: dict[Expr, str] = {}  # the totals of the open loop's scans, over its earlier blocks
        self._kernel, self._scratch, self._lines = kernel, scratch, Lines()
        self._tensors: dict[TensorProxy, str] = {}
        self._sizes: dict[Any, tuple[str, Size]] = {}
        self._values: dict[Any, tuple[str, Symbolic]] = {}
        self._bytes: dict[tuple[str, torch.dtype], str] = {}  # from which float8 values were widened
        self._masks: dict[Var, str] = {}
        self._extents: list[Size] = []
        self._accesses: list[Access] = []
        self._longest: dict[str, int] = {}  # by the width of the blocks
        self._count = 0
        self._on_columns: set[Var] = set()
        self._written, self._has_unfinished_loads = set(kernel.written), False
        self._is_coarse = _makes_half_types(kernel)
        self.runs_along_rows = False  # set by a schedule whose threads each take neighbours in a row

    def finish(self, schedule: str, programs: str, candidates: Sequence[Blocks]) -> Function:
        sizes, values = dict(self._sizes.values()), dict(self._values.values())
        constants = (f"{name}: tl.constexpr" for name in CONSTANTS)
        header = f"def {schedule}({', '.join([*self._tensors.values(), *sizes, *values, *constants])}):\n"
        extents = (*self._extents, *sizes.values(), *(tensor.layout.span for tensor in self._tensors))
        # Torch's allocator aligns every storage.
        numbers = [
            *(tensor.layout.offset * tensor.dtype.itemsize for tensor in self._tensors),
            *sizes.values(),
        ]
        is_wide = max(map(hint, extents)) > MOST_NARROW_EXTENT
        return Function(
            schedule,
            KernelText.joined([header, str(self._lines)], ""),
            self._tensors,
            sizes,
            values,
            programs,
            extents,
            tuple(candidates),
            blocks.for_interpreter(candidates[0], self._longest),
            Variant(is_wide, tuple(hint(number) % 16 == 0 for number in numbers)),
            tuple((access.tensor, access.elements) for access in self._accesses),
            not self._written.isdisjoint(self._tensors),
        )

    # ----- Lines and names

    def add(self, *lines: str, about: Any = None) -> None:
        self._lines.add(*(_INDENT + line for line in lines), about=about)

    def let(self, stem: str, value: str, about: Any = None) -> str:
        """A new name for each value, because Triton carries a name that a loop reassigns around the loop."""
        self.add(f"{(name := self.fresh(stem))} = {value}", about=about)
        return name

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        """A loop or a branch. What it defines is unknown after it."""
        outside = dict(self.names), dict(self._masks)
        with self._lines.indented(_INDENT + header):
            yield
        self.names, self._masks = outside

    @contextmanager
    def loop(self, length: Size, width: str, part: Var | None) -> Iterator[str]:
        """Yields the number of a block. With a `part`, the program takes only that share of the blocks."""
        block, count = self.fresh("block"), self.block_count(length, width)
        steps = f"0, {count}" if part is None else f"{self.names[part]}, {count}, {part.extent}"
        with self.scope(f"for {block} in tl.range({steps}, num_stages=STAGES):"):
            yield block

    # ----- Sizes and positions

    def size(self, size: Size) -> str:
        """Each distinct symbolic size is a parameter, so that a launch can tell whether 16 divides it."""
        if is_static(size):
            return str(simplified(size))
        return self._sizes.setdefault(identity(size), (f"size{len(self._sizes)}", size))[0]

    def block_count(self, length: Size, block: str) -> str:
        """How many blocks cover a length, in words that Python and Triton both read."""
        return f"(({self.size(length)} + {block} - 1) // {block})"

    def count(self, variables: Sequence[Var], axis: int, width: str, block: str | None = None) -> str:
        """Let one axis run over a block of the variables' iterations. Returns the name of its counter."""
        length = iterations(variables)
        self._extents.append(length)
        if axis:
            self._on_columns.update(variables)
        self._longest[width] = max(hint(length), self._longest.get(width, 0))
        lanes = f"tl.arange(0, {width})[{('None, :' if axis else ':, None')}]"
        first = f"tl.cast({block}, INDEX) * {width} + {lanes}" if block else f"{lanes}.to(INDEX)"
        counter = self.let("xr"[axis], first)
        inside = f"{counter} < {self.size(length)}"
        is_whole = f"({inside}) | ({self.size(length)} % {width} == 0)"  # which the compiler folds
        self.add(f"{counter}_mask = {is_whole if is_static(length) else inside}")
        self.unflatten(variables, counter, f"{counter}_mask")
        return counter

    def unflatten(self, variables: Sequence[Var], counter: str, mask: str) -> None:
        for position, var in enumerate(variables):
            step = self.size(iterations(variables[position + 1 :]))
            value = counter if step == "1" else f"{counter} // {step}"
            value = f"{value} % {self.size(var.extent)}" if position else value
            self.bind(var, value if value == counter else self.let("i", value), mask)

    def bind(self, var: Var, name: str, mask: str = "") -> None:
        self.names[var], self._masks[var] = name, mask

    def binding(self, var: Var) -> tuple[str, str]:
        return self.names.get(var, ""), self._masks.get(var, "")

    def program_digit(self, var: Var, program: str) -> str:
        """Take a variable's value from a program's number, and return what is left of that number."""
        extent = self.size(var.extent)
        self.bind(var, self.let("part", f"tl.cast({program} % {extent}, INDEX)"))
        return f"{program} // {extent}"

    def mask(self, variables: Iterable[Var]) -> str:
        return " & ".join(sorted({self._masks[var] for var in variables} - {""})) or "None"

    def position(self, index: Affine) -> str:
        terms = sorted(index.terms, key=lambda term: -abs(hint(term[1])))
        parts = [f"{self.size(stride)} * {self.names[atom]}".removeprefix("1 * ") for atom, stride in terms]
        offset = self.size(index.offset)
        if not any(self._masks[var] for var in index.free):  # it would be a scalar, and values are blocks
            return " + ".join([*parts, f"tl.full([1, 1], {offset}, INDEX)"])
        return " + ".join(parts if offset == "0" else [*parts, offset])

    def pointer(self, tensor: TensorProxy) -> str:
        return self._tensors.setdefault(tensor, self._scratch.get(tensor) or self._kernel.names[tensor])

    def _address(self, tensor: TensorProxy, index: Affine) -> str:
        self._accesses.append(Access(tensor, index))
        return f"{self.pointer(tensor)} + ({self.position(index)})"

    # ----- Statements

    def statements(self, statements: Iterable[Expr | Store]) -> None:
        """An expression that is in scope is not computed again."""
        for statement in statements:
            if isinstance(statement, Store):
                self.store(statement.tensor, statement.index, self.names[statement.value], statement.combine)
            elif statement not in self.names:
                self.define(statement, self._value(statement))

    def define(self, expr: Expr, value: str) -> None:
        self.names[expr] = value if value.isidentifier() else self.let("v", value, expr.origin)

    def store(
        self,
        tensor: TensorProxy,
        index: Affine,
        value: str,
        combine: str | None = None,
        when: Sequence[str] = (),
    ) -> None:
        if self._has_unfinished_loads and tensor in self._kernel.inputs:
            self.add(
                "tl.debug_barrier()"
            )  # an element may be loaded by other threads than the one that stores
            self._has_unfinished_loads = False
        address = self._address(tensor, index)
        stored = self._bytes.get((value, tensor.dtype)) or expressions.narrowed(value, tensor.dtype)
        mask = " & ".join([self.mask(index.free), *when]).removeprefix("None & ")
        operands = f"{address}, {stored}, {mask}"
        call = f'{ATOMICS[combine]}({operands}, sem="relaxed")' if combine else f"tl.store({operands})"
        self.add(call, about=tensor)

    def load(self, tensor: TensorProxy, index: Affine, is_fresh: bool = False) -> str:
        """What `is_fresh` was stored by another program of this launch, so a near cache must not serve it."""
        mask = self.mask(index.free)
        self._has_unfinished_loads |= tensor in self._written
        masking = "" if mask == "None" else f", {mask}, other=0"
        masking += ', cache_modifier=".cg"' if is_fresh else ""
        address = self._address(tensor, index)
        if self.runs_along_rows and index.free and index.free <= self._on_columns:
            # Triton would spread a lone row thinly over the threads, and move whole blocks to match it.
            address = f"{address} + tl.zeros([XBLOCK, 1], INDEX)"
        loaded = f"tl.load({address}{masking})"
        return expressions.widened(loaded, tensor.dtype)

    def load_as_stored(self, tensor: TensorProxy, index: Affine) -> str:
        """For the tensor cores, to which Triton pipelines only loads that nothing converts."""
        return f"tl.load({self._address(tensor, index)}, {self.mask(index.free)}, other=0)"

    def _value(self, expr: Expr) -> str:
        operands = [self.names[arg] for arg in expr.args]
        if expr.op == "const":
            if is_static(expr.detail):
                return expressions.constant(simplified(expr.detail), expr.dtype)
            name, _ = self._values.setdefault(
                identity(expr.detail), (f"value{len(self._values)}", expr.detail)
            )
            return f"tl.full([1, 1], {name}, {expressions.variable_type(expr.dtype)})"
        if expr.op == "scan":
            return self._scan(expr, *operands)
        if expr.index is not None:
            is_load = expr.op == "load"
            return (
                self.load(expr.detail, expr.index)
                if is_load
                else f"({self.position(expr.index)}).to(tl.int64)"
            )
        if expr.op == "checked":
            is_valid = self.let("valid", f"({operands[0]} >= 0) & ({operands[0]} < {self.size(expr.extent)})")
            is_fine = f"{is_valid} | (({self.mask(expr.free)}) == 0)" if expr.free else is_valid
            self.add(f"check_index({is_fine}, {self._kernel.errors.index(expr.detail)})")
            return f"tl.where({is_valid}, {operands[0]}, 0)"
        if expr.op == "cast" and expr.dtype in FROM_BYTES:
            byte = self.let("byte", expressions.narrowed(operands[0], expr.dtype), expr.origin)
            value = self.let("v", expressions.widened(byte, expr.dtype), expr.origin)
            self._bytes[value, expr.dtype] = byte
            return value
        if expr.op == "cast":
            return expressions.cast(operands[0], expr.args[0].dtype, expr.dtype)
        if expr.op == "div" and (factor := expressions.exact_reciprocal(expr.args[1])):
            return f"{operands[0]} * {expressions.constant(factor, expr.dtype)}"
        if self._is_coarse and (form := expressions.quick_form(expr)):
            return form.format(*operands)
        return expressions.operation(expr.op, expr.args[-1].dtype, *operands)

    def _scan(self, scan: Expr, terms: str) -> str:
        """In a loop over blocks, the last column is carried on to the next."""
        (combine,), dtype = scan.detail, scan.dtype
        start = expressions.constant(starting_value(combine, dtype), dtype)
        terms = self.let("terms", f"tl.where({self.mask(scan.index.free)}, {terms}, {start})")  # type: ignore[union-attr]
        totals = self.let("totals", expressions.SCANS[combine].format(terms) + f".to({TYPES[dtype][0]})")
        if (carry := self.carries.get(scan)) is not None:
            totals = self.let("totals", expressions.operation(combine, dtype, carry, totals))
            last = self.let("last", f"tl.where(tl.arange(0, RBLOCK)[None, :] == RBLOCK - 1, {totals}, 0)")
            self.add(f"{carry} = {expressions.reduction('add', dtype, last)}")
        return totals


def _makes_half_types(kernel: Kernel) -> bool:
    """Whether a kernel rounds all that it writes to 16 bits, apart from sums of that."""
    stores = kernel.stores
    return all(s.tensor.dtype in (torch.bfloat16, torch.float16) or s.accumulates for s in stores) and any(
        not s.accumulates for s in stores
    )
