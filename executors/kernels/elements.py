"""Write one element of a tensor as an expression, by following prims back to tensors in memory."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import torch

from sferic.executors.kernels.form import Expr, Exprs
from sferic.executors.kernels.index import (
    Affine,
    IndexAtom,
    NotAffine,
    Split,
    Var,
    divide,
    is_below,
    iterations,
)
from sferic.executors.toolkit import Views
from sferic.ir import prims
from sferic.ir.layout import stride_order
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, is_one, is_zero, simplified, surely
from sferic.ir.symbols import BoundSymbol

Index = tuple[Affine, ...]
T = TypeVar("T")

_MOST_PIECES = 24
_MOST_VISITS = 2000  # a stencil applied again and again would otherwise grow exponentially
_MOST_DEPTH = 96  # each level takes five of Python's frames


class Cut(Exception):
    """`tensors` cannot be computed on the fly here: an earlier kernel must write them to memory."""

    def __init__(self, *tensors: TensorProxy) -> None:
        self.tensors = tensors


class TooLarge(Exception):
    """The kernel has to start from tensors closer to its result."""


class Dataflow:
    """The prims of a region, by what they make."""

    def __init__(self, parts: Sequence[BoundSymbol], operators: Sequence[BoundSymbol] = ()) -> None:
        """`operators` are those that the prims spell."""
        self.producer: dict[TensorProxy, BoundSymbol] = {}  # in order of execution, without views
        self.ancestors: dict[TensorProxy, set[TensorProxy]] = {}
        self.base = Views(part for part in parts if part.sym.fn is prims.view).base
        for part in parts:
            if part.sym.fn is not prims.view:
                self.producer[part.output] = part
                sources = self.sources(part.output)
                self.ancestors[part.output] = set(sources).union(*(self.ancestors[s] for s in sources))
        self.writes = {t: part for t, part in self.producer.items() if part.writes}
        # A product's prim, by its sums and by its operator's result, which has the bias, dtype and strides.
        self.products = {t: part for t, part in self.producer.items() if is_contraction(part)}
        self.products |= {op.output: p for op in operators for p in op.subsymbols if is_contraction(p)}

    def sources(self, tensor: TensorProxy) -> list[TensorProxy]:
        """The tensors of the region that a tensor is directly made from."""
        return [base for base in map(self.base, self.producer[tensor].operands) if base in self.producer]

    def distances(self, *tensors: TensorProxy) -> dict[TensorProxy, int]:
        """For each tensor that leads to these, the number of prims on the longest way there."""
        distances = dict.fromkeys(tensors, 0)
        for later in reversed(self.producer):
            if later in distances:
                for source in self.sources(later):
                    distances[source] = max(distances.get(source, 0), distances[later] + 1)
        return distances


def is_contraction(part: BoundSymbol) -> bool:
    return isinstance(part.sym.fn, prims.Contraction)


def address(tensor: TensorProxy, index: Index, offset: int = 0) -> Affine:
    return Affine.combine(zip(index, tensor.strides), offset)


def variables_of(index: Index) -> tuple[Var, ...]:
    return tuple(dict.fromkeys(atom for part in index for atom, _ in part.terms if isinstance(atom, Var)))


def fresh_index(shape: Sequence[Size]) -> Index:
    return tuple(Affine.of(Var(size)) for size in shape)


def _restricted(index: Index, var: Var, piece: Affine) -> Index:
    """The index over one piece of a variable. Its other variables are new too, as no two loops share any."""
    renaming: dict[IndexAtom, Affine] = {other: Affine.of(Var(other.extent)) for other in variables_of(index)}
    return tuple(part.substitute(renaming | {var: piece}) for part in index)


class Elements:
    """Tensors in `in_memory`, and those from outside the region, are loaded. The rest are computed."""

    can_scan = True

    def __init__(self, dataflow: Dataflow, in_memory: Collection[TensorProxy]) -> None:
        self.dataflow = dataflow
        self.exprs = Exprs()
        self.visits: dict[TensorProxy, dict[Index, Expr]] = collections.defaultdict(dict)
        self.origin: dict[Expr, TensorProxy] = {}
        self.checked_for: dict[Expr, list[TensorProxy]] = collections.defaultdict(list)
        self.nested: set[TensorProxy] = set()  # reductions that would run inside another's loop: to be cut
        self._reduced_over: set[Var] = set()
        self._in_memory = in_memory
        self._visit_count = self._depth = 0
        self._has_turned = False  # a loop around, for a scan

    def cover(self, index: Index, evaluate: Callable[[Index], T]) -> list[tuple[Index, T]]:
        """Evaluate over all values of the index's variables, splitting their loops as often as needed."""
        done, waiting = [], [index]
        while waiting:
            index = waiting.pop()
            try:
                done.append((index, evaluate(index)))
            except Split as split:
                if split.var not in variables_of(index):
                    raise
                waiting += [_restricted(index, split.var, piece) for piece in split.pieces[::-1]]
                if len(done) + len(waiting) > _MOST_PIECES:
                    raise TooLarge from None
        return done

    def at(self, tensor: TensorProxy, index: Index) -> Expr:
        base = self.dataflow.base(tensor)
        is_loaded = base in self._in_memory or base not in self.dataflow.producer
        if is_loaded or base is not tensor:
            position = address(tensor, index, tensor.layout.offset - base.layout.offset)
            if is_loaded:
                return self.exprs.make("load", base.dtype, index=position, detail=base)
            index = self._index_at(base, position)
        visits = self.visits[base]
        if index not in visits:
            if self._visit_count >= _MOST_VISITS or self._depth >= _MOST_DEPTH:
                raise TooLarge
            self._visit_count += 1
            self._depth += 1
            try:
                visits[index] = self._compute(self.dataflow.producer[base], index)
            finally:
                self._depth -= 1
            visits[index].origin = self.origin.setdefault(visits[index], base)
        return visits[index]

    def checks_all_indices(self, exprs: Iterable[Expr]) -> bool:
        """Whether computing these finds any bad index of the lookups, as eager would."""
        checks = [expr for expr in exprs if expr.op == "checked"]
        reach = {tensor: iterations(check.free) for check in checks for tensor in self.checked_for[check]}
        picks = {t: part.args[2] for t, part in self.dataflow.producer.items() if part.sym.fn is prims.gather}
        return all(
            surely(reach.get(t, 0), ">=", math.prod(n for n, s in zip(p.shape, p.strides) if not is_zero(s)))
            for t, p in picks.items()
        )

    def _index_at(self, tensor: TensorProxy, position: Affine) -> Index:
        """The index of the element of a dense tensor that lies at a position in its memory."""
        index = [Affine()] * tensor.ndim
        try:
            for dim in reversed(stride_order(tensor.shape, tensor.strides)):
                if not is_one(tensor.shape[dim]):
                    index[dim], position = divide(position, tensor.strides[dim])
        except NotAffine:
            raise Cut(tensor) from None
        return tuple(index)

    def _compute(self, part: BoundSymbol, index: Index) -> Expr:
        prim = part.sym.fn
        if isinstance(prim, prims.Elementwise):
            return self._elementwise(part, index)
        if isinstance(prim, prims.Reduction):
            return self._reduce(part, index)
        if isinstance(prim, prims.Scan):
            return self._scan(part, index)
        return getattr(self, f"_{part.sym.name}")(part.output, index, *part.args)

    def _broadcast(self, tensor: TensorProxy, index: Index) -> Expr:
        own = index[len(index) - tensor.ndim :]
        return self.at(tensor, tuple(Affine() if is_one(size) else i for i, size in zip(own, tensor.shape)))

    def _elementwise(self, part: BoundSymbol, index: Index) -> Expr:
        operands = part.args[:1] if part.sym.fn is prims.cast else part.args
        dtype = part.output.dtype if part.sym.fn is prims.where else part.operands[0].dtype  # type: ignore[attr-defined]
        args = [
            self._broadcast(x, index)
            if isinstance(x, TensorProxy)
            else self.exprs.make("const", dtype, detail=simplified(x))
            for x in operands
        ]
        return self.exprs.make(part.sym.name, part.output.dtype, *args)

    def _reduce(self, part: BoundSymbol, index: Index) -> Expr:
        x, dims = part.args
        combine = part.sym.fn.combine.symbol.name
        if any(position.free & self._reduced_over for position in index):
            self.nested.add(part.output)  # noted rather than raised, so that one attempt finds them all
            return self.exprs.make("load", x.dtype, index=address(part.output, index), detail=part.output)

        def element(inner: Index) -> Expr:
            self._reduced_over.update(variables_of(inner))
            along = dict(zip(dims, inner))
            return self.at(x, tuple(along.get(dim, i) for dim, i in enumerate(index)))

        results = []
        for inner, value in self.cover(fresh_index([x.shape[dim] for dim in dims]), element):
            if variables := variables_of(inner):
                value = self.exprs.make("reduce", x.dtype, value, detail=(combine, variables))
                value.origin = self.origin[value] = part.output
            results.append(value)
        return functools.reduce(lambda a, b: self.exprs.make(combine, x.dtype, a, b), results)

    def _scan(self, part: BoundSymbol, index: Index) -> Expr:
        """A loop of its own must run along the whole dimension, and forwards."""
        x, dim = part.args
        position, others = index[dim], (*index[:dim], *index[dim + 1 :])
        is_shared = any(other.free & position.free for other in others)
        if (
            len(position.terms) != 1
            or not position.enumerates(x.shape[dim])
            or is_shared
            or not self.can_scan
        ):
            raise Cut(part.output)
        (var,) = position.free
        if not is_one(position.stride(var)):
            if self._has_turned:
                raise Cut(part.output)
            self._has_turned = True
            raise Split(var, [Affine.combine([(Affine.of(Var(var.extent)), -1)], var.extent - 1)])
        combine = part.sym.fn.combine.symbol.name
        return self.exprs.make("scan", x.dtype, self.at(x, index), index=position, detail=(combine,))

    def _full(self, out: TensorProxy, index: Index, shape: Any, number: Any, *dtype_and_device: Any) -> Expr:
        return self.exprs.make("const", out.dtype, detail=simplified(number))

    def _iota(self, out: TensorProxy, index: Index, *length_and_device: Any) -> Expr:
        return self.exprs.make("index", torch.int64, index=index[0])

    def _copy(self, out: TensorProxy, index: Index, x: TensorProxy, *shape_and_strides: Any) -> Expr:
        return self._broadcast(x, index)

    def _flip(self, out: TensorProxy, index: Index, x: TensorProxy, dims: Sequence[int]) -> Expr:
        flipped = (Affine.combine([(i, -1)], x.shape[d] - 1) if d in dims else i for d, i in enumerate(index))
        return self.at(x, tuple(flipped))

    def _cat(self, out: TensorProxy, index: Index, tensors: Sequence[TensorProxy], dim: int) -> Expr:
        position = index[dim]
        for count, tensor in enumerate(tensors, 1):
            try:
                is_inside = count == len(tensors) or is_below(position, tensor.shape[dim])
            except NotAffine:
                raise Cut(out) from None
            if is_inside:
                break
            position = position.shifted(-tensor.shape[dim])
        return self.at(tensor, (*index[:dim], position, *index[dim + 1 :]))

    def _gather(
        self, out: TensorProxy, index: Index, x: TensorProxy, dim: int, picks: Any, error: Any
    ) -> Expr:
        checked = self.exprs.make(
            "checked", torch.int64, self.at(picks, index), detail=error, extent=x.shape[dim]
        )
        self.checked_for[checked].append(out)
        element = self.at(x, (*index[:dim], Affine.of(checked), *index[dim + 1 :]))
        return element if checked in element.inputs else self.exprs.make("after", x.dtype, element, checked)
