"""Record the body of a branch or of a loop apart from the trace around it, and differentiate it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.autograd import engine
from sferic.ir.layout import Layout
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.flatten_subclasses import flattened, needs_flattening
from sferic.ir.passes.scopes import close_calls
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.sizes import are_same, surely
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import RETURN, BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

Layouts = Callable[[list[Layout]], Sequence[Layout]]  # from those that a body gives to those that it must


class CannotNest(Exception):
    """The body does something that only a line of the trace itself may do."""


class Body:
    """What `fn` does to the `given` stand-ins, and to any others that it reaches.

    Each result gets memory of its own, in the layout that `layouts` asks for.
    """

    def __init__(
        self, recorder: Recorder, fn: Callable[..., Any], given: Sequence[Any], layouts: Layouts
    ) -> None:
        self._recorder, self.given = recorder, given
        self._first_node = torch_private.next_sequence_number()
        for tensor in given:  # a body inside this one may capture it
            recorder.evaluation.held_by(tensor.sferic_proxy, tensor)
        with recorder.apart() as lines:
            results = plain_stand_ins(recorder, fn(*given))
            made = _storages_made(list(flattened(lines)))
            wanted = layouts([result.sferic_proxy.layout for result in results])
            if len(wanted) != len(results):
                raise CannotNest
            self.results = [_owning(result, layout, made) for result, layout in zip(results, wanted)]
        recorder.keeps_autograd &= not any(map(needs_flattening, lines))
        self.lines = list(flattened(lines))
        self.effects = _checked_effects(self.lines)
        free = _free(_giving(self.lines, self.results))
        self.captured = [proxy for proxy in free if proxy not in _proxies(given)]
        self.reached = recorder.holders_of(self.captured)
        self._ends = set(map(engine.edge_of, tracked([*given, *self.reached])))
        self._check_graph()

    def _is_outside(self, node: Any) -> bool:
        is_older = torch_private.sequence_number(node) < self._first_node
        return is_older or engine.is_accumulator(node) or any(node is edge.node for edge in self._ends)

    def _check_graph(self) -> None:
        """Gradients must leave the body only for its plain operands, and not for a subclass, say."""
        roots = list(map(engine.edge_of, tracked(self.results)))
        inner = (
            edge for node in engine.nodes_behind(roots, self._is_outside) for edge in engine.next_edges(node)
        )
        if any(self._is_outside(edge.node) and edge not in self._ends for edge in (*roots, *inner)):
            raise CannotNest

    def gradients(self, seeds: Sequence[Any], ends: Sequence[Any]) -> list[Any]:
        """Record the way from a gradient or None for each result to one for each end, which may be zeros."""
        gradients = dict[engine.Edge, Any]()
        for result, seed in zip(self.results, seeds):
            if seed is not None and tracked([result]):
                engine.accumulate(gradients, engine.edge_of(result), seed)
        edges = list(map(engine.edge_of, ends))
        with engine.backward_mode(create_graph=False):
            engine.propagate(engine.nodes_behind(gradients, self._is_outside), gradients, self._recorder)
            return [gradients.pop(e) if e in gradients else torch.zeros_like(t) for e, t in zip(edges, ends)]

    def trace(
        self, name: str, args: Sequence[Proxy], after: Body | None = None, count: int | None = None
    ) -> Trace:
        """It gives the first `count` results, and repeats what it needs of the body that it comes `after`."""
        lines = _giving([*(after.lines if after else ()), *self.lines], self.results[:count])
        if not set(_free(lines)) <= set(args):
            raise CannotNest
        mode = self._recorder.current_mode()._replace(autocast=())
        return Trace(name, tuple(args), lines, "Made by the interpreter", mode, self._recorder.names)


def plain_stand_ins(recorder: Recorder, values: Sequence[Any]) -> list[StandIn]:
    found = [recorder.tensors.stand_in(v) if isinstance(v, torch.Tensor) else v for v in values]
    if any(type(value) is not StandIn for value in found):
        raise CannotNest
    return found


def tracked(tensors: Sequence[Any]) -> list[Any]:
    with torch_private.no_torch_function():
        return [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []


def parameter(layout: Layout, hint: str, is_tracked: bool = False) -> StandIn:
    """A stand-in for an argument of a body, which a loop calls on other memory each time."""
    layout = layout._replace(offset=0)
    tensor = stand_in_for(TensorProxy(layout, Storage(layout.span * layout.dtype.itemsize, True), hint))
    with torch_private.no_torch_function():
        return tensor.requires_grad_(is_tracked and is_floating(layout))  # type: ignore[return-value]


def is_floating(layout: Layout) -> bool:
    return layout.dtype.is_floating_point or layout.dtype.is_complex


def for_torch(layout: Layout) -> tuple[Any, Any]:
    """The shape and the strides."""
    return tuple(map(to_torch, layout.shape)), tuple(map(to_torch, layout.strides))


def laid_out(tensor: Any, layout: Layout) -> Any:
    """The tensor if it has the layout, and otherwise a copy that has."""
    if type(tensor) is not StandIn:
        raise CannotNest
    return tensor if tensor.sferic_proxy.layout.is_same(layout) else _copy(tensor, layout)


def _owning(tensor: StandIn, layout: Layout, unclaimed: set[Storage]) -> Any:
    proxy = tensor.sferic_proxy
    is_whole = surely(proxy.storage.nbytes, "==", layout.numel * layout.dtype.itemsize)
    if is_whole and proxy.storage in unclaimed and proxy.layout.is_same(layout):
        unclaimed.remove(proxy.storage)
        return tensor
    return _copy(tensor, layout)


def _copy(tensor: StandIn, layout: Layout) -> torch.Tensor:
    given = tensor.sferic_proxy.layout
    shape, strides = for_torch(layout)
    is_alike = (len(given.shape), given.dtype, given.device) == (
        len(layout.shape),
        layout.dtype,
        layout.device,
    )
    if not (is_alike and (are_same(given.shape, layout.shape) or tuple(tensor.shape) == shape)):
        raise CannotNest
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _proxies(tensors: Sequence[StandIn]) -> tuple[TensorProxy, ...]:
    return tuple(tensor.sferic_proxy for tensor in tensors)


def _giving(lines: Sequence[BoundSymbol], results: Sequence[StandIn]) -> list[BoundSymbol]:
    """The lines that the results need, and a return. Autograd may have saved a value from inside a call."""
    closed = close_calls([*lines, RETURN.bind(_proxies(results))], (), lambda call: call.subsymbols)
    return live_bound_symbols(closed)


def _free(lines: Sequence[BoundSymbol]) -> list[Proxy]:
    """The values that the lines use, and do not make."""
    operators = [op for line in lines for op in (line, *line.operators())]
    made = {proxy for op in operators for proxy in op.results}
    return list(dict.fromkeys(proxy for op in operators for proxy in op.operands if proxy not in made))


def _storages_made(lines: Sequence[BoundSymbol]) -> set[Storage]:
    results = leaves([op.results for line in lines for op in line.operators()], TensorProxy)
    return {proxy.storage for proxy in results} - {p.storage for p in leaves(_free(lines), TensorProxy)}


def _checked_effects(lines: Sequence[BoundSymbol]) -> Effect:
    """The line that runs a body can answer for its errors, and for its draws from the default generators."""
    effects, made = Effect.NONE, _storages_made(lines)
    for op in (op for line in lines for op in line.operators()):
        if any(t.storage not in made for t in op.writes) or leaves((op.args, op.kwargs), torch.Generator):
            raise CannotNest
        effects |= op.effects
    if effects & ~(Effect.RAISES | Effect.RANDOM):
        raise CannotNest
    return effects
