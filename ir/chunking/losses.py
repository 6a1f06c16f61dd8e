"""Part a reduced loss into one for each row, and the sums over those.

The weight of all labels then needs no logits, so the first chunk's gradient can already be divided by it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sferic.ir.chunking.flow import kind_of, require
from sferic.ir.chunking.lines import Lines
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol

aten = torch.ops.aten
NO_REDUCTION, _MEAN = 0, 1


def by_row(op: BoundSymbol) -> Sequence[BoundSymbol]:
    if kind_of(op) != "loss":
        return [op]
    x, labels, class_weights, reduction, ignored = op.args
    require(labels.dtype is torch.int64)
    out, (loss, total_weight), dims = Lines(op), op.output, range(labels.ndim)
    weights = _weights(out, out.contiguous(labels), class_weights, ignored, compute_dtype(x.dtype))
    out.define(
        total_weight, out.full((), 0, x.dtype) if reduction == NO_REDUCTION else out.sum(weights, dims)
    )
    output = out.tensor(labels.shape, x.dtype), out.tensor((), x.dtype)
    losses, _ = out.call(op.sym.fn, x, labels, None, NO_REDUCTION, ignored, output=output)
    if class_weights is not None:
        losses = out.pointwise(aten.mul.Tensor, out.to(losses, weights.dtype), weights)
    if reduction != NO_REDUCTION:
        losses = out.sum(losses, dims)
    if reduction == _MEAN and x.device.type == "cpu":  # whose kernel rounds both before it divides
        losses = out.pointwise(aten.div.Tensor, out.to(losses, x.dtype), total_weight)
    elif reduction == _MEAN:
        losses = out.pointwise(aten.div.Tensor, losses, out.sum(weights, dims))
    out.define(loss, losses)
    return out.finished()


def _weights(
    out: Lines, labels: TensorProxy, class_weights: TensorProxy | None, ignored: int, dtype: torch.dtype
) -> TensorProxy:
    counts = out.pointwise(aten.ne.Scalar, labels, ignored, dtype=torch.bool)
    if class_weights is None:
        return out.to(counts, dtype)
    # A bad label is for the loss to raise.
    classes = out.pointwise(aten.clamp.default, labels, 0, class_weights.shape[0] - 1)
    found = out.call(
        aten.index.Tensor, class_weights, [classes], output=out.tensor(labels.shape, class_weights.dtype)
    )
    return out.pointwise(aten.where.self, counts, out.to(found, dtype), out.full((), 0, dtype))
