"""Work on a batch of images in the order of its memory.

A prim's result is contiguous. So a rule permutes a channels-last tensor first, and then whatever a kernel
has to put in memory on the way is channels-last too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from sferic.ir import prims
from sferic.ir.decompositions.reductions import count, total
from sferic.ir.decompositions.value import Value, apply, compute_dtype
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, exact_quotient, hint, is_one, is_static

LONGEST_UNROLLED = 4  # a loop this short is not worth having, and would be a kernel's innermost
_MOST_BANDS = 128  # in a whole batch
_FEWEST_PIXELS_IN_BAND = 32


def is_channels_last(layout: Layout) -> bool:
    if len(layout.shape) < 3 or is_one(layout.shape[1]):
        return False
    return is_one(layout.strides[1]) and not all(map(is_one, layout.shape[2:]))


def permuted(x: Value, order: Sequence[int]) -> Value:
    return x.view([x.shape[dim] for dim in order], [x.proxy.strides[dim] for dim in order])


class Arrangement:
    """The order in which to take the dimensions of images that have a layout, with so many `sides`."""

    def __init__(self, layout: Layout, sides: int) -> None:
        rank = len(layout.shape)
        is_moved = rank == sides + 2 and is_channels_last(layout)
        self.dims = [0, *range(2, rank), 1] if is_moved else list(range(rank))
        self.sides = [self.dims.index(dim) for dim in range(rank - sides, rank)]

    def of(self, x: Value) -> Value:
        return permuted(x, self.dims)

    def undone(self, x: Value) -> Value:
        return permuted(x, [self.dims.index(dim) for dim in range(x.ndim)])


def split(x: Value, dim: int, outer: Size, inner: Size) -> Value:
    """One dimension as two."""
    strides = x.proxy.strides
    return x.view(
        (*x.shape[:dim], outer, inner, *x.shape[dim + 1 :]),
        (*strides[:dim], inner * strides[dim], *strides[dim:]),
    )


def joined(parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else apply(prims.cat, list(parts), dim)


def unrolled(x: Value) -> Value:
    """The same values. A kernel spells out their last dimensions if those are short, and loops over others."""
    copies = 1
    for dim in reversed(range(x.ndim)):
        if not is_static(x.shape[dim]) or copies * x.shape[dim] > LONGEST_UNROLLED:
            break
        copies *= hint(x.shape[dim])
        x = joined([x.narrow(dim, i, 1) for i in range(hint(x.shape[dim]))], dim)
    return x


def is_summed_in_bands(layout: Layout) -> bool:
    """Whether a channel is no stretch of memory that a CPU's thread could take for itself."""
    return layout.device.type == "cpu" and is_channels_last(layout)


def total_in_bands(x: Value, across_batch: bool) -> Value:
    """The sum over the pixels, in bands that threads can share. Reduced dimensions stay, with size 1."""
    area = hint(math.prod(x.shape[2:]))
    most = min(_MOST_BANDS // max(1, hint(x.shape[0])), area // _FEWEST_PIXELS_IN_BAND)
    bands = next((n for n in range(most, 1, -1) if exact_quotient(x.shape[2], n) is not None), 1)
    banded = split(x, 2, bands, x.shape[2] // bands)
    # With the channels last in the partial sums, both steps run along them.
    partial = total(permuted(banded, [0, *range(2, banded.ndim), 1]), range(2, x.ndim))
    sums = total(partial, (0, 1) if across_batch else (1,))
    return sums.reshape((1 if across_batch else x.shape[0], x.shape[1], *[1] * (x.ndim - 2)))


def channel_total(x: Value, layout: Layout) -> Value:
    """The sum of each channel, for a value that is computed from images with this layout."""
    return total_in_bands(x, True) if is_summed_in_bands(layout) else total(x, [0, *range(2, x.ndim)])


def channel_moments(x: Value, layout: Layout) -> tuple[Value, Value]:
    """The variance and the mean of each channel."""
    length = count(x, [0, *range(2, x.ndim)])
    if has_moments_in_one_pass(layout):
        return moments(x, lambda wide: total_in_bands(wide, True), length)
    center = channel_total(x, layout) / length
    deviation = x - center
    return channel_total(deviation * deviation, layout) / length, center


def has_moments_in_one_pass(layout: Layout) -> bool:
    return is_summed_in_bands(layout) and compute_dtype(layout.dtype) is torch.float32


def moments(x: Value, add_up: Callable[[Value], Value], length: Size) -> tuple[Value, Value]:
    """The variance and the mean of floats, from one pass. Doubles hold their squares exactly."""
    wide = x.to(torch.float64)
    center = add_up(wide) / length
    variance = (add_up(wide * wide) / length - center * center).maximum(0)
    return variance.to(torch.float32), center.to(torch.float32)
