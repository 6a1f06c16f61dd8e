"""Find the operators that work on a product's result row by row, in both passes.

Their tensors are **wide**: they have a value for each row and each class. The flow ends in **sinks**, which
leave a few values for each row, or a total over the rows. Any other use of a wide tensor needs it whole.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.aten.operators import named_arguments
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.chunking.lines import is_contiguous
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape, Size, are_same, can_rely_on, exact_quotient, identity, is_one, is_zero
from sferic.ir.symbols import BoundSymbol, Effect, Level

aten = torch.ops.aten


class NeededWhole(Exception):
    """The flow cannot run in chunks."""


def require(condition: Any) -> None:
    if not condition:
        raise NeededWhole


class Slice(NamedTuple):
    """Of rows that are laid out in `shape`, as when the last token of each sequence is dropped."""

    shape: Shape
    dim: int
    start: Size
    length: Size
    step: Size
    bounds: tuple[Any, ...]  # as the program gave them, which is how the slice's gradient names them too

    @property
    def kept(self) -> Shape:
        return (*self.shape[: self.dim], self.length, *self.shape[self.dim + 1 :])

    def key(self) -> Any:
        return self.dim, *map(identity, (*self.shape, *self.bounds))


class Frame(NamedTuple):
    """The classes lie along `axis`. The other dimensions, in order, hold the rows that `slices` leave."""

    axis: int
    slices: tuple[Slice, ...] = ()

    def rows_of(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    def key(self) -> Any:
        return self.axis, *(each.key() for each in self.slices)


class Sink(enum.Enum):
    BY_ROW = enum.auto()
    TOTAL = enum.auto()


def kind_of(op: BoundSymbol) -> str | None:
    """The name under which the tables of this package know an operator."""
    if op.sym.fn is prims.view:
        return "view"
    if op.sym.level is not Level.ATEN or op.sym.fn.namespace != "aten":
        return None
    is_pointwise = Trait.POINTWISE in traits(op.sym.fn) and op.sym.name not in ("tril", "triu")
    return _KINDS.get(op.sym.name, "pointwise" if is_pointwise and op.is_pure else None)


def arguments(op: BoundSymbol) -> dict[str, Any]:
    return named_arguments(op.sym.fn, op.args, op.kwargs)


def is_one_matrix(x: TensorProxy) -> bool:
    return x.ndim == 2 or is_one(x.shape[0]) or is_zero(x.strides[0])


def is_product(op: BoundSymbol) -> bool:
    """Of rows with one weight."""
    if op.sym.fn is aten.addmm.default:
        return op.args[0].ndim == 1
    return op.sym.fn in (aten.mm.default, aten.bmm.default) and is_one_matrix(op.args[1])


class Flow:
    """`operators` are all that are live, in order."""

    def __init__(self, product: BoundSymbol, operators: Sequence[BoundSymbol]) -> None:
        self.product, logits = product, product.output
        self.rows: Size = math.prod(logits.shape[:-1])
        self.frames: dict[Any, Frame] = {logits: Frame(logits.ndim - 1)}
        self.sinks: dict[BoundSymbol, Sink] = {}
        self.producer = {result: op for op in operators for result in op.results}
        self._readers = collections.Counter(p for op in operators for p in set(op.operands))
        for op in operators[operators.index(product) + 1 :]:
            if any(operand in self.frames for operand in op.operands):
                self._follow(op)
        self.members = {*map(self.producer.__getitem__, self.frames), *self.sinks}

    def wide_operand(self, op: BoundSymbol) -> TensorProxy:
        return next(operand for operand in op.operands if operand in self.frames)  # type: ignore[return-value]

    def leading_to(self, sinks: Sequence[BoundSymbol]) -> list[BoundSymbol]:
        """The members that these need, themselves included."""
        found, waiting = dict.fromkeys(sinks), list(sinks)
        while waiting:
            for op in (self.producer[p] for p in waiting.pop().operands if p in self.frames):
                if op not in found:
                    found[op] = None
                    waiting.append(op)
        return list(found)

    def inputs_of(self, sinks: Sequence[BoundSymbol]) -> list[Any]:
        """What they need from outside the flow."""
        operands = (p for op in self.leading_to(sinks) for p in op.operands)
        return [p for p in dict.fromkeys(operands) if p not in self.frames]

    def _follow(self, op: BoundSymbol) -> None:
        rule, x = _RULES.get(kind_of(op)), self.wide_operand(op)  # type: ignore[arg-type]
        require(rule and not op.writes and not op.effects & ~Effect.RAISES)
        require(all(type(p) is TensorProxy for p in (*op.operands, *op.results)))
        require(all(p.device == x.device and not p.dtype.is_complex for p in op.results))  # type: ignore[attr-defined]
        frame = self.frames[x]
        for other in (p for p in op.operands if p in self.frames):
            require(are_same(other.shape, x.shape) and self.frames[other].key() == frame.key())  # type: ignore[attr-defined]
        found = rule(op, x, frame)  # type: ignore[misc]
        if isinstance(found, Sink):
            require(sum(p in self.frames for p in op.operands) == 1)
            require(is_contiguous(op.results[0]))  # type: ignore[arg-type]
            require(found is Sink.BY_ROW or not frame.slices)
            self.sinks[op] = found
            return
        require(not op.effects)  # it would have to run even if no sink needs it
        self.frames[op.output] = found
        for operand in op.operands:
            if operand not in self.frames:
                self.frames |= dict.fromkeys(self._spread_out(operand, x.shape), frame)

    def _spread_out(self, tensor: Any, shape: Shape) -> list[TensorProxy]:
        """It and those behind it, as far as they are made for the flow alone, as a loss's gradient may be."""
        op = self.producer.get(tensor)
        if op is None or kind_of(op) not in ("pointwise", "zeros", "scatter") or self._readers[tensor] > 1:
            return []
        if tensor is not op.output or not are_same(tensor.shape, shape):
            return []
        sources = [] if kind_of(op) == "zeros" else op.operands
        return [tensor, *(each for source in sources for each in self._spread_out(source, shape))]


# ----- From the frame of a wide operand to that of the result, or to a kind of sink


def _reshaped(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    result = op.output
    require(result.dtype is x.dtype and are_same([result.numel()], [x.numel()]))
    if op.sym.fn is prims.view:
        require(is_contiguous(x) and is_contiguous(result) and is_zero(op.args[3]))
    place = math.prod(x.shape[: frame.axis]), x.shape[frame.axis]
    for axis, size in enumerate(result.shape):
        if are_same((math.prod(result.shape[:axis]), size), place):
            return frame._replace(axis=axis)
    raise NeededWhole


def _permuted(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    dims = [dim % x.ndim for dim in op.args[1]] if op.sym.name == "permute" else list(range(x.ndim))
    if op.sym.name != "permute":
        first, second = op.args[1:] or (0, -1)
        dims[first], dims[second] = dims[second], dims[first]
    rows = [dim for dim in dims if dim != frame.axis and not is_one(x.shape[dim])]
    require(rows == sorted(rows))
    return frame._replace(axis=dims.index(frame.axis))


def _pointwise(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    require(isinstance(op.output, TensorProxy) and are_same(op.output.shape, x.shape))
    return frame


def _along_classes(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    require(arguments(op)["dim"] % x.ndim == frame.axis)
    return frame


def slice_of(op: BoundSymbol) -> Slice:
    """Over all the dimensions of its operand."""
    x, result, named = op.args[0], op.output, arguments(op)
    dim = named["dim"] % x.ndim
    start = exact_quotient(result.layout.offset - x.layout.offset, x.strides[dim])
    require(start is not None)
    return Slice(x.shape, dim, start, result.shape[dim], named["step"], _bounds(op))  # type: ignore[arg-type]


def _bounds(op: BoundSymbol) -> tuple[Any, ...]:
    start, end, step = map(arguments(op).get, ("start", "end", "step"))
    return 0 if start is None else start, 2**63 - 1 if end is None else end, step


def _sliced(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    taken = slice_of(op)
    if taken.dim == frame.axis or are_same(op.output.shape, x.shape):
        return frame
    of_rows = taken._replace(shape=frame.rows_of(x.shape), dim=taken.dim - (taken.dim > frame.axis))
    return frame._replace(slices=(*frame.slices, of_rows))


def _unsliced(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame:
    dim, shape = arguments(op)["dim"] % x.ndim, op.output.shape
    if dim == frame.axis or are_same(shape, x.shape):
        return frame
    undone = Slice(frame.rows_of(shape), dim - (dim > frame.axis), 0, 0, 0, _bounds(op))
    require(frame.slices and frame.slices[-1].key() == undone.key())
    return frame._replace(slices=frame.slices[:-1])


def _loss(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Frame | Sink:
    require(frame.axis == 1 and arguments(op)["self"] is x)
    return frame if op.sym.name.endswith("backward") else Sink.BY_ROW


def _gathered(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Sink:
    require(op.args[0] is x and op.args[1] % x.ndim == frame.axis and op.args[2].ndim == x.ndim)
    sizes = zip(frame.rows_of(op.output.shape), frame.rows_of(x.shape))
    require(all(can_rely_on(taken, "==", size) for taken, size in sizes))
    return Sink.BY_ROW


def reduced_dims(op: BoundSymbol) -> set[int]:
    dims, count = arguments(op).get("dim"), op.args[0].ndim
    return {dim % count for dim in ([dims] if isinstance(dims, int) else dims or range(count))}


def _reduced(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Sink:
    dims = reduced_dims(op)
    if dims == {frame.axis}:
        return Sink.BY_ROW
    require(
        op.sym.name == "sum"
        and x.dtype.is_floating_point
        and op.output.dtype in (x.dtype, compute_dtype(x.dtype))
    )
    require(all(dim in dims or dim == frame.axis or is_one(size) for dim, size in enumerate(x.shape)))
    return Sink.TOTAL


def _multiplied(op: BoundSymbol, x: TensorProxy, frame: Frame) -> Sink:
    require(op.sym.fn in (aten.mm.default, aten.bmm.default) and frame.axis >= x.ndim - 2)
    left, right = op.args
    require(is_one_matrix(right if left is x else left))
    if frame.axis == x.ndim - (1 if left is x else 2):
        return Sink.BY_ROW
    require(x.ndim == 2 or is_one(x.shape[0]))
    return Sink.TOTAL


_NAMES = {
    "view": "view _unsafe_view unsqueeze squeeze expand alias detach clone",
    "permute": "t transpose permute",
    "cast": "_to_copy",
    "softmax": "_log_softmax _softmax _log_softmax_backward_data _softmax_backward_data",
    "slice": "slice",
    "unslice": "slice_backward",
    "loss": "nll_loss_forward nll_loss2d_forward",
    "loss_gradient": "nll_loss_backward nll_loss2d_backward",
    "gather": "gather",
    "zeros": "new_zeros",
    "scatter": "scatter_add",
    "reduction": "sum mean logsumexp argmax",  # not `amax`, whose gradient needs the very same bits again
    "product": "mm addmm bmm",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

_RULES: dict[str, Callable[[BoundSymbol, TensorProxy, Frame], Frame | Sink]] = {
    "view": _reshaped,
    "permute": _permuted,
    "pointwise": _pointwise,
    "cast": _pointwise,
    "softmax": _along_classes,
    "slice": _sliced,
    "unslice": _unsliced,
    "loss": _loss,
    "loss_gradient": _loss,
    "gather": _gathered,
    "reduction": _reduced,
    "product": _multiplied,
}
