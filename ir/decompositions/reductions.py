"""Rules for operators that combine the elements along some dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, exact_quotient, hint, is_one, is_static, is_zero

Dims = Sequence[int] | int | None

# A reduction this long with few results is done in two steps, so that the first can run in parallel.
LONG_REDUCTION = 2**17
_ENOUGH_ROWS = {"cpu": 32, "cuda": 1024}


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
    if hint(length) < LONG_REDUCTION:
        return apply(prim, x, dims)
    wanted = _ENOUGH_ROWS.get(x.device.type, 1) // max(1, hint(x.proxy.numel()) // hint(length))
    pieces, _, longest = max(
        (_most_pieces(x.shape[dim], 2 * wanted), hint(x.shape[dim]), dim) for dim in dims
    )
    if pieces == 1:
        require(wanted <= 1 or is_static(length))  # torch can share out a length that it is told
        return apply(prim, x, dims)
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
