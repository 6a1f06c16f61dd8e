"""Lookasides for custom functions, hooks, and a backward pass inside the call."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd import engine, reentrant
from sferic.ir.autograd.functions import apply_function
from sferic.ir.autograd.histories import can_rewrite
from sferic.ir.autograd.inner_passes import note_pass
from sferic.ir.autograd.stretches import gradients_between
from sferic.ir.errors import Abort
from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.ir.tree import leaves
from sferic.tracing.ambient import Tracker
from sferic.tracing.journal import GRADIENT
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(torch_private.FunctionMeta.__init__)
def _define_function(m: Tracer, cls: type, *parts: Any) -> None:
    """This numbers the class from a global counter. Any number will do, as long as it is unique."""
    if m.provenance.find(cls) is not None:
        raise Abort(Reason.CLASS_INITIALIZED_AGAIN, cls.__name__)
    torch_private.FunctionMeta.__init__(cls, *parts)
    m.class_created(torch_private.context_class(cls))


lookaside(torch_private.unbound_apply)(
    lambda m, cls, /, *args, **kwargs: apply_function(m.recorder, cls, args, kwargs)
)


lookaside(can_rewrite)(lambda m, *args: m.provenance.poll(can_rewrite, args, {}))


class _Handle:
    """What `register_hook` gives while tracing. The real handle exists only once the trace has run."""

    def remove(self) -> None:
        raise Abort(Reason.HOOK_REMOVED)


class Hooks(Tracker):
    """The tensors on which the epilogue registers hooks."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.tensors: list[tuple[torch.Tensor, engine.Edge]] = []  # each with its place in the graph then

    def add(self, tensor: torch.Tensor) -> None:
        self.tensors.append((tensor, engine.edge_of(tensor)))

    def finish(self) -> None:
        if any(engine.edge_of(tensor) != edge for tensor, edge in self.tensors):
            raise Abort(Reason.HOOKED_TENSOR_CHANGED)


@lookaside(torch.Tensor.register_hook, torch.Tensor.retain_grad, with_original=True)
def _on_real_tensor(method: Any, m: Tracer, tensor: torch.Tensor, *args: Any) -> Any:
    """The tensor becomes a result, and the epilogue does this to it. So a hook runs as it does in eager."""
    if not tensor.requires_grad:
        raise RuntimeError(f"cannot call {method.__name__} on a tensor that doesn't require gradient")
    hooks = m.ambient.tracker(Hooks)
    hooks.add(m.recorder.tensors.stand_in(tensor))
    m.journal.record(method, tensor, *args)
    return m.journal.give_result(_Handle()) if args else None


class Backpropagation(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.spent_nodes: set[Any] = set()  # a backward pass inside the call has freed what they saved


def _as_list(m: Tracer, values: Any) -> list[Any]:
    return [values] if isinstance(values, torch.Tensor) or values is None else m.invoke(list, values)


def _leading_to(edges: list[engine.Edge], nodes: list[Any]) -> list[Any]:
    reaching = {edge.node for edge in edges}

    def leads_there(node: Any) -> bool:
        return any(edge.node in reaching for edge in engine.next_edges(node))

    for node in reversed(nodes):
        if leads_there(node):
            reaching.add(node)
    return list(filter(leads_there, nodes))


def _backpropagate(
    m: Tracer,
    outputs: Any,
    seeds: Any,
    wanted: Any,
    retain_graph: Any,
    create_graph: bool,
    stops: bool = False,
    is_noted: bool = False,
) -> Any:
    """The gradients that reach the `wanted` edges or, with None, the ends of the graph.

    If it `stops`, none goes on from a wanted edge, and the pass is Sferic's own, which no checkpoint refuses.
    Unless the caller sees to it that the pass `is_noted` for a second run, there can be none.
    """
    if m.ambient.tracker(Hooks).tensors:
        raise Abort(Reason.INNER_BACKWARD_NEW_HOOK)
    outputs = m.recorder.tensors.stand_ins(_as_list(m, outputs))
    seeds = [None] * len(outputs) if seeds is None else m.recorder.tensors.stand_ins(_as_list(m, seeds))
    m.recorder.keeps_autograd &= is_noted and not isinstance(m.recorder, GraphRecorder)
    walk = functools.partial(_walk, m, retain_graph, create_graph, stops)
    return m.recorder.backward_pass(walk, outputs, seeds, wanted)


def _walk(
    m: Tracer, retain_graph: Any, create_graph: bool, stops: bool, outputs: Any, seeds: Any, wanted: Any
) -> Any:
    tensors, gradients = m.recorder.tensors, {}  # type: ignore[var-annotated]
    for output, seed in zip(outputs, seeds, strict=True):
        if (
            not output.requires_grad
            or (seed is None and output.numel() != 1)
            or (seed is not None and seed.shape != output.shape)
        ):
            raise RuntimeError("the result cannot be differentiated")  # the eager run that follows says why
        engine.accumulate(
            gradients,
            engine.edge_of(output),
            tensors.stand_in(torch.ones_like(output) if seed is None else seed),
        )
    ends = set(map(tensors.first_node, tensors.tracked_inputs()))
    nodes = engine.nodes_behind(gradients, lambda node: node in ends or engine.is_accumulator(node))
    needed = nodes if wanted is None else _leading_to(wanted, nodes)
    spent_nodes = m.ambient.tracker(Backpropagation).spent_nodes
    if not spent_nodes.isdisjoint(needed):
        raise Abort(Reason.INNER_BACKWARD_FREED)
    if wanted is not None and not stops and any(map(reentrant.ends_checkpoint, needed)):
        raise RuntimeError(reentrant.REFUSAL)
    captured: dict[engine.Edge, Any] = {}
    with engine.backward_mode(create_graph, keep_autocast=True), tensors.unsealed():
        for node in needed:
            for edge in (edge for edge in wanted or () if edge.node is node and edge in gradients):
                captured[edge] = gradients.pop(edge) if stops else gradients[edge]
            engine.propagate([node], gradients, m.recorder)
    if not (create_graph if retain_graph is None else retain_graph):
        spent_nodes.update(needed)
    return gradients | captured


@lookaside(torch.autograd.grad)
def _grad(
    m: Tracer,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: Any = None,
    **others: Any,
) -> Any:
    if any(others.values()):
        raise Abort(Reason.GRAD_OPTIONS, ", ".join(others))
    outputs, inputs = m.recorder.tensors.stand_ins((_as_list(m, outputs), _as_list(m, inputs)))
    if not all(tensor.requires_grad for tensor in inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    edges = [engine.edge_of(tensor) for tensor in inputs]
    if _may_lie_before_the_call(m, outputs, edges):
        raise Abort(Reason.GRAD_BEYOND_CALL)
    if _has_earlier_history(m):
        m.ambient.tracker(SecondRuns).risked_by_call("`autograd.grad` and an input that is no leaf")
    effects = m.side_effect_count()
    with m.recorder.collecting() as lines:
        gradients = _backpropagate(m, outputs, grad_outputs, edges, retain_graph, create_graph, is_noted=True)
    found = tuple(gradients.get(edge) for edge in edges)
    m.recorder.keeps_autograd &= not m.recorder.functorch.sees(found)  # a second run would lack the transform
    if m.recorder.keeps_autograd:
        seeds = grad_outputs if grad_outputs is None else _as_list(m, grad_outputs)
        arguments = outputs, seeds, inputs, bool(create_graph)
        m.recorder.keeps_autograd = m.side_effect_count() == effects and note_pass(
            m.recorder, lines, arguments, found
        )
    _require_no_hooks(m)
    if not allow_unused and any(edge not in gradients for edge in edges):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph")
    return m.recorder.tensors.visible(found)


def _has_earlier_history(m: Tracer) -> bool:
    inputs = m.recorder.tensors.visible(m.recorder.tensors.tracked_inputs())
    with m.recorder.paused():
        return not all(tensor.is_leaf for tensor in inputs)


def _may_lie_before_the_call(m: Tracer, outputs: Any, wanted: list[engine.Edge]) -> bool:
    """Whether the history of one input that the outputs depend on could lead to another that is wanted."""
    tensors = m.recorder.tensors
    histories = set(map(tensors.first_node, tensors.tracked_inputs())) - {None}
    roots = [engine.edge_of(t) for t in outputs if t.requires_grad]
    reached = histories.intersection(engine.eager_order(roots, histories.__contains__))
    nodes = {edge.node for edge in wanted}
    given = {
        n for n in nodes if n in histories or (engine.is_accumulator(n) and tensors.is_input(n.variable))
    }
    return any(given - {node} for node in reached)


@lookaside(gradients_between)
def _gradients_between(m: Tracer, roots: Any, seeds: Any, ends: Any) -> Any:
    m.ambient.tracker(SecondRuns).is_derivative = True
    edges = list(map(engine.edge_of, m.recorder.tensors.stand_ins(ends)))
    gradients = _backpropagate(m, roots, seeds, edges, True, torch.is_grad_enabled(), stops=True)
    return m.recorder.tensors.visible(list(map(gradients.get, edges)))


def _require_no_hooks(m: Tracer) -> None:
    for tensor in m.recorder.tensors.visible(m.recorder.tensors.tracked_inputs()):
        with m.recorder.paused():
            m.depend_on(tensor, "is_leaf")
            if m.provenance.poll(torch_private.has_gradient_hooks, (tensor,), {}):
                raise Abort(Reason.INNER_BACKWARD_INPUT_HOOK)


@lookaside(torch.autograd.backward)
def _backward(
    m: Tracer,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    **others: Any,
) -> None:
    if create_graph or any(value is not None for value in others.values()):
        raise Abort(Reason.BACKWARD_OPTIONS)
    gradients = _backpropagate(m, tensors, grad_tensors, None, retain_graph, False)
    if not all(engine.is_accumulator(edge.node) for edge in gradients):
        raise Abort(Reason.BACKWARD_BEYOND_CALL)
    _require_no_hooks(m)
    taken = {m.recorder.proxy(seed).storage for seed in leaves(grad_tensors, StandIn)}
    with engine.backward_mode(create_graph=False):
        for edge, gradient in gradients.items():
            if not edge.node.variable.requires_grad:  # any more
                continue
            leaf = m.recorder.tensors.visible(edge.node.variable)
            if (earlier := m.read_field(leaf, "grad", GRADIENT)) is not None:
                earlier.add_(gradient)
                continue
            storage = getattr(m.recorder.proxy(gradient), "storage", None)
            if storage is None or storage in taken or storage.is_input or gradient.stride() != leaf.stride():
                gradient = gradient.clone() if storage is None else torch.empty_like(leaf).copy_(gradient)
            taken.add(storage)
            m.write_field(leaf, GRADIENT, gradient.detach())  # which is no view


@lookaside(torch.Tensor.backward)
def _tensor_backward(m: Tracer, tensor: Any, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    _backward(m, tensor, gradient, *args, **kwargs)
