"""Plan a product's kernel: a template, with its holes filled.

The epilogue computes the outputs from one sum. Factors in memory need no more. A weight that is computed on
the fly is a second hole, a nest that "stores" its rows. Where that would run badly, as for a single row of
`x` on a GPU, there is no template, and each sum is an ordinary reduction under the same epilogue.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from sferic.executors.kernels.elements import (
    Cut,
    Dataflow,
    Elements,
    Index,
    TooLarge,
    address,
    fresh_index,
    is_contraction,
    variables_of,
)
from sferic.executors.kernels.form import Expr, Factor, Kernel, Nest, Product, Store, reachable
from sferic.executors.kernels.index import Affine, IndexAtom, Var
from sferic.executors.kernels.loops import LoopBuilder, Piece
from sferic.executors.toolkit import leaves
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import are_same, fixed, hint, is_one, is_static
from sferic.ir.symbols import BoundSymbol

MOST_WEIGHTS = 3  # in memory, that one kernel multiplies

Row = list[tuple[Index, Expr]]  # the elements of a row of the weight, piece by piece
Roles = list[list[Var]]  # of the batch, the row and the column


class NoEpilogue(Exception):
    """The outputs do not take each sum exactly once, in an order that the template can count through."""


def can_merge(dataflow: Dataflow, part: BoundSymbol, other: BoundSymbol) -> bool:
    """Whether two products differ only in the values of their weights."""
    (x, weight, *options), (other_x, other_weight, *other_options) = part.args, other.args
    is_computed = part.sym.fn is prims.product

    def is_same(a: Any, b: Any) -> bool:
        if isinstance(a, TensorProxy) and isinstance(b, TensorProxy):
            return dataflow.base(a) is dataflow.base(b) and a.layout.is_same(b.layout)
        return (a is None) == (b is None) and are_same([a], [b])

    return (
        part.sym is other.sym
        and part.sym.fn is not prims.stencil
        and is_same(x, other_x)
        and are_same(weight.shape, other_weight.shape)
        and (is_computed or are_same(weight.strides, other_weight.strides))
        and len(leaves(options)) == len(leaves(other_options))
        and all(map(is_same, leaves(options), leaves(other_options)))
    )


class _FromSums(Elements):
    can_scan = False

    def _compute(self, part: BoundSymbol, index: Index) -> Expr:
        if not is_contraction(part):
            return super()._compute(part, index)
        return self.exprs.make(
            "sums", part.output.dtype, index=address(part.output, index), detail=part.output
        )


class _ByReductions(Elements):
    can_scan = False

    def __init__(self, dataflow: Dataflow, in_memory: Collection[TensorProxy]) -> None:
        super().__init__(dataflow, in_memory)
        self.row_of = functools.cache(self._row_of)  # which the rows of `x` share

    def _row_of(self, weight: TensorProxy, n: Affine) -> Row:
        row = self.cover(fresh_index([fixed(weight.shape[1])]), lambda k: self.at(weight, (n, *k)))
        if reductions := [self.origin[e] for e in reachable(value for _, value in row) if e.op == "reduce"]:
            raise Cut(*reductions)
        return row

    def _product(self, out: TensorProxy, index: Index, x: TensorProxy, weight: TensorProxy) -> Expr:
        def make(op: str, *args: Expr, **fields: Any) -> Expr:
            return self.exprs.make(op, torch.float32, *args, **fields)

        m, n = index
        terms = [(variables_of(k), make("mul", self.at(x, (m, *k)), w)) for k, w in self.row_of(weight, n)]
        sums = [make("reduce", term, detail=("add", over)) if over else term for over, term in terms]
        return functools.reduce(lambda a, b: make("add", a, b), sums)


class ProductPlanner:
    """`parts` are the products' prims, which `can_merge`. Other products must be `in_memory`."""

    def __init__(
        self,
        dataflow: Dataflow,
        in_memory: set[TensorProxy],
        parts: list[BoundSymbol],
        computed: Collection[TensorProxy],
    ) -> None:
        """A factor among the `computed` is a single row, which the kernel makes for itself."""
        self._dataflow, self._parts, self._prim = dataflow, parts, parts[0].sym.fn
        self._weights = [] if self._prim is prims.product else [part.args[1] for part in parts]
        # A template reads its factors again and again.
        x, _, *options = parts[0].args
        factors = [x, *self._weights, *leaves(options, TensorProxy)]
        self._in_memory = in_memory | set(map(dataflow.base, factors)).difference(computed)

    def plan(
        self, anchors: list[TensorProxy], needed: list[TensorProxy], longest_tiled_row: int, is_summed: bool
    ) -> Kernel:
        """Other `needed` tensors that lie between the sums and the anchors are stored too."""
        elements = _FromSums(self._dataflow, self._in_memory)
        places, roles = self._places(elements, anchors, needed)
        outputs = [tensor for tensor in needed if tensor in places]
        stores = [Store(t, address(t, places[t]), elements.at(t, places[t])) for t in outputs]
        if any(expr.op in ("reduce", "checked") for expr in reachable(store.value for store in stores)):
            raise NoEpilogue
        if len(self._weights) > MOST_WEIGHTS:
            raise NoEpilogue

        computing = _ByReductions(self._dataflow, self._in_memory)
        nests = [] if self._weights or is_summed else self._weight_nests(computing, longest_tiled_row)
        product = None
        if self._weights or nests:
            x, _, *options = self._parts[0].args
            options = [self._factor(each) if isinstance(each, TensorProxy) else each for each in options]
            weights, sums = [*map(self._factor, self._weights)], [part.output for part in self._parts]
            epilogue = LoopBuilder(longest_kept_row=0).epilogue(roles, stores)
            product = Product(self._prim, self._factor(x), weights, tuple(options), sums, epilogue)
        elif len(self._parts) > 1 and not is_summed:
            raise NoEpilogue
        else:
            nests = _as_reductions(computing, places, roles)
        gathered = frozenset(tensor for tensors in computing.checked_for.values() for tensor in tensors)
        return Kernel(_inputs(product, nests), outputs, nests, gathered, product)

    def _places(
        self, elements: Elements, anchors: list[TensorProxy], needed: list[TensorProxy]
    ) -> tuple[dict[TensorProxy, Index], Roles]:
        """The element of each output that one sum leads to."""
        try:
            (index, values), *pieces = elements.cover(
                fresh_index(anchors[0].shape), lambda i: [elements.at(anchor, i) for anchor in anchors]
            )
        except (Cut, TooLarge):
            raise NoEpilogue from None
        exprs = set(reachable(values))

        def place_of(tensor: TensorProxy) -> Index:
            """Splitting a loop leaves visits behind that are no longer used."""
            places = [i for i, value in elements.visits[tensor].items() if value in exprs]
            places = [i for i in places if set(variables_of(i)) == set(variables_of(index))]
            if len(places) != 1 or not address(tensor, places[0]).enumerates(tensor.numel()):
                raise NoEpilogue
            return places[0]

        of_sums = {place_of(part.output) for part in self._parts}
        is_read_once = sum(expr.op == "sums" for expr in exprs) == len(self._parts)
        if pieces or len(of_sums) > 1 or not is_read_once:
            raise NoEpilogue
        sums = {part.output for part in self._parts}
        between = [t for t in needed if elements.visits[t] and sums & {t, *self._dataflow.ancestors[t]}]
        places = {tensor: index if tensor in anchors else place_of(tensor) for tensor in (*anchors, *between)}
        return places, self._roles(of_sums.pop())

    def _roles(self, index: Index) -> Roles:
        roles: Roles = [[], [], []]
        shape = self._parts[0].output.shape
        batch_dim = None if self._prim.batch_dim is None else self._prim.batch_dim % len(shape)
        for dim, (position, size) in enumerate(zip(index, shape)):
            if position.offset != 0 or not position.enumerates(size):
                raise NoEpilogue
            terms = sorted(position.terms, key=lambda term: (hint(term[1]), hint(term[0].extent)))
            role = roles[0 if dim == batch_dim else 2 if dim == len(shape) - 1 else 1]
            role += variables_of((Affine(0, tuple(terms)),))[::-1]
        return roles

    def _factor(self, view: TensorProxy) -> Factor:
        base = self._dataflow.base(view)
        return Factor(base, view.layout.offset - base.layout.offset, view.shape, view.strides)

    def _weight_nests(self, elements: _ByReductions, longest_tiled_row: int) -> list[Nest]:
        """The one that computes rows of the weight, if it runs well."""
        weight = self._parts[0].args[1]
        count, length = map(fixed, weight.shape)
        (n, row), *others = elements.cover(fresh_index([count]), lambda n: elements.row_of(weight, *n))
        is_tiled = len(self._parts) == 1 and not others and 1 < length <= longest_tiled_row
        if not is_tiled or not _runs_along_rows(n, reachable(value for _, value in row)):
            return []
        outer = variables_of(n)
        stores = [Store(weight, Affine.combine([(n[0], length), (k, 1)]), value) for (k,), value in row]
        nests = LoopBuilder(longest_kept_row=0).nests(
            Piece((*outer, *variables_of(k)), outer, [store]) for store, (k, _) in zip(stores, row)
        )
        if len(nests) > 1:
            raise TooLarge
        return nests


def _runs_along_rows(n: Index, exprs: list[Expr]) -> bool:
    """Whether the largest tensor behind the weight keeps the elements of a row together."""
    loads = [expr for expr in exprs if expr.op == "load"]
    largest: Any = max(loads, key=lambda load: hint(load.detail.numel()), default=None)
    return largest is None or not any(is_one(largest.index.stride(var)) for var in variables_of(n))


def _as_reductions(elements: Elements, places: dict[TensorProxy, Index], roles: Roles) -> list[Nest]:
    """A known number of rows share one pass over the weight."""
    known: list[IndexAtom] = [var for var in roles[1] if is_static(var.extent)]
    rows = itertools.product(*(map(Affine, range(fixed(var.extent))) for var in known))
    wanted = [(t, dict(zip(known, row))) for row in rows for t in places]
    # All the indices in one, so that a split of a loop reaches each of them.
    joined = tuple(position.substitute(row) for t, row in wanted for position in places[t])

    def stores_at(index: Index) -> list[Store]:
        positions = iter(index)
        own = [(t, tuple(itertools.islice(positions, t.ndim))) for t, _ in wanted]
        return [Store(tensor, address(tensor, i), elements.at(tensor, i)) for tensor, i in own]

    pieces = [
        Piece(variables_of(i), variables_of(i), stores) for i, stores in elements.cover(joined, stores_at)
    ]
    return LoopBuilder(longest_kept_row=0).nests(pieces)


def _inputs(product: Product | None, nests: Sequence[Nest]) -> list[TensorProxy]:
    statements = [s for nest in nests for s in nest.statements()] + (product.epilogue.body if product else [])
    operands = (product.x, *product.weights, *product.options) if product else ()
    factors = [operand.tensor for operand in operands if isinstance(operand, Factor)]
    loaded = [s.detail for s in statements if isinstance(s, Expr) and s.op == "load"]
    return list(dict.fromkeys([*factors, *loaded]))
