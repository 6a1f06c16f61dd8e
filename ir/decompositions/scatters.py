"""Rules for operators that store at looked-up places.

These take several passes: one fills the result, and the next writes into it. So they are not among the rules
of `decompose`. Their prims become lines of the trace, where each pass fuses with its own neighbours.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.aten.rules import Rules
from sferic.ir.decompositions.registry import decompose_with
from sferic.ir.decompositions.value import Value, apply, compute_dtype, full, iota, require, where
from sferic.ir.decompositions.writes import is_writable
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.sizes import is_one, is_zero, surely
from sferic.ir.symbols import BoundSymbol

# A rule takes the tensor to write into, and the other arguments. It may return what to make of that tensor.
_RULES = Rules()
rule = _RULES.register

_COMBINES = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_COMBINES |= {"amax": "maximum", "amin": "minimum"}


def spell_scatter(bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    """Lines that do an operator's work, or none."""
    found = _RULES.find(bound.sym.fn)
    if found is None or "out" in bound.kwargs or (bound.writes and not is_writable(bound)):
        return ()
    lines = decompose_with(functools.partial(_in_place if bound.writes else _on_a_copy, found), bound)
    is_one_write = sum(bool(line.writes) for line in lines) == 1  # which moves the version counter once
    return tuple(line.replace(mode=bound.mode) for line in lines) if is_one_write or not bound.writes else ()


def _in_place(store: Callable[..., Any], out: Layout, target: Value, *args: Any, **kwargs: Any) -> Value:
    require(target.ndim and store(target, *args, **kwargs) is None)
    return target


def _on_a_copy(store: Callable[..., Any], out: Layout, x: Value, *args: Any, **kwargs: Any) -> Value:
    if store is _embedding_gradient:
        x, args = full((), 0, out.dtype, out.device), (x, *args)
    require(out.shape and out.is_dense)
    target = apply(prims.copy, x, out.shape, out.strides)
    return store(target, *args, **kwargs) or target


def _scatter(target: Value, dim: int, index: Value, values: Any, combine: str | None, error: Any) -> None:
    """`index` and `values` broadcast to the index's shape. Copies give the scheduler places to cut."""
    require(not is_zero(index.proxy.numel()) and not is_one(target.shape[dim]))
    # Eager rounds half types after each step, or only at the end, depending on the strides.
    require(
        combine is None or (compute_dtype(target.dtype) is target.dtype and target.dtype is not torch.bool)
    )
    shape = index.shape
    for other, stride in enumerate(index.proxy.strides):
        if other != dim and is_zero(stride) and not is_zero(target.proxy.strides[other]):
            index = index.narrow(other, 0, 1)
    index = _copied(index.to(torch.int64), index.shape)
    if target.proxy.storage.is_input and target.device.type == "cpu":  # a bad index must spoil nothing
        index = _checked(index, target.shape[dim], error)
    values = values if isinstance(values, Value) else full((), values, target.dtype, target.device)
    require(values.dtype is target.dtype)
    apply(prims.scatter, target, dim, index.expand(shape), _copied(values, shape), combine, error)


def _copied(x: Value, shape: Sequence[Any]) -> Value:
    return apply(prims.copy, x, tuple(shape), contiguous_strides(shape))


def _checked(index: Value, size: Any, error: Any) -> Value:
    flat = index.reshape((index.proxy.numel(),))
    return apply(prims.gather, iota(size, index.device), 0, flat, error).reshape(index.shape)


def _wrapped(index: Value, size: Any) -> Value:
    index = index.to(torch.int64)
    return where(index < 0, index + size, index)


def _reduce(
    target: Value, dim: int, index: Value, values: Value, kind: str, include_self: bool, error: Any
) -> Value | None:
    combine = _COMBINES[kind]
    if not include_self:
        _scatter(target, dim, index, _start_of(combine, target.dtype), None, error)
    _scatter(target, dim, index, values, combine, error)
    if kind != "mean":
        return None
    require(target.dtype.is_floating_point)
    shape = list(target.shape)
    for other, stride in enumerate(index.proxy.strides):  # whole rows have one count
        if other != dim and is_zero(stride) and surely(shape[other], "==", index.shape[other]):
            shape[other], index = 1, index.narrow(other, 0, 1)
    counts = _copied(full((), int(include_self), target.dtype, target.device), shape)
    _scatter(counts, dim, index, 1, "add", error)
    return target / counts.maximum(1)


def _start_of(combine: str, dtype: torch.dtype) -> Any:
    require(dtype is not torch.bool)
    if combine in ("add", "mul"):
        return int(combine == "mul")
    limits = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return limits[combine == "minimum"]


# ----- An index for each element


def _corner(source: Any, index: Value) -> Any:
    if not isinstance(source, Value):
        return source
    require(source.ndim == index.ndim)
    return source.view(index.shape, source.proxy.strides)


@rule("scatter scatter_reduce")
def scatter(
    target: Value, dim: int, index: Value, source: Any, reduce: str | None = None, include_self: bool = True
) -> Value | None:
    require(index.ndim == target.ndim)
    dim, values = dim % target.ndim, _corner(source, index)
    if reduce is not None:
        return _reduce(target, dim, index, values, reduce, include_self, RuntimeError)
    _scatter(target, dim, index, values, None, RuntimeError)
    return None


rule("scatter_add")(functools.partial(scatter, reduce="add"))


# ----- An index for each slice


def _slices(target: Value, dim: int, index: Value) -> Value:
    """The index, expanded over the other dimensions."""
    shape = [index.proxy.numel() if d == dim else size for d, size in enumerate(target.shape)]
    return index.along(dim, target.ndim).expand(shape)


@rule("index_reduce")
def index_reduce(
    target: Value, dim: int, index: Value, source: Value, kind: str, include_self: bool = True
) -> Value | None:
    require(source.ndim == target.ndim)
    dim %= target.ndim
    return _reduce(target, dim, _slices(target, dim, index), source, kind, include_self, IndexError)


@rule("index_add")
def index_add(target: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> None:
    require(compute_dtype(source.dtype) is source.dtype and source.dtype is not torch.bool)
    index_reduce(target, dim, index, source if is_one(alpha) else source * alpha, "add")


@rule("index_copy")
def index_copy(target: Value, dim: int, index: Value, source: Any) -> None:
    require(not isinstance(source, Value) or source.ndim in (0, target.ndim))
    dim %= target.ndim
    _scatter(target, dim, _slices(target, dim, index), source, None, IndexError)


@rule("index_fill")
def index_fill(target: Value, dim: int, index: Value, value: Any) -> None:
    index_copy(target, dim, _wrapped(index, target.shape[dim]), value)


# ----- Indices of any shape


def _put(target: Value, picks: dict[int, Value], values: Value, combine: str | None) -> None:
    """As `target[...] = values`, with the positions of `picks` in their dimensions."""
    dims, strides = list(picks), target.proxy.strides
    size, stride, index = target.shape[dims[0]], strides[dims[0]], picks[dims[0]]
    if len(dims) > 1:  # one index, which counts elements of memory
        size, stride = 1 + sum((target.shape[d] - 1) * strides[d] for d in dims), 1
        terms = [_checked(picks[d], target.shape[d], IndexError) * strides[d] for d in dims]
        index = functools.reduce(Value.__add__, terms)
    # The index's dimensions stand where the indexed ones did, or first if those are not neighbours.
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    others = [(n, step) for d, (n, step) in enumerate(zip(target.shape, strides)) if d not in picks]
    before, after = others[:first], others[first:]
    leading = [(n, 0) for n in index.shape[:-1]]
    shape = [*(n for n, _ in before), *index.shape, *(n for n, _ in after)]
    require(index.ndim and values.ndim <= len(shape))
    sizes, steps = zip(*before, *leading, (size, stride), *after)
    spread = target.view(sizes, steps)
    index = index.reshape((*index.shape, *(1,) * len(after))).expand(shape)
    _scatter(spread, first + len(leading), index, values, combine, IndexError)


@rule("index_put _index_put_impl _unsafe_index_put")
def index_put(
    target: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
    unsafe: bool = False,
) -> None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(not accumulate or target.device.type == "cpu")  # a GPU's sorts, and so gives the same on each run
    if len(given) == 1 and (mask := given[dim := next(iter(given))]).dtype is torch.bool:
        require(is_one(values.proxy.numel()) and not accumulate and values.dtype is target.dtype)
        mask = mask.reshape((*mask.shape, *(1,) * (target.ndim - dim - mask.ndim)))
        packed = target.proxy.layout.packed()
        filled = apply(prims.copy, where(mask, values.reshape(()), target), packed.shape, packed.strides)
        apply(prims.write, target, filled)
        return
    require(given and all(index.dtype in (torch.int32, torch.int64) for index in given.values()))
    picks = {dim: _wrapped(index, target.shape[dim]) for dim, index in given.items()}
    _put(target, picks, values, "add" if accumulate else None)


@rule("embedding_dense_backward")
def _embedding_gradient(
    target: Value, grad: Value, indices: Value, count: int, padding: int, scales_by_frequency: bool
) -> None:
    require(not scales_by_frequency and target.device.type == "cpu" and indices.ndim)
    if padding >= 0:
        grad = where(indices.eq(padding).reshape((*indices.shape, 1)), 0, grad)
    _put(target, {0: indices}, grad, "add")
