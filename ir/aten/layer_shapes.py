"""More rules for `shapes`: layers and losses whose meta kernels cannot take symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.ir.aten.shapes import Exactly, OneOf, expect_same, loss, rule, tensors
from sferic.ir.layout import Layout, contiguous_strides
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


_RESIZERS = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
for _name in _RESIZERS.split():
    rule(f"{_name}.default")(lambda x, size, *options: (*x.shape[:2], *size))
    rule(f"{_name}_backward.default")(lambda grad, size, shape, *options: tuple(shape))


@rule("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Layout, indices: Layout, offsets: Layout, *options: Any) -> Any:
    """Which notes for the backward pass a kernel fills depends on the device, the mode and the dtype."""
    has_last_offset = len(options) > 4 and options[4]
    bags = offsets.shape[0] - has_last_offset
    result, for_each_bag = (bags, weight.shape[1]), [(bags,), offsets.shape, (0,)]
    return [result, OneOf([indices.shape, (0,)]), OneOf(for_each_bag), OneOf([result, *for_each_bag])]


rule("_embedding_bag_dense_backward")(lambda grad, *args: (args[4], grad.shape[1]))
rule("_embedding_bag_per_sample_weights_backward")(lambda grad, weight, indices, *args: indices.shape)


@rule("nll_loss2d_forward")
def nll_loss2d(x: Layout, target: Layout, weight: Any, reduction: int, ignore_index: Size) -> Any:
    expect_same((x.shape[0], *x.shape[2:]), target.shape)
    return [() if reduction else target.shape, ()]


rule("nll_loss2d_backward binary_cross_entropy_backward smooth_l1_loss_backward")(
    lambda grad, x, *args: x.shape
)
rule("multi_margin_loss_backward multilabel_margin_loss_backward _ctc_loss_backward")(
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


@rule("_grouped_mm")
def grouped_product(
    a: Layout, b: Layout, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Layout:
    """A matrix is cut into groups at the offsets. Each row of the result starts at a multiple of 16 bytes."""
    is_batch = len(a.shape) == len(b.shape)
    groups = (a.shape[:1] if offs is None else offs.shape) if is_batch else ()
    shape, step = (*groups, a.shape[-2], b.shape[-1]), 16 // (out_dtype or a.dtype).itemsize
    padded = (*shape[:-1], (shape[-1] + step - 1) // step * step)
    return Exactly(shape, contiguous_strides(padded), out_dtype or a.dtype, a.device)
