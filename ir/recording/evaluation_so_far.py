"""Run the trace so far on the real inputs, when tracing needs to know a value."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from sferic.ir.layout import Layout
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.runtime import operator_log, randomness
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.sizes import Symbolic, current_value
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves


def _byte_range(layout: Layout) -> range:
    return range(layout.offset * layout.dtype.itemsize, (layout.offset + layout.span) * layout.dtype.itemsize)


class _Backup:
    """Saves the parts of an input that are written. Once those outgrow the input, it saves all of it."""

    def __init__(self, real: torch.Tensor) -> None:
        self._real, self._parts, self._bytes = real, set[Layout](), 0
        self._covered = range(0)

    def to_save(self, written: torch.Tensor) -> list[torch.Tensor]:
        layout, found = Layout.of(written), []
        if layout in self._parts or not written.numel():
            return []
        self._parts.add(layout)
        self._bytes += written.nbytes
        if not self._covered and self._bytes > self._real.nbytes:
            whole = Layout.of(self._real)
            self._covered = _byte_range(whole)
            found.append(self._real.as_strided((int(whole.span),), (1,)))
        reach = _byte_range(layout)  # `as_strided` can write outside the input
        return found if reach[0] in self._covered and reach[-1] in self._covered else [*found, written]


class EvaluationSoFar:
    """Runs each operator at most once, and can take back what that did to inputs and generators."""

    def __init__(self, log: operator_log.Log) -> None:
        self._attempt = operator_log.Attempt(log)
        self._values: dict[Proxy, Any] = {}
        self._holders: dict[Proxy, weakref.ref[torch.Tensor]] = {}
        self._pending: list[BoundSymbol] = []
        self._backups: dict[Storage, _Backup] = {}
        self._snapshots: list[Snapshot] = []
        self._saved_generators: set[torch.Generator] = set()

    def add_input(self, proxy: TensorProxy, real: torch.Tensor) -> None:
        self._values[proxy] = real
        self._backups[proxy.storage] = _Backup(real)

    def held_by(self, proxy: Proxy, stand_in: torch.Tensor) -> None:
        """Keep the proxy's value for as long as the program holds its stand-in."""
        self._holders[proxy] = weakref.ref(stand_in)

    def defer(self, bound: BoundSymbol) -> None:
        self._pending.append(bound)

    def value(self, proxy: Proxy) -> Any:
        self._catch_up(keep=proxy)
        return self._values[proxy]

    def run_ahead(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator with effects that is about to be recorded, after all that has been."""
        self._catch_up(keep=None)
        devices = [tensor.device for tensor in leaves((args, kwargs), torch.Tensor)]
        self._save(randomness.generators((args, kwargs), devices), [])
        return self._attempt.run_ahead(op, args, kwargs)

    def _catch_up(self, keep: Proxy | None) -> None:
        pending, self._pending = self._pending, []
        last_use = {proxy: bound for bound in pending for proxy in (*bound.operands, *bound.results)}
        for position, bound in enumerate(pending):
            try:
                self._run(bound)
            except BaseException:
                self._pending = pending[position:]
                raise
            for proxy in (*bound.operands, *bound.results):
                if last_use[proxy] is bound and proxy is not keep and self._is_abandoned(proxy):
                    self._values.pop(proxy, None)

    def _is_abandoned(self, proxy: Proxy) -> bool:
        holder = self._holders.get(proxy)
        return holder is not None and holder() is None

    def _save(self, generators: list[torch.Generator], tensors: list[torch.Tensor]) -> None:
        unsaved = set(generators) - self._saved_generators
        self._saved_generators |= unsaved
        if unsaved or tensors:
            self._snapshots.append(Snapshot(unsaved, tensors))

    def _run(self, bound: BoundSymbol) -> None:
        written = [proxy for proxy in bound.writes if proxy.storage.is_input]
        parts = [part for p in written for part in self._backups[p.storage].to_save(self._values[p])]
        self._save(randomness.generators_used([bound]), parts)
        args, kwargs = map_leaves(self._values.__getitem__, (bound.args, bound.kwargs), Proxy)
        args, kwargs = map_leaves(current_value, (args, kwargs), Symbolic)
        if operator_log.is_logged(bound.sym.fn):
            output = self._attempt.run(bound.sym.fn, args, kwargs, operator_log.Keep.COPIES)
        else:
            output = bound.sym.fn(*args, **kwargs)
        if isinstance(bound.output, Proxy):
            self._values[bound.output] = output
        else:
            pairs = zip(leaves(bound.output), leaves(output))
            self._values.update((proxy, value) for proxy, value in pairs if isinstance(proxy, Proxy))

    def undo(self) -> None:
        self._attempt.close(is_complete=False)
        while self._snapshots:
            self._snapshots.pop().restore()
        self._values.clear()
        self._backups.clear()
        self._saved_generators.clear()
