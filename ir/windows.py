"""What the prims for convolutions mean, in the forms that kernels want.

`x` is channels-last: [images, *sizes, groups, channels] for `convolution`, and [images, *sizes, channels] for
`stencil`. Its last stride is 1. The result has the same form. With no axes at all, it is a matrix product.

A convolution's weight is in panels, [groups, panels, steps, PANEL, packed]. A panel has PANEL columns, and
its steps run over the taps and then the channels, `packed` at a time: as many as fill four bytes. A stencil's
weight is [*taps, channels], in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from sferic.ir.sizes import Shape

PANEL = 16

# The number of results, the number of taps, the stride, the padding before the first input, and the dilation.
Axis = tuple[Any, int, int, int, int]


def convolved_shape(x: Any, panels: Any, columns: int, axes: Sequence[Axis], is_transposed: bool) -> Shape:
    return (x.shape[0], *(axis[0] for axis in axes), x.shape[-2], columns)


def stencil_shape(x: Any, weight: Any, axes: Sequence[Axis], is_transposed: bool) -> Shape:
    return (x.shape[0], *(axis[0] for axis in axes), x.shape[-1])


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
    counts, taps, strides, paddings, dilations = zip(*axes)
    x, zeros = x.movedim(-1, 1), [0] * len(axes)
    if not is_transposed:
        spans = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(counts, taps, strides, dilations)]
        x = _framed(x, paddings, spans)
    y = torch.convolution(x, weight, None, strides, zeros, dilations, is_transposed, zeros, groups)
    return (_framed(y, [-padding for padding in paddings], counts) if is_transposed else y).movedim(1, -1)


def _framed(x: torch.Tensor, befores: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    pairs = [(before, n - before - size) for before, n, size in zip(befores, lengths, x.shape[2:])]
    return F.pad(x, [width for pair in reversed(pairs) for width in pair])


def taps_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis[1] for axis in axes)
