"""Write a flow's operators once for each chunk of rows. In a chunk, a wide tensor is [rows, classes]."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.aten.operators import bind_operator
from sferic.ir.chunking.flow import Flow, Frame, Sink, arguments, kind_of, reduced_dims, require, slice_of
from sferic.ir.chunking.lines import Lines
from sferic.ir.chunking.losses import NO_REDUCTION
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape, Size, are_same, is_one, is_zero
from sferic.ir.symbols import BoundSymbol, Effect, Symbol
from sferic.ir.trace import Trace
from sferic.ir.tree import map_leaves

aten = torch.ops.aten

_ROW_MULTIPLE = 8  # so that each chunk of a vector starts on a multiple of 16 bytes


def end_of_chunk(*results: torch.Tensor) -> None:
    """A kernel is put off until its results are needed, and would keep its chunk alive. This needs them."""


_END_OF_CHUNK = Symbol("end_of_chunk", end_of_chunk)


def without_chunk_marks(claimed: Trace) -> Trace:
    """The ends of chunks, and the effect that `Lines.rows` gives a slice, only serve to form the kernels."""
    lines = (line for line in claimed.bound_symbols if line.sym.fn is not end_of_chunk)
    pure = (
        b.replace(effects=Effect.NONE) if b.sym.fn is aten.slice.Tensor and b.effects else b for b in lines
    )
    return claimed.derive(pure, claimed.origin)


def _has_wide_products(x: TensorProxy) -> bool:
    """Whether torch can multiply tensors like this one into a sum of its `compute_dtype`."""
    if x.dtype is compute_dtype(x.dtype) or x.device.type == "meta":
        return True
    if x.device.type != "cuda" or torch.version.hip:
        return False
    if x.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(x.device) >= (8, 0)


class Job(NamedTuple):
    sinks: Sequence[BoundSymbol]
    given: Mapping[Any, Any]  # the tensors to read in place of some of their inputs


def in_chunks(
    out: Lines, flow: Flow, jobs: Sequence[Job], count: int, spelled: Collection[BoundSymbol] = ()
) -> dict[BoundSymbol, TensorProxy]:
    """The value of each sink. A total is in its `compute_dtype`.

    All jobs share a chunk's logits, and the two numbers per row of each log-softmax that is `spelled` out.
    """
    length = flow.rows // (count * _ROW_MULTIPLE) * _ROW_MULTIPLE
    pieces: dict[BoundSymbol, list[TensorProxy]] = {sink: [] for job in jobs for sink in job.sinks}
    for index in range(count):
        start = index * length
        rows, results = length if index + 1 < count else flow.rows - start, []
        for job in jobs:
            chunk = _Chunk(out, flow, job.given, spelled, start, rows)
            for sink in job.sinks:
                pieces[sink].append(chunk.piece_of(sink, pieces[sink][-1] if index else None))
            results += [*chunk.statistics, *(pieces[sink][-1] for sink in job.sinks)]
        out.add(_END_OF_CHUNK.bind(*dict.fromkeys(results)).replace(effects=Effect.RAISES))
    return {
        sink: each[-1] if flow.sinks[sink] is Sink.TOTAL else _joined(out, flow, sink, each)
        for sink, each in pieces.items()
    }


def _joined(out: Lines, flow: Flow, sink: BoundSymbol, pieces: list[TensorProxy]) -> TensorProxy:
    out.location, x = sink.location, flow.wide_operand(sink)
    frame, rest = flow.frames[x], pieces[0].shape[1:]
    whole = out.call(aten.cat.default, pieces, output=out.tensor((flow.rows, *rest), pieces[0].dtype))
    for taken in frame.slices:
        whole = out.reshape(whole, (*taken.shape, *rest))
        whole = out.narrow(whole, taken.dim, taken.start, taken.length, taken.step)
    if not rest or frame.axis == x.ndim - 1:
        return whole
    dims = list(range(x.ndim - 1))
    dims.insert(frame.axis, x.ndim - 1)
    return out.permute(out.reshape(whole, (*frame.rows_of(x.shape), *rest)), dims)


@dataclasses.dataclass
class _Chunk:
    out: Lines
    flow: Flow
    given: Mapping[Any, Any]
    spelled: Collection[BoundSymbol]
    start: Size
    rows: Size
    statistics: list[TensorProxy] = dataclasses.field(default_factory=list)  # to be put in memory
    _values: dict[TensorProxy, TensorProxy] = dataclasses.field(default_factory=dict)

    def piece_of(self, sink: BoundSymbol, earlier: TensorProxy | None) -> TensorProxy:
        """These rows of its result, or its total so far."""
        x = self.flow.wide_operand(sink)
        self._compute(x)
        self.out.location = sink.location
        if self.flow.sinks[sink] is Sink.TOTAL:
            return _TOTALS[kind_of(sink)](self, sink, x, earlier)
        return _RULES[kind_of(sink)](self, sink, self.flow.frames[x])

    def _compute(self, tensor: TensorProxy) -> None:
        if tensor not in self._values:
            op = self.flow.producer[tensor]
            for operand in op.operands:
                if operand in self.flow.frames:
                    self._compute(operand)  # type: ignore[arg-type]
            self.out.location = op.location
            rule = _logits if op is self.flow.product else _RULES[kind_of(op)]
            self._values[tensor] = rule(self, op, self.flow.frames[tensor])

    def __getitem__(self, tensor: Any) -> Any:
        """The chunk of a wide tensor, and anything else whole."""
        return self._values.get(tensor) or self.given.get(tensor, tensor)

    def like(self, result: TensorProxy, frame: Frame) -> TensorProxy:
        return self.out.tensor((self.rows, result.shape[frame.axis]), result.dtype)

    def rows_of(self, tensor: TensorProxy, frame: Frame, rest: Shape = ()) -> TensorProxy:
        """For a tensor with `rest` for each of the frame's rows. Those that it lacks get zeros."""
        out = self.out
        for taken in reversed(frame.slices):
            shape = [*taken.shape, *rest]
            args = out.reshape(tensor, (*taken.kept, *rest)), shape, taken.dim, *taken.bounds
            tensor = out.call(aten.slice_backward.default, *args, output=out.tensor(shape, tensor.dtype))
        return out.rows(out.reshape(tensor, (self.flow.rows, *rest)), self.start, self.rows)

    def operand(self, tensor: TensorProxy, shape: Shape, frame: Frame) -> TensorProxy:
        """For one that is broadcast to a wide shape."""
        if tensor in self._values or not tensor.ndim:
            return self[tensor]
        out, x = self.out, self[tensor]
        x = out.expand(x, (*[1] * (len(shape) - x.ndim), *x.shape))
        x = out.permute(x, [*(dim for dim in range(x.ndim) if dim != frame.axis), frame.axis])
        columns = x.shape[-1]
        if is_zero(x.strides[-1]):
            x = out.narrow(x, x.ndim - 1, 0, 1)
        if all(map(is_one, x.shape[:-1])):
            return out.expand(out.reshape(x, (1, x.shape[-1])), (self.rows, columns))
        x = out.contiguous(out.expand(x, (*frame.rows_of(shape), x.shape[-1])))
        return out.expand(self.rows_of(x, frame, x.shape[-1:]), (self.rows, columns))

    def call(self, op: BoundSymbol, shape: Shape, frame: Frame, output: Any, **changes: Any) -> TensorProxy:
        """The operator itself, on the chunks of its tensors."""
        names = list(arguments(op))[: len(op.args)]
        args = [changes.pop(name, arg) for name, arg in zip(names, op.args)]
        args, kwargs = map_leaves(
            lambda tensor: self.operand(tensor, shape, frame), (args, op.kwargs | changes), TensorProxy
        )
        return self.out.add(bind_operator(op.sym.fn, args, kwargs, output))


# ----- The chunk of an operator's result. The frame is the result's, or for a sink its wide operand's.


def _logits(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    *bias, x, weight = map(chunk.__getitem__, op.args)
    factors = chunk.rows_of(x, frame, x.shape[-1:]), chunk.out.matrix(weight)
    product = aten.addmm.default if bias else aten.mm.default
    return chunk.out.call(product, *bias, *factors, output=chunk.like(op.output, frame), **op.kwargs)


def _same(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk[op.args[0]]


def _pointwise(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk.call(op, op.output.shape, frame, chunk.like(op.output, frame))


def _cast(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk.out.to(chunk[op.args[0]], op.output.dtype)


def _softmax(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    if op not in chunk.spelled:
        return chunk.call(op, op.output.shape, frame, chunk.like(op.output, frame), dim=1)
    out, x = chunk.out, chunk.out.to(chunk[op.args[0]], compute_dtype(op.output.dtype))
    largest = out.call(aten.amax.default, x, [1], True, output=out.tensor((chunk.rows, 1), x.dtype))
    shifted = out.pointwise(aten.sub.Tensor, x, largest)
    powers = out.pointwise(aten.exp.default, shifted)
    total = out.call(aten.sum.dim_IntList, powers, [1], True, output=out.tensor((chunk.rows, 1), x.dtype))
    chunk.statistics += [largest, total]
    return out.to(
        out.pointwise(aten.sub.Tensor, shifted, out.pointwise(aten.log.default, total)), op.output.dtype
    )


def _sliced(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    """A chunk keeps all its rows. The sinks drop those that are sliced away."""
    x, taken = chunk[op.args[0]], slice_of(op)
    return chunk.out.narrow(x, 1, taken.start, taken.length, taken.step) if taken.dim == frame.axis else x


def _unsliced(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    whole, _, dim, *bounds = op.args
    out, x, result = chunk.out, chunk[whole], chunk.like(op.output, frame)
    if are_same(whole.shape, op.output.shape):
        return x
    if dim % whole.ndim == frame.axis:
        return out.call(op.sym.fn, x, [*result.shape], 1, *bounds, output=result)
    before = chunk.flow.frames[whole]
    kept = out.full((math.prod(before.rows_of(whole.shape)), 1), True, torch.bool)
    return out.call(
        aten.where.self, chunk.rows_of(kept, before, (1,)), x, out.full((), 0, x.dtype), output=result
    )


def _labels(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk.rows_of(chunk[arguments(op)["target"]], frame)


def _loss(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    x, _, weight, reduction, ignored = op.args
    require(weight is None and reduction == NO_REDUCTION)  # `by_row` has seen to that
    output = chunk.out.tensor((chunk.rows,), x.dtype), chunk.out.tensor((), x.dtype)
    args = chunk[x], _labels(chunk, op, frame), None, reduction, ignored
    return chunk.out.call(aten.nll_loss_forward.default, *args, output=output)[0]


def _loss_gradient(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    grad, x, _, weight, reduction, ignored, total_weight = op.args
    grad = chunk.rows_of(chunk[grad], frame) if reduction == NO_REDUCTION else chunk[grad]
    args = grad, chunk[x], _labels(chunk, op, frame), chunk[weight], reduction, ignored, chunk[total_weight]
    return chunk.out.call(aten.nll_loss_backward.default, *args, output=chunk.like(x, frame))


def _gathered(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk.call(op, op.args[0].shape, frame, chunk.like(op.output, frame), dim=1)


def _zeros(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    return chunk.out.full(chunk.like(op.output, frame).shape, 0, op.output.dtype)


def _scattered(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    x, dim, index, values = op.args
    require(index.ndim == x.ndim and dim % x.ndim == frame.axis and are_same(index.shape, values.shape))
    require(are_same(frame.rows_of(index.shape), frame.rows_of(x.shape)))
    return _softmax(chunk, op, frame)


def _reduced(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    output, dim = chunk.out.tensor((chunk.rows,), op.output.dtype), 1 if op.sym.name == "argmax" else [1]
    return chunk.call(op, op.args[0].shape, frame, output, dim=dim, keepdim=False)


def _multiplied(chunk: _Chunk, op: BoundSymbol, frame: Frame) -> TensorProxy:
    left, right = op.args
    if left in chunk.flow.frames:
        return chunk.out.mm(chunk[left], chunk.out.matrix(chunk[right]))
    return chunk.out.mm(chunk[right], chunk.out.t(chunk.out.matrix(chunk[left])))


_RULES: dict[str | None, Callable[[_Chunk, BoundSymbol, Frame], TensorProxy]] = {
    "view": _same,
    "permute": _same,
    "pointwise": _pointwise,
    "cast": _cast,
    "softmax": _softmax,
    "slice": _sliced,
    "unslice": _unsliced,
    "loss": _loss,
    "loss_gradient": _loss_gradient,
    "gather": _gathered,
    "zeros": _zeros,
    "scatter": _scattered,
    "reduction": _reduced,
    "product": _multiplied,
}


# ----- Totals over the rows, which are rounded to a half type only once, as in eager


def _total_sum(chunk: _Chunk, op: BoundSymbol, x: TensorProxy, total: TensorProxy | None) -> TensorProxy:
    part = chunk.out.sum(chunk[x], [0, 1] if chunk.flow.frames[x].axis in reduced_dims(op) else [0])
    return part if total is None else chunk.out.pointwise(aten.add.Tensor, total, part)


def _total_product(chunk: _Chunk, op: BoundSymbol, x: TensorProxy, total: TensorProxy | None) -> TensorProxy:
    """Added in place, since the total is as large as the weight."""
    out, (left, right), dtype = chunk.out, op.args, compute_dtype(x.dtype)
    other = out.matrix(chunk[right]) if left is x else out.t(out.matrix(chunk[left]))
    factors = [chunk[x], out.rows(other, chunk.start, chunk.rows)]
    factors = factors if _has_wide_products(x) else [out.to(factor, dtype) for factor in factors]
    a, b = factors if left is x else factors[::-1]
    a = out.t(a)
    if a.dtype is dtype:
        return out.mm(a, b) if total is None else out.call(aten.addmm_.default, total, a, b, output=total)
    if total is None:
        return out.call(aten.mm.dtype, a, b, dtype, output=out.tensor((a.shape[0], b.shape[1]), dtype))
    return out.call(aten.addmm.dtype_out, total, a, b, dtype, out=total, output=total)


_TOTALS: dict[str | None, Callable[..., TensorProxy]] = {"reduction": _total_sum, "product": _total_product}
