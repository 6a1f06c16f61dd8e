"""Rules for operators that combine the elements along some dimensions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, elementwise, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, can_rely_on, exact_quotient, fixed, hint, is_one, is_static, is_zero

Dims = Sequence[int] | int | None

# A reduction this long with few results is done in two steps, so that the first can run in parallel.
LONG_REDUCTION = 2**17
_MOST_WANTED = 8
_ENOUGH_ROWS = {"cpu": 32, "cuda": 1024}
_MOST_TASKS, _LEAST_WORK_IN_PIECE, _SHORTEST_RUN = 512, 2**13, 256  # the last two count elements


def normalized(x: Value, dims: Dims) -> tuple[int, ...]:
    """Sorted, non-negative dimensions. None and the empty list both mean all."""
    if isinstance(dims, int):
        dims = [dims]
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def count(x: Value, dims: Dims) -> Size:
    return math.prod([x.shape[dim] for dim in normalized(x, dims)])


def _most_pieces(size: Size, limit: int) -> int:
    return next((n for n in range(limit - 1, 1, -1) if exact_quotient(size, n) is not None), 1)


def reduce(prim: prims.Reduction, x: Value, dims: Dims) -> Value:
    """The reduced dimensions stay, with size 1."""
    require(not is_zero(x.proxy.numel()))
    dims, length = normalized(x, dims), count(x, dims)
    if is_one(length):
        return x + 0 if prim is prims.sum else x  # a sum starts from 0, and so is never -0.0
    rows = max(1, hint(x.proxy.numel()) // max(1, hint(length)))
    wanted = _ENOUGH_ROWS.get(x.device.type, 1) // rows
    if wanted <= 1 or can_rely_on(length, "<", LONG_REDUCTION) or hint(length) < LONG_REDUCTION:
        return apply(prim, x, dims)
    limits = {dim: _piece_limit(x, dim, rows, wanted) for dim in dims}
    pieces, _, longest = max((_most_pieces(x.shape[d], limits[d]), hint(x.shape[d]), d) for d in dims)
    if x.device.type == "cpu" and pieces < wanted // 2 and is_static(length):  # as for a prime length
        dim = max(dims, key=lambda dim: min(limits[dim], hint(x.shape[dim])))
        size = fixed(x.shape[dim])
        piece = max(1, size // limits[dim])
        whole = size - size % piece
        result = _in_pieces(prim, x.narrow(dim, 0, whole), dims, dim, whole // piece)
        if whole == size:
            return result
        return elementwise(prim.combine, result, apply(prim, x.narrow(dim, whole, size - whole), dims))
    if pieces == 1:
        require(is_static(length))  # torch can share out a length that it is told
        return apply(prim, x, dims)
    return _in_pieces(prim, x, dims, longest, pieces)


def _piece_limit(x: Value, dim: int, rows: int, wanted: int) -> int:
    """On a CPU, more pieces occupy more cores and cost nothing while long, but none may cut a run short."""
    if x.device.type != "cpu":
        return 2 * wanted
    by_work = min(hint(x.proxy.numel()) // rows // _LEAST_WORK_IN_PIECE, _MOST_TASKS // rows)
    by_memory = hint(x.shape[dim]) * (hint(x.proxy.strides[dim]) or _SHORTEST_RUN) // _SHORTEST_RUN
    return max(1, min(max(2 * wanted, by_work), by_memory))


def _in_pieces(prim: prims.Reduction, x: Value, dims: tuple[int, ...], longest: int, pieces: int) -> Value:
    size, stride = x.shape[longest], x.proxy.strides[longest]
    shape = (pieces, *(size // pieces if dim == longest else n for dim, n in enumerate(x.shape)))
    partial = apply(
        prim, x.view(shape, (size // pieces * stride, *x.proxy.strides)), tuple(d + 1 for d in dims)
    )
    return apply(prim, partial, (0,)).reshape(partial.shape[1:])


total = functools.partial(reduce, prims.sum)
largest = functools.partial(reduce, prims.amax)


def mean(x: Value, dims: Dims) -> Value:
    return total(x, dims) / count(x, dims)


def variance_and_mean(x: Value, dims: Dims, correction: float = 0) -> tuple[Value, Value]:
    """Two passes, which stay accurate when the mean dwarfs the spread."""
    require(count(x, dims) > correction)  # otherwise eager warns
    center = mean(x, dims)
    deviation = x - center
    return total(deviation * deviation, dims) / (count(x, dims) - correction), center


def _combining(
    prim: prims.Reduction, out: Layout, x: Value, dims: Dims = None, *keepdim: Any, **dtype: Any
) -> Value:
    require(out.dtype is not torch.bool or prim in (prims.amax, prims.amin))
    return reduce(prim, x.to(out.dtype).widened(), dims)


for _prim, _names in (
    (prims.sum, "sum.default sum.dim_IntList"),
    (prims.prod, "prod.default prod.dim_int"),
    (prims.amax, "amax.default max.default"),
    (prims.amin, "amin.default min.default"),
):
    rule(_names)(functools.partial(_combining, _prim))


def _logical(prim: prims.Reduction, out: Layout, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    x = x.to(torch.bool)
    return x if dims in ([], ()) else reduce(prim, x, dims)  # for these two, no dimensions means none


rule("any.default any.dim any.dims")(functools.partial(_logical, prims.amax))
rule("all.default all.dim all.dims")(functools.partial(_logical, prims.amin))
rule("aminmax.default")(
    lambda out, x, dim=None, keepdim=False: [reduce(p, x.widened(), dim) for p in (prims.amin, prims.amax)]
)
rule("mean.default mean.dim")(
    lambda out, x, dims=None, keepdim=False, dtype=None: mean(x.to(out.dtype).widened(), dims)
)


@rule("isin.Tensor_Tensor")
def isin(out: Layout, x: Value, wanted: Value, assume_unique: bool = False, invert: bool = False) -> Value:
    """For a few integers, such as the tokens that end a text. Torch sorts a longer list."""
    count = wanted.proxy.numel()
    require(x.dtype is wanted.dtype and not x.dtype.is_floating_point and wanted.ndim <= 1)
    require(is_static(count) and 0 < count <= _MOST_WANTED)
    items = (wanted.narrow(0, i, 1).reshape(()) for i in range(int(count))) if wanted.ndim else [wanted]
    is_found = functools.reduce(operator.or_, map(x.eq, items))
    return ~is_found if invert else is_found


@rule("var_mean.correction")
def var_mean(out: Layout, x: Value, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    # On the CPU eager works in doubles, which hold the square of any float. Floats hold that of a float16.
    needs_doubles = x.device.type == "cpu" and x.dtype is not torch.float16
    x = x.to(torch.float64) if needs_doubles else x.widened()
    return variance_and_mean(x, dims, 1 if correction is None else correction)


rule("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0].sqrt())


@rule("std_mean.correction")
def std_mean(*args: Any, **kwargs: Any) -> Any:
    variance, center = var_mean(*args, **kwargs)
    return variance.sqrt(), center


@rule("linalg_vector_norm.default")
def vector_norm(
    out: Layout, x: Value, order: float = 2, dims: Dims = None, *keepdim: Any, **dtype: Any
) -> Value:
    require(order in (1, 2, math.inf) and count(x, dims) > 1)
    x = x.to(out.dtype).widened()
    return total(x * x, dims).sqrt() if order == 2 else (total if order == 1 else largest)(x.abs(), dims)


@rule("logsumexp.default")
def logsumexp(out: Layout, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x = x.to(out.dtype).widened()
    peak = largest(x, dims)
    shift = where(peak.abs().eq(math.inf), 0, peak)
    return total((x - shift).exp(), dims).log() + shift
