"""The ids under which torch keeps hooks. Each registration gets a new one, so no trace may depend on them.

Torch only uses an id to find the hook again, and two hooks never share one. So its own code gets answers
here, for hooks from before the call and for those that the call registers.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from torch.utils.hooks import RemovableHandle

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred, give_up
from sferic.tracing.kinds import contents
from sferic.tracing.provenance import Outside
from sferic.tracing.sources import Source
from sferic.tracing.unknown_keys import is_among

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_KEY = "the ids of hooks"
_KEEPERS = ("torch.nn.modules.module", "torch.optim.optimizer", "torch.utils.hooks")


class _Hooks(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.has_taken_ids = False
        self._items: dict[Outside, list[tuple[Any, Any]]] = {}

    def from_before(self, table: Outside) -> list[tuple[Any, Any]]:
        m = self.m
        if table not in self._items:
            listed = Source("{}({})", contents, table.source, label="list({1}.items())")
            m.provenance.check("len({}) == {}", listed, len(table.value))
            self._items[table] = []
            for index, (number, hook) in enumerate(contents(table.value)):
                item = Source("{}[{}]", listed, index, key=index)
                key, value = (Source("{}[{}]", item, part, key=part) for part in (0, 1))
                self._items[table].append(
                    (Deferred(m, _KEY, number, source=key), m.provenance.adopt(hook, value))
                )
        return self._items[table]

    def finish(self) -> None:
        counter = self.m.provenance.find(self.m.provenance.class_dict(RemovableHandle))
        if self.has_taken_ids and counter is not None and "next_id" in counter.known:
            give_up(self.m, [_KEY])


def take_id() -> int:
    RemovableHandle.next_id += 1
    return RemovableHandle.next_id - 1


@lookaside(RemovableHandle.__init__, with_original=True)
def _make_handle(fn: Any, m: Tracer, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_torch(m) or type(handle) is not RemovableHandle or m.provenance.find(handle):
        return DECLINED
    m.ambient.tracker(_Hooks).has_taken_ids = True
    fn(handle, *args, **kwargs)
    RemovableHandle.next_id -= 1
    m.journal.record(take_id)
    handle.id = m.journal.give_result(Deferred(m, _KEY, handle.id))
    return None


def _is_for_torch(m: Tracer) -> bool:
    is_keeper = m.frame is not None and m.frame.globals.get("__name__") in _KEEPERS
    return is_keeper and m.has_own_python and not m.is_inspected(_KEY)


def _is_id(key: Any) -> bool:
    return type(key) is Deferred and key.cls is int and _KEY in key.keys


def _added(m: Tracer, table: Any) -> list[tuple[Any, ...]] | None:
    """What the call has registered in a table of hooks. None for any other dict."""
    outside = m.provenance.find(table) if type(table) is OrderedDict and _is_for_torch(m) else None
    if outside is None or outside.original is not None or not all(type(key) is int for key in table):
        return None
    added = m.unknown_stores[id(table)].items if id(table) in m.unknown_stores else []
    return added if all(_is_id(key) and key.source is None for key, _ in added) else None


@lookaside(OrderedDict.items, OrderedDict.values, stage=BEFORE_C, arity=ONE, with_original=True)
def _list(fn: Any, m: Tracer, table: Any) -> Any:
    if (added := _added(m, table)) is None or not (added or table):
        return DECLINED
    items = [*m.ambient.tracker(_Hooks).from_before(m.provenance.pin(table)), *added]
    return items if fn is OrderedDict.items else [hook for _, hook in items]


@lookaside(dict.__len__, stage=BEFORE_C, arity=ONE)
def _count(m: Tracer, table: Any) -> Any:
    if id(table) not in m.unknown_stores or (added := _added(m, table)) is None:
        return DECLINED
    m.provenance.read_length(m.provenance.pin(table))
    return len(table) + len(added)


@lookaside(dict.__contains__, stage=BEFORE_C, arity=TWO)
def _holds(m: Tracer, table: Any, key: Any) -> Any:
    if not _is_id(key) or (added := _added(m, table)) is None:
        return DECLINED
    return is_among(m, key, table) if key.source else any(key is other for other, _ in added)


@lookaside(OrderedDict.__delitem__, stage=BEFORE_C, arity=TWO, with_original=True)
def _remove(fn: Any, m: Tracer, table: Any, key: Any) -> Any:
    if not _is_id(key) or not (added := _added(m, table)) or not any(key is other for other, _ in added):
        return DECLINED
    added[:] = [item for item in added if item[0] is not key]
    return m.journal.record(fn, table, key)
