"""Whether the inputs that a call writes share memory with its other inputs."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch


def extent(x: torch.Tensor) -> int:
    """In bytes, from the first element to the end of the last."""
    if x.is_contiguous():
        return x.nbytes
    strides = x.stride()
    return (1 + sum(map(operator.mul, x.shape, strides)) - sum(strides)) * x.itemsize


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The positions of those that lie in the same stretch of memory as another. Meta ones have none."""
    found: set[int] = set()
    furthest, reaching = 0, 0  # the last end so far, and whose it is
    stretches = ((x.data_ptr(), extent(x), i) for i, x in enumerate(tensors) if not x.is_meta)
    for start, size, position in sorted(stretches):
        if size and start < furthest:
            found.update((position, reaching))
        if size and start + size > furthest:
            furthest, reaching = start + size, position
    return found


class LieApart:
    """A guard. It takes tensors, of which the first `written` must overlap none of the rest, nor each other.

    While `has_fixed_sizes`, the same addresses give the same answer.
    """

    def __init__(self, written: int, has_fixed_sizes: bool) -> None:
        self._written, self._has_fixed_sizes = written, has_fixed_sizes
        self._passed: list[int] | None = None

    def __reduce__(self) -> tuple[type, tuple[int, bool]]:
        return LieApart, (self._written, self._has_fixed_sizes)

    def __call__(self, *tensors: torch.Tensor) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses == self._passed:
            return True
        holds = min(overlapping(tensors), default=self._written) >= self._written
        if holds and self._has_fixed_sizes:
            self._passed = addresses
        return holds
