"""Private names of torch that tell what lies behind a tensor."""

from __future__ import annotations

import torch

from sferic.ir.private import torch_private
from sferic.ir.private.binding import required

ZERO_TENSOR = required("torch.ops.aten._efficientzerotensor.default")
"""Makes zeros that have no memory. Some derivatives, such as that of `sgn`, give them."""


def is_computed_on_demand(tensor: torch.Tensor) -> bool:
    """Whether torch can read the tensor although it has no memory of its own."""
    return tensor._is_zerotensor() or torch_private.has_dispatch_handler(type(tensor))
