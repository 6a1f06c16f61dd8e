"""Choose the products that run in chunks, and put the chunks in the place of their flows."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from sferic.ir.chunking import losses
from sferic.ir.chunking.chunks import Job, in_chunks
from sferic.ir.chunking.early_gradients import EarlyGradients, early_gradients
from sferic.ir.chunking.flow import Flow, NeededWhole, Sink, is_product, kind_of, require
from sferic.ir.chunking.lines import Lines
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.proxies import Proxy, Storage, TensorProxy, with_inner
from sferic.ir.sizes import can_rely_on, hint, surely
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.trace import Trace

LEAST_BYTES = 2**26  # of the logits
FEWEST_CLASSES = 1024
FEWEST_ROWS = 2048
_TOTALS_SHARE = 1  # the logits must take this many times the bytes of the sum that replaces them
_CHUNK_ROWS = 1024  # with fewer, adding to the weight's gradient takes longer than the product does
_FEWEST_CHUNKS, _MOST_CHUNKS = 4, 16
_MOST_PASSES = 3  # the loss, and its gradients with and without autocast


@dataclasses.dataclass(frozen=True)
class Wishes:
    is_replaced: Callable[[BoundSymbol], bool]  # whether an executor wants a call whole
    is_fused: Callable[[BoundSymbol], bool]
    saves_less: bool = False  # the user would rather compute again than save
    # If the caller runs between the passes, the inputs that it will not overwrite.
    durable: Collection[Proxy] | None = None


def with_chunked_logits(lines: Sequence[BoundSymbol], trace: Trace, wishes: Wishes) -> list[BoundSymbol]:
    """`lines` are functionalized, and take the trace's arguments. Each pass ends in a line without output."""
    for product in _products_behind_softmaxes(lines):
        with contextlib.suppress(NeededWhole):
            lines = _Chunking(product, lines, trace, wishes).lines()
    return list(lines)


def _operators(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    return [op for line in lines for op in line.operators()]


def _is_ending(line: BoundSymbol) -> bool:
    return line.output is None and line.is_pure


def _live(operators: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    live = set(live_bound_symbols(operators, (p for op in operators if _is_ending(op) for p in op.operands)))
    return [op for op in operators if op in live or _is_ending(op)]


def _products_behind_softmaxes(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    operators = _operators(lines)
    found = [op for op in operators if op.sym.name == "_log_softmax" and kind_of(op)]
    producer = {result: op for op in operators for result in op.results} if found else {}
    products: dict[BoundSymbol, None] = {}
    while found:
        op = found.pop(0)
        if is_product(op):
            products[op] = None
        elif kind_of(op) and (tensors := [p for p in op.operands if isinstance(p, TensorProxy)]):
            largest = max(tensors, key=lambda tensor: hint(tensor.numel()))
            found += [producer[largest]] if largest in producer else []
    return [op for op in products if _may_be_large(op.output)]


def _may_be_large(logits: TensorProxy) -> bool:
    *rows, classes = logits.shape
    return hint(classes) >= FEWEST_CLASSES and not surely(math.prod(rows), "<", FEWEST_ROWS)


@dataclasses.dataclass
class _Pass:
    """Sinks that share one walk over the chunks, in the place of the last of them."""

    sinks: list[BoundSymbol] = dataclasses.field(default_factory=list)
    before: list[BoundSymbol] = dataclasses.field(default_factory=list)  # the other lines since the last pass
    early: EarlyGradients | None = None


class _Chunking:
    def __init__(
        self, product: BoundSymbol, lines: Sequence[BoundSymbol], trace: Trace, wishes: Wishes
    ) -> None:
        self._trace, self._wishes = trace, wishes
        require(product.output.dtype.is_floating_point and product in (live := _live(_operators(lines))))
        self._lines = [*self._opened(lines, Flow(product, live))]
        self._flow = Flow(product, _live(_operators(self._lines)))
        self._passes, self._rest = self._in_passes()

    def lines(self) -> list[BoundSymbol]:
        flow, (first, *others) = self._flow, self._passes
        require(len(self._passes) <= _MOST_PASSES and all(map(self._is_for_gradients, others)))
        require(not others or self._wishes.saves_less or _is_gpu(flow.product.output.device))
        self._require_unchanged_inputs()
        out, count = Lines(flow.product, is_saved=True), self._chunk_count()
        self._find_early_gradients()
        jobs = [Job(first.sinks, {}), *(each.early.job(out) for each in others if each.early)]
        softmaxes = [op for op in flow.members if op.sym.name == "_log_softmax" and len(jobs) > 1]
        values = in_chunks(out, flow, jobs, count, [*filter(self._wishes.is_fused, softmaxes)])
        copies = {tensor: out.copy(tensor) for tensor in self._fragile_inputs()}
        _define(out, first.sinks, values)
        lines = [*first.before, *out.finished()]
        for each in others:
            later = Lines(each.sinks[0])
            if each.early:
                own = {sink: each.early.scaled(later, values[sink]) for sink in each.sinks}
            else:
                own = in_chunks(later, flow, [Job(each.sinks, copies)], count)
            _define(later, each.sinks, own)
            lines += [*each.before, *later.finished()]
        return [*lines, *self._rest]

    # ----- Where the chunks go

    def _opened(self, lines: Sequence[BoundSymbol], flow: Flow) -> Iterator[BoundSymbol]:
        """The lines, with each call that touches a wide tensor as its operators."""
        gone: set[Any] = set(flow.frames)
        for line in lines:
            operators = [*line.operators()]
            if all(gone.isdisjoint((*each.operands, *each.results)) for each in (line, *operators)):
                yield line
                continue
            for each in (line, *operators):
                require(not (each.differentiable or self._wishes.is_replaced(each)))
                require(not (each.mode and each.mode.is_saved))
            for op in operators:
                if op in flow.members:
                    yield from losses.by_row(op)
                elif gone.isdisjoint(op.operands):
                    yield op
                else:  # nothing uses it
                    gone.update(op.results)

    def _in_passes(self) -> tuple[list[_Pass], list[BoundSymbol]]:
        """Lines between two sinks that use the first one's result move to after both."""
        flow, passes = self._flow, [_Pass()]
        since: list[BoundSymbol] = []  # the lines since the last sink
        held: list[BoundSymbol] = []
        awaited: set[Any] = set()
        is_closed = False
        for line in self._lines:
            if line in flow.sinks:
                if passes[-1].sinks and (is_closed or not awaited.isdisjoint(flow.inputs_of([line]))):
                    passes.append(_Pass(before=held))
                    held, awaited = [], set()
                for other in since:
                    (passes[-1].before if awaited.isdisjoint(_read_by(other)) else held).append(other)
                passes[-1].sinks.append(line)
                awaited.update(line.results)
                since, is_closed = [], False
            elif line not in flow.members:
                since.append(line)
                is_closed |= _is_ending(line) or bool(line.writes or line.effects & ~Effect.RAISES)
                if not awaited.isdisjoint(_read_by(line)):
                    awaited.update(p for each in (line, *line.operators()) for p in each.results)
        require(passes[0].sinks and not any(map(_is_ending, passes[0].before)))
        return passes, [*held, *since]

    def _is_for_gradients(self, later: _Pass) -> bool:
        """Nothing else is worth computing the logits again."""
        return any("backward" in op.sym.name for op in self._flow.leading_to(later.sinks))

    def _require_unchanged_inputs(self) -> None:
        """Each member now runs as late as the last sink."""
        read: set[Storage] = set()
        for line in self._lines[: self._lines.index(self._passes[-1].sinks[-1])]:
            if line in self._flow.members:
                read.update(p.storage for p in line.operands)  # type: ignore[attr-defined]
            require(not any(self._may_change(tensor.storage, read) for tensor in line.writes))

    def _may_change(self, written: Storage, read: set[Storage]) -> bool:
        return written in read if written in self._trace.apart else written.may_alias(read)

    # ----- The backward pass

    def _find_early_gradients(self) -> None:
        flow, (first, *others) = self._flow, self._passes
        if self._wishes.saves_less or (flow.product.mode and flow.product.mode.checkpoint):
            return
        made = (p for line in first.before for each in (line, *line.operators()) for p in each.results)
        known = set(with_inner((*self._trace.args, *made)))
        later: list[BoundSymbol] = []
        for each in others:
            later += _operators(each.before)
            for written in {tensor.storage for op in later for tensor in op.writes}:
                known = {p for p in known if not self._may_change(written, _storages([p]))}
            each.early = early_gradients(flow, each.sinks, known, later)

    def _fragile_inputs(self) -> list[TensorProxy]:
        """What only the repeated product reads. Eager does not save it, so the caller may overwrite it."""
        repeated = [sink for each in self._passes[1:] if not each.early for sink in each.sinks]
        if self._wishes.durable is None or not repeated:
            return []
        forward = self._flow.leading_to(self._passes[0].sinks)
        backward = set(self._flow.leading_to(repeated)).difference(forward)
        safe = _storages([*self._wishes.durable, *(p for op in backward for p in op.operands)])
        returned = _storages([p for line in self._lines if _is_ending(line) for p in line.operands])
        inputs = (p for p in self._flow.inputs_of(repeated) if p.storage not in safe)
        return [p for p in inputs if p.storage.is_input or p.storage in returned]

    # ----- Whether it pays

    def _chunk_count(self) -> int:
        rows, logits = self._flow.rows, self._flow.product.output
        sums = (op.output for op, sink in self._flow.sinks.items() if sink is Sink.TOTAL)
        totals = (hint(total.numel()) * compute_dtype(total.dtype).itemsize for total in sums)
        row_bytes = hint(logits.shape[-1]) * logits.dtype.itemsize
        fewest = max(FEWEST_ROWS, -(-max(LEAST_BYTES, _TOTALS_SHARE * max(totals, default=0)) // row_bytes))
        if hint(rows) < fewest and len(self._passes) > 1:
            can_rely_on(rows, "<", fewest)  # so that a longer batch gets a trace with chunks
        require(hint(rows) >= fewest)
        return min(max(hint(rows) // _CHUNK_ROWS, _FEWEST_CHUNKS), _MOST_CHUNKS)


def _is_gpu(device: torch.device) -> bool:
    """A CPU takes longer over gradients in chunks. Reports plan for a GPU on tensors without data."""
    return device.type in ("cuda", "meta")


def _read_by(line: BoundSymbol) -> Iterator[Proxy]:
    return (operand for each in (line, *line.operators()) for operand in each.operands)


def _storages(values: Sequence[Proxy]) -> set[Storage]:
    return {p.storage for p in with_inner(values) if isinstance(p, TensorProxy)}


def _define(out: Lines, sinks: Sequence[BoundSymbol], values: dict[BoundSymbol, TensorProxy]) -> None:
    for sink in sinks:
        out.location = sink.location
        out.define(sink.results[0], values[sink])  # type: ignore[arg-type]
