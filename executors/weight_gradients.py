"""Spell the gradients of a convolution's weight and bias, where a template serves them."""

from __future__ import annotations

import math
from typing import Any

import torch

from sferic.executors.reshaping import Lines, Look
from sferic.ir import prims
from sferic.ir.aten.operators import bind_operator, named_arguments
from sferic.ir.decompositions.value import Value, apply
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.sizes import are_same, is_one, simplified
from sferic.ir.symbols import BoundSymbol, Level, Symbol
from sferic.ir.windows import MOST_TAPS, PANEL, for_each_axis

aten = torch.ops.aten


def spell_other_gradients(op: BoundSymbol, lines: Lines) -> None:
    """`op` is a `convolution_backward` whose input's gradient has been spelled."""
    given = named_arguments(op.sym.fn, op.args, op.kwargs)
    (_, of_weight, of_bias), weight = op.output, given["weight"]
    is_served = (
        of_weight is not None
        and given["groups"] == 1
        and weight.dtype is not torch.float16
        and weight.shape[1] % PANEL == 0
        and math.prod(weight.shape[2:]) <= MOST_TAPS
    )
    if not is_served:
        given["output_mask"] = [False, *given["output_mask"][1:]]
        lines.add(op.replace(args=tuple(given.values()), kwargs={}, output=(None, of_weight, of_bias)))
        return

    # The windows slide over the larger side, which a transposed convolution has for its result.
    sides = [given["grad_output"], given["input"]][:: -1 if given["transposed"] else 1]
    matrix, images = map(Look.channels_last, sides)
    steps = (for_each_axis(given[name], weight.ndim - 2) for name in ("stride", "padding", "dilation"))
    axes = tuple(zip(map(simplified, matrix.shape[1:-1]), weight.shape[2:], *steps))
    moving = [dim for dim, size in enumerate(matrix.shape) if not is_one(size)]
    if not are_same(
        *([own[d] for d in moving] for own in (matrix.strides, contiguous_strides(matrix.shape)))
    ):
        matrix = lines.copy(matrix, weight.dtype)
    rows = weight.shape[0]
    matrix = Look(matrix.tensor, (rows, math.prod(matrix.shape[:-1])), (1, rows))
    images = images if is_one(images.strides[-1]) else lines.copy(images, weight.dtype)
    lines.multiply(_SYMBOL, _in_prims, (lines.view(matrix), lines.view(images), axes), of_weight)
    if of_bias is not None:
        dims = [0, *range(2, weight.ndim)]
        lines.add(bind_operator(aten.sum.dim_IntList, (given["grad_output"], dims), {}, of_bias))


def _by_channel(shape: Any) -> tuple[Any, Any]:
    """The view of the sums in which the channels of a panel come before its taps."""
    rows, channels, *taps = shape
    steps = contiguous_strides((rows, channels // PANEL, *taps, PANEL))
    return (rows, channels // PANEL, PANEL, *taps), (*steps[:2], 1, *steps[2:-1])


def _in_prims(out: Layout, *factors: Any, **outline: Any) -> Value:
    return apply(prims.correlation, *factors).view(*_by_channel(out.shape))


def _in_torch(*factors: Any, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    sums = prims.correlation(*factors).as_strided(*_by_channel(shape))
    return sums.new_empty_strided(shape, strides, dtype=dtype).copy_(sums.flatten(1, 2))


_SYMBOL = Symbol("weight_gradient", _in_torch, Level.ATEN)
