"""Rules for the operators that torch's gradient formulas call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.decompositions.images import channel_totals
from sferic.ir.decompositions.movement import cat, lookup
from sferic.ir.decompositions.normalization import MEAN, affine, inverse_deviation, per_channel, trailing_dims
from sferic.ir.decompositions.pointwise import GELU_CUBIC, SQRT_HALF, SQRT_TWO_OVER_PI, pointwise, sigmoid
from sferic.ir.decompositions.reductions import count, mean, total
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, full, iota, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, is_zero

_FORMULAS: dict[str, Any] = {
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, x_is_result: where(x > 0, grad, grad * slope),
    "softplus_backward": lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
}
for _name, _formula in _FORMULAS.items():
    pointwise(f"{_name}.default")(_formula)


@pointwise("gelu_backward.default")
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = sigmoid(x * (x * x * (2 * SQRT_TWO_OVER_PI * GELU_CUBIC) + 2 * SQRT_TWO_OVER_PI))
        slope = x * x * (6 * SQRT_TWO_OVER_PI * GELU_CUBIC) + 2 * SQRT_TWO_OVER_PI
        return grad * (gate + x * gate * (1 - gate) * slope)
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + (x * SQRT_HALF).erf()) + x * density)


@rule("_softmax_backward_data.default")
def softmax_backward(out: Layout, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad, y = grad.widened(), y.widened()
    return y * (grad - total(grad * y, dim))


@rule("_log_softmax_backward_data.default")
def log_softmax_backward(out: Layout, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad = grad.widened()
    return grad - y.widened().exp() * total(grad, dim)


@rule("nll_loss_backward.default")
def nll_loss_backward(out: Layout, grad: Value, x: Value, target: Value, *options: Any) -> Value:
    """Compared with the target rather than scattered, so that the zeros never reach memory."""
    weight, reduction, ignore_index, total_weight = options
    require(x.ndim == 2)
    target, grad = target.to(torch.int64), grad.widened()
    counts = target.ne(ignore_index)
    grad = -(grad / total_weight.widened() if reduction == MEAN else grad)
    grad = grad if weight is None else grad * lookup(weight, 0, where(counts, target, 0)).widened()
    # 32-bit integers take no more vector lanes than the floats beside them.
    index_dtype = torch.int32 if x.shape[1] < 2**31 else torch.int64
    chosen = where(counts, target, -1).to(index_dtype).along(0, 2)
    return where(
        iota(x.shape[1], x.device).to(index_dtype).eq(chosen), grad.expand(target.shape).along(0, 2), 0
    )


@rule("mse_loss_backward.default")
def mse_loss_backward(out: Layout, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    grad, x, target = (value.to(out.dtype).widened() for value in (grad, x, target))
    factor = full((), 2 / out.numel if reduction == MEAN else 2, x.dtype, x.device).rounded_to(out.dtype)
    return ((x - target).rounded_to(out.dtype) * factor).rounded_to(out.dtype) * grad


def _sum_over(x: Value, dims: Sequence[int]) -> Value:
    return total(x, dims) if dims else x


def _standardize_backward(grad: Value, standard: Value, scale: Value, dims: Sequence[int]) -> Value:
    return (grad - mean(grad, dims) - standard * mean(grad * standard, dims)) * scale


@rule("native_layer_norm_backward.default")
def layer_norm_backward(out: Layout, grad: Value, x: Value, shape: Sequence[int], *saved: Any) -> Any:
    center, scale, weight, _bias, _wanted = saved
    grad, x, dims = grad.widened(), x.widened(), trailing_dims(x, shape)
    scale = scale.to(x.dtype)
    standard, rows = (x - center.to(x.dtype)) * scale, range(dims.start)
    return (
        _standardize_backward(affine(grad, weight), standard, scale, dims),
        _sum_over(grad * standard, rows),
        _sum_over(grad, rows),
    )


@rule("_fused_rms_norm_backward.default")
def rms_norm_backward(
    out: Layout, grad: Value, x: Value, shape: Sequence[int], scale: Value, weight: Any, wanted: Any
) -> Any:
    grad, dims = grad.widened(), trailing_dims(x, shape)
    standard, scaled = x.widened() * scale, affine(grad, weight)
    return (scaled - standard * mean(scaled * standard, dims)) * scale, _sum_over(
        grad * standard, range(dims.start)
    )


@rule("native_batch_norm_backward.default")
def batch_norm_backward(out: Layout, grad: Value, x: Value, weight: Any, *saved: Any) -> Any:
    running_mean, running_variance, batch_mean, batch_scale, training, eps, _wanted = saved
    grad, x, layout = grad.widened(), x.widened(), x.proxy.layout
    statistics = (batch_mean, batch_scale) if training else (running_mean, running_variance)
    weight, center, scale = per_channel(x, weight, *statistics)
    scale = scale if training else inverse_deviation(scale, eps)
    standard, factor = (x - center) * scale, affine(scale, weight)
    grad_weight, grad_bias = channel_totals(layout, grad * standard, grad)
    if training:
        share = 1 / full((), count(x, [0, *range(2, x.ndim)]), x.dtype, x.device)
        grad = grad - grad_bias * share - standard * (grad_weight * share)
    return grad * factor, grad_weight, grad_bias


def _among_zeros(out: Layout, grad: Value, dim: int, start: Size) -> Value:
    widths = start, out.shape[dim] - start - grad.shape[dim]
    before, after = (
        full((*out.shape[:dim], n, *out.shape[dim + 1 :]), 0, out.dtype, out.device) for n in widths
    )
    return cat(out, [before, grad, after], dim)


@rule("slice_backward.default")
def slice_backward(out: Layout, grad: Value, shape: Any, dim: int, start: int, end: int, step: int) -> Value:
    require(step == 1 and not is_zero(grad.proxy.numel()))
    dim %= len(out.shape)
    size = out.shape[dim]
    return _among_zeros(out, grad, dim, max(start + size, 0) if start < 0 else min(start, size))


@rule("select_backward.default")
def select_backward(out: Layout, grad: Value, shape: Any, dim: int, index: int) -> Value:
    dim %= len(out.shape)
    start = index + out.shape[dim] if index < 0 else index
    return _among_zeros(out, grad.reshape((*grad.shape[:dim], 1, *grad.shape[dim:])), dim, start)
