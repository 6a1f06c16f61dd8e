"""Turn in-place arithmetic on intermediate tensors into plain arithmetic, so that no store is left.

Other writes stay writes, which a kernel may then perform: those to inputs, and those to a part of a tensor,
where a functional form would copy the whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.aten.twins import bind_functional, functional_twin
from sferic.ir.passes.rewriting import moved_to, swap_proxies
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, Storage, SubclassTensorProxy, TensorProxy
from sferic.ir.sizes import is_zero, surely
from sferic.ir.symbols import BoundSymbol, Effect, Level, composite
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves

aten = torch.ops.aten


def functionalize(trace: Trace) -> Trace:
    storages = _storages_to_rewrite(trace)
    bound_symbols = _Rewriter(storages).rewrite(trace.bound_symbols) if storages else trace.bound_symbols
    return trace.derive(bound_symbols, "Made by functionalization")


def _overwrites_whole_storage(write: BoundSymbol) -> bool:
    if write.sym.level is not Level.ATEN or write.effects or "out" in write.kwargs:
        return False
    if functional_twin(write.sym.fn) is None:
        return False
    target = write.writes[0]
    # Eager's result is undefined, or an error, when another operand overlaps the target in part.
    others = [p for p in write.operands if isinstance(p, TensorProxy) and p.storage is target.storage]
    return (
        target.layout.is_dense
        and surely(target.numel() * target.dtype.itemsize, "==", target.storage.nbytes)
        and not is_zero(target.numel())
        and all(other.layout.is_same(target.layout) for other in others)
        and all(p.device == target.device for p in write.operands if isinstance(p, TensorProxy))
    )


def _storages_to_rewrite(trace: Trace) -> set[Storage]:
    written, refused = set(), set()
    wrapped: set[Storage] = set()  # a subclass that has been made around it would miss a rewritten write
    used = {proxy for bound in trace.bound_symbols for proxy in bound.operands}
    for bound in trace.bound_symbols:
        for op in bound.operators():
            storages = {tensor.storage for tensor in op.writes}
            written |= storages
            refused |= storages & wrapped
            if any(isinstance(result, SubclassTensorProxy) and result in used for result in op.results):
                wrapped.update(p.storage for p in op.operands if isinstance(p, TensorProxy))
            if storages and not _overwrites_whole_storage(op):
                refused |= storages
            for tensor in (p for p in (*op.operands, *op.results) if isinstance(p, TensorProxy)):
                layout = tensor.layout
                is_odd_view = not op.is_view and tensor in op.results and _shares_storage(tensor, op.operands)
                is_opaque = Effect.OPAQUE in op.effects and op.writes
                if bound.differentiable or is_odd_view or is_opaque or layout.conj or layout.neg:
                    refused.add(tensor.storage)
    if written:
        refused |= _returned_detached(trace)
    return {storage for storage in written - refused if not storage.is_input}


def _returned_detached(trace: Trace) -> set[Storage]:
    """Such a result would become a view of the written tensor, and so would share its history."""
    detached: set[Proxy] = set()
    for op in (op for bound in trace.bound_symbols for op in bound.operators()):
        if op.sym.fn is aten.detach.default or (not detached.isdisjoint(op.operands) and op.is_view):
            detached.update(op.results)
    endings = (bound for bound in trace.bound_symbols if not (bound.results or bound.writes))  # of each pass
    return {p.storage for bound in endings for p in leaves(bound.operands, TensorProxy) if p in detached}


def _shares_storage(tensor: TensorProxy, others: Iterable[Proxy]) -> bool:
    return any(isinstance(other, TensorProxy) and other.storage is tensor.storage for other in others)


class _Rewriter:
    def __init__(self, storages: set[Storage]) -> None:
        self._storages = storages
        self._latest: dict[Storage, TensorProxy] = {}  # the contents after the last write
        self._current: dict[TensorProxy, TensorProxy] = {}  # each old proxy, as a view of some contents

    def rewrite(self, bound_symbols: Iterable[BoundSymbol]) -> list[BoundSymbol]:
        rewritten: list[BoundSymbol] = []
        for bound in bound_symbols:
            is_rewritten_write = any(tensor.storage in self._storages for tensor in bound.writes)
            if is_rewritten_write and bound.sym.level is Level.ATEN:
                self._rewrite_write(bound, rewritten)
            elif is_rewritten_write:
                rewritten += self.rewrite(bound.subsymbols)
            else:
                self._rewrite_read(bound, rewritten)
        return rewritten

    def _up_to_date(self, proxy: Any, bound: BoundSymbol, rewritten: list[BoundSymbol]) -> Any:
        latest = self._latest.get(getattr(proxy, "storage", None))  # type: ignore[arg-type]
        if latest is None:
            return proxy
        if self._current.get(proxy, proxy).storage is not latest.storage:
            view = prims.view.bind(latest, proxy.shape, proxy.strides, proxy.layout.offset)
            view.output.hint, view.location = proxy.hint, bound.location
            rewritten.append(view)
            self._current[proxy] = view.output
        return self._current[proxy]

    def _rewrite_read(self, bound: BoundSymbol, rewritten: list[BoundSymbol]) -> None:
        swapped = {proxy: self._up_to_date(proxy, bound, rewritten) for proxy in bound.operands}
        if bound.sym.level is Level.CALL and bound.subsymbols:
            outside = dict(self._current)
            parts = self.rewrite(bound.subsymbols)
            swapped |= {proxy: self._up_to_date(proxy, bound, parts) for proxy in bound.results}
            # Views that were made among the subsymbols do not exist outside the call.
            self._current = outside | {p: q for p, q in swapped.items() if isinstance(p, TensorProxy)}
            args, kwargs, output = map_leaves(
                swapped.__getitem__, (bound.args, bound.kwargs, bound.output), Proxy
            )
            fields = {"mode": bound.mode, "location": bound.location, "differentiable": bound.differentiable}
            rewritten.append(composite(bound.sym, args, kwargs, output, parts, **fields))
            return
        for proxy in bound.results:
            if isinstance(proxy, TensorProxy) and proxy.storage in self._latest:
                swapped[proxy] = self._current[proxy] = moved_to(proxy, self._latest[proxy.storage].storage)
        rewritten.append(swap_proxies(bound, lambda proxy: swapped.get(proxy, proxy)))

    def _rewrite_write(self, write: BoundSymbol, rewritten: list[BoundSymbol]) -> None:
        (target,) = write.writes
        swapped = {proxy: self._up_to_date(proxy, write, rewritten) for proxy in write.operands}
        args, kwargs = map_leaves(swapped.__getitem__, (write.args, write.kwargs), Proxy)
        twin = functional_twin(write.sym.fn)
        assert twin is not None
        result = _apply(twin, args, kwargs, write, rewritten)
        if not result.layout.is_same(target.layout):  # a write keeps its target's dtype and strides
            result = _apply(aten.copy.default, (swapped[target], result), {}, write, rewritten)
        result.hint = target.hint
        self._latest[target.storage] = self._current[target] = result


def _apply(op: OpOverload, args: Any, kwargs: Any, like: BoundSymbol, rewritten: list[BoundSymbol]) -> Any:
    rewritten.append(bind_functional(op, args, kwargs, like))
    return rewritten[-1].output
