"""Bring torch's convolutions, and their input's gradients, into the forms of `sferic.ir.windows`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.reshaping import Lines, Look
from sferic.executors.weight_gradients import spell_other_gradients
from sferic.ir import prims
from sferic.ir.aten.operators import named_arguments
from sferic.ir.decompositions.value import NoDecomposition, Value, apply
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import ints, is_one, is_static, simplified
from sferic.ir.symbols import BoundSymbol, Level, Symbol
from sferic.ir.windows import MOST_TAPS, PANEL, Axis, for_each_axis, taps_of

aten = torch.ops.aten

OPERATORS = (aten.convolution.default, aten.convolution_backward.default)

_FEWEST_CHANNELS = 16  # for a tap to be worth finding by itself


@dataclasses.dataclass(frozen=True)
class Convolution:
    """`x`, `weight` and `result` are as torch has them. `channels` and `columns` are those of one group."""

    x: TensorProxy
    weight: TensorProxy
    bias: TensorProxy | None
    result: TensorProxy
    axes: tuple[Axis, ...] = ()
    last_padding: int = 0  # after the last input of the last axis
    groups: int = 1
    is_transposed: bool = False

    @property
    def has_inputs_first(self) -> bool:
        """Of the weight's first two dimensions."""
        return self.is_transposed or not self.axes

    @property
    def channels(self) -> int:
        first, second = ints(self.weight.shape[:2])
        return first // self.groups if self.has_inputs_first else second

    @property
    def columns(self) -> int:
        first, second = ints(self.weight.shape[:2])
        return second if self.has_inputs_first else first // self.groups

    @property
    def dtype(self) -> torch.dtype:
        """In which it is multiplied."""
        return torch.float32 if self.x.dtype is torch.float16 else self.x.dtype

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.columns == 1 and self.groups >= PANEL

    @property
    def joins_taps(self) -> bool:
        """Whether the taps of the last axis are read as one, with the channels of them all."""
        if not self.axes or self.groups > 1 or self.is_transposed or self.axes[-1][4] != 1:
            return False
        return self.axes[-1][1] > 1 and (self.channels < _FEWEST_CHANNELS or taps_of(self.axes) > MOST_TAPS)


def describe(
    op: BoundSymbol, producer: dict[Proxy, BoundSymbol], is_written: Callable[[Any], bool]
) -> Convolution | None:
    """None if no template serves the operator."""
    given = named_arguments(op.sym.fn, op.args, op.kwargs)
    is_forward, weight = op.sym.fn is aten.convolution.default, given["weight"]
    x, result = (given["input"], op.output) if is_forward else (given["grad_output"], op.output[0])
    rank = weight.ndim - 2
    steps = [for_each_axis(given[name], rank) for name in ("stride", "padding", "dilation")]
    numbers = (*weight.shape, given["groups"], *(n for own in steps for n in own))
    if (
        result is None
        or x.ndim != weight.ndim
        or not 1 <= rank <= 3
        or not all(type(n) is int for n in numbers)
    ):
        return None
    if min(steps[1]) < 0 or not (is_forward or given["output_mask"][0]):
        return None
    strides, befores, dilations = steps
    is_transposed, afters = given["transposed"] == is_forward, befores
    if not is_transposed and (padding := _padding_behind(x, producer, is_written)):
        x, widths = padding
        befores, afters = ([p + w for p, w in zip(befores, widths[side::2][::-1])] for side in (0, 1))
    axes: Any = tuple(zip(map(simplified, result.shape[2:]), weight.shape[2:], strides, befores, dilations))
    found = Convolution(
        x, weight, given.get("bias"), result, axes, afters[-1], given["groups"], is_transposed
    )
    taps = taps_of(axes[:-1] if found.joins_taps else axes)
    fills_panels = found.is_depthwise or found.groups == 1 or 2 * found.columns >= PANEL
    return found if taps <= MOST_TAPS and fills_panels else None


def _padding_behind(
    x: TensorProxy, producer: dict[Proxy, BoundSymbol], is_written: Callable[[Any], bool]
) -> tuple[TensorProxy, list[int]] | None:
    """The tensor that `x` is with zeros around its images, and their widths as `pad` takes them."""
    op = producer.get(x)
    if op is None or op.sym.fn is not aten.constant_pad_nd.default:
        return None
    given = named_arguments(op.sym.fn, op.args, op.kwargs)
    source, widths, missing = given["self"], list(given["pad"]), 2 * (x.ndim - 2) - len(given["pad"])
    are_zeros = type(given["value"]) in (int, float) and given["value"] == 0
    is_around = missing >= 0 and all(type(width) is int and width >= 0 for width in widths)
    is_plain = isinstance(source, TensorProxy) and not source.layout.neg and all(source.shape)
    if not (are_zeros and is_around and is_plain) or is_written(x.storage) or is_written(source.storage):
        return None
    return source, widths + [0] * missing


def of_matrices(op: BoundSymbol) -> Convolution:
    *biases, x, weight = op.args
    return Convolution(x, weight, biases[0] if biases else None, op.output)


def spell(convolution: Convolution, op: BoundSymbol) -> tuple[BoundSymbol, ...]:
    """Operators that give the results of `op`, or none. Those that multiply are spelled in prims."""
    lines = Lines(op)
    factors = (_for_stencil if convolution.is_depthwise else _for_panels)(convolution, lines)
    symbol = _symbol("convolution" if convolution.axes else op.sym.name)
    try:
        lines.multiply(symbol, _in_prims, (convolution.bias, *factors), convolution.result)
        if len(op.results) > 1:
            spell_other_gradients(op, lines)
    except NoDecomposition:
        return ()
    return tuple(lines.made)


def _for_stencil(own: Convolution, lines: Lines) -> tuple[Any, ...]:
    x = Look.channels_last(own.x)
    x = x if is_one(x.strides[-1]) and own.dtype is own.x.dtype else lines.copy(x, own.dtype)
    weight = lines.copy(Look.at(own.weight).permuted(*range(2, own.weight.ndim), 0), torch.float32)
    return lines.view(x), weight.tensor, own.axes, own.is_transposed


def _for_panels(own: Convolution, lines: Lines) -> tuple[Any, ...]:
    rank, packed = len(own.axes), 4 // own.dtype.itemsize
    missing = -own.channels % packed
    channels, axes = own.channels + missing, own.axes

    x = Look.channels_last(own.x).split(rank + 1, own.groups, own.channels)
    sides = (axes[-1][3], own.last_padding) if own.joins_taps else ()
    is_in_order = is_one(x.strides[-1]) and (
        not sides or (is_static(x.strides[-3]) and x.strides[-3] == channels)
    )
    if missing or any(sides) or own.dtype is not own.x.dtype or not is_in_order:
        x = lines.copy(x, own.dtype, (0, missing, 0, 0, *sides))
    if own.joins_taps:
        count, taps, stride, _, _ = axes[-1]
        shape, strides = (count, 1, taps * channels), (stride * channels, 1, 1)
        x = Look(x.tensor, (*x.shape[:-3], *shape), (*x.strides[:-3], *strides))
        axes = (*axes[:-1], (count, 1, 1, 0, 1))

    weight = Look.at(own.weight).split(0, own.groups, own.weight.shape[0] // own.groups)
    dtype = own.dtype if own.dtype.is_floating_point else own.weight.dtype
    outputs, inputs = (2, 1) if own.has_inputs_first else (1, 2)
    weight = weight.permuted(0, outputs, *range(3, rank + 3), inputs)
    if missing or own.columns % PANEL:
        weight = lines.copy(weight, dtype, (0, missing, *[0, 0] * rank, 0, -own.columns % PANEL))
    panels = math.ceil(own.columns / PANEL)
    weight = weight.split(rank + 2, channels // packed, packed).split(1, panels, PANEL)
    weight = lines.copy(weight.permuted(0, 1, *range(3, rank + 4), 2, rank + 4), dtype)
    flat = (own.groups, panels, taps_of(own.axes) * channels // packed, PANEL, packed)
    weight = Look(weight.tensor, flat, contiguous_strides(flat))
    return lines.view(x), lines.view(weight), own.columns, axes, own.is_transposed


def _prim_for(factors: Sequence[Any]) -> prims.Contraction:
    return prims.convolution if isinstance(factors[2], int) else prims.stencil


def _in_prims(out: Layout, bias: Value | None, *factors: Any, **outline: Any) -> Value:
    order = (0, len(out.shape) - 1, *range(1, len(out.shape) - 1))
    shape = (out.shape[0], *out.shape[2:], out.shape[1])
    strides = contiguous_strides(shape)
    sums = apply(_prim_for(factors), *factors).view(out.shape, [strides[dim] for dim in order])
    return sums if bias is None else sums + bias.widened().along(1, sums.ndim)


def _in_torch(bias: Any, *factors: Any, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    sums = _prim_for(factors)(*factors).view(shape[0], *shape[2:], shape[1])
    sums = sums if bias is None else sums + bias
    return sums.new_empty_strided(shape, strides, dtype=dtype).copy_(sums.movedim(-1, 1))


@functools.cache
def _symbol(name: str) -> Symbol:
    return Symbol(name, _in_torch, Level.ATEN)
