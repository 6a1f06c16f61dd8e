"""The recorder of a call that will be transformed. It also notes where each tensor is in autograd's graph."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sferic.ir.aten.operators import is_torch_function
from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge
from sferic.ir.mode import Mode
from sferic.ir.passes.flatten_subclasses import needs_flattening
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.ir.transforms.backward_passes import BackwardPass, Walk
from sferic.ir.transforms.lanes import Lanes
from sferic.ir.tree import leaves


class GraphRecorder(Recorder):
    def __init__(self, *args: Any, transforms: Sequence[Any], shows_sizes: bool, **kwargs: Any) -> None:
        """If it `shows_sizes`, the transforms get the symbolic ones as they are."""
        super().__init__(*args, **kwargs)
        self.transforms, self.shows_sizes = transforms, shows_sizes
        self.made: list[StandIn] = []
        self.stand_ins: dict[Proxy, Any] = {}
        # A write moves a tensor in the graph, so its places go by how often its memory had been written.
        self.places: dict[Proxy, dict[int, Edge | None]] = collections.defaultdict(dict)
        self.hidden: set[Proxy] = set()  # made in a custom forward or a handler, where autograd does not look
        self.lanes = Lanes(self)
        self.backward_passes: list[BackwardPass] = []
        self._is_hiding = False

    def emit(self, bound: BoundSymbol) -> None:
        super().emit(bound)
        if self._is_hiding or self._is_below_autograd:
            self.hidden.update(bound.results)

    def handle_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_seen = not (self._is_hiding or self._is_below_autograd)
        if is_seen and self.tensors.has_wrappers_in((args, kwargs)):
            with self.collecting() as lines:
                result = super().handle_operator(op, args, kwargs)
                self.lanes.note(
                    op, self.tensors.stand_ins(leaves((args, kwargs), torch.Tensor)), result, lines
                )
        else:
            result = super().handle_operator(op, args, kwargs)
        self.made += leaves(result, StandIn)
        return result

    def record(self, symbol: Symbol, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        first, operands = len(self.made), leaves((args, kwargs), torch.Tensor)
        self.note(operands)
        with self.collecting() as lines:
            result = super().record(symbol, run, args, kwargs)
            lines[:] = map(_without_stray_views, lines)
        self.note([*operands, *self.made[first:], *leaves(result, torch.Tensor)])
        return result

    def custom_function(self, apply: Callable[[], Any]) -> Any:
        outer, self._is_hiding = self._is_hiding, True
        try:
            result = apply()
        finally:
            self._is_hiding = outer
        self.note(leaves(result, torch.Tensor))
        return result

    def operators_of(self, run: Callable[[], Any], operands: list[torch.Tensor]) -> Any:
        first = len(self.made)
        with functorch_private.without_levels():
            self.note(operands)
        result = run()
        with functorch_private.without_levels():
            self.note([*operands, *self.made[first:]])
        return result

    def backward_pass(self, walk: Walk, outputs: Any, seeds: Any, wanted: Any) -> dict[Edge, Any]:
        backward_pass = BackwardPass(self, walk, outputs, seeds, wanted)
        self.backward_passes.append(backward_pass)
        self.note(list(backward_pass.gradients.values()))
        return backward_pass.gradients

    def mode(self) -> Mode:
        return self.current_mode()

    def note(self, tensors: Sequence[torch.Tensor]) -> None:
        # Asked for its node, a view of something that has been written is made again, or else refuses.
        tensors = self.tensors.stand_ins(tensors)
        with torch_private.no_torch_function(), self.collecting(keep=False):
            for tensor in (t for given in tensors if type(given) is StandIn for t in _with_base(given)):
                self.stand_ins[tensor.sferic_proxy] = tensor
                if torch.is_grad_enabled():
                    with contextlib.suppress(RuntimeError):
                        self._note_place(tensor, tensor.sferic_proxy)

    def _note_place(self, tensor: StandIn, proxy: TensorProxy) -> None:
        places, count = self.places[proxy], self.write_counts[proxy.storage]
        if not tensor.requires_grad:
            places.setdefault(count, None)
        elif not (tensor.is_leaf and places.get(count)):
            places[count] = engine.edge_of(tensor)

    @contextlib.contextmanager
    def in_place_of(self, line: BoundSymbol, mode: Mode) -> Iterator[list[BoundSymbol]]:
        """Collect what the block records, as if the program had done it at that line and in that mode."""
        outer, self._checkpoint = self._checkpoint, mode.checkpoint
        try:
            with mode.entered(), self.node_sources.at(line.location), self.collecting(keep=False) as lines:
                yield lines
        finally:
            self._checkpoint = outer


def _without_stray_views(call: BoundSymbol) -> BoundSymbol:
    """After a write, autograd makes a view again, and keeps only its node.

    That reads the base, so the call that has made the base would reach a transform in pieces.
    """
    if not is_torch_function(call.sym.fn) or needs_flattening(call):
        return call
    seen, own = set(call.operands), []
    for part in call.subsymbols:
        if seen.issuperset(part.operands):
            own.append(part)
            seen.update(part.results)
        elif not part.is_view:
            return call
    is_whole = len(own) == len(call.subsymbols)
    return call if is_whole or not seen.issuperset(call.results) else call.replace(subsymbols=tuple(own))


def _with_base(tensor: StandIn) -> list[Any]:
    base = torch_private.view_base(tensor)
    return [tensor, base] if type(base) is StandIn else [tensor]
