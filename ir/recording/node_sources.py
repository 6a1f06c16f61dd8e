"""What the backward pass must know about each node of autograd's graph.

That is the user's line that made it, and the gradient that an executor gives in place of torch's formula.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.errors import UntraceableBackward
from sferic.ir.location import Location
from sferic.ir.mode import current_autocast, under_autocast
from sferic.ir.passes.scopes import made_inside
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import next_sequence_number
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.host import GradientRule
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

# From the gradients of an operation's results to each operand with its gradient. None declines.
Formula = Callable[[Sequence[Any]], list[tuple[Any, Any]] | None]


class NodeSources:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Nodes numbered below `_ends[i]`, and not below the end before it, were made at `_locations[i]`.
        self._ends = [next_sequence_number()]
        self._locations: list[Location | None] = [None]
        self._formulas: dict[int, Formula] = {}
        self._differentiated: Location | None = None

    def locate(self) -> Location | None:
        """The line that is running or, once the call has returned, the one that is being differentiated."""
        location = self._recorder.host.location() or self._differentiated
        if (end := next_sequence_number()) > self._ends[-1]:
            self._ends.append(end)
            self._locations.append(location)
        return location

    @contextmanager
    def differentiating(self, node: Any) -> Iterator[Formula | None]:
        """Yields an executor's formula for the node, if there is one."""
        number = torch_private.sequence_number(node)
        position = bisect.bisect_right(self._ends, number)
        location = self._locations[min(position, len(self._ends) - 1)]
        with self.at(location), self._recorder.whole_calls.watching_node(number):
            yield self._formulas.get(number)

    @contextmanager
    def at(self, location: Location | None) -> Iterator[None]:
        """What the block records after the call has returned belongs to this line."""
        outer, self._differentiated = self._differentiated, location or self._differentiated
        try:
            yield
        finally:
            self._differentiated = outer

    def _rule(self, fn: Any, args: Any, kwargs: Any, tensors: list[Any]) -> GradientRule | None:
        host = self._recorder.host
        if not host.has_gradient_rules or not torch.is_grad_enabled() or fn in host.opaque_backwards:
            return None
        with torch_private.no_torch_function():
            if not all(type(t) is StandIn for t in tensors) or not any(t.requires_grad for t in tensors):
                return None
        with self._recorder.paused():
            return host.gradient_rule(fn, args, kwargs)

    def before_operator(self, op: Any, args: Any, kwargs: Any) -> None:
        """Autograd has just made the operator's node, which keeps its place and gets another formula."""
        number = next_sequence_number() - 1
        if self._recorder.host.has_gradient_rules and number >= self._ends[-1]:
            tensors = self._recorder.tensors.stand_ins(leaves((args, kwargs), torch.Tensor))
            args, kwargs = self._recorder.tensors.proxies((args, kwargs))
            if rule := self._rule(op, args, kwargs, tensors):
                self._formulas[number] = functools.partial(self._apply, rule, tensors, _versions(tensors))

    def run_call(
        self, symbol: Symbol, run: Callable[[], Any], args: Any, kwargs: Any, tensors: list[Any]
    ) -> Any:
        """`run()`, as a single node if an executor has a gradient for the call.

        Where that gradient turns out not to serve, tracing starts again and takes torch's.
        """
        rule, host = self._rule(symbol.fn, args, kwargs, tensors), self._recorder.host
        if host.has_gradient_rules and host.is_replaced(symbol.fn) and (autocast := current_autocast()):
            run = under_autocast(run, autocast)  # a call that shares a cast with another cannot stay whole
            rule = rule and functools.partial(_with_autocast, rule, autocast)
        if rule is None:
            return run()
        recorder, versions, structure = self._recorder, _versions(tensors), []

        def forward(ctx: Any, *_: Any) -> Any:
            before = recorder.host.side_effect_count()
            with recorder.collecting() as parts:
                structure.append(recorder.tensors.stand_ins(run()))
            call = composite(symbol, args, kwargs, recorder.tensors.proxies(structure[0]), parts)
            if recorder.host.side_effect_count() != before or not _only_makes_new_tensors(call):
                raise UntraceableBackward(symbol.fn)
            return tuple(leaves(structure[0], torch.Tensor))

        def backward(ctx: Any, *gradients: Any) -> Any:
            pairs = self._apply(rule, tensors, versions, gradients)
            if pairs is None:
                raise UntraceableBackward(symbol.fn)
            return tuple(gradient for _, gradient in pairs)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(symbol.name, (torch.autograd.Function,), members)
        tracked = iter(function.apply(*tensors))
        return map_leaves(lambda _: next(tracked), structure[0], torch.Tensor)

    def _apply(
        self, rule: GradientRule, tensors: list[Any], versions: list[int], gradients: Sequence[Any]
    ) -> list[tuple[Any, Any]] | None:
        """None for a subclass, for a second derivative, and if an argument has been overwritten."""
        is_plain = all(type(gradient) is StandIn for gradient in gradients)
        if not is_plain or torch.is_grad_enabled() or _versions(tensors) != versions:
            return None
        with torch_private.no_torch_function():
            needed = [tensor.requires_grad for tensor in tensors]
        incoming = self._recorder.tensors.proxies(tuple(gradients))
        bound = rule(incoming[0] if len(incoming) == 1 else incoming, needed)
        self._recorder.emit(bound)
        return list(zip(tensors, map_leaves(stand_in_for, bound.output, TensorProxy), strict=True))


def _with_autocast(rule: GradientRule, autocast: Any, incoming: Any, needed: Sequence[bool]) -> BoundSymbol:
    """The gradient function gets the arguments as they were before the casts, so it needs autocast too."""
    bound = rule(incoming, needed)
    return bound.replace(sym=dataclasses.replace(bound.sym, fn=under_autocast(bound.sym.fn, autocast)))


def _only_makes_new_tensors(call: BoundSymbol) -> bool:
    """And does so from its own arguments alone, so that no gradient can pass it by."""
    used = {proxy for op in call.operators() for proxy in op.operands} - made_inside(call)
    given = {proxy.storage for proxy in leaves(call.operands, TensorProxy)}
    return (
        not (call.writes or call.effects & (Effect.EXITS | Effect.NUMBERS))
        and used <= set(call.operands)
        and all(
            isinstance(p, TensorProxy) and p.storage not in given
            for p in leaves(call.output)
            if p is not None
        )
    )


def _versions(tensors: list[Any]) -> list[int]:
    with torch_private.no_torch_function():
        return [torch_private.version(tensor) for tensor in tensors]
