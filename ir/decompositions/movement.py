"""Rules for operators that create, copy, join and look up elements without arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, full, iota, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import fits, hint, is_one, is_zero, surely

# A kernel has a loop for each part of a concatenation, so a long one is better left to torch.
_MOST_PARTS = 8


def _filled(out: Layout, number: Any, pin_memory: Any = None, **options: Any) -> Value:
    require(not pin_memory)
    return number.to(out.dtype) if isinstance(number, Value) else full((), number, out.dtype, out.device)


rule("zeros.default zeros_like.default new_zeros.default zero.default")(
    lambda out, *args, **options: _filled(out, 0, **options)
)
rule("ones.default ones_like.default new_ones.default")(
    lambda out, *args, **options: _filled(out, 1, **options)
)
rule("full.default full_like.default new_full.default scalar_tensor.default fill.Scalar fill.Tensor")(
    lambda out, *args, **options: _filled(out, args[-1], **options)
)
rule("copy.default")(lambda out, target, source, non_blocking=False: source)


@rule("clone.default _to_copy.default")
def clone(out: Layout, x: Value, pin_memory: Any = None, **options: Any) -> Value:
    require(not pin_memory)
    return x


@rule("lift_fresh_copy.default")
def constant(out: Layout, tensor: torch.Tensor) -> Value:
    require(isinstance(tensor, torch.Tensor) and out.numel == 1 and out.device.type == "cpu")
    return _filled(out, tensor.item())


@rule("arange.default arange.start arange.start_step")
def arange(out: Layout, *bounds: Any, pin_memory: Any = None, **options: Any) -> Value:
    require(not pin_memory and all(type(hint(bound)) is int for bound in bounds))
    require(out.dtype is torch.int64 or all(-(2**24) < bound < 2**24 for bound in bounds))
    require(out.dtype.itemsize >= 4)
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    require(fits(step, (-(2**31), 2**31)))  # the bounds fit in 64 bits, and so must their distance
    return iota(out.numel, out.device) * step + start


def _joined(parts: list[Value], dim: int) -> Value:
    """A kernel splits a loop at each seam. So it needs a loop, and seams that surely lie in order."""
    if len(parts) == 1:
        return parts[0]
    lengths = [part.shape[dim] for part in parts]
    require(not is_one(sum(lengths)))
    require(all(surely(n, ">=", 0) for n in (*lengths, *itertools.accumulate(reversed(lengths)))))
    return apply(prims.cat, parts, dim)


@rule("cat.default")
def cat(out: Layout, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [tensor.to(out.dtype) for tensor in tensors if not is_zero(tensor.proxy.numel())]
    require(len(parts) <= _MOST_PARTS)
    return _joined(parts, dim % len(out.shape))


@rule("stack.default")
def stack(out: Layout, tensors: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(out.shape)
    return cat(out, [t.reshape((*t.shape[:dim], 1, *t.shape[dim:])) for t in tensors], dim)


@rule("constant_pad_nd.default")
def pad(out: Layout, x: Value, widths: Sequence[int], value: Any = 0) -> Value:
    require(not is_zero(x.proxy.numel()) and all(width >= 0 for width in widths))
    require(sum(not is_zero(width) for width in widths) <= 4)
    for dim, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        shapes = [(*x.shape[:dim], width, *x.shape[dim + 1 :]) for width in (before, after)]
        left, right = (full(shape, value, x.dtype, x.device) for shape in shapes)
        x = cat(out, [left, x, right], dim)
    return x


@rule("flip.default")
def flip(out: Layout, x: Value, dims: Sequence[int]) -> Value:
    return apply(prims.flip, x, tuple(dim % x.ndim for dim in dims)) if x.ndim else x


@rule("roll.default")
def roll(out: Layout, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    require(len(dims) <= 2 and x.ndim)
    x = x if dims else x.reshape((out.numel,))
    for shift, dim in zip(shifts, dims or [0]):
        size = x.shape[dim]
        if shift := shift % size:
            parts = [x.narrow(dim, size - shift, shift), x.narrow(dim, 0, size - shift)]
            x = _joined(parts, dim % x.ndim)
    return x


@rule("repeat.default")
def repeat(out: Layout, x: Value, times: Sequence[int]) -> Value:
    x = x.expand((1,) * (len(times) - x.ndim) + x.shape)
    shape = [n for pair in zip(times, x.shape) for n in pair]
    return x.view(shape, [n for stride in x.proxy.strides for n in (0, stride)])


def _diagonal_offsets(x: Value) -> Value:
    return iota(x.shape[-1], x.device) - iota(x.shape[-2], x.device).along(0, 2)


rule("tril.default")(lambda out, x, diagonal=0: where(_diagonal_offsets(x) <= diagonal, x, 0))
rule("triu.default")(lambda out, x, diagonal=0: where(_diagonal_offsets(x) >= diagonal, x, 0))


def lookup(x: Value, dim: int, index: Value, error: type[Exception] = IndexError) -> Value:
    """`x`, with dimension `dim` replaced by the dimensions of the positions in `index`."""
    require(x.proxy.numel() and x.ndim)
    index = index.to(torch.int64) if index.ndim else index.to(torch.int64).reshape((1,))
    before, after, extra = x.shape[:dim], x.shape[dim + 1 :], index.ndim - 1
    table = x.reshape((*before, *(1,) * extra, *x.shape[dim:]))
    table = table.expand((*before, *index.shape[:-1], *x.shape[dim:]))
    index = index.reshape((*index.shape, *(1,) * len(after))).expand((*before, *index.shape, *after))
    return apply(prims.gather, table, dim + extra, index, error)


rule("embedding.default")(lambda out, weight, indices, *options: lookup(weight, 0, indices))


@rule("index_select.default")
def index_select(out: Layout, x: Value, dim: int, index: Value) -> Value:
    require(x.ndim)
    dim %= x.ndim
    # Eager has a separate path for this case, which reports a bad index in another way.
    return lookup(x, dim, index, RuntimeError if dim == 1 else IndexError)


@rule("index.Tensor")
def index(out: Layout, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    require(len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64))
    dim, positions = given[0][0], given[0][1].to(torch.int64)
    return lookup(x, dim, where(positions < 0, positions + x.shape[dim], positions))


@rule("gather.default")
def gather(out: Layout, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    require(x.proxy.numel() and x.ndim == index.ndim > 0)
    return apply(prims.gather, x, dim % x.ndim, index.to(torch.int64), RuntimeError)
