"""A short way into autograd and back, for a call whose backward pass is one trace with nothing special in it.

It builds none of what `training.py` keeps for each call, until a backward pass turns out to need that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Function

from sferic.ir.private import torch_private, training_private
from sferic.ir.proxies import SubclassTensorProxy
from sferic.ir.runtime.snapshots import Snapshot
from sferic.runtime.second_run import versions_of

if TYPE_CHECKING:
    from sferic.runtime.training import Training


@dataclasses.dataclass(slots=True)
class PlainCall:
    training: Training
    inputs: Sequence[Any]
    snapshot: Snapshot | None


def as_result(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd forbids writing to a view that a Function returns, and eager would allow it."""
    return tensor if torch_private.view_base(tensor) is None else tensor.detach()


def is_plain(training: Training) -> bool:
    plan = training.plan
    if len(plan.segments) != 1 or plan.leaves or plan.rewritten or training.saved_in_parts:
        return False
    if any(isinstance(proxy, SubclassTensorProxy) for proxy in plan.number):
        return False
    (segment,), (node,) = plan.segments, training.nodes
    is_special = segment.error or segment.untraced or segment.is_opaque or segment.is_reentrant
    return bool(segment.inputs) and not (is_special or node.written or node.later_stages)


class PlainCalls:
    def __init__(self, training: Training) -> None:
        self.training = training
        (self.node,) = training.nodes
        (self.backward,) = self.node.alternatives

    def attach(self, inputs: Sequence[Any], results: Sequence[Any], snapshot: Snapshot | None) -> Any:
        """In grad mode."""
        training, node, values = self.training, self.node, [*inputs, *results]
        get = values.__getitem__
        state = self, inputs, versions_of(inputs), snapshot, [*map(get, training.variables)]
        outputs = _apply(state, values, *map(get, node.first_stage.numbers))
        for i, output in zip(node.outputs, outputs):
            values[i] = output
        return training.finish(*map(get, training.finish_args))


class SfericCall(Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], values: list[Any], *edges: Any) -> Any:
        ctx.state, ctx.call, node = state, None, state[0].node
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*node.kept(values))
        return tuple([as_result(values[i]) for i in node.outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        plain, _, _, _, numbers = ctx.state
        backward = plain.backward
        is_unusual = torch.is_grad_enabled() or torch_private.is_any_autocast_enabled()
        if is_unusual or torch_private.is_transformed():
            return _the_long_way(ctx, gradients)
        if (tangents := backward.familiar_gradients.convert(gradients, numbers)) is None:
            return _the_long_way(ctx, gradients)
        with torch_private.no_subclass_function():
            arguments = [
                *backward.restored(ctx.saved_tensors, numbers, plain.training.layout),
                *tangents,
                *numbers,
            ]
            if not torch_private.keeps_graph():
                ctx.maybe_clear_saved_tensors()
                ctx.state, ctx.call = (plain, (), [], None, numbers), None
            found = backward.consume(arguments)
        training_private.give_turns(ctx, plain.node.first_stage.turns)
        return (None, None, *found)


_apply = training_private.quick_apply(SfericCall)
training_private.call_backward_directly(SfericCall)


def _the_long_way(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    plain, inputs, versions, snapshot, numbers = ctx.state
    if ctx.call is None:
        call = plain.training.full_call(inputs, snapshot)
        call.numbers, call.second_run.versions = numbers, versions
        ctx.node, ctx.call, ctx.relay, ctx.written = plain.node, call, None, ()
        ctx.state = plain, (), [], None, numbers
    return (None, None, *plain.node.gradients(ctx, gradients))
