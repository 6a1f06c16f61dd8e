"""Run the trace so far on the real inputs, when tracing needs to know a value."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.ir.aten.footprints import footprint_of
from sferic.ir.passes.nesting import with_bodies
from sferic.ir.proxies import NumberProxy, Proxy, Storage, TensorProxy
from sferic.ir.runtime import operator_log, randomness
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.sizes import Symbolic, current_value
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves


def _nobody() -> None:
    return None


class EvaluationSoFar:
    """Runs each operator at most once, and can take back what that did to inputs and generators."""

    def __init__(self, log: operator_log.Log, value_of: Callable[[NumberProxy], Any]) -> None:
        self._value_of = value_of
        self._attempt = operator_log.Attempt(log)
        self._values: dict[Proxy, Any] = {}
        self._holders: dict[Proxy, Callable[[], torch.Tensor | None]] = {}
        self._pending: list[BoundSymbol] = []
        self._inputs: dict[Storage, torch.Tensor] = {}
        self._snapshot = Snapshot(())
        self._saved_generators: set[torch.Generator] = set()

    def add_input(self, proxy: TensorProxy, real: torch.Tensor) -> None:
        self._values[proxy] = self._inputs[proxy.storage] = real

    def held_by(self, proxy: Proxy, stand_in: torch.Tensor) -> None:
        """Keep the proxy's value for as long as the program holds its stand-in."""
        self._holders[proxy] = weakref.ref(stand_in)

    def holder_of(self, proxy: Proxy) -> torch.Tensor | None:
        return self._holders[proxy]() if proxy in self._holders else None

    def release(self, proxies: Iterable[Proxy]) -> None:
        """No stand-in will be made for those of these that have none."""
        for proxy in proxies:
            self._holders.setdefault(proxy, _nobody)

    def defer(self, bound: BoundSymbol) -> None:
        self._pending.append(bound)

    def value(self, proxy: Proxy) -> Any:
        self._catch_up(keep=proxy)
        return self._values[proxy]

    def run_ahead(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operator with effects that is about to be recorded, after all that has been."""
        self._catch_up(keep=None)
        devices = [tensor.device for tensor in leaves((args, kwargs), torch.Tensor)]
        self._save_states(randomness.generators((args, kwargs), devices))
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

    def _save_states(self, generators: list[torch.Generator]) -> None:
        self._snapshot.save_states(set(generators) - self._saved_generators)
        self._saved_generators.update(generators)

    def _real(self, tree: Any) -> Any:
        return map_leaves(current_value, map_leaves(self._values.__getitem__, tree, Proxy), Symbolic)

    def _run(self, bound: BoundSymbol) -> None:
        for written in (proxy for proxy in bound.writes if proxy.storage.is_input):
            target, (footprint, arguments) = self._values[written], footprint_of(bound)
            indices = footprint(target, *self._real(arguments))
            self._snapshot.save(self._inputs[written.storage], target, indices)
        self._save_states(randomness.generators_used([bound]))
        args, kwargs = self._real((bound.args, bound.kwargs))
        if bound.sym.has_bodies:
            args = map_leaves(self._runnable, args, Trace)
        if operator_log.is_logged(bound.sym.fn):
            output = self._attempt.run(bound.sym.fn, args, kwargs, operator_log.Keep.COPIES)
        else:
            output = bound.sym.fn(*args, **kwargs)
        if isinstance(bound.output, Proxy):
            self._values[bound.output] = output
        else:
            pairs = zip(leaves(bound.output), leaves(output))
            self._values.update((proxy, value) for proxy, value in pairs if isinstance(proxy, Proxy))

    def _runnable(self, body: Trace) -> Callable[..., Any]:
        free = body.free_variables()
        closed = dataclasses.replace(_as_operators(body), args=(*free, *body.args))
        return functools.partial(closed.compile().function, *map(self._value_of, free))

    def undo(self) -> None:
        self._attempt.close(is_complete=False)
        snapshot, self._snapshot = self._snapshot, Snapshot(())
        snapshot.restore()
        self._values.clear()
        self._inputs.clear()
        self._saved_generators.clear()


def _as_operators(body: Trace) -> Trace:
    """These need no mode: autocast has made its casts already."""
    lines = [with_bodies(op, _as_operators) for line in body.bound_symbols for op in line.operators()]
    return dataclasses.replace(body, bound_symbols=lines, mode=None)
