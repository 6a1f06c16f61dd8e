"""Gradients that have gradients of their own, as `create_graph=True` asks for.

They are a function of the call's inputs and of the incoming gradients. That function is jitted like any
other, and so gets fused traces and guards of its own. A further derivative is the same thing again.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

from sferic.ir.autograd import engine
from sferic.ir.autograd.stretches import gradients_between
from sferic.ir.errors import UnsupportedError
from sferic.ir.mode import current_autocast
from sferic.ir.private import autograd_private, torch_private
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.runtime.snapshots import Snapshot

Jit = Callable[[Callable[..., Any]], Any]


class Route(NamedTuple):
    """Where gradients come in and where they are wanted, as positions among a program's `values`."""

    roots: tuple[int, ...]
    ends: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Program:
    """A function of tensors and numbers that torch's autograd can follow, and its derivatives so far."""

    fn: Callable[..., Sequence[Any]]
    jit: Jit | None
    written: Collection[int] = ()  # positions among the arguments
    subclasses: Collection[int] = ()
    autocast: Any = ()  # the state under which it runs
    derivatives: dict[tuple[Route, Any], Derivative] = dataclasses.field(default_factory=dict)

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, as they are before any write, and then the results."""
        with torch.enable_grad(), torch_private.no_autocast(), contextlib.ExitStack() as stack:
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            # Views keep apart inputs that were computed from each other, and do not run their hooks.
            starts = [
                a.view(a.shape) if i not in self.subclasses and _is_tracked(a) else a
                for i, a in enumerate(arguments)
            ]
            return [*starts, *self.fn(*[a.clone() if i in self.written else a for i, a in enumerate(starts)])]

    def derivative(self, route: Route) -> Derivative:
        """For the present state of autocast, which gradient formulas follow."""
        if (key := (route, current_autocast())) not in self.derivatives:
            self.derivatives[key] = Derivative(self, *key)
        return self.derivatives[key]

    def all_derivatives(self) -> Iterator[tuple[int, Derivative]]:
        """Each with its order."""
        for derivative in list(self.derivatives.values()):
            yield 1, derivative
            yield from ((order + 1, further) for order, further in derivative.program.all_derivatives())


class Derivative:
    """From a program's arguments and a gradient for each root of the route, to one for each end."""

    def __init__(self, source: Program, route: Route, autocast: Any) -> None:
        self._source, self._route = source, route
        self.program = Program(self._compute, source.jit, (), source.subclasses, autocast)
        self.jitted = source.jit and source.jit(self._compute_together)
        self.reaches_others = False  # as where a custom backward reads a global parameter

    def _compute(self, *operands: Any) -> list[Any]:
        roots, ends = self._route
        values = self._source.values(operands[: -len(roots)])
        return gradients_between(
            [values[i] for i in roots], operands[-len(roots) :], [values[i] for i in ends]
        )

    def _compute_together(self, *operands: Any) -> list[Any]:
        found = self._compute(*operands)
        tracked = [gradient for gradient in found if _is_tracked(gradient)]
        joined = iter(_Together.apply(*tracked) if len(tracked) > 1 else tracked)
        return [next(joined) if _is_tracked(gradient) else gradient for gradient in found]

    def __call__(self, operands: Sequence[Any], draws: Snapshot | None) -> list[Any]:
        """In the caller's grad mode. `draws` has the states of generators from before the call."""
        if self.jitted is not None and not self.reaches_others and can_fuse(operands):
            with drawing_again(draws):
                found = self._fused(operands, draws)
            if found is not None:
                return found
            self.reaches_others = True
        with drawing_again(draws):
            return self._compute(*operands)

    def _fused(self, operands: Sequence[Any], draws: Snapshot | None) -> list[Any] | None:
        """None if the gradients' own would go to a tensor that is no operand."""
        leaves = [_leaf_like(a) if _is_tracked(a) else a for a in operands]
        found = self.jitted(*leaves)  # type: ignore[misc]
        if not (results := {len(operands) + i: t for i, t in enumerate(found) if _is_tracked(t)}):
            return found
        reached = _leaves_behind(results.values())
        own = {i: leaf for i, leaf in enumerate(leaves) if id(leaf) in reached}
        if any(reached[key].numel() for key in reached.keys() - map(id, leaves)):  # anchors are empty
            return None
        graph = _Graph(self.program, draws, Route(tuple(results), tuple(own)), results | own)
        attached = iter(_Attached.apply(graph, operands, *[operands[i] for i in own]))
        return [next(attached) if _is_tracked(gradient) else gradient for gradient in found]


@dataclasses.dataclass
class _Graph:
    """What one call of a jitted derivative has built, from leaves of its own."""

    program: Program
    draws: Snapshot | None
    route: Route
    values: dict[int, torch.Tensor]  # the route's roots and ends, until a backward pass frees them

    def differentiate(self, gradients: Sequence[Any]) -> Sequence[Any] | None:
        """None if its backward traces do not serve."""
        if not self.values or torch.is_grad_enabled() or not can_fuse(gradients):
            return None
        roots, ends = ([self.values[i] for i in part] for part in self.route)
        with contextlib.suppress(UnsupportedError):  # under an autocast that it was not traced for
            return torch.autograd.grad(roots, ends, gradients, torch_private.keeps_graph(), allow_unused=True)
        return None


class _Attached(Function):
    """Puts such a graph in the caller's. Where its traces do not serve, the next derivative does."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, operands: Sequence[Any], *edges: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.graph, ctx.numbers = graph, [None if isinstance(a, torch.Tensor) else a for a in operands]
        ctx.save_for_backward(*[a if isinstance(a, torch.Tensor) else None for a in operands])
        return tuple(graph.values[i].detach() for i in graph.route.roots)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        graph: _Graph = ctx.graph
        if (found := graph.differentiate(gradients)) is None:
            seeds = {root: seed for root, seed in zip(graph.route.roots, gradients) if seed is not None}
            nodes = (node for node, _ in ctx.next_functions)
            ends = [
                end for end, node in zip(graph.route.ends, nodes) if autograd_private.will_be_reached(node)
            ]
            operands = [number if t is None else t for t, number in zip(ctx.saved_tensors, ctx.numbers)]
            further = graph.program.derivative(Route(tuple(seeds), tuple(ends))) if seeds and ends else None
            by_end = dict(zip(ends, further([*operands, *seeds.values()], graph.draws) if further else ()))
            found = list(map(by_end.get, graph.route.ends))
        if not torch_private.keeps_graph():
            graph.values = {}
        return (None, None, *found)


class _Together(Function):
    """Results that pass one node share a backward trace, which then needs the gradients of all."""

    @staticmethod
    def forward(ctx: Any, *results: torch.Tensor) -> Any:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def can_fuse(operands: Sequence[Any]) -> bool:
    """Not with a gradient that is absent, sparse or batched, nor with a subclass that needs gradients."""

    def fits(operand: Any) -> bool:
        if not isinstance(operand, torch.Tensor):
            return operand is not None
        if is_wrapper(operand):
            return not operand.requires_grad
        return operand.layout is torch.strided and torch_private.has_storage(operand)

    return not torch_private.is_transformed() and all(map(fits, operands))


@contextlib.contextmanager
def drawing_again(draws: Snapshot | None) -> Iterator[None]:
    """The block gets the random values that followed the snapshot, and leaves the generators as they are."""
    present = Snapshot([] if draws is None else [generator for generator, _ in draws.states])
    if draws is not None:
        draws.restore_generators()
    try:
        with autograd_private.allowing_draws():
            yield
    finally:
        present.restore()


def _leaves_behind(results: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By their ids."""
    nodes = engine.eager_order(map(engine.edge_of, results), engine.is_accumulator)
    return {id(node.variable): node.variable for node in filter(engine.is_accumulator, nodes)}


def _leaf_like(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter stays one, since its sizes are not made symbolic."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(tensor.detach()) if is_parameter else tensor.detach().requires_grad_()


def _is_tracked(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
