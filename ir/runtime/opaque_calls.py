"""Run a call that only torch can see into, and later its backward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from sferic.ir.layout import dense_strides
from sferic.ir.mode import under_autocast
from sferic.ir.private import shapes_private, torch_private
from sferic.ir.sizes import ints
from sferic.ir.tree import leaves, map_leaves

Order = tuple[int, ...]  # dimensions, from the fastest in memory to the slowest


@dataclasses.dataclass(frozen=True, eq=False)
class OpaqueCall:
    """`orders` has one for each dense result, and None for any other."""

    fn: Callable[..., Any]
    autocast: Any
    orders: Sequence[Order | None] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result, orders = under_autocast(self.fn, self.autocast)(*args, **kwargs), iter(self.orders)
        return map_leaves(lambda tensor: _dense(tensor, next(orders, None)), result, torch.Tensor)


def _dense(tensor: torch.Tensor, order: Order | None) -> torch.Tensor:
    """Kernels rely on its strides, which the trace has seen for one set of values."""
    if order is None:
        return tensor
    strides = ints(dense_strides(tensor.shape, order))
    fits = all(size == 1 or a == b for size, a, b in zip(tensor.shape, strides, tensor.stride()))
    if fits and not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def with_leaves(arguments: Any, tracked: Sequence[bool]) -> tuple[Any, list[torch.Tensor]]:
    """The arguments with a new leaf for each tensor that is `tracked`, and those leaves."""
    flags = iter(tracked)
    arguments = map_leaves(lambda t: t.detach().requires_grad_(next(flags)), arguments, torch.Tensor)
    return arguments, [tensor for tensor in leaves(arguments, torch.Tensor) if tensor.requires_grad]


@dataclasses.dataclass(frozen=True, eq=False)
class TapedCall:
    """Gives the call's result, and a **tape**: an empty tensor that holds torch's graph for the call."""

    call: OpaqueCall
    tracked: Sequence[bool]  # for each tensor among the arguments

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with shapes_private.own_autograd():
            (args, kwargs), inputs = with_leaves((args, kwargs), self.tracked)
            result = self.call(*args, **kwargs)
        tape = torch.empty(0, dtype=torch.uint8, device="cpu")
        roots = [get_gradient_edge(t) for t in leaves(result, torch.Tensor) if t.requires_grad]
        vars(tape)["graph"] = roots, inputs
        return map_leaves(lambda t: t.detach() if t.requires_grad else t, result, torch.Tensor), tape


def gradients_from_tape(
    tape: torch.Tensor, gradients: Sequence[torch.Tensor], orders: Sequence[Order], may_free: bool
) -> list[torch.Tensor]:
    if "graph" not in vars(tape):
        raise RuntimeError("Trying to backward through the graph a second time")
    keeps = not may_free or torch_private.keeps_graph()
    roots, inputs = vars(tape)["graph"] if keeps else vars(tape).pop("graph")
    found = [
        g.to_dense() for g in torch.autograd.grad(roots, inputs, gradients, keeps, materialize_grads=True)
    ]
    taken = set(map(torch_private.storage_identity, gradients))
    return [_own(gradient, order, taken) for gradient, order in zip(found, orders)]


def _own(gradient: torch.Tensor, order: Order, taken: set[int]) -> torch.Tensor:
    """A formula may hand on a gradient that it was given, or give one twice. The trace takes all for new."""
    memory = torch_private.storage_identity(gradient)
    gradient = gradient.clone() if memory in taken else gradient
    taken.add(memory)
    return _dense(gradient, order)
