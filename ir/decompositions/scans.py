"""Rules for running totals, and for the places of extremes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.reductions import LONG_REDUCTION, largest, reduce
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, apply, iota, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import can_rely_on, hint, is_one

# With fewer rows than the first number and longer ones than the second, most of a device would be idle.
_NARROW_SCAN = {"cpu": (4, LONG_REDUCTION), "cuda": (256, 2**13)}
_PLACES = 2**32


def _scanning(prim: prims.Scan, out: Layout, x: Value, dim: int, dtype: Any = None) -> Value:
    require(x.ndim and not is_one(x.shape[dim]) and out.dtype is not torch.bool)
    require(out.dtype.is_floating_point or prim is not prims.logcumsumexp)
    rows, length = _NARROW_SCAN.get(x.device.type, (0, 0))
    require(hint(out.numel) >= rows * hint(x.shape[dim]) or can_rely_on(x.shape[dim], "<", length))
    return apply(prim, x.to(out.dtype).widened(), dim % x.ndim)


rule("cumsum.default")(functools.partial(_scanning, prims.cumsum))
rule("cumprod.default")(functools.partial(_scanning, prims.cumprod))
rule("logcumsumexp.default _logcumsumexp.default")(functools.partial(_scanning, prims.logcumsumexp))


def _rank(x: Value, is_maximum: bool) -> Value:
    """Integers of 32 bits, of which the largest marks the extreme. A NaN beats every number."""
    require(x.dtype.itemsize <= 4)
    if not x.dtype.is_floating_point:
        return x.to(torch.int32) if is_maximum else ~x.to(torch.int32)
    x = x.widened()
    bits = apply(prims.bits, (x if is_maximum else -x) + 0)  # the sum makes the two zeros one
    return where(x.ne(x), 2**31 - 1, where(bits < 0, bits ^ (2**31 - 1), bits))


def _place(is_maximum: bool, out: Layout, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """One reduction, over words that have the rank above the place. So of equal elements the first wins."""
    require(x.ndim)
    x, dim = (x.reshape((x.proxy.numel(),)), 0) if dim is None else (x, dim % x.ndim)
    require(can_rely_on(x.shape[dim], "<", _PLACES))
    backwards = _PLACES - 1 - iota(x.shape[dim], x.device).along(dim, x.ndim)
    best = largest(_rank(x, is_maximum).to(torch.int64) * _PLACES + backwards, dim)
    return _PLACES - 1 - (best & (_PLACES - 1))


def _extreme_and_place(is_maximum: bool, out: Layout, x: Value, dim: int, keepdim: bool = False) -> Any:
    return reduce(prims.amax if is_maximum else prims.amin, x.widened(), dim), _place(is_maximum, out, x, dim)


for _name, _is_maximum in (("max", True), ("min", False)):
    rule(f"arg{_name}.default")(functools.partial(_place, _is_maximum))
    rule(f"{_name}.dim")(functools.partial(_extreme_and_place, _is_maximum))
