"""Private names of torch that tell what lies behind a tensor."""

from __future__ import annotations

import torch

from sferic.ir.private import torch_private
from sferic.ir.private.binding import optional, required

ZERO_TENSOR = required("torch.ops.aten._efficientzerotensor.default")
"""Makes zeros that have no memory. Some derivatives, such as that of `sgn`, give them."""


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


empty_on_cpu = optional(
    "torch._C._dynamo.guards._empty_strided_cpu", "a kernel's launch costs a little more", _empty_on_cpu
)
"""Allocates without torch's parsing of arguments and its dispatcher, which take most of the time."""


def is_computed_on_demand(tensor: torch.Tensor) -> bool:
    """Whether torch can read the tensor although it has no memory of its own."""
    return tensor._is_zerotensor() or torch_private.has_dispatch_handler(type(tensor))


def _reinterpret(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return tensor.as_strided(shape, strides).data


reinterpret = optional(
    "torch._C._dynamo.guards._reinterpret_tensor", "growing a tensor costs a little more", _reinterpret
)
"""Another tensor in the same memory, which autograd does not take for a view."""
