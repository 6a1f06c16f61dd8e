"""What the prims for convolutions mean, in the forms that kernels want.

`x` is channels-last: [images, *sizes, groups, channels] for `convolution`, and [images, *sizes, channels] for
`stencil`. Its last stride is 1. The result has the same form. With no axes at all, it is a matrix product.

A convolution's weight is in panels, [groups, panels, steps, PANEL, packed]. A panel has PANEL columns, and
its steps run over the taps and then the channels, `packed` at a time: as many as fill four bytes. A stencil's
weight is [*taps, channels], in float32.

`correlation` multiplies a matrix, which has a column for each window, by images as `stencil` takes them. The
result's columns are [channels / PANEL, *taps, PANEL].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from sferic.ir.sizes import Shape, Size, simplified

PANEL = 16
MOST_TAPS = 64  # a kernel has a bit for each

# The number of results, the number of taps, the stride, the padding before the first input, and the dilation.
Axis = tuple[Any, int, int, int, int]


def convolved_shape(x: Any, panels: Any, columns: int, axes: Sequence[Axis], is_transposed: bool) -> Shape:
    return (x.shape[0], *(axis[0] for axis in axes), x.shape[-2], columns)


def stencil_shape(x: Any, weight: Any, axes: Sequence[Axis], is_transposed: bool) -> Shape:
    return (x.shape[0], *(axis[0] for axis in axes), x.shape[-1])


def correlated_shape(x: Any, images: Any, axes: Sequence[Axis]) -> Shape:
    return (x.shape[0], taps_of(axes) * images.shape[-1])


def correlate(x: torch.Tensor, images: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
    windows = _padded(images.movedim(-1, 1), axes)
    for dim, (_, taps, stride, _, dilation) in enumerate(axes, 2):
        windows = windows.unfold(dim, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    windows = windows.unflatten(1, (-1, PANEL)).movedim(2, -1).movedim(1, 1 + len(axes))
    return x @ windows.reshape(x.shape[1], -1)


def convolve(
    x: torch.Tensor, panels: torch.Tensor, columns: int, axes: Sequence[Axis], is_transposed: bool
) -> torch.Tensor:
    groups, channels = x.shape[-2:]
    weight = panels.transpose(2, 3).reshape(groups, -1, *(axis[1] for axis in axes), channels)[:, :columns]
    if not axes:
        return (x.transpose(0, 1) @ weight.mT).transpose(0, 1)
    weight = weight.movedim(-1, 1 if is_transposed else 2).flatten(0, 1)
    return _slide(x.flatten(-2), weight, groups, axes, is_transposed).unflatten(-1, (groups, columns))


def apply_stencil(
    x: torch.Tensor, weight: torch.Tensor, axes: Sequence[Axis], is_transposed: bool
) -> torch.Tensor:
    return _slide(x, weight.movedim(-1, 0).unsqueeze(1), x.shape[-1], axes, is_transposed)


def _slide(
    x: torch.Tensor, weight: torch.Tensor, groups: int, axes: Sequence[Axis], is_transposed: bool
) -> torch.Tensor:
    counts, _, strides, paddings, dilations = zip(*axes)
    x, zeros = x.movedim(-1, 1), [0] * len(axes)
    x = x if is_transposed else _padded(x, axes)
    y = torch.convolution(x, weight, None, strides, zeros, dilations, is_transposed, zeros, groups)
    return (_framed(y, [-padding for padding in paddings], counts) if is_transposed else y).movedim(1, -1)


def _padded(x: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
    spans = [(count - 1) * stride + (taps - 1) * dilation + 1 for count, taps, stride, _, dilation in axes]
    return _framed(x, [axis[3] for axis in axes], spans)


def _framed(x: torch.Tensor, befores: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    pairs = [(before, n - before - size) for before, n, size in zip(befores, lengths, x.shape[2:])]
    return F.pad(x, [width for pair in reversed(pairs) for width in pair])


def for_each_axis(numbers: Sequence[Size], rank: int) -> list[Any]:
    """Torch's operators take one number for all axes too."""
    return [*map(simplified, numbers)] * (rank if len(numbers) == 1 else 1)


def taps_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis[1] for axis in axes)
