"""Walk the autograd graph that torch built on the stand-ins, and call its nodes one by one.

Torch's own engine could do so, but it cannot stop in the middle of a graph, and it uses other threads.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from sferic.ir import torch_private
from sferic.ir.recording.history import Formula, History

Node = Any


class Edge(NamedTuple):
    """Where a gradient goes: to one of the results of the operation that a node differentiates."""

    node: Node
    slot: int


def edge_of(tensor: torch.Tensor) -> Edge:
    with torch_private.no_torch_function():
        if tensor.grad_fn is not None:
            return Edge(tensor.grad_fn, tensor.output_nr)
        with torch_private.no_torch_dispatch(), torch.enable_grad():
            probe = _Probe.apply(tensor)  # in some releases of torch, its node dies with it
            return Edge(probe.grad_fn.next_functions[0][0], 0)


class _Probe(torch.autograd.Function):
    """Finds a leaf's accumulator without calling any operator on the leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def next_edges(node: Node) -> list[Edge]:
    return [Edge(*edge) for edge in node.next_functions if edge[0] is not None]


def is_accumulator(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def nodes_behind(roots: Iterable[Edge], is_end: Callable[[Node], bool]) -> list[Node]:
    """Each node comes before those that it passes gradients to, and otherwise the latest first."""
    targets: dict[Node, list[Node]] = {}
    waiting = [edge.node for edge in roots if not is_end(edge.node)]
    while waiting:
        if (node := waiting.pop()) not in targets:
            targets[node] = [edge.node for edge in next_edges(node) if not is_end(edge.node)]
            waiting += targets[node]
    # Sequence numbers alone are no order: a view keeps its number when a write gives its base a new node.
    senders = collections.Counter(target for nodes in targets.values() for target in nodes)
    ready, ordered = [node for node in targets if not senders[node]], []
    while ready:
        ordered.append(max(ready, key=torch_private.sequence_number))
        ready.remove(ordered[-1])
        for target in targets[ordered[-1]]:
            senders[target] -= 1
            ready += [] if senders[target] else [target]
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
    with torch_private.no_subclass_function():
        if gradient.shape != shape:
            gradient = gradient.sum_to_size(shape)
        if gradient.dtype != dtype or (device is not None and gradient.device != device):
            gradient = (gradient if dtype.is_complex else gradient.real).to(device or gradient.device, dtype)
        gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient


def propagate(nodes: Iterable[Node], gradients: dict[Edge, Any], history: History | None = None) -> None:
    """Replace the gradients that wait for these nodes by those that the nodes give."""
    for node in nodes:
        incoming = [gradients.pop(Edge(node, slot), None) for slot in range(torch_private.slot_count(node))]
        if any(gradient is not None for gradient in incoming):
            with nullcontext() if history is None else history.differentiating(node) as formula:
                for edge, gradient in (formula and _substitute(formula, node, incoming)) or _call(
                    node, incoming
                ):
                    if edge.node is not None and gradient is not None:
                        accumulate(gradients, edge, gradient)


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


def _call(node: Node, incoming: list[Any]) -> list[tuple[Edge, Any]]:
    is_python = isinstance(node, BackwardCFunction)
    if is_python and getattr(node, "wants_zeros", True):
        for slot in (slot for slot, gradient in enumerate(incoming) if gradient is None):
            shape, dtype, device = (
                node.result_layouts[slot]
                if hasattr(node, "result_layouts")
                else torch_private.gradient_slot(node, slot)
            )
            incoming[slot] = None if shape is None else torch.zeros(shape, dtype=dtype, device=device)
    outgoing = node.apply(*incoming) if is_python else node(*incoming)
    outgoing = list(outgoing) if isinstance(outgoing, tuple) else [outgoing]
    if not is_python:
        if correct := _AS_IN_EAGER.get(type(node).__name__):
            outgoing = [correct(node, *outgoing)]
        return list(zip(map(Edge._make, node.next_functions), outgoing))
    # A Python function returns a gradient for every argument, and only tensors have edges.
    wanted = node.needs_input_grad
    if len(outgoing) < len(wanted) or any(extra is not None for extra in outgoing[len(wanted) :]):
        expectation = f"(expected {len(wanted)}, got {len(outgoing)})"
        raise RuntimeError(f"function {node.name()} returned an incorrect number of gradients {expectation}")
    return list(zip(next_edges(node), (gradient for gradient, needed in zip(outgoing, wanted) if needed)))
