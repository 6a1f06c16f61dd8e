"""Cut a region into as few kernels as will run well.

Kernels are planned from the last to the first. Each starts from one tensor that is still needed, and
computes everything behind it on the fly. Where that is impossible or wasteful the tensor in question
is cut: this kernel loads it, and it becomes needed in turn. Other needed tensors ride along if the
kernel passes over each of their elements exactly once. A kernel that only works on a product's elements, one
by one, then becomes that product's epilogue.

The writes of a region run last, so that all other kernels find memory as it was.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sferic.executors.kernels import stores as writing
from sferic.executors.kernels import wastes
from sferic.executors.kernels.column_sums import CannotAccumulate, ColumnSum, accumulate, column_sums
from sferic.executors.kernels.costs import Prices
from sferic.executors.kernels.elements import (
    Cut,
    Dataflow,
    Elements,
    Index,
    TooLarge,
    address,
    fresh_index,
    variables_of,
)
from sferic.executors.kernels.form import Expr, Kernel, Store, reachable
from sferic.executors.kernels.index import Var, iterations
from sferic.executors.kernels.loops import LoopBuilder, Piece
from sferic.executors.kernels.narrowing import without_trailing_casts
from sferic.executors.kernels.normed_rows import normed_rows
from sferic.executors.kernels.products import MOST_WEIGHTS, NoEpilogue, ProductPlanner, can_merge
from sferic.executors.kernels.rows import row_variables
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import identity, is_one, is_zero, surely

_MOST_COMPANIONS = 8
_MOST_RECOMPUTED = 48  # prims


class Limits(NamedTuple):
    """What a back end can hold while it works on a row."""

    longest_kept_row: int  # of values that a later loop reuses
    longest_tiled_row: int  # of a weight, for a product in tiles
    longest_summed_row: int  # of column sums that are built up while passing over the rows
    sums_symbolic_rows: bool = False  # also where the length of a row is symbolic
    most_summed_product_rows: int = 0  # up to here, a product is made of reductions
    casts_on_store: bool = False
    prices: Prices = Prices()


def schedule(dataflow: Dataflow, outputs: Sequence[TensorProxy], limits: Limits) -> list[Kernel]:
    sums = column_sums(dataflow, limits.longest_summed_row, limits.sums_symbolic_rows)
    ends, kernels = {*outputs, *dataflow.writes}, []
    needed = ends | {t for t in sums if any(t in dataflow.ancestors[end] for end in ends)}
    unchecked = {tensor for tensor, part in dataflow.producer.items() if part.sym.fn is prims.gather}
    while needed:
        ordered = [tensor for tensor in dataflow.producer if tensor in needed]
        # What is made from a column sum is planned first, so that the sum is free to join another kernel.
        ordered.sort(key=lambda tensor: not dataflow.ancestors[tensor].isdisjoint(sums))
        ordered = _products_later(dataflow, ordered) if limits.most_summed_product_rows else ordered
        if writes := [tensor for tensor in ordered if tensor in dataflow.writes]:
            ordered = [*(t for t in ordered if t not in writes), *writing.in_planning_order(dataflow, writes)]
        kernel = _KernelPlanner(dataflow, ordered, limits, sums).plan()
        needed -= {*kernel.outputs, *kernel.writes}
        needed |= dataflow.producer.keys() & kernel.inputs
        unchecked -= kernel.gathered
        kernels.append(kernel)
    # Eager raises for a bad index even if nothing reads the elements that were looked up.
    if unchecked:
        return schedule(dataflow, [*outputs, *unchecked], limits)
    return without_trailing_casts(kernels[::-1], outputs) if limits.casts_on_store else kernels[::-1]


def _products_later(dataflow: Dataflow, ordered: list[TensorProxy]) -> list[TensorProxy]:
    """What is made from other products is planned before a product, so that they can share its kernel."""
    products = set(dataflow.products)
    if ordered[-1] not in products:
        return ordered
    for tensor in reversed(ordered):
        is_last = not any(tensor in dataflow.ancestors[other] for other in ordered)
        if is_last and tensor not in products and not products.isdisjoint(dataflow.ancestors[tensor]):
            return [*(other for other in ordered if other is not tensor), tensor]
    return ordered


class _KernelPlanner:
    def __init__(
        self,
        dataflow: Dataflow,
        needed: list[TensorProxy],
        limits: Limits,
        sums: dict[TensorProxy, ColumnSum],
    ) -> None:
        self._dataflow, self._needed, self._limits = dataflow, needed, limits
        self._products = dict(dataflow.products)
        self._normed = (
            normed_rows(dataflow, limits.longest_summed_row) if limits.most_summed_product_rows else {}
        )
        self._in_memory = {*self._products, *sums, *dataflow.producer.keys() & self._normed.values()} - {
            needed[-1]
        }
        self._sums = dict(sums)

    def plan(self) -> Kernel:
        anchors = writing.together(self._dataflow, self._needed) or [self._needed[-1]]
        if is_zero(anchors[0].numel()):
            return Kernel([], anchors, [])
        kernel = self._plan_with_cuts(anchors)
        others = [tensor for tensor in reversed(self._needed[:-1]) if tensor not in self._dataflow.writes]
        for tensor in others[:_MOST_COMPANIONS]:
            if tensor not in kernel.outputs and self._may_accompany(tensor, anchors[0]):
                try:
                    kernel = self._attempt([*anchors, tensor])
                    anchors.append(tensor)
                except (Cut, TooLarge, CannotAccumulate, NoEpilogue):
                    pass
        return kernel if anchors[0] in self._products else self._as_epilogue(kernel, anchors)

    def _as_epilogue(self, kernel: Kernel, anchors: list[TensorProxy]) -> Kernel:
        """The latest product that the kernel loads is tried first, with those that share its input."""
        if (
            any(loop.is_serial for nest in kernel.nests for loop in nest.loops)
            or self._sums.keys() & anchors
            or kernel.writes
        ):
            return kernel
        loaded = [t for t in reversed(self._dataflow.producer) if t in kernel.inputs and t in self._products]
        groups = [[t for t in loaded if self._can_merge(t, first)][:MOST_WEIGHTS] for first in loaded[:1]]
        for results in [*(group for group in groups if len(group) > 1), *([t] for t in loaded)]:
            with contextlib.suppress(Cut, TooLarge, NoEpilogue):
                return self._attempt_product(anchors, results)
        return kernel

    def _can_merge(self, result: TensorProxy, other: TensorProxy) -> bool:
        return can_merge(self._dataflow, self._products[result], self._products[other])

    def _may_accompany(self, tensor: TensorProxy, anchor: TensorProxy) -> bool:
        if self._domain(tensor) != self._domain(anchor) or self._scatters(anchor):
            return False
        if anchor not in self._products:
            return tensor not in self._in_memory or tensor in self._sums
        # Such as the queries, keys and values of one token. Each alone is too short to fill a GPU.
        return tensor in self._products and self._can_merge(tensor, anchor)

    def _scatters(self, tensor: TensorProxy) -> bool:
        return self._dataflow.producer[tensor].sym.fn is prims.scatter

    def _summand(self, tensor: TensorProxy) -> TensorProxy:
        """The tensor that a kernel passes over in order to make this one."""
        if tensor in self._dataflow.writes:
            return writing.stored_value(self._dataflow, tensor)
        return self._sums[tensor].summand if tensor in self._sums else tensor

    def _domain(self, tensor: TensorProxy) -> Any:
        summand = self._summand(tensor)
        moving = (stride for size, stride in zip(summand.shape, summand.strides) if not is_one(size))
        return [*map(identity, summand.shape)], [*map(identity, moving)]

    def _plan_with_cuts(self, anchors: list[TensorProxy]) -> Kernel:
        """Only writes come several at once."""
        anchor = anchors[0]
        while True:
            try:
                return self._attempt(anchors)
            except CannotAccumulate:
                del self._sums[anchor]
                continue
            except NoEpilogue:  # the sums go to memory as they are
                del self._products[anchor]
                continue
            except Cut as cut:
                own = [each for each in anchors if each in cut.tensors]  # which cannot be cut themselves
                cuts = {source for each in own for source in self._dataflow.sources(each)} or set(cut.tensors)
                cuts.update(*map(self._long_chains_into, cuts))
            except TooLarge:
                distances = self._dataflow.distances(*anchors)
                reach = max(far for tensor, far in distances.items() if tensor not in self._in_memory)
                cuts = {tensor for tensor, far in distances.items() if far > reach // 2}
            assert not cuts <= self._in_memory, f"cannot schedule {self._dataflow.producer[anchor]}"
            self._in_memory |= cuts

    def _long_chains_into(self, tensor: TensorProxy) -> list[TensorProxy]:
        """What a reduction reads, if so much lies behind it that each kernel should not compute it anew."""
        is_reduction = isinstance(self._dataflow.producer[tensor].sym.fn, prims.Reduction)
        is_long = len(self._dataflow.ancestors[tensor]) > _MOST_RECOMPUTED
        return self._dataflow.sources(tensor) if is_reduction and is_long else []

    def _attempt(self, anchors: list[TensorProxy]) -> Kernel:
        if anchors[0] in self._products:
            return self._attempt_product(anchors, anchors)
        elements = Elements(self._dataflow, self._in_memory)
        covered = elements.cover(
            fresh_index(self._summand(anchors[0]).shape),
            lambda i: [self._store(elements, t, i) for t in anchors],
        )
        if elements.nested:
            raise Cut(*elements.nested)
        if len(covered) > 1 and self._scatters(anchors[0]):
            raise Cut(anchors[0])  # two loops could store to one element at once
        pieces = [self._piece(elements, anchors, index, stores) for index, stores in covered]
        if any(anchor in self._sums for anchor in anchors):
            accumulate(pieces, {a: self._sums[a] for a in anchors if a in self._sums}, covered[0][0])
        outputs = list(anchors)
        for tensor in self._needed:
            if tensor not in anchors and elements.visits[tensor]:
                _store_on_the_way(tensor, elements, pieces)
                outputs.append(tensor)

        for piece in pieces:
            if cuts := wastes.statistics_across_memory(piece) or wastes.reductions_under_windows(piece):
                raise Cut(*cuts)
        builder = LoopBuilder(self._limits.longest_kept_row)
        nests = builder.nests(pieces)
        if cuts := wastes.recomputed(nests, anchors[0], self._limits.prices):
            raise Cut(*cuts)
        statements = (statement for nest in nests for statement in nest.statements())
        inputs = list(dict.fromkeys(s.detail for s in statements if isinstance(s, Expr) and s.op == "load"))
        self._check_order(inputs, outputs)
        exprs = reachable(store.value for piece in pieces for store in piece.stores)
        gathered = frozenset(t for expr in exprs if expr.op == "checked" for t in elements.checked_for[expr])
        writes = [tensor for tensor in anchors if tensor in self._dataflow.writes]
        if gathered and any(t.storage.is_input and t.device.type == "cpu" for t in writes):
            raise Cut(*gathered)  # a bad index must be found before the caller's tensor changes
        if writes:
            writing.check_loads(elements, nests, writes, self._dataflow.writes.keys() & self._needed)
            inputs = list(dict.fromkeys([*inputs, *(store.tensor for store in covered[0][1][: len(writes)])]))
        outputs = [tensor for tensor in self._needed if tensor in outputs and tensor not in writes]
        return Kernel(inputs, outputs, nests, gathered, writes=writes)

    def _store(self, elements: Elements, anchor: TensorProxy, index: Index) -> Store:
        if anchor in self._dataflow.writes:
            return writing.store_for(elements, anchor, index)
        return Store(anchor, address(anchor, index), elements.at(self._summand(anchor), index))

    def _attempt_product(self, anchors: list[TensorProxy], results: list[TensorProxy]) -> Kernel:
        parts = [self._products[result] for result in results]
        own = [*results, *(part.output for part in parts)]
        planner = ProductPlanner(
            self._dataflow, self._in_memory.difference(own), parts, self._normed.keys() - self._needed
        )
        is_summed = surely(parts[0].output.shape[0], "<=", self._limits.most_summed_product_rows)
        kernel = planner.plan(anchors, self._needed, self._limits.longest_tiled_row, is_summed)
        self._check_order(kernel.inputs, [*kernel.outputs, *own])  # or a product would be made twice
        return kernel

    def _check_order(self, inputs: list[TensorProxy], outputs: list[TensorProxy]) -> None:
        if reloaded := set(inputs) & set(outputs):
            raise Cut(*reloaded)
        for earlier in {*self._needed, *inputs}.difference(outputs):
            for tensor in outputs:
                if tensor in self._dataflow.ancestors.get(earlier, ()):
                    raise Cut(tensor)  # a kernel that runs before this one is made from it

    def _piece(
        self, elements: Elements, anchors: list[TensorProxy], index: Index, stores: list[Store]
    ) -> Piece:
        variables, exprs = variables_of(index), reachable(store.value for store in stores)
        for check in (expr for expr in exprs if expr.op == "checked"):
            for gathered in elements.checked_for[check]:
                checks_all = surely(iterations(check.free), ">=", self._distinct_picks(gathered))
                if gathered not in anchors and not checks_all:
                    raise Cut(gathered)  # eager checks every index, also those whose result is unused
        if self._scatters(anchors[0]):
            return writing.scatter_piece(anchors[0], index, stores[0])
        return Piece(variables, row_variables(variables, exprs, anchors[0]), stores)

    def _distinct_picks(self, gathered: TensorProxy) -> int:
        picks = self._dataflow.producer[gathered].args[2]
        return math.prod(size for size, stride in zip(picks.shape, picks.strides) if not is_zero(stride))


def _store_on_the_way(tensor: TensorProxy, elements: Elements, pieces: list[Piece]) -> None:
    for piece in pieces:
        exprs = reachable(store.value for store in piece.stores)
        scopes: list[set[Var]] = [set(piece.variables)]
        if piece.outer is not None:
            scopes += [{*piece.outer, *e.detail[1]} for e in exprs if e.op == "reduce"] + [set(piece.outer)]
        for index, value in elements.visits[tensor].items():
            position = address(tensor, index)
            if position.free in scopes and position.enumerates(tensor.numel()) and value in exprs:
                piece.stores.append(Store(tensor, position, value))
                return
    raise Cut(tensor)
