"""What is known about a tensor without reading it: sizes, strides, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import torch

from sferic.ir.private import torch_private
from sferic.ir.sizes import (
    Shape,
    Size,
    Symbolic,
    are_same,
    hint,
    ints,
    is_one,
    is_static,
    is_zero,
    simplified,
    surely,
)

_SHORT_NAMES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def dtype_name(dtype: torch.dtype) -> str:
    """`f32` for torch.float32, and so on."""
    name = str(dtype).removeprefix("torch.")
    for long, short in _SHORT_NAMES.items():
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def dense_strides(shape: Sequence[Size], fastest_first: Iterable[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim] = step
        step *= 1 if is_zero(shape[dim]) else shape[dim]
    return tuple(strides)


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return dense_strides(shape, range(len(shape) - 1, -1, -1))


def stride_order(shape: Sequence[Size], strides: Sequence[Size]) -> list[int]:
    """The dimensions from the fastest in memory to the slowest."""
    order = sorted(range(len(shape)), key=lambda d: (hint(strides[d]), hint(shape[d]) > 1, -d))
    if all(type(size) is not Symbolic for size in shape):
        return order
    # Hints tie where one of them is 1, so each stride is matched with the extent of the faster dimensions.
    matched, step = [dim for dim in order if is_one(shape[dim])], 1
    while dims := [dim for dim in order if dim not in matched and surely(strides[dim], "==", step)]:
        matched.append(dims[0])
        step *= shape[dims[0]]
    return matched if len(matched) == len(order) else order


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    offset: Size = 0
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            cast(int, tensor.storage_offset()),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @classmethod
    def contiguous(cls, shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Layout:
        return cls(tuple(shape), contiguous_strides(shape), dtype, device)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def span(self) -> Size:
        """The number of elements in memory from the first to the last, gaps included."""
        if any(map(is_zero, self.shape)):
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly once, in any order of dimensions."""
        expected = 1
        for dim in stride_order(self.shape, self.strides):
            if not is_one(self.shape[dim]) and not surely(self.strides[dim], "==", expected):
                return is_zero(self.numel)
            expected *= self.shape[dim]
        return True

    def symbolic_parts(self) -> list[Symbolic]:
        return [size for size in (*self.shape, *self.strides, self.offset) if type(size) is Symbolic]

    @property
    def is_static(self) -> bool:
        """Whether the shape and the strides are the same in every call."""
        return all(map(is_static, (*self.shape, *self.strides)))

    def evaluated(self, value_of: Callable[[Size], Size] = simplified) -> Layout:
        shape, strides = tuple(map(value_of, self.shape)), tuple(map(value_of, self.strides))
        return self._replace(shape=shape, strides=strides, offset=value_of(self.offset))

    def packed(self) -> Layout:
        """For a like tensor in memory of its own. It keeps the strides unless they leave gaps or overlap."""
        layout = Layout.contiguous(self.shape, self.dtype, self.device)
        return layout._replace(strides=self.strides) if self.is_dense else layout

    def is_same(self, other: Layout) -> bool:
        """Like `==`, but False where that would take a guard."""
        numbers = [(*layout.shape, *layout.strides, layout.offset) for layout in (self, other)]
        return self[2:4] + self[5:] == other[2:4] + other[5:] and are_same(*numbers)

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """A tensor of this layout on the memory of a flat tensor."""
        tensor = memory.as_strided(ints(self.shape), ints(self.strides), int(self.offset))
        torch_private.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    def __str__(self) -> str:
        return f"{self.device} {dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"
