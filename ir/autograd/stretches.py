"""A backward pass over a stretch of autograd's graph. The tracer has a lookaside that does the same."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd import Function


def gradients_between(roots: Sequence[Any], seeds: Sequence[Any], ends: Sequence[Any]) -> list[Any]:
    """What reaches each end without passing another, in the caller's grad mode. The graph is kept."""
    outputs = list(map(_root, roots, seeds))
    with ExitStack() as stack:
        for end in (end for end in ends if end.grad_fn is not None):
            stack.enter_context(end.grad_fn.register_prehook(functools.partial(_withhold, end.output_nr)))
        create_graph = torch.is_grad_enabled()
        return list(torch.autograd.grad(outputs, ends, seeds, True, create_graph, allow_unused=True))


class _GivingNone(Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


def _root(result: torch.Tensor, seed: Any) -> torch.Tensor:
    """To `autograd.grad`, None would mean one."""
    with torch.enable_grad():
        return _GivingNone.apply(result) if seed is None else result


def _withhold(slot: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:slot], None, *gradients[slot + 1 :])
