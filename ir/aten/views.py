"""The layouts of views, for symbolic sizes. A rule takes the base's layout and the operator's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from sferic.ir.aten.rules import Rules
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.sizes import (
    NoShape,
    Size,
    can_rely_on,
    current_value,
    exact_quotient,
    expect,
    extreme,
    is_from_data,
    is_one,
    is_static,
    is_zero,
    running_totals,
    surely,
)
from sferic.ir.symbolic.nodes import is_likely

RULES = Rules()
rule = RULES.register

_NO_END = 2**62  # how C++ spells a slice that runs to the end
_LONGEST_STEP = 2**31


def _with_dims(x: Layout, dims: Sequence[tuple[Size, Size]], shift: Size = 0) -> Layout:
    shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
    return x._replace(shape=shape, strides=strides, offset=x.offset + shift)


def _dims(x: Layout) -> list[tuple[Size, Size]]:
    return list(zip(x.shape, x.strides))


@rule("permute")
def permute(x: Layout, order: Sequence[int]) -> Layout:
    return _with_dims(x, [_dims(x)[dim] for dim in order])


@rule("t transpose.int")
def transpose(x: Layout, first: int = 0, second: int = -1) -> Layout:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


@rule("unsqueeze")
def unsqueeze(x: Layout, dim: int) -> Layout:
    dims, dim = _dims(x), dim % (len(x.shape) + 1)
    dims.insert(dim, (1, math.prod(dims[dim]) if dim < len(dims) else 1))
    return _with_dims(x, dims)


@rule("squeeze")
def squeeze(x: Layout, which: Any = None) -> Layout:
    rank = len(x.shape)
    chosen = range(rank) if which is None else [which] if isinstance(which, int) else which
    dropped = {dim % rank for dim in chosen if rank and x.shape[dim] == 1}
    return _with_dims(x, [pair for dim, pair in enumerate(_dims(x)) if dim not in dropped])


@rule("expand")
def expand(x: Layout, shape: Sequence[Size], implicit: bool = False) -> Layout:
    dims: list[tuple[Size, Size]] = []
    for wanted, own in itertools.zip_longest(shape[::-1], _dims(x)[::-1]):
        size, stride = own or (1, math.prod(dims[0]) if dims else 1)
        if wanted == -1 or surely(wanted, "==", size):
            dims.insert(0, (size, stride))
        elif is_one(size) or (current_value(size) != current_value(wanted) and size == 1):
            expect(wanted, ">=", 0)
            dims.insert(0, (wanted, 0))
        else:
            expect(size, "==", wanted)
            dims.insert(0, (size, stride))
    return _with_dims(x, dims)


@rule("select.int")
def select(x: Layout, dim: int, index: Size) -> Layout:
    dims = _dims(x)
    size, stride = dims.pop(dim)
    if index < 0:
        expect(index, ">=", -size)
        return _with_dims(x, dims, (index + size) * stride)
    expect(index, "<", size)
    return _with_dims(x, dims, index * stride)


def _clamped(position: Size, size: Size) -> Size:
    if is_static(position) and position >= _NO_END:
        return size
    if position < 0:
        if _is_a_limit_on_a_count(position, size):
            return extreme("max", position + size, 0)
        return position + size if position + size >= 0 else 0
    if _is_a_limit_on_a_count(position, size):
        return extreme("min", position, size)
    return position if position <= size else size


def _is_a_limit_on_a_count(position: Size, size: Size) -> bool:
    """As in `found[:100]`, which is as likely to cut something off as not."""
    return is_from_data(size) and not is_from_data(position)


@rule("slice")
def slice_(
    x: Layout, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Layout:
    dims = _dims(x)
    size, stride = dims[dim]
    expect(step, ">", 0)
    if step > _LONGEST_STEP:
        raise NoShape("torch's arithmetic may overflow")
    start, end = 0 if start is None else _clamped(start, size), size if end is None else _clamped(end, size)
    dims[dim] = (end - start + step - 1) // step if end >= start else 0, stride * step
    return _with_dims(x, dims, start * stride)


@rule("split_with_sizes")
def split_with_sizes(x: Layout, lengths: Sequence[Size], dim: int = 0) -> list[Layout]:
    for length in lengths:
        expect(length, ">=", 0)
    dims, parts, starts = _dims(x), [], running_totals(lengths)
    expect(starts[-1], "==", x.shape[dim])
    for start, length in zip(starts, lengths):
        dims[dim] = length, x.strides[dim]
        parts.append(_with_dims(x, dims, start * x.strides[dim]))
    return parts


@rule("split.Tensor")
def split(x: Layout, length: Size, dim: int = 0) -> list[Layout]:
    expect(length, ">", 0)
    size, count = x.shape[dim], max(1, -(-current_value(x.shape[dim]) // current_value(length)))
    if count > 1:
        expect(size, ">", (count - 1) * length)
    expect(size, "<=", count * length)
    return split_with_sizes(x, [*[length] * (count - 1), size - (count - 1) * length], dim)


@rule("unbind")
def unbind(x: Layout, dim: int = 0) -> list[Layout]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


def inferred_shape(shape: Sequence[Size], count: Size) -> list[Size]:
    """The shape for so many elements, with a size in place of -1."""
    shape, missing = list(shape), [dim for dim, size in enumerate(shape) if size == -1]
    rest = math.prod(size for dim, size in enumerate(shape) if dim not in missing)
    for dim in missing:
        expect(rest, "!=", 0)
        if (quotient := exact_quotient(count, rest)) is None:
            expect(count % rest, "==", 0)
        shape[dim] = count // rest if quotient is None else quotient
    for size in shape:
        expect(size, ">=", 0)
    if not missing:
        expect(rest, "==", count)
    return shape


@rule("view.default _unsafe_view")
def view(x: Layout, shape: Sequence[Size]) -> Layout:
    """Each run of dimensions that lie one inside the other in memory is shared out among the new ones."""
    shape = inferred_shape(shape, x.numel)
    steps = zip(x.shape, x.strides, contiguous_strides(x.shape))
    is_one_run = all(is_one(size) or surely(stride, "==", usual) for size, stride, usual in steps)
    runs: list[tuple[Size, Size]] = []  # fastest first: the number of elements, and their stride
    for size, stride in _dims(x)[::-1]:
        if runs and surely(stride, "==", math.prod(runs[-1])):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not is_one(size) and (is_one_run or not is_likely(size, "==", 1)):
            runs.append((size, stride))
    if not runs or is_zero(x.numel):
        return _with_dims(x, list(zip(shape, contiguous_strides(shape))))
    dims: list[tuple[Size, Size]] = []
    taken = 1
    for size in shape[::-1]:
        if len(runs) > 1 and not can_rely_on(size, "==", 1) and is_likely(taken, "==", runs[0][0]):
            runs, taken = runs[1:], 1
        dims.insert(0, (size, taken * runs[0][1]))
        taken *= size
    if len(runs) > 1:
        raise NoShape("the view would span a gap")
    return _with_dims(x, dims)


@rule("as_strided _reshape_alias")
def as_strided(
    x: Layout, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None = None
) -> Layout:
    return x._replace(
        shape=tuple(shape), strides=tuple(strides), offset=x.offset if offset is None else offset
    )


rule("alias detach")(lambda x: x)
