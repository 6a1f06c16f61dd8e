"""Checks of values that torch makes on a plain tensor, and skips on a subclass such as a stand-in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.tree import leaves


def _one_hot(input: Any, num_classes: Any = -1) -> None:
    if input.dtype is torch.int64:
        in_range = input >= 0 if num_classes == -1 else (input >= 0) & (input < num_classes)
        _require(in_range, "Class values must be non-negative, and smaller than num_classes.")


_CHECKS: dict[str, Callable[..., None]] = {"one_hot": _one_hot}


def _require(holds: torch.Tensor, message: str) -> None:
    torch_private.assert_async(holds.all(), message)


def record(name: str, args: Any, kwargs: Any) -> None:
    """Record the check that belongs to a call of torch's, which has accepted these arguments' types."""
    if name in _CHECKS and all(type(t) is StandIn for t in leaves((args, kwargs), torch.Tensor)):
        _CHECKS[name](
            *args, **{"input" if key in ("self", "tensor") else key: v for key, v in kwargs.items()}
        )
