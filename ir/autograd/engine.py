"""Walk the autograd graph that torch built on the stand-ins, and call its nodes one by one.

Torch's own engine could do so, but it cannot stop in the middle of a graph, and it uses other threads.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from sferic.ir.autograd.assignments import without_selections
from sferic.ir.autograd.own_pass import in_own_pass
from sferic.ir.errors import Abort
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.node_sources import Formula
from sferic.ir.recording.recorder import Recorder

Node = Any


class Edge(NamedTuple):
    """Where a gradient goes: to one of the results of the operation that a node differentiates."""

    node: Node
    slot: int


# A node's own edges cannot be changed, so this leads them to the nodes of what a transform has put there.
_redirections: contextvars.ContextVar[dict[Edge, Edge] | None] = contextvars.ContextVar("edges", default=None)


@contextmanager
def redirecting(redirections: dict[Edge, Edge]) -> Iterator[None]:
    token = _redirections.set(redirections)
    try:
        yield
    finally:
        _redirections.reset(token)


def redirected(pair: tuple[Node, int]) -> Edge:
    edge, redirections = Edge(*pair), _redirections.get()
    while redirections and edge in redirections:
        edge = redirections[edge]
    return edge


@dataclasses.dataclass
class CustomBackward:
    """A backward that a user wrote. Its node keeps this as `sferic_backward`."""

    key: Any  # among the host's `opaque_backwards`
    traced: Callable[..., Any]  # takes the node, and then the gradients
    untraced: Callable[..., Any]
    wants_zeros: bool = True  # in place of absent gradients
    result_layouts: list[Any] = dataclasses.field(default_factory=list)  # shape, dtype and device, or None


def custom_backward(node: Node) -> CustomBackward | None:
    return getattr(node, "sferic_backward", None)


def edge_of(tensor: torch.Tensor) -> Edge:
    with torch_private.no_torch_function():
        if tensor.grad_fn is not None:
            return redirected((tensor.grad_fn, tensor.output_nr))
        with functorch_private.without_levels(), torch_private.no_torch_dispatch(), torch.enable_grad():
            probe = _Probe.apply(tensor)  # in some releases of torch, its node dies with it
            return Edge(probe.grad_fn.next_functions[0][0], 0)


class _Probe(torch.autograd.Function):
    """Finds a leaf's accumulator without calling any operator on the leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def next_edges(node: Node) -> list[Edge]:
    return [redirected(edge) for edge in node.next_functions if edge[0] is not None]


def is_accumulator(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def nodes_behind(roots: Iterable[Edge], is_end: Callable[[Node], bool]) -> list[Node]:
    """Each node comes before those that it passes gradients to, and otherwise the latest first."""
    return [node for node in eager_order(roots, is_end) if not is_end(node)]


@dataclasses.dataclass(order=True)
class _Ready:
    priority: float
    node: Node = dataclasses.field(compare=False)


def take_turn(node: Node, turn: float) -> None:
    """Have a node that a transform has made run when the one in whose place it stands would."""
    node.metadata["sferic_turn"] = turn


def run_before(node: Node, action: Callable[[], None]) -> None:
    """Have each traced backward pass that gives the node a gradient call `action` first."""
    node.metadata["sferic_before"] = action


def _turn(node: Node) -> float:
    number = torch_private.sequence_number(node)
    return node.metadata.get("sferic_turn", number) if _redirections.get() else number


def eager_order(roots: Iterable[Edge], is_end: Callable[[Node], bool]) -> list[Node]:
    """The nodes and the ends behind the roots, as torch's engine takes them from its heap."""
    targets: dict[Node, list[Node]] = {}
    waiting = [edge.node for edge in roots]
    while waiting:
        if (node := waiting.pop()) not in targets:
            targets[node] = [] if is_end(node) else [edge.node for edge in next_edges(node)]
            waiting += targets[node]
    # Sequence numbers alone are no order: a view keeps its number when a write gives its base a new node.
    senders = collections.Counter(target for nodes in targets.values() for target in nodes)
    ready = sorted(_Ready(-_turn(n), n) for n in targets if not senders[n])
    ordered = []
    while ready:
        ordered.append(heapq.heappop(ready).node)
        for target in targets[ordered[-1]]:
            senders[target] -= 1
            if not senders[target]:
                heapq.heappush(ready, _Ready(-_turn(target), target))
    return ordered


@contextmanager
def backward_mode(create_graph: bool, keep_autocast: bool = False) -> Iterator[None]:
    was_enabled = torch.is_grad_enabled()
    with torch_private.no_torch_function():
        torch_private.set_grad_enabled(create_graph)
    try:
        with nullcontext() if keep_autocast else torch_private.no_autocast():
            yield
    finally:
        with torch_private.no_torch_function():
            torch_private.set_grad_enabled(was_enabled)


def accumulate(gradients: dict[Edge, Any], edge: Edge, gradient: Any) -> None:
    """Add a gradient, in the shape and dtype that the edge expects."""
    shape, dtype, device = torch_private.gradient_slot(*edge)
    with torch_private.no_torch_function():  # the recorder's mode would take far longer to answer
        has_shape = gradient.shape == shape
        has_type = gradient.dtype == dtype and device in (None, gradient.device)
    with torch_private.no_subclass_function():
        if not has_shape:
            gradient = gradient.sum_to_size(shape)
        if not has_type:
            gradient = (gradient if dtype.is_complex else gradient.real).to(device or gradient.device, dtype)
        gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient


def propagate(nodes: Iterable[Node], gradients: dict[Edge, Any], recorder: Recorder) -> list[Edge]:
    """Replace the gradients that wait for these nodes by those that the nodes give.

    Returns the edges along which a node gave none.
    """
    return in_own_pass(lambda: _propagate(nodes, gradients, recorder))


def _propagate(nodes: Iterable[Node], gradients: dict[Edge, Any], recorder: Recorder) -> list[Edge]:
    empty = []
    for node in nodes:
        incoming = [gradients.pop(Edge(node, slot), None) for slot in range(torch_private.slot_count(node))]
        given: list[tuple[Edge, Any]] = []
        # Eager runs a user's backward whenever it reaches the node, even with no gradient at all.
        if any(gradient is not None for gradient in incoming) or custom_backward(node):
            with recorder.node_sources.differentiating(node) as formula:
                if action := node.metadata.get("sferic_before"):
                    action()
                given = (formula and _substitute(formula, node, incoming)) or _call(node, incoming, recorder)
                given = [pair for pair in given if pair[0].node is not None and pair[1] is not None]
                for edge, gradient in given:
                    accumulate(gradients, edge, gradient)
        served = {edge for edge, _ in given}
        empty += [edge for edge in next_edges(node) if edge not in served]
    return empty


def _substitute(formula: Formula, node: Node, incoming: list[Any]) -> list[tuple[Edge, Any]]:
    """What an executor's formula gives in place of the node's own, or nothing if it cannot stand in."""
    edges = next_edges(node)
    found = (
        (edge_of(tensor), gradient) for tensor, gradient in formula(incoming) or () if gradient is not None
    )
    return [(edge, gradient) for edge, gradient in found if edge in edges]


def _only_at_extremes(node: Node, gradient: Any) -> Any:
    """For a subclass such as a stand-in, torch multiplies by the mask, which spreads infinities."""
    x, extreme = torch_private.saved_by(node, "self"), torch_private.saved_by(node, "result")
    if gradient is None or not x.is_cpu:
        return gradient
    return gradient.where((x == extreme) | (x.isnan() & extreme.isnan()), 0)


_AS_IN_EAGER = dict.fromkeys(
    ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"), _only_at_extremes
)


def _scattered(node: Node, gradient: Any) -> Any:
    """Torch's formula for `masked_select` fixes symbolic sizes."""
    x, mask = torch_private.saved_by(node, "self"), torch_private.saved_by(node, "mask")
    return torch.zeros_like(torch.broadcast_tensors(x, mask)[0]).masked_scatter(mask, gradient)


def _call(node: Node, incoming: list[Any], recorder: Recorder) -> list[tuple[Edge, Any]]:
    if isinstance(node, BackwardCFunction):
        return _call_python(node, incoming)
    is_selection = type(node).__name__ == "MaskedSelectBackward0"
    with without_selections(recorder, node):
        outgoing = _scattered(node, *incoming) if is_selection else node(*incoming)
    outgoing = list(outgoing) if isinstance(outgoing, tuple) else [outgoing]
    if correct := _AS_IN_EAGER.get(type(node).__name__):
        outgoing = [correct(node, *outgoing)]
    return list(zip(map(redirected, node.next_functions), outgoing))


def _call_python(node: Node, incoming: list[Any]) -> list[tuple[Edge, Any]]:
    custom, function = custom_backward(node), torch_private.function_of(node)
    if custom is None and function.__module__.partition(".")[0] not in ("torch", "sferic"):
        raise Abort(Reason.FUNCTION_IN_KERNEL, function.__name__)
    incoming = with_zeros(node, incoming)
    outgoing = node.apply(*incoming) if custom is None else custom.traced(node, *incoming)
    return list(zip(next_edges(node), needed_gradients(node.name(), node.needs_input_grad, outgoing)))


def with_zeros(node: Node, incoming: list[Any]) -> list[Any]:
    """What a backward that is written in Python gets."""
    custom = custom_backward(node)
    if custom is not None and not custom.wants_zeros:
        return incoming

    def zeros(slot: int) -> torch.Tensor | None:
        layout = torch_private.gradient_slot(node, slot) if custom is None else custom.result_layouts[slot]
        return layout and torch.zeros(layout[0], dtype=layout[1], device=layout[2])

    return [zeros(slot) if gradient is None else gradient for slot, gradient in enumerate(incoming)]


def needed_gradients(name: str, is_needed: Sequence[bool], returned: Any) -> list[Any]:
    """A backward in Python returns a gradient for every argument, and only the needed ones have edges."""
    returned = returned if isinstance(returned, tuple) else (returned,)
    if len(returned) < len(is_needed) or any(extra is not None for extra in returned[len(is_needed) :]):
        expectation = f"(expected {len(is_needed)}, got {len(returned)})"
        raise RuntimeError(f"function {name} returned an incorrect number of gradients {expectation}")
    return list(itertools.compress(returned, is_needed))
