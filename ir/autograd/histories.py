"""Give an input the history that eager's write to it would have left, once a forward trace has written it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir.private import autograd_private, torch_private


def can_rewrite(count: int, *inputs: torch.Tensor) -> bool:
    """Whether a backward trace serves a call that writes to the first `count` of its plain inputs.

    A trace takes its inputs for unrelated, so it would not see a write through one change another's history.
    """
    written, others = inputs[:count], inputs[count:]
    memories = set(map(torch_private.storage_identity, written))
    return (
        all(map(_takes_history, written))
        and memories.isdisjoint(map(torch_private.storage_identity, others))
        and (len(memories) == count or all(itertools.starmap(_are_apart, itertools.combinations(written, 2))))
    )


def _takes_history(tensor: torch.Tensor) -> bool:
    """Eager refuses a write to a leaf and to some views. Its gradient goes past the hooks of other views."""
    if (base := torch_private.view_base(tensor)) is None:
        return not (tensor.is_leaf and tensor.requires_grad)
    is_refused = (base.is_leaf and base.requires_grad) or not autograd_private.is_writable_view(tensor)
    return not is_refused and not torch_private.has_gradient_hooks(tensor)


def _are_apart(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors surely have no element in common, as two ranges of a matrix's columns do."""
    if torch_private.storage_identity(a) != torch_private.storage_identity(b):
        return True

    def reach(tensor: torch.Tensor, period: int) -> int:
        """How far its elements lie from its first, if whole periods do not count."""
        return sum((size - 1) * (stride % period) for size, stride in zip(tensor.shape, tensor.stride()))

    whole = a.untyped_storage().nbytes() // a.itemsize
    return a.itemsize == b.itemsize and any(
        reach(a, period) < (b.storage_offset() - a.storage_offset()) % period < period - reach(b, period)
        for period in filter(None, (whole, *a.stride()))
    )


def with_history(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, with a gradient that goes where that of `tensor` goes now, whatever is written later."""
    return _Earlier.apply(tensor, [values]) if tensor.requires_grad else values


def rewrite(tensor: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
    """From now on the gradient of `tensor` goes to `carrier`. Its base and their other views follow."""
    autograd_private.set_version(tensor, max(torch_private.version(tensor) - 1, 0))  # this is no second write
    return _Written.apply(tensor, carrier)


class _Earlier(Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


class _Written(Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        ctx.is_view = torch_private.view_base(tensor) is not None
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        # For a view, autograd would take None to mean that the rest of the base has no gradient either.
        needs_zeros = ctx.is_view and ctx.needs_input_grad[0] and gradient is not None
        return torch.zeros_like(gradient) if needs_zeros else None, gradient
