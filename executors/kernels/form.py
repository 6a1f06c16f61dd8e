"""The kernel form: loops over scalar expressions, which an emitter prints line by line.

A kernel is a list of nests. The iterations of a nest's `outer` variables are independent. Its body
holds values that depend on those alone, and loops, which may reduce and store.

A product's kernel is a template instead: the emitter has its own loops for the multiplications, with a hole
for what becomes of the sums, and one for the weight if that is not in memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from sferic.executors.kernels.index import Affine, IndexAtom, Var, iterations
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape, Size, Symbolic, is_zero, simplified

TRANSCENDENTAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "erf")


class Expr(IndexAtom):
    """A scalar. `op` is the name of an elementwise prim, applied to `args`, or one of these:

    const    `detail` is the number, which may be Symbolic
    index    the value of `index`
    load     the element at `index` of the tensor `detail`
    sums     the element at `index` of the product `detail`, which the template has just made
    checked  `args[0]` if it is below `extent` and not negative; else 0, and the kernel raises `detail`
    after    `args[0]`, which keeps the check `args[1]` alive even if it does not depend on it
    reduce   `args[0]` over the variables `detail[1]`, combined by the elementwise prim `detail[0]`
    scan     `args[0]`, combined by `detail[0]` with its earlier values in the loop over `index`'s variable
    """

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        args: tuple[Expr, ...],
        index: Affine | None,
        detail: Any,
        extent: Size,
    ) -> None:
        super().__init__(extent)
        self.op, self.dtype, self.args, self.index, self.detail = op, dtype, args, index, detail
        self.origin: TensorProxy | None = None  # the tensor that this is an element of, for listings
        self.inputs = (*args, *(atom for atom, _ in (index.terms if index else ()) if isinstance(atom, Expr)))
        self.free = frozenset().union(*(arg.free for arg in args), index.free if index else ())
        # The number of reduction loops that must finish, one after the other, before this is known.
        self.depth: int = max((expr.depth for expr in self.inputs), default=0)
        if op == "reduce":
            self.free -= set(detail[1])
            self.depth += 1


class Exprs:
    """Makes expressions, so that equal ones are the same object."""

    def __init__(self) -> None:
        self._made: dict[Any, Expr] = {}

    def make(
        self,
        op: str,
        dtype: torch.dtype,
        *args: Expr,
        index: Affine | None = None,
        detail: Any = None,
        extent: Size = 0,
    ) -> Expr:
        is_literal = op == "const" and type(detail) is not Symbolic
        key = (op, dtype, args, index, repr(detail) if is_literal else detail, extent)
        if key not in self._made:
            self._made[key] = Expr(op, dtype, args, index, detail, extent)
        return self._made[key]


def reachable(roots: Iterable[Expr], within: frozenset[Var] | None = None) -> list[Expr]:
    """The expressions that the roots are made of, each after its inputs.

    `within` leaves out those that depend on none of these variables.
    """
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen and (within is None or expr.free & within):
            for part in expr.inputs:
                visit(part)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """One that `accumulates` adds its values over all the rows of its nest, starting from zero.

    A scatter's `index` has a looked-up part. It may `combine` the value with the old one, by a prim's name.
    """

    tensor: TensorProxy
    index: Affine
    value: Expr
    accumulates: bool = False
    combine: str | None = None


@dataclasses.dataclass(eq=False)
class Loop:
    """`keeps` are values of the body that a later loop over the same variables `reuses`."""

    variables: tuple[Var, ...]
    body: list[Expr | Store] = dataclasses.field(default_factory=list)
    reductions: list[Expr] = dataclasses.field(default_factory=list)
    keeps: list[Expr] = dataclasses.field(default_factory=list)
    reuses: list[Expr] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> Size:
        return iterations(self.variables)

    @property
    def scans(self) -> list[Expr]:
        return [
            statement for statement in self.body if isinstance(statement, Expr) and statement.op == "scan"
        ]

    @property
    def scatters(self) -> bool:
        """Whether its iterations may store to one element."""
        return any(isinstance(s, Store) and is_zero(s.index.stride(self.variables[-1])) for s in self.body)

    @property
    def is_serial(self) -> bool:
        """Whether an iteration may need what the one before it has left."""
        return bool(self.reductions or self.scans) or self.scatters


@dataclasses.dataclass(eq=False)
class Nest:
    outer: tuple[Var, ...]
    body: list[Expr | Store | Loop]

    @property
    def rows(self) -> Size:
        return iterations(self.outer)

    @property
    def loops(self) -> list[Loop]:
        return [statement for statement in self.body if isinstance(statement, Loop)]

    def statements(self) -> Iterator[Expr | Store]:
        for statement in self.body:
            yield from statement.body if isinstance(statement, Loop) else [statement]


class Factor(NamedTuple):
    """A view of one of the kernel's inputs."""

    tensor: TensorProxy
    offset: Size
    shape: Shape
    strides: Shape


class Epilogue(NamedTuple):
    """What becomes of one sum. Each group of variables counts through its role, the slowest first."""

    batch: tuple[Var, ...]
    row: tuple[Var, ...]
    column: tuple[Var, ...]
    body: list[Expr | Store]


@dataclasses.dataclass(frozen=True)
class Product:
    """`x` times one or more weights, each for one of `sums`. `options` are the prim's other arguments.

    With no `weights` in memory, there is one, and the kernel's one nest "stores" its rows.
    """

    prim: prims.Contraction
    x: Factor
    weights: list[Factor]
    options: tuple[Any, ...]
    sums: list[TensorProxy]
    epilogue: Epilogue

    @property
    def batches(self) -> Size:
        return iterations(self.epilogue.batch)

    @property
    def rows(self) -> Size:
        return iterations(self.epilogue.row)

    @property
    def columns(self) -> Size:
        return iterations(self.epilogue.column)

    @property
    def length(self) -> Size:
        """Of a row of `x`."""
        return self.x.shape[-1]


@dataclasses.dataclass(eq=False)
class Kernel:
    inputs: list[TensorProxy]
    outputs: list[TensorProxy]
    nests: list[Nest]
    gathered: frozenset[TensorProxy] = frozenset()  # results of gathers whose indices it checks
    product: Product | None = None
    # What its launcher takes after the inputs, with their names. Each is an int or, if `is_float`, a double.
    numbers: dict[Symbolic, str] = dataclasses.field(default_factory=dict)
    writes: list[TensorProxy] = dataclasses.field(default_factory=list)  # results of prims that write
    version_steps: list[TensorProxy] = dataclasses.field(default_factory=list)  # an input for each step

    @property
    def device(self) -> torch.device:
        return (self.outputs or self.writes)[0].device

    @property
    def written(self) -> list[TensorProxy]:
        """The inputs that it stores to."""
        stored = {store.tensor for store in self.stores} if self.writes else ()
        return [tensor for tensor in self.inputs if tensor in stored]

    def spell(self, number: Size) -> str:
        """A size or a number, in C and in Python alike. This adds what it is made of to `numbers`."""
        number = simplified(number)
        if type(number) is not Symbolic:
            return str(number)
        spelling = number.solver.spell(number, in_atoms=True)
        text = spelling.fill(lambda atom: self.numbers.setdefault(atom, f"n{len(self.numbers)}"))
        return text if text.isidentifier() else f"({text})"

    def spell_tuple(self, sizes: Iterable[Size]) -> str:
        return f"({''.join(f'{self.spell(size)}, ' for size in sizes)})"

    @property
    def stores(self) -> list[Store]:
        """Those to the outputs, and to written inputs."""
        bodies = [self.product.epilogue.body] if self.product else [nest.statements() for nest in self.nests]
        return [statement for body in bodies for statement in body if isinstance(statement, Store)]

    @property
    def errors(self) -> list[type[Exception]]:
        """What the kernel may raise. It reports one by its position here, counting from 1."""
        checks = (
            s for nest in self.nests for s in nest.statements() if isinstance(s, Expr) and s.op == "checked"
        )
        return list(dict.fromkeys(check.detail for check in checks))

    @property
    def names(self) -> dict[TensorProxy, str]:
        """Names by position, so that kernels that do the same have the same source."""
        inputs = {tensor: f"in{i}" for i, tensor in enumerate(self.inputs)}
        return inputs | {tensor: f"out{i}" for i, tensor in enumerate(self.outputs)}
