"""The node at the end of a checkpoint with `use_reentrant=True`."""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.autograd import engine

REFUSAL = (
    "a checkpoint with use_reentrant=True is incompatible with torch.autograd.grad, and with "
    "backward(inputs=...); use use_reentrant=False"
)


class ReentrantResults(torch.autograd.Function):
    """In eager such a checkpoint is one custom function of its arguments.

    So each of its results needs a gradient, and gets zeros if only another one is used.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor | None, *results: torch.Tensor) -> Any:
        """`anchor` is an argument that needs a gradient, if none of the results does."""
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return (None, *gradients)


def ends_checkpoint(node: engine.Node) -> bool:
    custom = engine.custom_backward(node)
    return custom is not None and custom.key is ReentrantResults
