"""Rules for resizing images, and for moving pixels between channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.images import Arrangement, permuted, split, unrolled
from sferic.ir.decompositions.pooling import sum_of_tiles
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, compute_dtype, full, iota, require
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, Symbolic, can_rely_on, exact_quotient, is_static

_MOST_INTERPOLATED = 2**15  # elements; on large images, torch's kernels are up to twice as fast


def _scales(x: Value, sides: int, scales: Sequence[Any]) -> list[float | None]:
    # On a GPU, nothing has shown these kernels to beat torch's, which also round positions in another way.
    require(x.device.type == "cpu" and x.dtype.is_floating_point)
    require(all(type(scale) is not Symbolic and (scale is None or scale > 0) for scale in scales))
    # With three symbolic sides, proving where the elements lie takes a minute.
    require(sides < 3 or sum(not is_static(size) for size in x.shape) < 3)
    return [*scales, *[None] * (sides - len(scales))]


def _ratio(size: Size, count: Size, scale: float | None, dtype: torch.dtype, device: torch.device) -> Value:
    """The distance in the input between two pixels of the result, rounded as eager rounds it."""
    if scale is not None:
        return full((), 1 / scale, dtype, device)
    return full((), size, dtype, device) / full((), count, dtype, device)


def _picked(x: Value, dim: int, positions: Value) -> Value:
    shape = (*x.shape[:dim], *positions.shape, *x.shape[dim + 1 :])
    return apply(prims.gather, x, dim, positions.along(dim, x.ndim).expand(shape), IndexError)


def _repeats(size: Size, count: Size, scale: float | None) -> int | None:
    """How often the nearest pixel repeats, if eager's floats are sure to give the same run for each."""
    times = exact_quotient(count, size)
    if type(times) is not int or scale not in (None, times):
        return None
    if times.bit_count() == 1:
        return times
    if not is_static(count):
        return None
    positions = torch.arange(int(count), device="cpu")
    return times if torch.equal((positions.float() * (1 / times)).long(), positions // times) else None


@rule("upsample_nearest1d.default upsample_nearest2d.default upsample_nearest3d.default")
def nearest(out: Layout, x: Value, counts: Sequence[Size], *scales: Any) -> Value:
    order = Arrangement(out, len(counts))
    x = order.of(x)
    for dim, count, scale in zip(order.sides, out.shape[2:], _scales(x, len(counts), scales)):
        size = x.shape[dim]
        if (times := _repeats(size, count, scale)) is not None:
            apart = split(x, dim, size, 1)
            apart = apart.expand((*x.shape[: dim + 1], times, *x.shape[dim + 1 :]))
            apart = unrolled(apart) if dim == x.ndim - 1 else apart
            x = apart.reshape((*x.shape[:dim], count, *x.shape[dim + 1 :]))
        else:
            # Some of eager's kernels work in doubles, and some ignore a scale that gives these lengths.
            require(x.dtype is not torch.float64 and (scale is None or count not in (size, 2 * size)))
            positions = iota(count, x.device).to(torch.float32) * _ratio(
                size, count, scale, torch.float32, x.device
            )
            x = _picked(x, dim, positions.to(torch.int64).minimum(size - 1))
    return order.undone(x)


@rule(" ".join(f"upsample_nearest{sides}d_backward.default" for sides in (1, 2, 3)))
def nearest_backward(out: Layout, grad: Value, counts: Sequence[Size], shape: Any, *scales: Any) -> Value:
    times = [*map(_repeats, out.shape[2:], grad.shape[2:], _scales(grad, len(counts), scales))]
    require(None not in times)
    return sum_of_tiles(out, grad, times)


@rule("upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default")
def linear(out: Layout, x: Value, counts: Sequence[Size], aligns_corners: bool, *scales: Any) -> Value:
    order = Arrangement(out, len(counts))
    require(can_rely_on(out.numel, "<=", _MOST_INTERPOLATED))
    require(compute_dtype(x.dtype) is x.dtype)  # some of eager's kernels round the weights to half types
    x = order.of(x)
    for dim, count, scale in reversed([*zip(order.sides, out.shape[2:], _scales(x, len(counts), scales))]):
        size = x.shape[dim]
        position = _source_positions(x, size, count, scale, aligns_corners)
        before = position.to(torch.int64).minimum(size - 1)
        weight = (position - before.to(x.dtype)).minimum(1).along(dim, x.ndim)
        x = _picked(x, dim, before) * (1 - weight) + _picked(x, dim, (before + 1).minimum(size - 1)) * weight
    return order.undone(x)


def _source_positions(x: Value, size: Size, count: Size, scale: float | None, aligns_corners: bool) -> Value:
    steps = iota(count, x.device).to(x.dtype)
    if aligns_corners:
        return steps * (
            full((), size - 1, x.dtype, x.device) / full((), count - 1, x.dtype, x.device).maximum(1)
        )
    scale = None if scale is not None and count == size else scale  # eager then copies
    ratio = _ratio(size, count, scale, x.dtype, x.device)
    # Eager's kernels multiply and subtract with one rounding.
    exact = (steps + 0.5).to(torch.float64) * ratio.to(torch.float64) - 0.5
    return exact.to(x.dtype).maximum(0)


@rule("pixel_shuffle.default")
def pixel_shuffle(out: Layout, x: Value, times: int) -> Value:
    require(x.ndim == 4)
    apart = split(split(x, 1, out.shape[1], times * times), 2, times, times)  # n, c, dy, dx, y, x
    return _merged(out, apart, [(0,), (1,), (4, 2), (5, 3)])


@rule("pixel_unshuffle.default")
def pixel_unshuffle(out: Layout, x: Value, times: int) -> Value:
    require(x.ndim == 4)
    apart = split(split(x, 3, out.shape[3], times), 2, out.shape[2], times)  # n, c, y, dy, x, dx
    return _merged(out, apart, [(0,), (1, 3, 5), (2,), (4,)])


def _merged(out: Layout, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Each dimension of the result is a group of those of `x`."""
    order = Arrangement(out, 2)
    groups = [groups[dim] for dim in order.dims]
    shape = [math.prod(x.shape[dim] for dim in group) for group in groups]
    return order.undone(unrolled(permuted(x, [dim for group in groups for dim in group])).reshape(shape))
