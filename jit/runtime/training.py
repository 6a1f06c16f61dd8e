"""Run a forward trace, and hang its results on torch's autograd graph so that backward traces run."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import Function

from sferic.ir.adapters.registry import adapter_of
from sferic.ir.autograd import histories, reentrant
from sferic.ir.autograd.segments import Bridge, Segment
from sferic.ir.autograd.stages import choose_stages
from sferic.ir.errors import UnsupportedError
from sferic.ir.layout import Layout
from sferic.ir.mode import current_autocast
from sferic.ir.private import torch_private, training_private
from sferic.ir.proxies import NumberProxy, Proxy, Storage, SubclassTensorProxy
from sferic.ir.runtime import operator_log
from sferic.ir.runtime.evaluation import evaluator
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.sizes import ints
from sferic.ir.trace import Trace
from sferic.runtime.compiled_backward import CompiledBackward
from sferic.runtime.derivatives import Derivative, Jit, Program
from sferic.runtime.graphs import GraphedProgram
from sferic.runtime.plain_calls import PlainCall, PlainCalls, as_result, is_plain
from sferic.runtime.second_run import SecondRun, anchor
from sferic.runtime.stages import Relay, Stage

_AS_IT_IS = nullcontext()


@dataclasses.dataclass
class TrainingPlan:
    """Values are numbered: inputs, the forward trace's results, bridges, and what rewritten inputs become."""

    number: dict[Proxy, int]
    segments: list[Segment]
    backward_traces: list[list[Trace]]  # for each segment, after each pass
    saved: list[list[int]]
    leaves: list[Proxy]
    finish: Trace  # from tracked tensors to what the interpreted trace returns
    replay: Trace | None  # the interpreted trace, returning the segments' outputs
    written: list[int]  # inputs that the forward trace writes
    remembered: set[Storage]  # those of them whose earlier contents a second run would need
    rewritten: dict[int, int]  # the inputs that get a new history, each by the number of what it becomes
    variables: list[NumberProxy]  # among the forward trace's results; each backward trace takes them last


class Training:
    def __init__(
        self,
        plan: TrainingPlan,
        generators: list[torch.Generator],
        saved_in_parts: list[int],
        jit: Jit | None,
        staged: Collection[Proxy],
    ) -> None:
        """`saved_in_parts` are the remembered inputs of which a call's snapshot has no whole copy.

        `staged` are the inputs whose gradients are worth handing over before the backward trace ends.
        """
        self.plan, self.generators, self.saved_in_parts = plan, generators, saved_in_parts
        self._jit = jit
        self.variables = [plan.number[variable] for variable in plan.variables]
        self._evaluators: dict[Any, Any] = {}
        self.finish = plan.finish.compile().function
        self.finish_args = [plan.number[proxy] for proxy in plan.finish.args]
        self.results = [p for segment in plan.segments for p in segment.outputs if not isinstance(p, Bridge)]
        produced = {p for segment in plan.segments for p in segment.outputs}
        self.sources = list(dict.fromkeys(p for s in plan.segments for p in s.inputs if p not in produced))
        self.tracked = {plan.number[proxy] for proxy in (*produced, *plan.leaves)}
        parts = zip(plan.segments, (traces[-1] for traces in plan.backward_traces), plan.saved)
        groups = itertools.groupby(parts, lambda part: part[0].outputs)
        self.nodes = [_Node(plan.number, list(group), self.tracked, staged) for _, group in groups][::-1]
        self._node_of = {p: node for node in self.nodes for p in node.segment.outputs}
        self._value_count = max(plan.number.values()) + 1
        fed = {p for segment in plan.segments for p in segment.inputs}
        self.is_joined = len({self._node_of[p] for p in self.results}) > 1 and any(
            segment.has_custom and not fed.isdisjoint(segment.outputs) for segment in plan.segments
        )
        self._serves = {(): True}  # by the state of autocast
        self._plain = PlainCalls(self) if is_plain(self) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluators": {}, "_serves": {(): True}}  # which calls add to

    def use_cuda_graphs(self) -> list[GraphedProgram]:
        backwards = (backward for node in self.nodes for backward in node.alternatives)
        return [backward.use_cuda_graph() for backward in backwards if backward.can_be_graphed]

    @functools.cached_property
    def replay(self) -> Program:
        trace = self.plan.replay
        assert trace is not None
        written = {i for i, proxy in enumerate(trace.args) if self.plan.number[proxy] in self.plan.written}
        subclasses = {i for i, proxy in enumerate(trace.args) if isinstance(proxy, SubclassTensorProxy)}
        return Program(trace.compile().function, self._jit, written, subclasses)

    def derivatives(self) -> list[tuple[int, Derivative]]:
        """What `create_graph=True` has asked for so far, each with its order."""
        return list(self.replay.all_derivatives()) if "replay" in vars(self) else []

    def layout(self, proxy: Any, numbers: list[Any]) -> Layout:
        """The layout that a tensor of the traces has in a call."""
        if proxy not in self._evaluators:
            self._evaluators[proxy] = evaluator(proxy.layout, self.plan.variables)
        return self._evaluators[proxy](numbers)

    def serves(self, autocast: Any) -> bool:
        """It is all segments or none, because a second run cannot start from a bridge."""
        if autocast not in self._serves:
            self._serves[autocast] = all(node.choose(autocast) for node in self.nodes)
        return self._serves[autocast]

    def bridged_to(self, node: _Node) -> list[_Node]:
        """The node, and those that its gradients reach without passing a result."""
        found = {node: None}
        for other in self.nodes[::-1]:
            if other in found:
                found |= {self._node_of[p]: None for p in other.segment.inputs if isinstance(p, Bridge)}
        return list(found)

    def begin(self, inputs: Sequence[Any], snapshot: Snapshot | None) -> _Call | PlainCall:
        """Before the forward trace runs."""
        return self.full_call(inputs, snapshot) if self._plain is None else PlainCall(self, inputs, snapshot)

    def full_call(self, inputs: Sequence[Any], snapshot: Snapshot | None) -> _Call:
        return _Call(self, SecondRun(self, inputs, snapshot), len(self.nodes) + self.is_joined)

    def attach(
        self, call: _Call | PlainCall, given: Sequence[Any], results: Sequence[Any], log: operator_log.Log
    ) -> Any:
        """`given` are the caller's own inputs, where the forward trace had the rewritten ones detached."""
        if isinstance(call, PlainCall):
            if self._plain is not None and not log and torch.is_grad_enabled():
                return self._plain.attach(call.inputs, results, call.snapshot)
            call = self.full_call(call.inputs, call.snapshot)
        rewritten = self.plan.rewritten
        values = [*call.second_run.inputs, *results]
        values += [None] * (self._value_count - len(values))
        if self.variables:
            call.numbers = [values[i] for i in self.variables]
        with (
            torch_private.no_subclass_function(),
            _AS_IT_IS if torch.is_grad_enabled() else torch.enable_grad(),
        ):
            call.second_run.after_forward(log)
            for after, i in rewritten.items():
                values[after] = values[i].detach()
                values[i] = call.second_run.earlier[i] = histories.with_history(given[i], values[i])
            for leaf in self.plan.leaves:
                values[self.plan.number[leaf]].requires_grad_()
            last = anchor()
            if self.is_joined:
                last = _Join.apply(call, last, *[values[self.plan.number[p]] for p in self.sources])
            for node in self.nodes:
                end, relay = last if self.is_joined or not node.segment.inputs else None, None
                if node.later_stages:
                    relay = Relay(call.second_run)
                    end = relay.chain(node.later_stages, values, end, node.segment.tangents[0].device)
                edges = map(values.__getitem__, node.first_stage.numbers)
                outputs = _apply_segment(node, call, relay, values, *edges, end)
                for i, output in zip(node.outputs, outputs):
                    values[i] = histories.rewrite(given[rewritten[i]], output) if i in rewritten else output
            for after, i in rewritten.items():
                values[i] = values[after]
            return self.finish(*map(values.__getitem__, self.finish_args))


@dataclasses.dataclass(eq=False, slots=True)
class _Call:
    training: Training
    second_run: SecondRun
    unfinished: int  # nodes that may still run
    numbers: list[Any] = dataclasses.field(default_factory=list)

    def node_has_run(self) -> None:
        if not torch_private.keeps_graph():
            self.unfinished -= 1
            if self.unfinished <= 0:
                self.second_run.release()

    def layout(self, proxy: Any) -> Layout:
        return self.training.layout(proxy, self.numbers)

    def bridge(self, proxy: Bridge, values: list[Any]) -> torch.Tensor:
        """A tensor without data, for which autograd accepts the gradients that `proxy` carries."""
        framed = proxy.framed
        if framed is None:
            return _without_data(self.layout(proxy))
        adapter, number = adapter_of(framed.cls), self.training.plan.number
        assert adapter.payload is not None
        frame = {name: values[number[p]] for name, p in proxy.frame().items()}
        empty = _without_data(self.layout(framed.inner[adapter.payload]))
        return adapter.construct(framed.attributes | frame | {adapter.payload: empty})


def _without_data(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(
        ints(layout.shape), (0,) * len(layout.shape), dtype=layout.dtype, device=layout.device
    )


class _Node:
    """A segment's place in the real graph. Its alternatives are for different states of autocast."""

    def __init__(
        self,
        number: dict[Proxy, int],
        parts: list[tuple[Segment, Trace, list[int]]],
        tracked: set[int],
        staged: Collection[Proxy],
    ) -> None:
        self.segment = segment = parts[0][0]
        stages = choose_stages(segment, staged)
        self.alternatives = [CompiledBackward(*part, stages) for part in parts]
        self.first_stage, *self.later_stages = (Stage.of(segment, positions, number) for positions in stages)
        self.outputs = [number[proxy] for proxy in segment.outputs]
        # What backward writes to is kept aside, because autograd would take the write for an accident.
        self.written = list({i for backward in self.alternatives for i in backward.written})
        needed = dict.fromkeys(i for backward in self.alternatives for i in backward.saved)
        self.saved = [i for i in needed if i not in self.written]
        self._kept = [(i, i in tracked) for i in self.saved + self.written]

    def kept(self, values: list[Any]) -> list[Any]:
        """Those of `saved`, then of `written`. A result that is kept as it is would hold its own graph."""
        return [values[i].detach() if is_tracked else values[i] for i, is_tracked in self._kept]

    def saved_for(self, backward: CompiledBackward, saved: Sequence[Any]) -> Sequence[Any]:
        """From what was `kept`."""
        if backward.saved == self.saved:
            return saved[: len(self.saved)]
        by_number = dict(zip(self.saved + self.written, saved))
        return [by_number[i] for i in backward.saved]

    def gradients(self, ctx: Any, incoming: Sequence[Any]) -> Sequence[Any]:
        call: _Call = ctx.call
        found = self.first_stage.hand_over(ctx, _differentiate(ctx, incoming), call.second_run)
        call.node_has_run()
        return found

    def choose(self, autocast: Any) -> CompiledBackward | None:
        return next((backward for backward in self.alternatives if backward.serves(autocast)), None)


class SfericFunction(Function):
    """One segment. Its forward has nothing to compute: it hands out results that exist already."""

    @staticmethod
    def forward(
        ctx: Any, node: _Node, call: _Call, relay: Relay | None, values: list[Any], *edges: Any
    ) -> Any:
        ctx.node, ctx.call, ctx.relay = node, call, relay
        ctx.set_materialize_grads(False)
        kept = node.kept(values)
        ctx.save_for_backward(*kept[: len(node.saved)])
        ctx.written = tuple(kept[len(node.saved) :])
        return tuple(
            as_result(call.bridge(proxy, values) if isinstance(proxy, Bridge) else values[i])
            for proxy, i in zip(node.segment.outputs, node.outputs)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None, None, None, None, *ctx.node.gradients(ctx, gradients), None)


_apply_segment = training_private.quick_apply(SfericFunction)


class _Join(Function):
    """Runs after all segments of a call in which several results may reach one custom backward.

    That need not be linear, as when it clips, so a second run must take those results together.
    Other calls go without, because this makes autograd visit the inputs of unused results too.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *edges: Any) -> torch.Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        found = ctx.call.second_run.finish()
        ctx.call.node_has_run()
        return (None, None, *found)


def _differentiate(ctx: Any, gradients: Sequence[Any]) -> Sequence[Any] | None:
    """The first stage's gradients: by the segment's trace, or else None, and a second run owes them."""
    node: _Node = ctx.node
    call: _Call = ctx.call
    segment = node.segment
    # Through a join autograd visits every segment, also those that eager would leave out.
    if segment.is_reentrant and not (call.training.is_joined or torch_private.accumulates_everywhere()):
        raise RuntimeError(reentrant.REFUSAL)
    is_empty = all(gradient is None for gradient in gradients)
    if is_empty and not _runs_without_gradients(node, call):
        return None
    if segment.error is not None:
        raise RuntimeError(segment.error)
    saved, autocast = ctx.saved_tensors + ctx.written, current_autocast()
    if not torch_private.keeps_graph():
        ctx.maybe_clear_saved_tensors()
    is_traced = not (segment.untraced or torch.is_grad_enabled() or torch_private.is_transformed())
    if is_traced and call.training.serves(autocast) and (segment.starts_with_custom or not is_empty):
        backward = node.choose(autocast) if autocast else node.alternatives[0]
        assert backward is not None
        with torch_private.no_subclass_function(), torch_private.no_autocast() if autocast else _AS_IT_IS:
            arguments = backward.arguments(
                node.saved_for(backward, saved), gradients, call.numbers, call.training.layout
            )
            if arguments is not None:
                del saved  # so that the trace can free each tensor at its last use
                return (
                    backward.run(arguments, autocast)
                    if ctx.relay is None
                    else ctx.relay.start(backward, arguments)
                )
    if any(isinstance(p, Bridge) and g is not None for p, g in zip(segment.outputs, gradients)):
        raise UnsupportedError(
            "a gradient inside a jitted function has another class than when it was traced"
        )
    seeds = {
        proxy: gradient
        for proxy, gradient in zip(segment.outputs, gradients)
        if not isinstance(proxy, Bridge) and (is_empty or gradient is not None)
    }
    if call.training.is_joined:
        call.second_run.postpone(seeds)
    else:
        call.second_run.differentiate(seeds, [other.segment for other in call.training.bridged_to(node)])
    return None


def _runs_without_gradients(node: _Node, call: _Call) -> bool:
    """Torch's formulas pass None on, but eager runs a user's backward whenever it reaches one."""
    if call.second_run.has_covered(node.segment):
        return False
    if node.segment.starts_with_custom and not torch.is_grad_enabled():
        return True
    if call.training.is_joined:  # a second run would repeat what the traces of other results do
        return False
    has_custom = any(other.segment.has_custom for other in call.training.bridged_to(node))
    starts_at_result = not any(isinstance(proxy, Bridge) for proxy in node.segment.outputs)
    return has_custom and starts_at_result and call.second_run.is_possible
