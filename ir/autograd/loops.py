"""The gradients of a loop that is one line of the trace.

The loop stacks what autograd has saved in its body. The backward pass is then a loop the other way, whose
body is recorded from the nodes of that one iteration. Each result has a node of its own, since one that gets
no gradient must send none, and zeros would not do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from sferic.ir.autograd import engine
from sferic.ir.autograd.control_flow import NestedNode
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.layout import Layout, stride_order
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.loops import Body
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.symbolic.traced import traced
from sferic.ir.symbols import BoundSymbol

aten = torch.ops.aten

_MOST_PHASES = 4
# Each of these spreads a gradient over zeros. Its value is the view of a total to which it adds.
_SPREADING = {aten.select_backward.default: aten.select.int, aten.slice_backward.default: aten.slice.Tensor}


class LoopGradients:
    """To be made before the iteration is recorded, since a write gives a placeholder another node."""

    def __init__(self, body: Body, firsts: Sequence[StandIn], placeholders: Sequence[StandIn]) -> None:
        self._body, self._loop, self._recorder = body, body.loop, body.loop.recorder
        self._starts = {engine.edge_of(t): i for i, t in enumerate(placeholders) if t.requires_grad}
        self._targets = {edge: firsts[i] for edge, i in self._starts.items()}  # all that get gradients
        self._first_node = torch_private.next_sequence_number()
        self._following: dict[int, Edge] = {}  # by the position among what is carried
        self._stacks: dict[TensorProxy, TensorProxy] = {}  # by what they save of each iteration

    def emit(self, following: Sequence[StandIn], items: Sequence[StandIn]) -> tuple[list[Any], list[Any]]:
        """Like `Body.emit`, with results that autograd tracks."""
        body, results = self._body, [*following, *items]
        roots = {i: engine.edge_of(tensor) for i, tensor in enumerate(results) if tensor.requires_grad}
        self._following = {i: edge for i, edge in roots.items() if i < len(following)}
        saved = (
            self._find_saved({edge: results[i].sferic_proxy for i, edge in roots.items()}) if roots else []
        )
        orders = [stride_order(proxy.shape, proxy.strides)[::-1] for proxy in saved]
        with body.recording():
            in_order = [stand_in_for(proxy).permute(order) for proxy, order in zip(saved, orders)]
        proxies = self._recorder.tensors.proxies([following, [*items, *in_order]])
        finals, stacks = body.emit("body", (self._loop.count,), *proxies)
        for proxy, order, stack in zip(saved, orders, stacks[len(items) :]):
            back = [1 + order.index(dim) for dim in range(proxy.ndim)]
            self._stacks[proxy] = stack.permute(0, *back).sferic_proxy  # type: ignore[attr-defined]
        outputs = [*finals, *stacks[: len(items)]]
        for i, root in roots.items():
            reached = self._reached_from(root)
            backward = functools.partial(self._backward, root, i if i < len(finals) else None, reached)
            outputs[i] = _Result.apply(backward, outputs[i].sferic_proxy, *map(self._targets.get, reached))
        for tensor in outputs:
            self._recorder.evaluation.held_by(tensor.sferic_proxy, tensor)
        return outputs[: len(finals)], outputs[len(finals) :]

    # ----- The graph of one iteration

    def _is_end(self, node: Node) -> bool:
        is_older = torch_private.sequence_number(node) < self._first_node
        return is_older or engine.is_accumulator(node) or any(node is edge.node for edge in self._targets)

    def _ends_behind(self, roots: Sequence[Edge]) -> list[Edge]:
        inner = (
            edge for node in engine.nodes_behind(roots, self._is_end) for edge in engine.next_edges(node)
        )
        return [edge for edge in dict.fromkeys((*roots, *inner)) if self._is_end(edge.node)]

    def _reached_from(self, root: Edge) -> list[Edge]:
        """Through any number of iterations."""
        reached = self._ends_behind([root])
        for edge in reached:
            if (earlier := self._following.get(self._starts.get(edge, -1))) is not None:
                reached += [end for end in self._ends_behind([earlier]) if end not in reached]
        return reached

    def _find_saved(self, roots: dict[Edge, TensorProxy]) -> list[TensorProxy]:
        refuse = self._loop.refuse
        if not torch.is_grad_enabled():
            refuse("turns gradients on")
        self._targets |= {engine.edge_of(t): t for t in self._body.captured_stand_ins() if t.requires_grad}
        has_custom = any(map(_is_custom, engine.nodes_behind(roots, self._is_end)))
        if has_custom or not self._targets.keys() >= {*self._ends_behind([*roots])}:
            refuse("has gradients that cannot be followed")
        trial = Body(self._loop)
        with trial.recording(), engine.backward_mode(create_graph=False):
            seeds = {edge: stand_in_for(TensorProxy(proxy.layout.packed())) for edge, proxy in roots.items()}
            self._propagate(seeds)
        saved = self._from_forward(trial)[1]
        written = {proxy.storage for proxy in self._body.written}
        if any(p.storage in written or not p.layout.is_dense or self._loop.varies(p.layout) for p in saved):
            refuse("saves a tensor for its gradients that cannot be stacked")
        return saved

    def _propagate(self, gradients: dict[Edge, Any]) -> None:
        engine.propagate(engine.nodes_behind(gradients, self._is_end), gradients, self._recorder)

    def _from_forward(self, step: Body) -> tuple[list[BoundSymbol], list[TensorProxy]]:
        """What a step of the backward loop needs: the lines that make views again, and saved tensors."""
        needed, views = dict.fromkeys(step.captured()), []
        for op in reversed([op for line in self._body.lines for op in line.operators()]):
            if op.is_view and not needed.keys().isdisjoint(op.results):
                needed = {p: None for p in (*needed, *op.operands) if p not in op.results}
                views.append(op.replace(mode=None, differentiable=False))
        own = {*self._body.made(), *self._body.carried}
        return views[::-1], [proxy for proxy in needed if proxy in own]

    # ----- The backward loop

    def _backward(self, root: Edge, position: int | None, reached: list[Edge], gradient: Any) -> list[Any]:
        """`position` is that of a carried result, and None for a stack of items.

        In the last iterations, fewer of the carried tensors may have gradients than later on. Each of those
        is a phase with a body of its own.
        """
        if torch.is_grad_enabled() or type(gradient) is not StandIn:
            self._loop.refuse("is differentiated twice, or with a tensor subclass")
        flowing = {} if position is None else {position: gradient.contiguous()}
        rows = {root: gradient} if position is None else {}
        totals: dict[Edge, Any] = {}
        left, phases = self._loop.count, 0
        while (flowing or rows) and left > 0:
            if (phases := phases + 1) > _MOST_PHASES:
                self._loop.refuse("passes its gradients round in a ring")
            flowing, left = self._phase(flowing, rows, totals, left)
        return [flowing.get(self._starts[e]) if e in self._starts else totals.get(e) for e in reached]

    def _phase(
        self, flowing: dict[int, Any], rows: dict[Edge, Any], totals: dict[Edge, Any], left: Any
    ) -> tuple[dict[int, Any], Any]:
        """Takes the last of the iterations that are `left`, or all. Gives what flows on, and those left."""
        step, gradients = Body(self._loop), dict[Edge, Any]()
        with step.recording():
            for position, gradient in flowing.items():
                placeholder = stand_in_for(step.carry(gradient.sferic_proxy))
                engine.accumulate(gradients, self._following[position], placeholder)
            for edge, gradient in rows.items():
                engine.accumulate(gradients, edge, gradient.select(0, traced(self._loop.index)))
            self._propagate(gradients)
            following = {
                position: gradients.pop(edge).clone(memory_format=torch.contiguous_format)
                for edge, position in self._starts.items()
                if edge in gradients
            }
        for edge in gradients.keys() - totals.keys():
            totals[edge] = _zeros_like(self._targets[edge].sferic_proxy.layout)
        sums = {edge: step.carry(totals[edge].sferic_proxy, is_written=True) for edge in gradients}
        makers = _makers(step.lines)
        with step.recording():
            for edge, total in sums.items():
                _add_into(stand_in_for(total), gradients[edge].sferic_proxy, makers)
        views, saved = self._from_forward(step)
        step.lines[:0], step.scanned = views, {proxy: self._stacks[proxy] for proxy in saved}
        done = 0 if list(following) == list(flowing) else left - 1
        carried_on = [*(gradient.sferic_proxy for gradient in following.values()), *sums.values()]
        finals, _ = step.emit("body_backward", (left - 1, done - 1, -1), carried_on)
        totals.update(zip(sums, finals[len(following) :]))
        return dict(zip(following, finals)), done


class _Result(Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[[Any], list[Any]], proxy: TensorProxy, *reached: Any) -> Any:
        ctx.loop_backward = backward
        return stand_in_for(proxy)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return (None, None, *ctx.loop_backward(gradient))


def _is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) and torch_private.function_of(node) not in (
        _Result,
        NestedNode,
    )


def _zeros_like(layout: Layout) -> torch.Tensor:
    return torch.zeros([*map(traced, layout.shape)], dtype=layout.dtype, device=layout.device)


def _makers(lines: list[BoundSymbol]) -> dict[Any, BoundSymbol]:
    """The operator behind each tensor, if nothing changes the tensor or the operands afterwards."""
    ops = [op for line in lines for op in line.operators()]
    written = {tensor.storage for op in ops for tensor in op.writes}
    return {
        op.output: op
        for op in ops
        if isinstance(op.output, TensorProxy)
        and written.isdisjoint(getattr(p, "storage", None) for p in (op.output, *op.operands))
    }


def _add_into(total: Any, gradient: TensorProxy, makers: dict[Any, BoundSymbol]) -> None:
    """The gradient of one row goes to that row alone, or each iteration would pass over all of them."""
    op = makers.get(gradient)
    if op is not None and op.sym.fn in _SPREADING:
        part, _, *place = op.args
        _add_into(_SPREADING[op.sym.fn](total, *map(traced, place)), part, makers)
    elif op is not None and op.sym.fn is aten.add.Tensor and _are_spread(op, makers):
        for part in op.args:
            _add_into(total, part, makers)
    else:
        total.add_(stand_in_for(gradient))


def _are_spread(op: BoundSymbol, makers: dict[Any, BoundSymbol]) -> bool:
    """Whether a sum is of two whole gradients, of which one is mostly zeros."""
    are_whole = all(isinstance(p, TensorProxy) and p.layout.is_same(op.output.layout) for p in op.args)
    return (
        are_whole and not op.kwargs and any(p in makers and makers[p].sym.fn in _SPREADING for p in op.args)
    )
