"""Find what a kernel could compute on the fly, and had better load."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sferic.executors.kernels.costs import Prices, price
from sferic.executors.kernels.form import Expr, Nest, Store, reachable
from sferic.executors.kernels.index import iterations
from sferic.executors.kernels.loops import LONGEST_INNER_LOOP, Piece
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, can_rely_on, exact_quotient, hint, is_static, surely

_RELOAD = 6  # the price of a load in place of a computation, with a margin in favour of fewer kernels
_LEAST_SHARE = 1 / 32  # of a kernel's price, that a cut must save


@dataclasses.dataclass(eq=False)
class _Place:
    """Where an expression is computed: how often, and at how many times the price of a vector's lane."""

    runs: Size
    factor: int


class _Option(NamedTuple):
    """To put a tensor in memory. `spared` is for each of its `evaluations`, and `spent` for each element."""

    tensor: TensorProxy
    evaluations: Size
    spared: int
    spent: int

    @property
    def gain(self) -> int:
        return hint(self.evaluations) * self.spared - hint(self.tensor.numel()) * self.spent

    @property
    def repeats_without_bound(self) -> bool:
        """As under a broadcast of symbolic length."""
        repeats = exact_quotient(self.evaluations, self.tensor.numel())
        return repeats is not None and not is_static(repeats)

    def pays(self, launch: int) -> bool:
        """Eager stores every tensor, so to do that is never much worse. Not to do it needs a guard."""
        if is_static(self.evaluations) and is_static(self.tensor.numel()):
            return self.gain > launch
        if self.gain > 0 or self.repeats_without_bound:
            return True
        can_rely_on(self.evaluations * self.spared, "<=", 2 * (self.tensor.numel() * self.spent + launch))
        return False


def recomputed(nests: Sequence[Nest], anchor: TensorProxy, prices: Prices) -> list[TensorProxy]:
    """The tensor that it pays most to compute beforehand, once for each element and in full vectors.

    A broadcast, a lookup or a stencil has a kernel compute an element many times.
    """
    options = sorted(_Account(nests, prices).options(anchor), key=lambda option: -option.gain)
    return next(([option.tensor] for option in options if option.pays(prices.launch)), [])


class _Account:
    def __init__(self, nests: Sequence[Nest], prices: Prices) -> None:
        self._prices = prices
        self._results = [s.value for nest in nests for s in nest.statements() if isinstance(s, Store)]
        self._places: dict[Expr, _Place] = {}
        for nest in nests:
            blocks = [(_Place(nest.rows, prices.scalar if nest.loops else 1), [*nest.body])]
            for loop in nest.loops:
                blocks.append(
                    (_Place(nest.rows * loop.length, prices.scalar if loop.scatters else 1), [*loop.body])
                )
                blocks.append((_Place(nest.rows, 1), [*loop.reductions]))
            for place, body in blocks:
                self._places |= {expr: place for expr in body if isinstance(expr, Expr) and expr.free}
        self._work = {expr: hint(place.runs) * price(expr) for expr, place in self._places.items()}
        self._paid = {expr: self._work[expr] * place.factor for expr, place in self._places.items()}

    def options(self, anchor: TensorProxy) -> Iterator[_Option]:
        elements = collections.defaultdict(list)
        for expr in self._places:
            if expr.origin not in (None, anchor) and expr.op not in ("load", "checked"):
                elements[expr.origin].append(expr)
        for tensor, exprs in elements.items():
            assert tensor is not None
            places = collections.Counter(self._places[expr] for expr in exprs)
            evaluations = sum(place.runs * count for place, count in places.items())
            is_scalar = all(place.factor > 1 for place in places) and not any(expr.depth for expr in exprs)
            if is_scalar or not surely(evaluations, "<=", tensor.numel()):
                reloads = sum(
                    max(_RELOAD, 2 * p.factor) * hint(p.runs) * count for p, count in places.items()
                )
                spared = (self._spared(exprs) - reloads) // max(1, hint(evaluations))
                if spared > 0:
                    yield _Option(tensor, evaluations, spared, self._spent(tensor, exprs))

    def _spared(self, exprs: Sequence[Expr]) -> int:
        """The price of all that only leads to these expressions, less the least that is worth sparing."""
        kept, waiting = set(exprs), [*self._results]
        while waiting:
            if (expr := waiting.pop()) not in kept:
                kept.add(expr)
                waiting += expr.inputs
        kept.difference_update(exprs)
        spared = sum(paid for expr, paid in self._paid.items() if expr not in kept)
        return spared - int(_LEAST_SHARE * sum(self._paid.values()))

    def _spent(self, tensor: TensorProxy, exprs: Sequence[Expr]) -> int:
        typical = max(reversed(exprs), key=lambda expr: hint(self._places[expr].runs))
        work = sum(self._work.get(expr, 0) for expr in reachable([typical]))
        return work // max(1, hint(self._places[typical].runs)) + self._prices.byte * tensor.dtype.itemsize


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


def reductions_under_windows(piece: Piece) -> list[TensorProxy]:
    """What is made from reductions and read through a strided window, if no loop then runs along memory.

    So it is for pooling a softmax over channels that come first. By itself, the softmax runs along the rows.
    """
    if not piece.outer or hint(iterations(piece.variables)) <= LONGEST_INNER_LOOP:
        return []
    exprs = reachable(store.value for store in piece.stores)
    loads = [expr for expr in reachable(e for e in exprs if e.op == "reduce") if expr.op == "load"]
    strides = (abs(hint(load.index.stride(var))) for load in loads if load.index for var in load.free)
    if not loads or 1 in strides:
        return []
    counts = collections.Counter(expr.origin for expr in exprs if expr.depth and expr.origin)
    return [tensor for tensor, count in counts.items() if count > 1][-1:]
