"""More rules for `shapes`: layers and losses whose meta kernels cannot take symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.ir.aten.shapes import expect_same, loss, rule, tensors
from sferic.ir.layout import Layout
from sferic.ir.sizes import Shape, Size, expect, fixed


def _fix_channels(x: Layout, *others: Any) -> None:
    for size in (x.shape[1], *(size for vector in tensors(others) for size in vector.shape)):
        fixed(size)


@rule("native_batch_norm_backward native_group_norm_backward")
def normalization_backward(grad: Layout, x: Layout, *others: Any) -> Any:
    return [x.shape, x.shape[1:2], x.shape[1:2]]


@rule("batch_norm_update_stats")
def batch_statistics(x: Layout, *running_and_momentum: Any) -> Any:
    for vector in tensors(running_and_momentum):
        expect_same(vector.shape, x.shape[1:2])
    return [x.shape[1:2]] * 2


@rule("native_group_norm")
def group_norm(x: Layout, weight: Any, bias: Any, batch: Size, *sizes_and_eps: Any) -> Any:
    _fix_channels(x, weight, bias)
    statistics = batch, fixed(sizes_and_eps[-2])
    return [x.shape, statistics, statistics]


for _mode in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    rule(f"upsample_{_mode}.default")(lambda x, size, *options: (*x.shape[:2], *size))
    rule(f"upsample_{_mode}_backward.default")(lambda grad, size, shape, *options: tuple(shape))


@rule("nll_loss2d_forward")
def nll_loss2d(x: Layout, target: Layout, weight: Any, reduction: int, ignore_index: Size) -> Any:
    expect_same((x.shape[0], *x.shape[2:]), target.shape)
    return [() if reduction else target.shape, ()]


rule("nll_loss2d_backward binary_cross_entropy_backward smooth_l1_loss_backward")(
    lambda grad, x, *args: x.shape
)
rule("smooth_l1_loss")(loss)
rule("binary_cross_entropy")(lambda x, target, weight=None, reduction=1: loss(x, target, reduction))
rule("binary_cross_entropy_with_logits")(
    lambda x, target, weight=None, pos_weight=None, reduction=1: loss(x, target, reduction)
)


def _pair(values: Any) -> tuple[Any, ...]:
    return (values, values) if not isinstance(values, Sequence) else (values[0], values[-1])


def _pooled(x: Layout, window: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool) -> Shape:
    """In torch 2.10, the meta kernels guard on whether the stride divides the size."""
    sides = []
    for size, *options in zip(x.shape[-2:], *map(_pair, (window, stride or window, padding, dilation))):
        width, step, pad, spacing = map(fixed, options)
        slack = size + 2 * pad - spacing * (width - 1) - 1 + (step - 1) * rounds_up
        expect(slack, ">=", 0)
        last = slack // step
        sides.append(last if rounds_up and last * step >= size + pad else last + 1)
    return (*x.shape[:-2], *sides)


@rule("max_pool2d_with_indices")
def max_pool(
    x: Layout, window: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, rounds_up: bool = False
) -> Any:
    return [_pooled(x, window, stride, padding, dilation, rounds_up)] * 2


@rule("avg_pool2d")
def average_pool(
    x: Layout, window: Any, stride: Any = (), padding: Any = 0, rounds_up: bool = False, *divisors: Any
) -> Shape:
    return _pooled(x, window, stride, padding, 1, rounds_up)


rule("max_pool2d_with_indices_backward avg_pool2d_backward")(lambda grad, x, *args: x.shape)
