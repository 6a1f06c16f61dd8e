"""Functions under `functools.lru_cache`."""

from __future__ import annotations

import functools
import gc
import itertools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import attributes
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.mode import Mode
from sferic.ir.reasons import Reason
from sferic.ir.sizes import identity
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import concrete, is_traced
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.library import poll

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class _OwnEntries(Tracker):
    """No earlier call can have had a tensor that this one has made, so the real cache would miss."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._caches: dict[Any, Any] = {}  # by function; each gives a list, for the result of a key
        self._arguments: list[Any] = []  # keeps the ids valid

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._arguments.append((args, kwargs))
        self.m.provenance.distinguish(fn)
        size = self.m.provenance.poll(_size_of, (fn,), {})
        cache = self._caches.setdefault(fn, functools.lru_cache(size)(lambda key: []))
        if entry := cache(self._key(fn, (args, tuple(kwargs.items())))):
            return entry[0]
        result = self._compute(fn, args, kwargs)
        if self.m.recorder.has_values:  # what the body of a loop or a branch makes cannot leave it
            entry.append(result)
        return result

    def _key(self, fn: Any, value: Any) -> Any:
        if type(value) in (tuple, torch.Size):
            return tuple(self._key(fn, item) for item in value)
        if is_traced(value):
            return "number", identity(from_torch(value))
        if kinds.is_value(value):
            return type(value), value
        if self.m.lookup(self.m.type_of(value), "__hash__") not in (object.__hash__, torch.Tensor.__hash__):
            raise Abort(Reason.QUERY_OF_NEW_OBJECT, fn.__qualname__)
        self.m.provenance.distinguish(value)
        return "object", id(value)

    def _compute(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It may run where eager's cache would answer, so that must not show."""
        m, effects = self.m, self.m.side_effect_count()
        with m.recorder.collecting() as lines:
            result = m.call(attributes.get(m, fn, "__wrapped__"), args, kwargs)
        given = {m.recorder.proxy(tensor).storage for tensor in leaves((args, kwargs), torch.Tensor)}
        written = (tensor.storage for line in lines for tensor in line.writes)
        if (
            m.side_effect_count() != effects
            or any(line.effects & (Effect.RANDOM | Effect.OPAQUE) for line in lines)
            or any(storage.is_input or storage in given for storage in written)
        ):
            raise Abort(Reason.QUERY_OF_NEW_OBJECT, fn.__qualname__)
        return result


def _size_of(fn: Any) -> int | None:
    return fn.cache_info().maxsize


@lookaside(of_class=type(functools.lru_cache(len)))
def _call_cached(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """The cache answers the prologue's call, so the body and its effects run as often as in eager."""
    if m.provenance.find(fn) is None:
        raise Abort(Reason.CACHED_FUNCTION_MADE)
    if fn.cache_info().maxsize == 0:
        return m.call(attributes.get(m, fn, "__wrapped__"), args, kwargs)
    if any(m.provenance.find(tensor) is None for tensor in leaves((args, kwargs), torch.Tensor)):
        return m.ambient.tracker(_OwnEntries).call(fn, args, kwargs)
    args, kwargs = tuple(map(concrete, args)), {name: concrete(value) for name, value in kwargs.items()}
    if m.journal.calls or Mode.current() != m.ambient.mode:
        # The prologue runs before these changes, so it must not be the one to fill the cache.
        with m.recorder.paused():
            fn(*args, **kwargs)
        if not poll(is_cached, m, fn, args, tuple(kwargs.items())):
            raise Abort(Reason.CACHE_KEEPS_NOTHING)
    return poll(fn, m, *args, **kwargs)


def is_cached(fn: Any, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> bool:
    """`lru_cache` cannot be asked, but the garbage collector knows its table and its keyword marker."""
    parts = gc.get_referents(fn)[::-1]
    table = next(part for part in parts if type(part) is dict and part is not vars(fn))
    key = args
    if keywords:
        key += (next(part for part in parts if type(part) is object), *itertools.chain(*keywords))
    if fn.cache_parameters()["typed"]:
        key += (*map(type, args), *(type(value) for _, value in keywords))
    return (key[0] if len(key) == 1 and type(key[0]) in (int, str) else key) in table
