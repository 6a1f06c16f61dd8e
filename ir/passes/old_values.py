"""Save what each write to an input overwrites, where the call may have to be taken back or run again.

That is done by a line before the write. An input without such lines is copied whole when the call begins,
which is quicker if it is small, or if all of it is written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from sferic.ir.aten import footprints
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.control import reads_a_size
from sferic.ir.layout import Layout
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.runtime.snapshots import current_snapshot
from sferic.ir.sizes import hint, is_static, surely
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol
from sferic.ir.trace import Trace

MOST_BYTES_COPIED_WHOLE = 2**14


def may_restart_at(bound: BoundSymbol, catches_operator_errors: bool) -> bool:
    """Whether a call may be taken back at this line, to begin again in another trace or eagerly."""
    if bound.effects & Effect.EXITS or not catches_operator_errors:
        return Effect.EXITS in bound.effects
    return Effect.OPAQUE in bound.effects or (Effect.RAISES in bound.effects and not _only_asserts(bound))


def _only_asserts(bound: BoundSymbol) -> bool:
    """On a GPU, a bad index trips an assertion on the device, which no handler in Python hears of."""
    tensors = [p for p in bound.operands if isinstance(p, TensorProxy)]
    checking = (op for op in bound.operators() if Effect.RAISES in op.effects)
    return (
        bool(tensors)
        and all(tensor.device.type in ("cuda", "meta") for tensor in tensors)
        and all(
            op.sym.level is Level.PRIM or Trait.CHECKS_INDICES in traits(op.sym.fn) or saves_old_values(op)
            for op in checking
        )
    )


def written_before_restart(bound_symbols: Iterable[BoundSymbol], catches_errors: bool) -> set[Storage]:
    """The inputs that are written before the call may begin again."""
    written, found = set[Storage](), set[Storage]()
    for bound in bound_symbols:
        written.update(tensor.storage for tensor in bound.writes if tensor.storage.is_input)
        if may_restart_at(bound, catches_errors):
            found |= written
    return found


def written_and_read(forward: Trace, backwards: Iterable[Trace]) -> set[Storage]:
    """The written inputs on whose earlier contents anything but their later contents may depend."""
    read = {p.storage for backward in backwards for p in backward.args if isinstance(p, TensorProxy)}
    for op in (op for bound in forward.bound_symbols for op in bound.operators()):
        if not op.is_view and not reads_a_size(op):
            only_writes = len(op.writes) == 1 and not op.results and Effect.OPAQUE not in op.effects
            tensors = (p for p in op.operands if isinstance(p, TensorProxy))
            read |= {tensor.storage for tensor in tensors if not (only_writes and tensor in op.writes)}
    return {storage for storage in forward.written_storages() & read if storage.is_input}


def saving_old_values(
    trace: Trace, wanted: Collection[Storage], is_replaced: Callable[[BoundSymbol], bool]
) -> Trace | None:
    """None if no input of those that are `wanted` gains by it."""
    inputs = [p for p in trace.args if isinstance(p, TensorProxy) and p.storage in wanted]
    sources = {tensor.storage: tensor for tensor in inputs if not _is_small(tensor)}

    def opened(bound: BoundSymbol) -> Iterator[BoundSymbol]:
        """A call such as `x[3] = y` is given all of `x`, and only its parts tell what it writes."""
        can_open = bound.sym.level is Level.CALL and bound.subsymbols and not bound.differentiable
        if can_open and any(t.storage in sources for t in bound.writes) and not is_replaced(bound):
            yield from (line for part in bound.subsymbols for line in opened(part))
        else:
            yield bound

    for write in [line for bound in trace.bound_symbols for line in opened(bound)]:
        for target in write.writes:
            if target.storage in sources and _overwrites_all(write, target, sources[target.storage]):
                del sources[target.storage]
    if not sources:
        return None
    lines: list[BoundSymbol] = []
    last_view: dict[Storage, Layout] = {}  # `x[:2] += 1` writes the same view twice
    for line in (line for bound in trace.bound_symbols for line in opened(bound)):
        footprint, arguments = footprints.footprint_of(line)
        for target in (tensor for tensor in line.writes if tensor.storage in sources):
            if target.storage in last_view and last_view[target.storage].is_same(target.layout):
                continue
            if footprint is footprints.view:
                last_view[target.storage] = target.layout
            save = _symbol(footprint).bind(sources[target.storage], target, *arguments)
            lines.append(save.replace(effects=Effect.RAISES, mode=line.mode, location=line.location))
        lines.append(line)
    return trace.derive(lines, "Made by saving what the writes to inputs overwrite")


def saves_old_values(bound: BoundSymbol) -> bool:
    return getattr(bound.sym.fn, "func", None) is _save_now


def _is_small(tensor: TensorProxy) -> bool:
    count = tensor.numel()
    return is_static(count) and hint(count) * tensor.dtype.itemsize <= MOST_BYTES_COPIED_WHOLE


def _overwrites_all(write: BoundSymbol, target: TensorProxy, source: TensorProxy) -> bool:
    footprint, _ = footprints.footprint_of(write)
    return footprint is footprints.view and surely(target.numel(), "==", source.numel())


@functools.cache
def _symbol(footprint: footprints.Footprint) -> Symbol:
    return Symbol(f"save_{footprint.__name__}", functools.partial(_save_now, footprint))


def _save_now(
    footprint: footprints.Footprint, source: torch.Tensor, target: torch.Tensor, *args: Any
) -> None:
    if (snapshot := current_snapshot.get()) is not None:
        snapshot.save(source, target, footprint(target, *args))
