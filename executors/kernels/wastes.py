"""Find what a kernel could compute on the fly, and had better load."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from sferic.executors.kernels.elements import Elements
from sferic.executors.kernels.form import Expr, Nest, reachable
from sferic.executors.kernels.index import iterations
from sferic.executors.kernels.loops import EXPENSIVE, LONGEST_INNER_LOOP, Piece
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, hint

_NEGLIGIBLE_WORK = 2**12
_FEWEST_TAPS = 4


def repeated(nest: Nest) -> list[Expr]:
    """Expensive values that are broadcast, and so would be computed many times over."""
    blocks: list[tuple[Size, Sequence[object]]] = [
        (nest.rows, nest.body),
        *((nest.rows * loop.length, loop.body) for loop in nest.loops),
    ]
    return [
        expr
        for runs, body in blocks
        for expr in body[::-1]
        if isinstance(expr, Expr) and expr.op in EXPENSIVE and expr.free
        if hint(runs) > _NEGLIGIBLE_WORK + 3 * hint(iterations(expr.free))
    ]


def under_taps(piece: Piece, elements: Elements) -> list[TensorProxy]:
    """The input of a stencil, such as a pooling, if it is expensive. Each tap would compute it, with gaps."""
    exprs = set(reachable(store.value for store in piece.stores))

    def is_tapped(tensor: TensorProxy) -> bool:
        used = {expr for expr in elements.visits[tensor].values() if expr in exprs}
        return max(collections.Counter(expr.free for expr in used).values(), default=0) >= _FEWEST_TAPS

    expensive = {elements.origin[expr] for expr in exprs if expr.op in EXPENSIVE and expr.free}
    tapped = {tensor for tensor in expensive if hint(tensor.numel()) > _NEGLIGIBLE_WORK and is_tapped(tensor)}
    for tensor in reversed(elements.dataflow.producer if tapped else {}):
        behind = tapped & {tensor, *elements.dataflow.ancestors[tensor]}
        if any(hint(tensor.numel()) <= hint(each.numel()) for each in behind) and is_tapped(tensor):
            return [tensor]
    return []


def statistics_across_memory(piece: Piece) -> list[TensorProxy]:
    """What is made from short reductions, if their rows would have long stores run across memory.

    So it is for the statistics of each channel in channels-last, which would leave few rows to share out.
    """
    if not piece.outer or (work := hint(iterations(piece.variables))) <= LONGEST_INNER_LOOP:
        return []
    strides = {var: abs(hint(piece.stores[0].index.stride(var))) for var in piece.variables}
    along = [var for var in piece.variables if var not in piece.outer]
    if not along or min(map(strides.__getitem__, piece.outer)) > max(map(strides.__getitem__, along)):
        return []
    values = [store.value for store in piece.stores]
    exprs = reachable(values)
    loops = [iterations(expr.detail[1]) for expr in exprs if expr.op == "reduce"]
    if not loops or 4 * max(map(hint, loops)) > hint(iterations(along)):
        return []
    large = {expr for expr in exprs if 4 * hint(iterations(expr.free)) > work}
    last = dict.fromkeys([*values, *(part for expr in exprs if expr in large for part in expr.inputs)])
    return [expr.origin for expr in last if expr not in large and expr.depth and expr.origin]
