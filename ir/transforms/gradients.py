"""Make autograd's graph follow what the transforms have changed.

The nodes of the lines that they kept stay as they are, with their custom functions, subclasses and hooks.
A new line runs on stand-ins, so that torch makes nodes for it. Then the edges that led to the old line's
nodes are redirected to those.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import RETURN, BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.transforms.backward_passes import BackwardPass, plain_parts
from sferic.ir.transforms.changed_lanes import ChangedLanes
from sferic.ir.transforms.changes import Changes
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.ir.transforms.repeating import NoGradient, Repetition, record_line, tracked_stand_in
from sferic.ir.tree import leaves, map_leaves


class Rederivation:
    """Use it under `engine.redirecting(self.redirections)`."""

    def __init__(self, recorder: GraphRecorder, old: Trace, new: Trace, spent: set[Node]) -> None:
        self.redirections: dict[Edge, Edge] = {}
        self._recorder, self._spent, self._changes = recorder, spent, Changes(old, new)
        self._places = {proxy: dict(places) for proxy, places in recorder.places.items()}
        self._first_number, self._placed = torch_private.next_sequence_number(), set[Node]()
        self._stand_ins = dict(recorder.stand_ins)
        self._passes = {each.line.sym: each for each in recorder.backward_passes}
        self._counts_after = self._count_writes(old.bound_symbols)
        self._counts: collections.Counter[Storage] = collections.Counter()  # at the line that is visited
        self._held: dict[Proxy, Any] = {}  # stand-ins from new lines
        self._unsettled: dict[TensorProxy, BoundSymbol] = {}  # old values among them, with their old lines
        self._newly_tracked: set[Proxy] = set()
        self._open: set[Storage] = set()  # memory whose whole history is in `_held`
        self._by_storage: dict[Storage, list[Any]] = collections.defaultdict(list)
        self._removed_writes = [line for line in self._changes.removed if line.writes and line.differentiable]
        self._without_mode = {p for b in self._changes.lines if b.mode is None for p in b.results} - set(
            self._changes.producers
        )
        self._in_lanes = ChangedLanes(recorder, self._changes, self.redirections)
        self._hidden_reads = {p for b in self._changes.removed if self._is_hidden(b) for p in b.operands}

    def lines(self) -> list[BoundSymbol]:
        """The transformed lines, with the parts that their gradients read. Raises NoGradient."""
        for line in self._changes.removed:
            ends = self._changes.lost & self._recorder.hidden & set(line.operands)
            if not self._is_hidden(line) and any(any(self._places.get(p, {}).values()) for p in ends):
                raise NoGradient(f"`{line}` no longer reads the result of a custom function or a subclass")
        lines = [made for line in self._changes.lines for made in self._visit(line)]
        if self._removed_writes:
            raise NoGradient(f"the write `{self._removed_writes[0]}` is gone")
        if any(self._has_changed(each) for each in self._passes.values()):
            raise NoGradient("a backward pass inside the call gives more than gradients")
        return lines

    def result(self, proxy: Proxy, given: dict[Proxy, Any]) -> Any:
        """The stand-in for something that the transformed trace returns."""
        if proxy in self._held:
            return self._held[proxy]
        return given[proxy] if proxy in given else self._stand_ins.get(proxy)

    def _count_writes(self, lines: Sequence[BoundSymbol]) -> dict[BoundSymbol, dict[Storage, int]]:
        counts: collections.Counter[Storage] = collections.Counter()
        after = {}
        for line in lines:
            parts = self._passes[line.sym].parts if line.sym in self._passes else [line]
            written = [t.storage for part in parts for op in part.operators() for t in op.writes]
            counts.update(written)
            after[line] = {storage: counts[storage] for storage in written}
        return after

    def _is_hidden(self, line: BoundSymbol) -> bool:
        origin = self._changes.origin(line)
        return (
            origin is not None
            and not self._recorder.hidden.isdisjoint(origin.results)
            and (not self._changes.mode(origin).grad)
        )

    # ----- Lines

    def _visit(self, line: BoundSymbol) -> list[BoundSymbol]:
        is_kept, mode = self._changes.is_kept(line), self._changes.mode(line)
        reads_leaf = any(self._becomes_leaf(p) for p in line.operands if p not in line.writes)
        if is_kept or reads_leaf or line.sym is RETURN or line.sym in self._passes:
            self._settle()
        if line.sym in self._passes:
            return self._visit_backward_pass(line, self._passes.pop(line.sym))
        if line in self._in_lanes.waiting:
            return self._in_lanes.visit(line)
        if self._is_hidden(line):
            self._check_hidden(line, is_kept)
        if line.sym is RETURN or (is_kept and not (mode.grad and self._newly_tracked & set(line.operands))):
            self._pass_by(line)
            return [line]
        if is_kept and line.writes and line.differentiable:
            self._removed_writes.append(line)
        made, results = [line.replace(mode=mode)], dict[TensorProxy, Any]()
        if mode.grad:
            for tensor in line.writes:
                self._open_for_writing(tensor, line)
            made, results = record_line(self._recorder, line, mode, self._stand_in)
        else:
            self._note_writes({tensor.storage for tensor in line.writes})
        for proxy in leaves(line.results, TensorProxy) if not self._is_hidden(line) else ():
            self._define(proxy, results.get(proxy), line, self._changes.producers.get(proxy))
        return made

    def _becomes_leaf(self, proxy: Any) -> bool:
        """Through `requires_grad_`, for which the trace has no line."""
        edges = self._places.get(proxy, {}).values() if proxy in self._unsettled else ()
        return any(edge is not None and engine.is_accumulator(edge.node) for edge in edges)

    def _check_hidden(self, line: BoundSymbol, is_kept: bool) -> None:
        for proxy in leaves(line.operands, TensorProxy):
            is_new = not is_kept and proxy not in self._hidden_reads and proxy not in self._recorder.hidden
            is_inserted = proxy in self._without_mode and line.sym is self._changes.origin(line).sym  # type: ignore[union-attr]
            if (
                proxy in self._newly_tracked
                or is_inserted
                or (is_new and self._stand_in(proxy).requires_grad)
            ):
                raise NoGradient(f"a custom function or a subclass gets another operand in `{line}`")

    def _pass_by(self, line: BoundSymbol) -> None:
        counts = self._counts_after.get(line, {})
        self._note_writes(set(counts))
        dict.update(self._counts, counts)
        for proxy in [p for p in self._held if p.storage in counts] if line.differentiable else ():  # type: ignore[attr-defined]
            if proxy in self._newly_tracked:
                raise NoGradient(f"`{line}` writes to a tensor that had no gradient before")
            del self._held[proxy]

    def _note_writes(self, storages: set[Storage]) -> None:
        """So that a new node refuses what it has saved, as it would in eager."""
        for storage in storages:
            for tensor in self._by_storage[storage]:
                torch_private.increment_version(tensor)

    def _open_for_writing(self, tensor: TensorProxy, line: BoundSymbol) -> None:
        """A write to an old tensor can only take the place of an old write."""
        if tensor.storage in self._open and tensor in self._held:
            old = self._unsettled.get(tensor)
            if old is None or self._changes.origin(line) is not old or not self._next_write(tensor):
                return
        if (replaced := self._next_write(tensor)) is None or tensor.storage.is_input:
            raise NoGradient(f"`{line}` writes to a tensor that is still in use")
        self._settle()
        self._removed_writes.remove(replaced)
        self._note_writes({tensor.storage})
        self._held[tensor], self._unsettled[tensor] = self._stand_in(tensor), replaced
        self._open.add(tensor.storage)

    def _next_write(self, tensor: TensorProxy) -> BoundSymbol | None:
        after = self._counts[tensor.storage] + 1
        found = (b for b in self._removed_writes if self._counts_after[b].get(tensor.storage) == after)
        return next((line for line in found if line.writes == (tensor,)), None)

    def _visit_backward_pass(self, line: BoundSymbol, old: BackwardPass) -> list[BoundSymbol]:
        if line.operands == old.line.operands and not self._has_changed(old):
            self._pass_by(old.line)
            return old.expanded()
        outputs, seeds = [
            [self._stand_in(p) if type(p) is TensorProxy else tensor for p, tensor in zip(proxies, tensors)]
            for proxies, tensors in zip(line.args, old.arguments)
        ]
        with Repetition(self._recorder, line, self._changes.mode(line), is_backward=True) as repetition:
            if self._recorder.hidden and not old.is_repeatable(self._spent):
                raise NoGradient("a custom backward reads something that the call changes after it")
            found = old.run_again(outputs, seeds, self._spent)
            if found.keys() != set(map(engine.redirected, old.gradients)):
                raise NoGradient("other tensors get gradients from the backward pass inside the call")
            renamed, results = dict(zip(old.line.output, line.output)), {}
            for edge, before in old.gradients.items():
                after = found[engine.redirected(edge)]
                for part, new_part in zip(plain_parts(before), plain_parts(after), strict=True):
                    if (proxy := renamed.get(getattr(part, "sferic_proxy", None))) is not None:
                        results[proxy] = repetition.deliver(new_part, proxy)
                if plain_parts(before) != [before] and before.requires_grad:
                    self.redirections[engine.edge_of(before)] = engine.edge_of(after)
        self._pass_by(old.line)
        for proxy, tensor in results.items():
            self._define(proxy, tensor, line, old.line if proxy in old.line.results else None)
        return repetition.lines

    def _has_changed(self, backward_pass: BackwardPass) -> bool:
        return any(edge.node in backward_pass.nodes for edge in self.redirections)

    # ----- Values

    def _stand_in(self, proxy: TensorProxy) -> Any:
        if proxy in self._held:
            return self._held[proxy]
        edge = self._place(proxy)
        tensor = stand_in_for(proxy) if edge is None else tracked_stand_in(self._recorder, proxy)
        if edge is not None:
            self.redirections[engine.edge_of(tensor)] = edge
        self._by_storage[proxy.storage].append(tensor)
        return tensor

    def _place(self, proxy: TensorProxy) -> Edge | None:
        places, count = self._places.get(proxy, {}), self._counts[proxy.storage]
        if count in places:
            return places[count]
        if len(set(places.values())) > 1:
            raise NoGradient(f"{proxy!r} is read between writes to its memory")
        return next(iter(places.values()), None)

    def _define(self, proxy: TensorProxy, tensor: Any, line: BoundSymbol, old: BoundSymbol | None) -> None:
        self._held[proxy] = tensor = stand_in_for(proxy) if tensor is None else tensor
        if all(proxy.storage is not operand.storage for operand in leaves(line.operands, TensorProxy)):
            self._open.add(proxy.storage)
            self._by_storage[proxy.storage].append(tensor)
        if old is not None:
            self._unsettled[proxy] = old

    def _settle(self) -> None:
        """Old lines follow. They read the old values through the old edges, so those are redirected."""
        for proxy, old in self._unsettled.items():
            tensor, storage = self._held[proxy], proxy.storage
            self._open.discard(storage)
            self._counts[storage] = count = self._counts_after[old].get(storage, self._counts[storage])
            edge = self._places.get(proxy, {}).get(count)
            if edge is None and tensor.requires_grad:
                self._newly_tracked.add(proxy)
                continue
            del self._held[proxy]
            if edge is not None and not engine.is_accumulator(edge.node):
                tensor = tensor if tensor.requires_grad else tracked_stand_in(self._recorder, proxy)
                self._redirect(edge, engine.edge_of(tensor))
                self._redirect_base(proxy, tensor, old, count)
        self._unsettled.clear()

    def _redirect(self, old: Edge, new: Edge) -> None:
        """The new nodes keep their order among themselves, and so hooks fire as in the edited program."""
        self.redirections[old] = new
        turn, number = torch_private.sequence_number(old.node), torch_private.sequence_number

        def is_end(node: Node) -> bool:
            return node in self._placed or number(node) < self._first_number or engine.is_accumulator(node)

        for node in engine.nodes_behind([new], is_end):
            engine.take_turn(node, turn - 1 / (2 + number(node) - self._first_number))
            self._placed.add(node)

    def _redirect_base(self, proxy: TensorProxy, tensor: Any, old: BoundSymbol, count: int) -> None:
        """The gradient of a write to a view goes through the view's base."""
        with torch_private.no_torch_function():
            base: Any = torch_private.view_base(self._stand_ins[proxy])
        is_written = self._recorder.write_counts[proxy.storage] > 0
        is_given = any(p.storage is proxy.storage for p in leaves(old.operands, TensorProxy))
        if base is None or not is_written or (is_given and not old.writes):
            return
        layout = base.sferic_proxy.layout
        if not (proxy.layout.is_dense and layout.is_dense and proxy.numel() == layout.numel):
            raise NoGradient(f"`{old}` makes or changes a part of a tensor that is written to")
        with self._recorder.collecting(keep=False), torch.enable_grad():
            whole = tensor.as_strided(*map_leaves(to_torch, (layout.shape, layout.strides)))
        if (edge := self._places[base.sferic_proxy].get(count)) is not None:
            self.redirections[edge] = engine.edge_of(whole)
