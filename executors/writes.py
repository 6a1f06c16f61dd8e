"""Writes inside a region. A later read takes the written value, so only the last write is made."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from sferic.executors.results import KernelIndexError
from sferic.ir import prims
from sferic.ir.decompositions import decompose
from sferic.ir.passes.views import Views
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.sizes import surely
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.tree import map_leaves

# These views count their versions by themselves.
_DETACHING = {"data", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}


def prims_of(bound: BoundSymbol) -> list[BoundSymbol]:
    if bound.sym.level is Level.PRIM:
        return [bound]
    return [prim for part in decompose(bound) for prim in prims_of(part)]


def _reads(prim: BoundSymbol) -> list[Any]:
    return [] if prim.is_view else prim.operands[1:] if prim.writes else prim.operands


def read_storages(bound: BoundSymbol) -> set[Storage]:
    """Those whose values matter. That of the tensor in `zeros_like` does not."""
    return {tensor.storage for prim in prims_of(bound) for tensor in _reads(prim)}


def can_follow(bound: BoundSymbol, write: BoundSymbol) -> bool:
    """Whether an operation that touches the storage of an earlier write may be in the same region."""
    stored, parts = prims_of(write)[-1], prims_of(bound)
    target = stored.writes[0]
    overwrites = [prim for prim in parts if prim.writes and prim.writes[0].storage is target.storage]
    return (
        stored.sym.fn is prims.write
        and all(p.sym.fn is prims.write and p.writes[0].layout.is_same(target.layout) for p in overwrites)
        and all(_covers(target, t) for prim in parts for t in _reads(prim) if t.storage is target.storage)
    )


def _covers(target: TensorProxy, read: TensorProxy) -> bool:
    whole, part = target.layout, read.layout
    return whole.is_same(part) or (
        whole.is_dense
        and whole.dtype is part.dtype
        and surely(part.offset, ">=", whole.offset)
        and surely(part.offset + part.span, "<=", whole.offset + whole.span)
    )


def forwarded(bound_symbols: Iterable[BoundSymbol]) -> dict[BoundSymbol, list[BoundSymbol]]:
    """The prims of each operation, of which none reads or writes what an earlier one has written."""
    spelled: dict[BoundSymbol, list[BoundSymbol]] = {}
    latest: dict[Storage, tuple[BoundSymbol, list[BoundSymbol]]] = {}  # a write, and the list that it is in
    for bound in bound_symbols:
        own = spelled[bound] = []
        for prim in prims_of(bound):
            if latest and (stale := [t for t in _reads(prim) if t.storage in latest]):
                fresh = {t: _written_value(t, latest[t.storage][0], own) for t in dict.fromkeys(stale)}
                kept = len(prim.writes)
                prim = prim.replace(args=(*prim.args[:kept], *_swapped(prim.args[kept:], fresh)))
            own.append(prim)
            for target in prim.writes:
                if target.storage in latest:
                    earlier, among = latest[target.storage]
                    among.remove(earlier)
                latest[target.storage] = prim, own
    return spelled


def _swapped(args: Any, replacements: dict[Any, Any]) -> Any:
    return map_leaves(lambda proxy: replacements.get(proxy, proxy), args, Proxy)


def _written_value(read: TensorProxy, write: BoundSymbol, made: list[BoundSymbol]) -> TensorProxy:
    target, value = write.args
    if read.layout.is_same(target.layout):
        return value
    view = prims.view.bind(value, read.shape, read.strides, read.layout.offset - target.layout.offset)
    made.append(view.replace(location=write.location))
    return view.output


def shares_version(chain: Sequence[BoundSymbol]) -> bool:
    """Whether a write through some views moves the version counter of their base."""
    return not any(line.sym.name in _DETACHING for view in chain for line in (view, *view.operators()))


def version_steps(bound_symbols: Sequence[BoundSymbol]) -> collections.Counter[TensorProxy]:
    """How far the version counter of each of a region's inputs moves."""
    views = Views(bound for bound in bound_symbols if bound.is_view)
    targets = (target for bound in bound_symbols for target in bound.writes)
    return collections.Counter(views.base(t) for t in targets if shares_version(views.chain(t)))


def note_writes(*tensors: torch.Tensor) -> None:
    """Move the version counter of each, as often as it is given."""
    if any(map(torch.Tensor.is_inference, tensors)) and not torch.is_inference_mode_enabled():
        message = "a tensor that was made in inference mode cannot be written to outside that mode"
        raise RuntimeError(message) from KernelIndexError()
    torch_private.increment_version(tensors)  # type: ignore[arg-type]
