"""Choose the forward values to save. The backward pass computes the others again from these.

The forward pass is a flow network. Cutting through a tensor saves it and costs its bytes; cutting an
operation off from the source runs it again and costs its time, at an exchange rate that the budget sets.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.ir.autograd.flow import FlowNetwork
from sferic.ir.decompositions import decompose
from sferic.ir.passes.views import Views
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.sizes import hint
from sferic.ir.symbols import BoundSymbol, Effect, Level
from sferic.ir.tree import leaves

_FORBIDDEN = 2**62
_CHEAP_SHARE = 32  # a cheap operation is run again if that saves this fraction of the bytes that it makes
# A running total is slow to make again, and the place of an extreme might come out as another.
_SERIAL = {"cumsum", "cumprod", "logcumsumexp", "_logcumsumexp", "argmax", "argmin", "max", "min"}
_SEARCH_STEPS = 14


class ForwardGraph:
    """`durable` are inputs, such as parameters, that nobody overwrites before the backward pass."""

    def __init__(
        self,
        operators: Sequence[BoundSymbol],
        outputs: Iterable[Proxy],
        durable: Collection[Proxy],
        later_writes: set[Storage],
    ) -> None:
        self.operators, self.durable = operators, durable
        self.producer = {result: op for op in operators for result in op.results}
        self.position = {op: position for position, op in enumerate(operators)}
        self.returned = {p.storage for p in outputs if isinstance(p, TensorProxy)}
        self.hidden: set[Proxy] = set()  # values that the forward trace cannot hand out
        self.unrepeatable: set[Proxy] = set()  # values that must not be computed again
        self.readers: dict[Proxy, list[BoundSymbol]] = collections.defaultdict(list)
        self._last_write: dict[Storage, float] = {
            t.storage: self.position[op] for op in operators for t in op.writes
        }
        self.written = set(self._last_write)  # the next call will write them again
        self._last_write |= dict.fromkeys(later_writes, math.inf)
        self._last_input_write = max((at for s, at in self._last_write.items() if s.is_input), default=-1)
        self._views = Views()
        for op in operators:
            if self.is_alias(op):
                self._views.add(op)
            else:
                for operand in op.operands:
                    self.readers[self.base(operand)].append(op)

    def is_alias(self, op: BoundSymbol) -> bool:
        if not op.is_pure or len(op.operands) != 1 or not op.results:
            return False
        return all(
            getattr(result, "storage", None) is getattr(op.operands[0], "storage", op)
            for result in op.results
        )

    def base(self, proxy: Any) -> Any:
        return self._views.base(proxy)

    def can_repeat(self, op: BoundSymbol) -> bool:
        if op.writes or op.effects & (Effect.OPAQUE | Effect.EXITS) or self.unrepeatable & {*op.results}:
            return False
        if _is_saved(op):
            return False
        tensors: list[Any] = [*op.operands, *op.results]
        if not all(isinstance(t, TensorProxy) for t in tensors) or leaves(op.kwargs, torch.Generator):
            return False
        if any(self._last_write.get(t.storage, -1) > self.position[op] for t in tensors):
            return False
        # Inputs may overlap, so a write to one may have changed another.
        fragile = any(t.storage.is_input and self.base(t) not in self.durable for t in tensors)
        return not fragile or self._last_input_write < self.position[op]


def is_cheap(op: BoundSymbol) -> bool:
    """Whether it is a plain pass over memory. What a call saves must not grow when no executor fuses it."""
    if op.effects & ~Effect.RAISES or op.sym.name in _SERIAL:
        return False
    return op.sym.name == "copy" or bool(op.sym.level is Level.ATEN and decompose(op))


def choose_saved(graph: ForwardGraph, needed: Iterable[Proxy], budget: float) -> set[Proxy]:
    """With budget 1, the fastest choice. Below that, one that saves at most that share of its bytes."""
    network = _Network(graph, {graph.base(proxy): None for proxy in needed})
    best = network.cut(None)
    if budget == 1 or not _activation_bytes(best):
        return best
    least = network.cut(0.0)
    allowed = _activation_bytes(least) + budget * (_activation_bytes(best) - _activation_bytes(least))
    if not budget:
        return least
    best = _search(network, least, allowed)
    # The next cut up may overshoot by one huge tensor, such as the logits. Smaller ones can use what is left.
    left = allowed - _activation_bytes(best)
    network.too_large = {t for t in network.tensors if t not in best and _activation_bytes({t}) > left / 2}
    return _search(network, best, allowed) if left > allowed / 4 else best


def _search(network: _Network, best: set[Proxy], allowed: float) -> set[Proxy]:
    """The cut for the highest exchange rate at which it fits."""
    low, high = -24.0, 8.0  # powers of two
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        saved = network.cut(2**middle)
        if _activation_bytes(saved) <= allowed:
            best, low = max(best, saved, key=_activation_bytes), middle
        else:
            high = middle
    return best


def _bytes(proxy: Any) -> int:
    return hint(proxy.storage.nbytes) if isinstance(proxy, TensorProxy) else 0


def _activation_bytes(saved: set[Any]) -> int:
    return sum(_bytes(proxy) for proxy in saved if not proxy.storage.is_input)


def _time(op: BoundSymbol) -> float:
    """In the time it takes to move a byte: the bytes moved, and for a product or the like, its arithmetic."""
    sizes = [hint(p.numel()) for p in (*op.operands, *op.results) if isinstance(p, TensorProxy)]
    made = sum(map(_bytes, op.results))
    if is_cheap(op):
        return made / 4
    if Effect.RANDOM in op.effects:
        return 16 * max(sizes)
    return (
        made + math.sqrt(math.prod(sorted(sizes)[-3:])) / 4
    )  # m n k, for matrices of m k, k n and m n elements


class _Network:
    def __init__(self, graph: ForwardGraph, needed: dict[Any, None]) -> None:
        self._graph, self._needed = graph, needed
        self.tensors, self._operators = dict(needed), {}  # type: ignore[var-annotated]
        self.too_large: set[Proxy] = set()
        waiting = list(needed)
        while waiting:
            op = graph.producer.get(waiting.pop())
            if op is not None and op not in self._operators and graph.can_repeat(op):
                self._operators[op] = None
                fresh = [base for base in map(graph.base, op.operands) if base not in self.tensors]
                self.tensors.update(dict.fromkeys(fresh))
                waiting += fresh
        self._cheap = {op for op in graph.operators if graph.is_alias(op) or is_cheap(op)}
        self._unfused_before = [0]
        for op in graph.operators:
            self._unfused_before.append(self._unfused_before[-1] + (op not in self._cheap))

    def cut(self, rate: float | None) -> set[Proxy]:
        """`rate` is the bytes that a unit of time is worth. With None, only what fuses is run again."""
        graph, network = self._graph, FlowNetwork("forward", "backward")
        for tensor in self.tensors:
            made, saved, op = ("made", tensor), ("saved", tensor), graph.producer.get(tensor)
            network.add_edge(made, saved, capacity=self._cost_of_saving(tensor, rate))
            is_repeatable = op in self._operators and (
                rate is not None or self._may_repeat_by_default(tensor, op)
            )
            network.add_edge(op if is_repeatable else "forward", made)
            if tensor in self._needed:
                network.add_edge(saved, "backward")
        for op in self._operators:
            network.add_edge("forward", op, capacity=self._cost_of_repeating(op, rate))
            for operand in op.operands:
                network.add_edge(("saved", graph.base(operand)), op)
        behind = network.sink_side()
        return {t for t in self.tensors if ("made", t) not in behind and ("saved", t) in behind}

    def _may_repeat_by_default(self, tensor: Any, op: Any) -> bool:
        if _checkpoint(op) or not self._graph.hidden.isdisjoint(op.results):
            return True
        # Eager saves a result that it needs, and then complains if the caller overwrites it.
        is_needed_result = tensor in self._needed and tensor.storage in self._graph.returned
        is_small_reduction = any(4 * hint(tensor.numel()) <= hint(p.numel()) for p in op.operands)
        # Both passes need a convolution's input in memory. A CPU would rather keep it than spend a pass.
        readers = self._graph.readers[tensor] if tensor.device.type == "cpu" else ()
        is_convolved = any(reader.sym.name == "convolution" for reader in readers)
        return op in self._cheap and not (is_needed_result or is_small_reduction or is_convolved)

    def _cost_of_repeating(self, op: BoundSymbol, rate: float | None) -> int:
        if _checkpoint(op):
            return 0
        if rate is None:
            return max(map(_bytes, op.results)) // _CHEAP_SHARE
        # Equal layers would all change sides at the same rate, and the tilt lets them go one by one.
        return int(rate * _time(op) * (1 + self._graph.position[op] / len(self._graph.operators) / 2))

    def _cost_of_saving(self, tensor: Any, rate: float | None) -> int:
        graph, op = self._graph, self._graph.producer.get(tensor)
        readers = graph.readers[tensor]
        if tensor.storage.is_input or tensor.storage in graph.returned:
            # The caller may overwrite any tensor that eager would not have saved.
            is_safe = tensor in self._needed or tensor in graph.durable or any(map(_checkpoint, readers))
            if tensor.storage.is_input:
                may_stay = rate is not None and tensor.storage not in graph.written
                return 1 if is_safe or may_stay else _FORBIDDEN
            return 1 + _bytes(tensor) * (rate is not None) if is_safe else _FORBIDDEN
        is_checkpointed = _checkpoint(op) and all(
            _checkpoint(reader) == _checkpoint(op) for reader in readers
        )
        if (is_checkpointed and not _is_saved(op)) or tensor in graph.hidden or tensor in self.too_large:
            return _FORBIDDEN >> 16
        # Saving what would otherwise never leave a kernel also costs the time to write it.
        last = max((graph.position[reader] for reader in readers), default=0)
        is_in_memory = op is None or self._unfused_before[last + 1] > self._unfused_before[graph.position[op]]
        return 1 + _bytes(tensor) * (1 if is_in_memory or rate is not None else 2)


def _checkpoint(op: BoundSymbol | None) -> int:
    return op.mode.checkpoint if op is not None and op.mode is not None else 0


def _is_saved(op: BoundSymbol | None) -> bool:
    return op is not None and op.mode is not None and op.mode.is_saved


def ask_to_save(op: BoundSymbol) -> None:
    """For an operator that has just been recorded."""
    op.mode = op.mode and op.mode._replace(is_saved=not op.is_view)
