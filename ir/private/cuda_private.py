"""The private names of torch that capturing CUDA graphs needs."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from sferic.ir.private.binding import optional

_C: Any = torch._C


def _copy_in_turn(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


copy_each = optional("torch._foreach_copy_", "the copies around a CUDA graph share no launch", _copy_in_turn)


def forget_cublas_workspaces() -> None:
    """The next product on each stream allocates a new one."""
    _C._cuda_clearCublasWorkspaces()


def abandon_pool(device: int, pool: Any) -> None:
    """When a capture cannot end, some releases go on sending the stream's allocations to its pool."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device, pool)
        _C._cuda_releasePool(device, pool)


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    """Whether a single tensor is all that uses some memory."""
    return _C._storage_Use_Count(storage._cdata) <= _count_for_one_tensor()


@functools.cache
def _count_for_one_tensor() -> int:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata)
