"""Where no backward trace serves, run the interpreted trace again, and differentiate that.

That is for a second derivative, which `derivatives.py` fuses, and for a class of gradient or a state of
autocast that was not traced.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Function

from sferic.ir.autograd import engine
from sferic.ir.autograd.histories import with_history
from sferic.ir.autograd.segments import Bridge, Segment
from sferic.ir.autograd.stretches import gradients_between
from sferic.ir.errors import UnsupportedError
from sferic.ir.private import autograd_private, torch_private
from sferic.ir.proxies import Proxy
from sferic.ir.runtime import operator_log
from sferic.ir.runtime.snapshots import Snapshot
from sferic.runtime.derivatives import Route, can_fuse, drawing_again
from sferic.runtime.history import History

if TYPE_CHECKING:
    from sferic.runtime.training import Training

OVERWRITTEN = (
    "an input of a jitted function that is needed for gradient computation "
    "has been modified by an inplace operation"
)


@functools.cache
def anchor() -> torch.Tensor:
    """Gives a function a node of autograd's even if none of its own arguments needs a gradient."""
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu", requires_grad=True)


@dataclasses.dataclass
class _Pass:
    """What the segments share during one backward pass."""

    arguments: list[Any]  # of the replay, as they were before the call
    places: dict[Proxy, int]  # of those and of its results, among its values
    values: list[Any] | None = None  # once it has run unfused
    owed: dict[Proxy, Any] = dataclasses.field(default_factory=dict)  # gradients that are yet to be given
    covered: set[int] = dataclasses.field(default_factory=set)  # the ids of segments that it stands in for
    postponed: dict[Proxy, Any] = dataclasses.field(default_factory=dict)  # gradients of results


class SecondRun:
    """For one call."""

    def __init__(self, training: Training, inputs: Sequence[Any], snapshot: Snapshot | None) -> None:
        self._training, self.inputs, self._snapshot = training, list(inputs), snapshot
        self._versions_before = {i: _version(inputs[i]) for i in training.saved_in_parts}
        self._histories: dict[int, History] = {}
        self.earlier: dict[int, torch.Tensor] = {}  # rewritten inputs, with the gradients' way from before
        self.versions: list[int] = []
        self._log: operator_log.Log = {}
        self._logged: Any = None
        self._passes: dict[int, _Pass] = {}

    def after_forward(self, log: operator_log.Log) -> None:
        self.versions = versions_of(self.inputs)
        for i, version in self._versions_before.items():
            assert self._snapshot is not None
            self._histories[i] = History(self.inputs[i], self._snapshot, version)
        if log and self._training.plan.replay is not None:
            self._log, tensors = operator_log.take_tensors(log)
            self._logged = _Saving.apply(anchor(), tensors)

    def release(self) -> None:
        self.inputs, self._histories, self._snapshot, self._logged = [], {}, None, None
        self.earlier = {}

    @property
    def is_possible(self) -> bool:
        plan = self._training.plan
        return plan.replay is not None and all(
            plan.number[p] < len(self.inputs) for p in self._training.sources
        )

    def has_covered(self, segment: Segment) -> bool:
        current = self._passes.get(torch_private.backward_pass_id())
        return current is not None and id(segment) in current.covered

    def with_owed(self, inputs: list[Proxy], gradients: Sequence[Any]) -> Sequence[Any]:
        """A segment has edges only to its inputs, so the first that can gives what the second run found."""
        current = self._passes.get(torch_private.backward_pass_id()) if self._passes else None
        if current is None:
            return gradients
        return [_sum(gradient, current.owed.pop(proxy, None)) for proxy, gradient in zip(inputs, gradients)]

    def differentiate(self, seeds: dict[Proxy, Any], segments: list[Segment]) -> None:
        """From results of the first segment through the others, as far as inputs and other results."""
        current = self._current_pass()
        current.covered.update(map(id, segments[1:]))
        ends = dict.fromkeys(p for s in segments for p in s.inputs if not isinstance(p, Bridge))
        self._owe(current, seeds, list(ends))

    def postpone(self, seeds: dict[Proxy, Any]) -> None:
        """Leave the gradients of these results to `finish`."""
        current = self._current_pass()
        current.covered.update(map(id, self._training.plan.segments))
        current.postponed |= seeds

    def finish(self) -> Sequence[Any]:
        """The gradients of the call's inputs, from all postponed results at once."""
        sources = self._training.sources
        if (current := self._passes.get(torch_private.backward_pass_id())) is not None:
            self._owe(current, current.postponed, sources)
        return self.with_owed(sources, [None] * len(sources))

    def _owe(self, current: _Pass, seeds: dict[Proxy, Any], ends: list[Proxy]) -> None:
        """A second derivative is fused, unless the log must stand in for operators that may not run again."""
        replay, place, gradients = self._training.replay, current.places, list(seeds.values())
        operands = [*current.arguments, *gradients]
        if is_fused := torch.is_grad_enabled() and not self._log and can_fuse(operands):
            ends = [p for p in ends if p in self._training.results or self._is_wanted(p)]
        if not ends:
            return
        route = Route(tuple(map(place.__getitem__, seeds)), tuple(map(place.__getitem__, ends)))
        if is_fused:
            found = replay.derivative(route)(operands, self._snapshot)
        else:
            values = current.values = current.values or self._run(current.arguments)
            found = gradients_between(
                [values[i] for i in route.roots], gradients, [values[i] for i in route.ends]
            )
        for proxy, gradient in zip(ends, found):
            current.owed[proxy] = _sum(current.owed.get(proxy), gradient)

    def _is_wanted(self, proxy: Proxy) -> bool:
        """A gradient penalty asks for the gradient of one input, and would pay for those of all weights."""
        number = self._training.plan.number[proxy]
        tensor = self.earlier.get(number, self.inputs[number])
        return tensor.requires_grad and autograd_private.will_be_reached(engine.edge_of(tensor).node)

    def _current_pass(self) -> _Pass:
        key = torch_private.backward_pass_id()
        if key not in self._passes:
            self._passes[key] = self._begin_pass()
            torch_private.after_backward_pass(functools.partial(self._passes.pop, key))
        return self._passes[key]

    def _begin_pass(self) -> _Pass:
        plan, inputs = self._training.plan, self.inputs
        if plan.replay is None or not self.is_possible:
            raise UnsupportedError(
                "this jitted function supports neither create_graph=True, nor gradients of another class, "
                "nor a backward pass under an autocast that its call was not under. Those run it again, "
                "which cannot be done if it calls backward(), has a custom forward with effects, "
                "writes to a subclass that it was given, reshapes a subclass in place, or differentiates an "
                "operator that reads sizes or numbers from a subclass's data; call it without sferic.jit. "
                "If it updates buffers in a checkpoint, has hooks that change saved tensors, changes the "
                "data or requires_grad of a tensor that it has used, or has a custom function under vmap or "
                "a subclass under torch.cond, it is enough to leave out strict=True"
            )
        if any(_version(t) != self.versions[i] for i, t in enumerate(inputs) if i not in plan.written):
            raise RuntimeError(OVERWRITTEN)
        numbers = [plan.number[proxy] for proxy in plan.replay.args]
        with torch.enable_grad():
            arguments = [
                with_history(self.earlier.get(i, inputs[i]), self._as_it_was(i))
                if i in plan.written
                else inputs[i]
                for i in numbers
            ]
        return _Pass(arguments, {p: i for i, p in enumerate((*plan.replay.args, *self._training.results))})

    def _run(self, arguments: list[Any]) -> list[Any]:
        log = operator_log.with_tensors(self._log, self._logged.grad_fn.saved_tensors) if self._log else {}
        with drawing_again(self._snapshot):
            return operator_log.run_eagerly(log, self._training.replay.values, arguments)

    def _as_it_was(self, number: int) -> torch.Tensor:
        """A copy of a written input. If nothing was saved of it, nothing depends on what it holds."""
        tensor = self.inputs[number]
        if number not in self._histories:
            saved = self._snapshot.contents if self._snapshot else ()
            return next((old.values for old in saved if old.target is tensor), tensor).detach().clone()
        if (before := self._histories[number].before()) is None:
            raise RuntimeError(OVERWRITTEN)
        return before


class _Saving(Function):
    """Holds tensors as autograd does, so that the caller's hooks and checkpoints can drop them."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


def versions_of(values: Sequence[Any]) -> list[int]:
    try:
        return torch_private.versions(values)
    except AttributeError:  # there is a number among them
        return list(map(_version, values))


def _version(value: Any) -> int:
    return torch_private.version(value) if isinstance(value, torch.Tensor) else 0
