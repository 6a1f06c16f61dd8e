"""Plan the kernel of a product whose weight is computed on the fly, and never reaches memory.

There are two forms. As reductions, each row of `x` has a sum in one shared loop over a row of the weight.
As tiles, the kernel's nest only computes rows of the weight, and the emitter multiplies a few at a time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from sferic.executors.kernels.elements import Cut, Elements, Index, TooLarge, fresh_index, variables_of
from sferic.executors.kernels.form import Expr, Kernel, Product, Store, reachable
from sferic.executors.kernels.index import Affine
from sferic.executors.kernels.loops import LoopBuilder, Piece
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import fixed, hint, is_one, is_static

Row = list[tuple[Index, Expr]]  # the elements of a row of the weight, piece by piece


def plan_products(elements: Elements, outs: list[TensorProxy], longest_tiled_row: int) -> Kernel:
    """Each product's `x` must be in memory. Several products share a kernel only as reductions."""
    rows = {out: _rows_of_weight(elements, out) for out in outs}
    exprs = reachable(value for own in rows.values() for _, pieces in own for _, value in pieces)
    if reductions := [elements.origin[expr] for expr in exprs if expr.op == "reduce"]:
        raise Cut(*reductions)
    gathered = frozenset(t for expr in exprs if expr.op == "checked" for t in elements.checked_for[expr])
    x, weight = elements.dataflow.producer[outs[0]].args
    count, length = map(fixed, weight.shape)
    product, builder = None, LoopBuilder(longest_kept_row=0)
    (index, pieces), *others = (row for own in rows.values() for row in own)
    if not others and 1 < length <= longest_tiled_row and _runs_along_rows(index, exprs):
        outer = variables_of(index)
        stores = [
            Store(weight, Affine.combine([(index[0], length), (k, 1)]), value) for (k,), value in pieces
        ]
        nests = builder.nests(
            Piece((*outer, *variables_of(k)), outer, [s]) for s, (k, _) in zip(stores, pieces)
        )
        if len(nests) > 1:
            raise TooLarge
        base = elements.dataflow.base(x)
        product = Product(base, x.layout.offset - base.layout.offset, outs[0].shape[0], count, length)
    else:
        nests = builder.nests(_as_reductions(elements, out, *row) for out in outs for row in rows[out])
    loads = (s.detail for nest in nests for s in nest.statements() if isinstance(s, Expr) and s.op == "load")
    inputs = list(dict.fromkeys([*([product.x] if product else []), *loads]))
    return Kernel(inputs, outs[::-1], nests, gathered, product)


def _rows_of_weight(elements: Elements, out: TensorProxy) -> list[tuple[Index, Row]]:
    weight = elements.dataflow.producer[out].args[1]
    count, length = map(fixed, weight.shape)

    def row(n: Index) -> Row:
        return elements.cover(fresh_index([length]), lambda k: elements.at(weight, (*n, *k)))

    return elements.cover(fresh_index([count]), row)


def _runs_along_rows(n: Index, exprs: list[Expr]) -> bool:
    """Whether the largest tensor behind the weight keeps the elements of a row together."""
    loads = [expr for expr in exprs if expr.op == "load"]
    largest: Any = max(loads, key=lambda load: hint(load.detail.numel()), default=None)
    return largest is None or not any(is_one(largest.index.stride(var)) for var in variables_of(n))


def _as_reductions(elements: Elements, out: TensorProxy, n: Index, pieces: Row) -> Piece:
    x = elements.dataflow.producer[out].args[0]

    def make(op: str, *args: Expr, **fields: Any) -> Expr:
        return elements.exprs.make(op, torch.float32, *args, **fields)

    # A known number of rows share one pass over the weight.
    rows = [*map(Affine, range(out.shape[0]))] if is_static(out.shape[0]) else fresh_index(out.shape[:1])
    stores = []
    for m in rows:
        terms = [(variables_of(k), make("mul", elements.at(x, (m, *k)), value)) for k, value in pieces]
        sums = [make("reduce", term, detail=("add", over)) if over else term for over, term in terms]
        position = Affine.combine([(m, out.shape[1]), (n[0], 1)])
        stores.append(Store(out, position, functools.reduce(lambda a, b: make("add", a, b), sums)))
    outer = variables_of((*rows, *n))
    return Piece(outer, outer, stores)
