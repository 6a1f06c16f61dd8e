"""What is known about a tensor without reading it: sizes, strides, dtype and device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from sferic.ir import torch_private

Size: TypeAlias = int
"""A length, a stride or an offset. Everything that could become symbolic is annotated with this."""

Shape: TypeAlias = tuple[Size, ...]

_SHORT_NAMES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def dtype_name(dtype: torch.dtype) -> str:
    """`f32` for torch.float32, and so on."""
    name = str(dtype).removeprefix("torch.")
    for long, short in _SHORT_NAMES.items():
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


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
            int(tensor.storage_offset()),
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
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly once, in any order of dimensions."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size != 1 and stride != expected:
                return self.numel == 0
            expected *= size
        return True

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """A tensor of this layout on the memory of a flat tensor."""
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        torch_private.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    def __str__(self) -> str:
        return f"{self.device} {dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"
