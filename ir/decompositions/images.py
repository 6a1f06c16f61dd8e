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
    """The same values. A kernel spells out their last dimensions, if those are short."""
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


def band_totals(x: Value) -> Value:
    """Sums over bands of pixels, which threads can share out: [batch, bands, channels]."""
    area = hint(math.prod(x.shape[2:]))
    most = min(_MOST_BANDS // max(1, hint(x.shape[0])), area // _FEWEST_PIXELS_IN_BAND)
    bands = next((n for n in range(most, 1, -1) if exact_quotient(x.shape[2], n) is not None), 1)
    banded = split(x, 2, bands, x.shape[2] // bands)
    sums = total(permuted(banded, [0, *range(2, banded.ndim), 1]), range(2, x.ndim))
    return sums.reshape((x.shape[0], bands, x.shape[1]))


def channel_totals(layout: Layout, *values: Value) -> list[Value]:
    """The sums of each channel, for values that are computed from images with this layout."""
    rank = len(layout.shape)
    if not is_summed_in_bands(layout):
        return [total(x, [0, *range(2, rank)]) for x in values]
    partial = list(map(band_totals, values))  # next to each other, so that they share a kernel
    return [total(x, (0, 1)).along(1, rank) for x in partial]


def channel_moments(x: Value, layout: Layout) -> tuple[Value, Value]:
    """The variance and the mean of each channel."""
    length = count(x, [0, *range(2, x.ndim)])
    if has_moments_in_one_pass(layout):
        return moments(x, lambda *powers: channel_totals(layout, *powers), length)
    center = channel_totals(layout, x)[0] / length
    deviation = x - center
    return channel_totals(layout, deviation * deviation)[0] / length, center


def has_moments_in_one_pass(layout: Layout) -> bool:
    return is_summed_in_bands(layout) and compute_dtype(layout.dtype) is torch.float32


def moments(x: Value, add_up: Callable[..., list[Value]], length: Size) -> tuple[Value, Value]:
    """The variance and the mean of floats, from one pass. Doubles hold their squares exactly."""
    wide = x.to(torch.float64)
    center, square = (each / length for each in add_up(wide, wide * wide))
    return (square - center * center).maximum(0).to(torch.float32), center.to(torch.float32)
