"""Run a torch function that a trace has left whole, and find its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.mode import under_autocast
from sferic.ir.private import shapes_private, torch_private
from sferic.ir.tree import leaves, map_leaves


def call_whole(fn: Any, autocast: Any, /, *args: Any, **kwargs: Any) -> Any:
    return under_autocast(fn, autocast)(*args, **kwargs)


def gradients_of_whole(
    fn: Any, autocast: Any, args: Any, kwargs: Any, wanted: Sequence[int | None], seeds: Sequence[Any]
) -> list[torch.Tensor]:
    """Each in contiguous memory of its own. A seed is None for an unused result.

    For each tensor among the arguments, `wanted` has the position of its gradient, or None.
    """
    inputs: dict[int, torch.Tensor] = {}
    positions = iter(wanted)

    def detached(tensor: torch.Tensor) -> torch.Tensor:
        position = next(positions)
        return (
            tensor.detach()
            if position is None
            else inputs.setdefault(position, tensor.detach().requires_grad_())
        )

    with shapes_private.own_autograd(), torch_private.no_autocast():
        args, kwargs = map_leaves(detached, (args, kwargs), torch.Tensor)
        results = leaves(call_whole(fn, autocast, *args, **kwargs))
        used, given = zip(*(pair for pair in zip(results, seeds) if pair[1] is not None))
        gradients = torch.autograd.grad(
            used, [inputs[i] for i in sorted(inputs)], given, materialize_grads=True
        )
    return [gradient.detach().clone(memory_format=torch.contiguous_format) for gradient in gradients]
