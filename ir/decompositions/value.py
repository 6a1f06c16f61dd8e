"""A tensor proxy with Python's operators, so that a rule reads like the formula it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.layout import contiguous_strides
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape, Size, Symbolic, are_same, fits, is_one, simplified
from sferic.ir.symbolic.scalars import limits_of
from sferic.ir.tree import map_leaves


class NoDecomposition(Exception):
    """A rule does not cover these arguments, and the operator stays whole."""


def require(condition: Any) -> None:
    if not condition:
        raise NoDecomposition


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Floats narrower than 32 bits are only stored: arithmetic happens in float32, as in eager."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def number_as(number: Any, dtype: torch.dtype) -> Any:
    require(not isinstance(number, complex))
    if dtype is torch.bool:
        return bool(number)
    if type(number) is Symbolic:  # a kernel converts it, and cannot round it or take its whole part
        require(compute_dtype(dtype) is dtype and (dtype.is_floating_point or not number.is_float))
        require(dtype.is_floating_point or fits(number, limits_of(dtype)))
        return number
    if dtype is torch.float64:
        return float(number)
    if dtype.is_floating_point:
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    require(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
    return int(number)


def apply(prim: prims.Prim, *args: Any) -> Value:
    return Value(prim(*map_leaves(lambda value: value.proxy, args, Value)))


def elementwise(prim: prims.Prim, *args: Any) -> Value:
    dtype = next(arg.dtype for arg in args if isinstance(arg, Value))
    return apply(prim, *(arg if isinstance(arg, Value) else _literal(arg, dtype) for arg in args))


def _literal(number: Any, dtype: torch.dtype) -> Any:
    is_plain_float = dtype.is_floating_point and type(number) not in (complex, Symbolic)
    return float(number) if is_plain_float else number_as(number, dtype)


def _method(prim: prims.Prim, swapped: bool = False) -> Callable[..., Value]:
    return lambda *args: elementwise(prim, *(args[::-1] if swapped else args))


class Value:
    def __init__(self, proxy: TensorProxy) -> None:
        self.proxy = proxy
        self.shape = tuple(map(simplified, proxy.shape))
        self.dtype, self.device, self.ndim = proxy.dtype, proxy.device, proxy.ndim

    __add__, __radd__ = _method(prims.add), _method(prims.add, swapped=True)
    __sub__, __rsub__ = _method(prims.sub), _method(prims.sub, swapped=True)
    __mul__, __rmul__ = _method(prims.mul), _method(prims.mul, swapped=True)
    __truediv__, __rtruediv__ = _method(prims.div), _method(prims.div, swapped=True)
    __lt__, __gt__ = _method(prims.lt), _method(prims.lt, swapped=True)
    __le__, __ge__ = _method(prims.le), _method(prims.le, swapped=True)
    __and__, __or__, __xor__ = (
        _method(prims.bitwise_and),
        _method(prims.bitwise_or),
        _method(prims.bitwise_xor),
    )
    __neg__, __invert__ = _method(prims.neg), _method(prims.bitwise_not)
    eq, ne = _method(prims.eq), _method(prims.ne)
    maximum, minimum = _method(prims.maximum), _method(prims.minimum)
    abs, sqrt, floor, trunc = (
        _method(prims.abs),
        _method(prims.sqrt),
        _method(prims.floor),
        _method(prims.trunc),
    )
    exp, expm1, log, log1p = (
        _method(prims.exp),
        _method(prims.expm1),
        _method(prims.log),
        _method(prims.log1p),
    )
    tanh, erf = _method(prims.tanh), _method(prims.erf)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype is self.dtype:
            return self
        # Narrow floats convert to and from float32 only.
        is_narrow = compute_dtype(dtype) is not dtype or compute_dtype(self.dtype) is not self.dtype
        is_direct = not is_narrow or torch.float32 in (dtype, self.dtype)
        return apply(prims.cast, self if is_direct else self.to(torch.float32), dtype)

    def widened(self) -> Value:
        return self.to(compute_dtype(self.dtype))

    def rounded_to(self, dtype: torch.dtype) -> Value:
        """For a step whose result eager stores, and so rounds, or lets overflow."""
        return self.to(dtype).to(self.dtype)

    def view(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Value:
        if are_same((*shape, *strides, offset), (*self.shape, *self.proxy.strides, 0)):
            return self
        return apply(prims.view, self, tuple(shape), tuple(strides), offset)

    def expand(self, shape: Sequence[Size]) -> Value:
        strides = [0 if is_one(size) else stride for size, stride in zip(self.shape, self.proxy.strides)]
        return (
            self
            if are_same(shape, self.shape)
            else self.view(shape, [0] * (len(shape) - self.ndim) + strides)
        )

    def narrow(self, dim: int, start: Size, length: Size) -> Value:
        shape = [length if d == dim % self.ndim else size for d, size in enumerate(self.shape)]
        return self.view(shape, self.proxy.strides, start * self.proxy.strides[dim])

    def reshape(self, shape: Sequence[Size]) -> Value:
        moving = [stride for size, stride in zip(self.shape, self.proxy.strides) if not is_one(size)]
        if are_same(*([size for size in sizes if not is_one(size)] for sizes in (shape, self.shape))):
            strides = iter(moving)
            return self.view(shape, [1 if is_one(size) else next(strides) for size in shape])
        return self.contiguous().view(shape, contiguous_strides(shape))

    def contiguous(self) -> Value:
        strides = contiguous_strides(self.shape)
        if are_same(strides, self.proxy.strides):
            return self
        moving = [dim for dim, size in enumerate(self.shape) if not is_one(size)]
        is_in_order = are_same(*([each[dim] for dim in moving] for each in (strides, self.proxy.strides)))
        return self.view(self.shape, strides) if is_in_order else apply(prims.copy, self, self.shape, strides)

    def along(self, dim: int, rank: int) -> Value:
        """This vector, placed to broadcast along one dimension of a tensor."""
        return self.reshape([self.proxy.numel() if d == dim else 1 for d in range(rank)])


def full(shape: Shape, number: Any, dtype: torch.dtype, device: torch.device) -> Value:
    return apply(prims.full, tuple(shape), number_as(number, dtype), dtype, device)


def iota(length: Size, device: torch.device) -> Value:
    return apply(prims.iota, length, device)


def where(condition: Value, a: Any, b: Any) -> Value:
    dtype = (a if isinstance(a, Value) else b).dtype
    a, b = (x if isinstance(x, Value) else number_as(x, dtype) for x in (a, b))
    return apply(prims.where, condition, a, b)
