"""Move the work on frozen tensors out of a trace, into a preparation whose results are further arguments."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import torch

from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.frozen import frozen_operators
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.sizes import hint
from sferic.ir.symbols import RETURN, BoundSymbol, Level
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves

# A copy may take this much more than the inputs behind it: enough for padding, and not for dequantizing.
_MOST_GROWTH, _SPARE_BYTES = 1.5, 2**16


def hoist_frozen(trace: Trace, must_stay_whole: Callable[[BoundSymbol], bool]) -> Trace:
    """The operators that stay are the same objects as before, since executors may have noted them."""
    if not (operators := frozen_operators(trace)):
        return trace
    worthwhile = _Copies(trace, operators).worthwhile()
    moving = _makers_of(worthwhile, operators)
    remainder = _Remainder(worthwhile, set(moving), must_stay_whole)
    body = remainder.of(trace.bound_symbols)
    copies: list[Any] = [p for op in moving for p in op.results if p in worthwhile and p in remainder.needed]
    if not copies:
        return trace
    for copy in copies:
        copy.storage.is_input = True
    return dataclasses.replace(
        trace,
        args=(*trace.args, *copies),
        bound_symbols=body,
        roles=trace.roles | dict.fromkeys(copies, "prepared once"),
        frozen=trace.frozen.union(copies),
        preparation=_preparation(trace, live_bound_symbols(moving, copies), copies),
    )


def part_for(preparation: Trace, copies: Sequence[Proxy]) -> Trace:
    """A preparation that makes only some of another's results."""
    return _preparation(preparation, _makers_of(copies, preparation.bound_symbols), copies)


def recipes(preparation: Trace, contents: Mapping[Proxy, object]) -> list[str]:
    """For each result, a digest of how it is made. `contents` names what each argument holds."""
    digests = {arg: repr((contents[arg], arg.layout.evaluated())) for arg in preparation.args}  # type: ignore[attr-defined]

    def spelled(tensor: Any) -> object:
        return digests[tensor] if isinstance(tensor, Proxy) else ("constant", id(tensor))

    for op in preparation.bound_symbols[:-1]:
        arguments = map_leaves(spelled, (op.args, op.kwargs), (Proxy, torch.Tensor))
        for position, result in enumerate(leaves(op.output, TensorProxy)):
            text = repr((id(op.sym.fn), arguments, position, result.layout.evaluated()))
            digests[result] = hashlib.sha256(text.encode()).hexdigest()
    return [digests[result] for result in preparation.output]


def _preparation(trace: Trace, operators: list[BoundSymbol], copies: Sequence[Proxy]) -> Trace:
    """Its lines have no mode: whoever runs it switches off gradients and autocast."""
    read = {operand for op in operators for operand in op.operands}
    args = tuple(arg for arg in trace.args if arg in read)
    body = [*(op.replace(mode=None, subsymbols=()) for op in operators), RETURN.bind(tuple(copies))]
    origin = "Made from the work on frozen tensors: runs once, and again when one of them changes"
    return Trace("preparation", args, body, origin, names=trace.names, roles=trace.roles)


def _makers_of(tensors: Iterable[Proxy], operators: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    needed, found = set(tensors), []
    for op in reversed(operators):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


class _Copies:
    """Chooses the frozen tensors to keep. Each owns its storage, and views of it are made on every call."""

    def __init__(self, trace: Trace, operators: list[BoundSymbol]) -> None:
        self._inputs = {proxy for proxy in trace.frozen if isinstance(proxy, TensorProxy)}
        self._owner: dict[Storage, TensorProxy] = {tensor.storage: tensor for tensor in self._inputs}
        self._made_from: dict[TensorProxy, list[TensorProxy]] = {}
        self._behind: dict[TensorProxy, frozenset[TensorProxy]] = {p: frozenset([p]) for p in self._inputs}
        for op in operators:
            operands = self._owners(op.operands)
            for result in leaves(op.results):
                if self._owner.setdefault(result.storage, result) is result:
                    self._made_from[result] = operands
                    self._behind[result] = frozenset().union(*map(self._behind.__getitem__, operands))
        frozen = set(operators)
        others = [op for bound in trace.bound_symbols for op in bound.operators() if op not in frozen]
        self._read = self._owners(operand for op in others for operand in op.operands)
        # The caller may write to a result, or to what a subclass that is made around it holds.
        holders = (op for op in others if op.sym is RETURN or _makes_an_object(op))
        self._leaving = set(self._owners(operand for op in holders for operand in op.operands))

    def _owners(self, proxies: Iterable[Proxy]) -> list[TensorProxy]:
        storages = (proxy.storage for proxy in proxies if isinstance(proxy, TensorProxy))
        return list(dict.fromkeys(self._owner[storage] for storage in storages if storage in self._owner))

    def worthwhile(self) -> set[TensorProxy]:
        return {copy for tensor in self._read for copy in self._kept_for(tensor)} - self._inputs

    def _kept_for(self, tensor: TensorProxy) -> list[TensorProxy]:
        """The tensor itself, or else the last ones on the way to it that are small enough together."""
        kept, passed = [tensor], set()
        while unfit := self._unfit(kept, tensor):
            passed.add(largest := max(unfit, key=_bytes))
            kept = [p for p in dict.fromkeys((*kept, *self._made_from[largest])) if p not in passed]
        return kept

    def _unfit(self, kept: list[TensorProxy], goal: TensorProxy) -> list[TensorProxy]:
        copies = [tensor for tensor in kept if tensor not in self._inputs]
        unfit = [p for p in copies if p in self._leaving or not self._are_small([p], p)]
        return unfit or ([] if self._are_small(kept, goal) else copies)

    def _are_small(self, tensors: list[TensorProxy], goal: TensorProxy) -> bool:
        """Never if no input is behind them: a kernel makes such a constant faster than it could load it."""
        behind = sum(map(_bytes, self._behind[goal]))
        return behind > 0 and sum(map(_bytes, tensors)) <= _MOST_GROWTH * behind + _SPARE_BYTES


def _makes_an_object(op: BoundSymbol) -> bool:
    return any(not isinstance(result, TensorProxy) for result in op.results)


def _bytes(tensor: TensorProxy) -> int:
    return min(hint(tensor.numel()), hint(tensor.layout.span)) * tensor.dtype.itemsize


class _Remainder:
    """What is left to do on each call. `needed` ends as the tensors that this reads and does not make."""

    def __init__(
        self, copies: Set[Proxy], moving: set[BoundSymbol], must_stay_whole: Callable[[BoundSymbol], bool]
    ) -> None:
        self.needed: set[Proxy] = set()
        self._copies, self._moving, self._must_stay_whole = copies, moving, must_stay_whole

    def of(self, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
        staying: list[BoundSymbol] = []
        for bound in reversed(lines):
            is_read = any(p in self.needed and p not in self._copies for p in bound.results)
            if not is_read and self._has_only_results(bound):
                continue
            if self._is_worth_splitting(bound):
                staying += reversed(self.of(bound.subsymbols))
                continue
            self.needed.difference_update(bound.results)
            self.needed.update(bound.operands)
            staying.append(bound)
        return staying[::-1]

    def _has_only_results(self, bound: BoundSymbol) -> bool:
        """What the preparation does will raise there, if anywhere."""
        return bound.sym is not RETURN and (bound.is_pure or self._moving.issuperset(bound.operators()))

    def _is_worth_splitting(self, bound: BoundSymbol) -> bool:
        if bound.sym.level is not Level.CALL or not bound.subsymbols or bound.sym.executor is not None:
            return False
        has_copy = any(not self._copies.isdisjoint(op.results) for op in bound.operators())
        return has_copy and not self._must_stay_whole(bound)
