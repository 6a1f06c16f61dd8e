"""Hand over a segment's gradients in stages, so that DDP can send some while others are being computed.

The segment's own node of autograd runs the first stage. Each later one is a further node, which has edges to
the inputs whose gradients it gives, and one without data to the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

from sferic.ir.autograd.segments import Segment
from sferic.ir.private import torch_private, training_private
from sferic.ir.proxies import Proxy
from sferic.runtime import observing
from sferic.runtime.compiled_backward import CompiledBackward
from sferic.runtime.second_run import OVERWRITTEN, SecondRun


def is_worth_staging() -> bool:
    """Each stage costs a node of autograd's, which only a transfer repays. An observer times whole traces."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_group and type(observing.observer) is observing.Observer


class Stage(NamedTuple):
    """Some of a segment's inputs."""

    inputs: list[Proxy]
    numbers: list[int]
    turns: list[int]

    @classmethod
    def of(cls, segment: Segment, positions: list[int], number: dict[Proxy, int]) -> Stage:
        inputs = [segment.inputs[i] for i in positions]
        return cls(inputs, [number[proxy] for proxy in inputs], [segment.turns[i] for i in positions])

    def hand_over(self, ctx: Any, gradients: Sequence[Any] | None, second_run: SecondRun) -> Sequence[Any]:
        training_private.give_turns(ctx, self.turns)
        return second_run.with_owed(self.inputs, gradients or [None] * len(self.inputs))


class Relay:
    """What passes from stage to stage of one segment in one call."""

    def __init__(self, second_run: SecondRun) -> None:
        self.second_run = second_run
        self._remainders: dict[int, _Remainder] = {}  # by backward pass

    def chain(self, later: list[Stage], values: list[Any], end: Any, device: torch.device) -> torch.Tensor:
        """Make the nodes of the later stages, and give the tensor that leads to them."""
        for stage in reversed(later):
            end = _apply_later_stage(self, stage, device, *[values[i] for i in stage.numbers], end)
        return end

    def start(self, backward: CompiledBackward, arguments: list[Any]) -> Sequence[Any]:
        key = torch_private.backward_pass_id()
        self._remainders[key] = remainder = _Remainder(backward, arguments)
        torch_private.after_backward_pass(lambda: self._remainders.pop(key).finish())
        return remainder.run_stage()

    def proceed(self) -> Sequence[Any] | None:
        """None if the trace is not running in this backward pass."""
        remainder = self._remainders.get(torch_private.backward_pass_id())
        return None if remainder is None else remainder.run_stage()


class _Remainder:
    """The stages that have yet to run, and the arguments of the first of them."""

    def __init__(self, backward: CompiledBackward, arguments: list[Any]) -> None:
        self._stages, self._has_effects = backward.stages[::-1], backward.has_effects
        self._arguments = arguments
        self._versions: list[int] | None = None

    def run_stage(self) -> Sequence[Any]:
        stage = self._stages.pop()
        with torch_private.no_subclass_function(), torch_private.no_autocast():
            if self._versions not in (None, self._versions_of(stage.inputs)):  # hooks have run meanwhile
                raise RuntimeError(OVERWRITTEN)
            found = stage.consume(self._arguments)
            self._arguments = list(found[stage.gradient_count :])
            self._versions = self._versions_of(self._stages[-1].inputs) if self._stages else None
        return found[: stage.gradient_count]

    def _versions_of(self, positions: list[int]) -> list[int]:
        return torch_private.versions([self._arguments[i] for i in positions])

    def finish(self) -> None:
        """Autograd leaves out the stages whose gradients nobody has asked for."""
        with torch.no_grad():
            while self._stages and self._has_effects:
                self.run_stage()


class LaterStage(Function):
    @staticmethod
    def forward(ctx: Any, relay: Relay, stage: Stage, device: torch.device, *edges: Any) -> torch.Tensor:
        ctx.relay, ctx.stage = relay, stage
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)  # autograd goes by it in choosing a thread and a stream

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        relay: Relay = ctx.relay
        return (None, None, None, *ctx.stage.hand_over(ctx, relay.proceed(), relay.second_run), None)


_apply_later_stage = training_private.quick_apply(LaterStage)
