"""The private names of torch for GPUs and their graphs."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import torch

from sferic.ir.private.binding import find, optional

_C: Any = torch._C


# Builds without CUDA lack most of these.
DEVICE_EXCHANGES = tuple(
    filter(
        None,
        map(
            find,
            (
                "torch.cuda._exchange_device",
                "torch.cuda._maybe_exchange_device",
                "torch._C._accelerator_exchangeDevice",
                "torch._C._accelerator_maybeExchangeDevice",
            ),
        ),
    )
)
PROPERTY_GETTERS = tuple(
    member.fget
    for member in vars(find("torch._C._CudaDeviceProperties") or object).values()
    if type(member) is property
)
CUDNN_SETTING_GETTERS = tuple(
    fn for name, fn in vars(_C).items() if "get_cudnn_" in name or name == "_get_fp32_precision_getter"
)
cudnn_rnn, flatten_rnn_weights = (
    optional(f"torch._cudnn_rnn{end}", "recurrent layers run eagerly on a GPU")
    for end in ("", "_flatten_weight")
)


def settle_attention_order() -> None:
    """On some GPUs, the first choice of a kernel for attention moves cuDNN to the front, for the process."""
    with (
        contextlib.suppress(RuntimeError),
        warnings.catch_warnings(action="ignore"),
    ):  # no kernel may be allowed
        sample = torch.empty(1, 1, 8, 8, dtype=torch.half, device="cuda")
        torch._fused_sdp_choice(sample, sample, sample)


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
