"""Rules for softmax, the normalization layers and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.images import (
    band_totals,
    channel_moments,
    has_moments_in_one_pass,
    is_summed_in_bands,
    moments,
    split,
)
from sferic.ir.decompositions.movement import lookup
from sferic.ir.decompositions.reductions import largest, mean, total, variance_and_mean
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, full, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import can_rely_on, is_zero

NO_REDUCTION, MEAN, SUM = range(3)
_MOST_SCATTERED = 2**16  # elements of groups that are no stretch of memory; torch is faster on more


@rule("_softmax.default")
def softmax(out: Layout, x: Value, dim: int, half_to_float: bool = False) -> Value:
    require(x.dtype.is_floating_point)  # eager takes integers only where there are none
    x = x.widened()
    weights = (x - largest(x, dim)).exp()
    return weights * (1 / total(weights, dim))


@rule("_safe_softmax.default")
def safe_softmax(out: Layout, x: Value, dim: int, dtype: Any = None) -> Value:
    x = x.to(out.dtype).widened()
    return where(largest(x, dim).eq(-math.inf), 0, softmax(out, x, dim))


@rule("_log_softmax.default")
def log_softmax(out: Layout, x: Value, dim: int, half_to_float: bool = False) -> Value:
    require(x.dtype.is_floating_point)
    x = x.widened()
    shifted = x - largest(x, dim)
    return shifted - total(shifted.exp(), dim).log()


def affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def trailing_dims(x: Value, shape: Sequence[int]) -> range:
    return range(x.ndim - len(shape), x.ndim)


def inverse_deviation(variance: Value, eps: float) -> Value:
    limits = torch.finfo(variance.dtype)
    require(not eps or limits.tiny <= eps <= limits.max)  # some of eager's kernels keep it as a double
    return 1 / (variance + eps).sqrt()


def _standardize(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    variance, center = variance_and_mean(x, dims)
    scale = inverse_deviation(variance, eps)
    return (x - center) * scale, center, scale


@rule("native_layer_norm.default")
def layer_norm(out: Layout, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    standard, center, scale = _standardize(x.widened(), trailing_dims(x, shape), eps)
    return affine(standard, weight, bias), center, scale


@rule("_fused_rms_norm.default")
def rms_norm(out: Layout, x: Value, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    x = x.widened()
    scale = (
        1 / (mean(x * x, trailing_dims(x, shape)) + (torch.finfo(x.dtype).eps if eps is None else eps)).sqrt()
    )
    return affine(x * scale, weight), scale


def per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if vector is None else vector.to(x.dtype).along(1, x.ndim) for vector in vectors]


@rule("native_group_norm.default")
def group_norm(out: Layout, x: Value, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    batch, channels, area, groups, eps = sizes_and_eps
    if has_moments_in_one_pass(x.proxy.layout):
        return _group_norm_by_channels(x.widened(), weight, bias, groups, eps)
    require(not is_summed_in_bands(x.proxy.layout) or can_rely_on(out.numel, "<=", _MOST_SCATTERED))
    grouped = x.widened().reshape((batch, groups, channels // groups, area))
    standard, center, scale = _standardize(grouped, (2, 3), eps)
    standard = standard.reshape(x.shape)
    return affine(standard, *per_channel(standard, weight, bias)), center, scale


def _group_norm_by_channels(x: Value, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    """A group is no stretch of memory here. So each channel is summed first, in one pass over the image."""
    shape = batch, groups, width = x.shape[0], groups, x.shape[1] // groups

    def add_up(*values: Value) -> list[Value]:
        partial = [split(band_totals(value), 2, groups, width) for value in values]
        return [total(each, (1, 3)).reshape((batch, groups, 1)) for each in partial]

    variance, center = moments(x, add_up, width * math.prod(x.shape[2:]))
    scale = inverse_deviation(variance, eps)
    weight, bias = (None if v is None else v.to(x.dtype).reshape((groups, width)) for v in (weight, bias))
    factor = affine(scale, weight)
    factor, shift = (
        each.expand(shape).reshape((batch, x.shape[1], *[1] * (x.ndim - 2)))
        for each in (factor, affine(-center * factor, None, bias))
    )
    return x * factor + shift, center, scale


@rule("native_batch_norm.default")
def batch_norm(out: Layout, x: Value, *arguments: Any) -> Any:
    *vectors, training, _momentum, eps = arguments
    x, layout = x.widened(), x.proxy.layout
    weight, bias, center, variance = per_channel(x, *vectors)
    if training:  # with running statistics to update, the operator writes and has no decomposition
        variance, center = channel_moments(x, layout)
    scale = inverse_deviation(variance, eps)
    return affine((x - center) * scale, weight, bias), center, scale


@rule("batch_norm_update_stats.default")
def batch_statistics(out: Layout, x: Value, *running_and_momentum: Any) -> Any:
    variance, center = channel_moments(x.widened(), x.proxy.layout)
    return center, variance


@rule("cudnn_batch_norm.default")
def cudnn_batch_norm(out: Layout, x: Value, *arguments: Any) -> Any:
    *_, training, _momentum, _eps = arguments
    require(not training)  # cuDNN's backward pass needs a last result that only cuDNN can make
    return *batch_norm(out, x, *arguments), None


@rule("nll_loss_forward.default")
def nll_loss(out: Layout, x: Value, target: Value, weight: Any, reduction: int, ignore_index: int) -> Any:
    require(x.ndim == 2 and x.shape[1] and not is_zero(x.shape[0]))
    target = target.to(torch.int64)
    counts = target.ne(ignore_index)
    classes = where(counts, target, 0)
    picked = apply(prims.gather, x, 1, classes.along(0, 2), IndexError).widened().reshape(target.shape)
    weights = (
        counts.to(picked.dtype) if weight is None else where(counts, lookup(weight, 0, classes).widened(), 0)
    )
    losses = where(counts, -picked * weights, 0)
    if reduction == NO_REDUCTION:
        return losses, full((), 0, out.dtype, out.device)
    loss, total_weight = total(losses, 0), total(weights, 0)
    if x.device.type == "cpu":
        loss, total_weight = loss.rounded_to(out.dtype), total_weight.rounded_to(out.dtype)
    return loss / total_weight if reduction == MEAN else loss, total_weight


def _reduced(out: Layout, losses: Value, reduction: int) -> Value:
    if reduction == NO_REDUCTION:
        return losses
    return (mean if reduction == MEAN else total)(losses.rounded_to(out.dtype), None)


@rule("mse_loss.default")
def mse_loss(out: Layout, x: Value, target: Value, reduction: int = MEAN) -> Value:
    error = (x.to(out.dtype).widened() - target.to(out.dtype).widened()).rounded_to(out.dtype)
    return _reduced(out, error * error, reduction)


@rule("huber_loss.default")
def huber_loss(out: Layout, x: Value, target: Value, reduction: int = MEAN, delta: float = 1) -> Value:
    error = (x.to(out.dtype).widened() - target.to(out.dtype).widened()).abs()
    return _reduced(out, where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)
