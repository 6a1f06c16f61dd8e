"""Lists to which a rolled loop has appended one tensor in each iteration. The program holds placeholders."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.proxies import Storage
from sferic.ir.recording.loops import Loop
from sferic.ir.recording.stand_in import StandIn, class_of
from sferic.ir.symbolic.traced import concrete
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_CHANNELS_LAST_RANKS = (4, 5)


class _Collected(NamedTuple):
    """The list holds `before`, and then the rows of `stack`, each of which was laid out like `item`."""

    placeholder: Deferred
    before: list[Any]
    stack: torch.Tensor
    item: StandIn
    shared: set[
        Storage
    ]  # of the tensors in whose memory eager's rows may lie, and which must stay as they are
    write_counts: collections.Counter[Storage]


class Collections(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.by_id: dict[int, _Collected] = {}

    def add(self, loop: Loop, before: list[Any], stack: Any, item: StandIn, shared: set[Storage]) -> Deferred:
        can_leave = not shared and item.is_contiguous() and not item.sferic_proxy.layout.offset
        placeholder = Deferred(
            self.m, loop.key, [object()], *((with_rows, before, stack) if can_leave else ())
        )
        counts = self.m.recorder.write_counts.copy()
        self.by_id[id(placeholder)] = _Collected(placeholder, before, stack, item, shared, counts)
        return placeholder


def with_rows(items: list[Any], stack: torch.Tensor) -> list[Any]:
    return [*items, *(row.clone() for row in stack.unbind())]


@lookaside(torch.stack, torch.cat, torch.concat, torch.concatenate, with_original=True)
def _join(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_deferred = args and type(args[0]) is Deferred
    if not is_deferred or (found := m.ambient.tracker(Collections).by_id.get(id(args[0]))) is None:
        return DECLINED
    dims, adds_a_dim = [concrete(dim) for dim in (*args[1:], *kwargs.values())] or [0], fn is torch.stack
    rank, parts = found.item.dim() + adds_a_dim, [*found.before, found.item]
    is_plain = kwargs.keys() <= {"dim", "axis"} and [*map(type, dims)] == [int] and -rank <= dims[0] < rank
    are_alike = all(class_of(part) is torch.Tensor and part.dim() == found.item.dim() for part in parts)
    is_changed = any(
        storage.may_alias(found.shared) for storage in m.recorder.write_counts - found.write_counts
    )
    if not is_plain or not are_alike or is_changed or m.function_modes.stack:
        found.placeholder.refuse()
    if rank in _CHANNELS_LAST_RANKS and not all(part.is_contiguous() for part in parts):
        found.placeholder.refuse()  # eager's result may be channels-last too
    rows = found.stack.movedim(0, dim := dims[0] % rank)
    first = [part.unsqueeze(dim) if adds_a_dim else part for part in found.before]
    return torch.cat([*first, rows if adds_a_dim else rows.flatten(dim, dim + 1)], dim).contiguous()
