"""Dicts and sets that are used with a key which changes from call to call, as in `results[request_id] = y`.

The prologue can look such a key up, and the epilogue can store under it. But after a store the trace cannot
tell what the container holds, so any use other than another store needs the real key.
"""

from __future__ import annotations

import collections
import dataclasses
import gc
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, THREE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.native import is_builtin_class
from sferic.ir.symbolic.traced import TracedInt
from sferic.tracing.deferred import Deferred, UnknownKey, give_up, place
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@dataclasses.dataclass
class Stores:
    container: Any
    reasons: set[Hashable] = dataclasses.field(default_factory=set)  # to give up, if it is looked at
    items: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


def before_use(m: Tracer, value: Any) -> None:
    """C is about to look into the value, which may be a view of a container or an iterator over one."""
    if m.unknown_stores:
        is_view = is_builtin_class(type(value)) and not isinstance(value, dict | list | tuple | set)
        for container in (value, *(gc.get_referents(value) if is_view else ())):
            if id(container) in m.unknown_stores:
                give_up(m, m.unknown_stores[id(container)].reasons)


def _is_unknown(key: Any) -> bool:
    return type(key) is TracedInt or (type(key) is Deferred and key.cls in (str, bytes, int))


@lookaside(
    dict.__setitem__, collections.OrderedDict.__setitem__, stage=BEFORE_C, arity=THREE, with_original=True
)
@lookaside(set.add, stage=BEFORE_C, arity=TWO, with_original=True)
def _store(fn: Any, m: Tracer, container: Any, key: Any, *value: Any) -> Any:
    if not _is_unknown(key) and (id(container) not in m.unknown_stores or type(key) not in (str, int)):
        return DECLINED
    outside, here = m.provenance.find(container), place(m)
    if m.is_inspected(here) or not isinstance(container, fn.__objclass__) or not m.has_own_python:
        return DECLINED
    if outside is None and type(container) is not dict:
        return DECLINED
    stores = m.unknown_stores.setdefault(id(container), Stores(container))
    stores.reasons.add(here)
    stores.items.append((key, *value))
    if outside is None:
        return fn(container, UnknownKey(key), *value)
    m.provenance.distinguish(container)
    return m.journal.record(fn, container, key, *value)


def is_among(m: Tracer, key: Deferred, container: Any) -> bool:
    """For a key that the prologue finds, and a container from outside as it was before the call."""
    source, answer = m.provenance.operand(container), key.example in container
    m.provenance.check("{} in {}" if answer else "{} not in {}", key.source, source)
    return answer


_PLAIN = (dict, collections.OrderedDict, collections.defaultdict, set, frozenset)
_ASKING = (dict.__contains__, set.__contains__, frozenset.__contains__)


@lookaside(*_ASKING, dict.__getitem__, dict.get, stage=BEFORE_C, arity=range(2, 4), with_original=True)
def _look_up(fn: Any, m: Tracer, container: Any, key: Any, *default: Any) -> Any:
    if type(key) is not Deferred or key.source is None or key.cls not in (str, bytes):
        return DECLINED
    outside = m.provenance.find(container)
    if outside is None or outside.original is not None or type(container) not in _PLAIN:
        return DECLINED
    if (default and fn is not dict.get) or not isinstance(container, fn.__objclass__):
        return DECLINED
    before_use(m, container)
    is_there = is_among(m, key, container)
    if fn in _ASKING:
        return is_there
    if not is_there:
        return next(iter(default), None) if fn is dict.get else DECLINED
    return m.provenance.adopt_varying(container[key.example], Source("{}[{}]", outside.source, key.source))
