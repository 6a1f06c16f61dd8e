"""Random generators, counters and iterators from outside the call, which give something new each time.

The prologue draws from a duplicate and the epilogue from the original. So the original advances exactly
once, however many prologues miss, and whether or not the call starts again or runs eagerly.
"""

from __future__ import annotations

import _random
import copy
import itertools
import os
import random
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir import tree
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.locks import Locks
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_LIST_ITERATORS: tuple[type, ...] = (type(iter([])), type(reversed([])))
_SEQUENCE_ITERATORS = (*_LIST_ITERATORS, *(type(iter(items)) for items in ((), range(0), "", "é", b"")))
_ITERATORS: frozenset[Any] = frozenset({*_SEQUENCE_ITERATORS, itertools.count})
_Twister: Any = _random.Random

# Traces that draw take turns, or two threads would be given the same number.
_turn: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn._at_fork_reinit)


def duplicate(stream: Any) -> Any:
    if isinstance(stream, _Twister):
        twin: Any = _Twister.__new__(random.Random)
        _Twister.setstate(twin, _Twister.getstate(stream))
        twin.gauss_next = getattr(stream, "gauss_next", None)
        return twin
    if type(stream) is itertools.count:  # which cannot be copied from 3.14 on
        numbers = repr(stream)[len("count(") : -1].split(", ")
        return itertools.count(
            *(int(text) if text.lstrip("-").isdigit() else float(text) for text in numbers)
        )
    return copy.copy(stream) if type(stream) in _ITERATORS else copy.deepcopy(stream)


def is_fixed(m: Tracer, variables: Sequence[Any]) -> bool:
    """Whether the trace holds for only one value of a variable. None stands for one that was a constant."""
    if not variables or None in variables:
        return bool(variables)
    equalities = (c for c in m.recorder.numbers.solver.conditions if " == " in c.spelling.template)
    return not set(variables).isdisjoint(v for condition in equalities for v in condition.variables)


class Streams(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._duplicates: dict[int, tuple[Any, Source]] = {}
        self._lists: list[Any] = []  # that iterators walk
        self._floats: list[Any] = []
        self._numbers = itertools.count()
        m.ambient.tracker(Locks).hold(m.provenance.pin(_turn, "drawing").value)

    def _duplicate(self, stream: Any) -> tuple[Any, Source]:
        provenance = self.m.provenance
        if id(stream) not in self._duplicates:
            source = provenance.operand(stream)
            provenance.distinguish(stream)
            if type(stream) in _LIST_ITERATORS:
                walked = Source("{}.__reduce__()[1][0]", source)
                self._lists.append(provenance.adopt(stream.__reduce__()[1][0], walked))
            try:
                self._duplicates[id(stream)] = (
                    duplicate(stream),
                    Source("{}({})", duplicate, source, label="{1}"),
                )
            except ValueError:
                raise Abort(Reason.ODD_COUNTER, repr(stream)) from None
        return self._duplicates[id(stream)]

    def draw(self, fn: Any, stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`fn(stream, *args, **kwargs)`"""
        m, (args, kwargs) = self.m, tree.map_leaves(concrete, (args, kwargs))
        if not m.recorder.has_values or not all(
            kinds.is_value(a) or a is MISSING for a in (*args, *kwargs.values())
        ):
            raise Abort(Reason.ODD_DRAW, fn.__name__)
        twin, source = self._duplicate(stream)
        value = fn(twin, *args, **kwargs)
        m.journal.record(m.provenance.pin(fn).value, stream, *args, **kwargs)
        label = f"{fn.__name__}({{1}})"
        source = Source(
            "{}({}, *{}, **{})", fn, source, args, kwargs, label=label, key=fn.__name__.strip("_")
        )
        return self._adopt(value, source)

    def _adopt(self, value: Any, source: Source) -> Any:
        m, key = self.m, ("draw", next(self._numbers))
        if type(value) in (int, float) and m.reads_symbolically and not m.must_be_fixed(key):
            number = m.variation.new_input(key, value, source)
            self._floats += [*m.variation.inputs][-1:] if type(value) is float else []
            return number
        if type(value) is float:
            self._floats.append(None)
            return value
        return m.provenance.adopt(value, source)

    def finish(self) -> None:
        if is_fixed(self.m, self._floats):
            raise Abort(Reason.DRAW_FORMATTED)
        if any(getattr(self.m.provenance.find(items), "original", None) is not None for items in self._lists):
            raise Abort(Reason.ITERATED_LIST_CHANGED)


def _is_outside(m: Tracer, value: Any) -> bool:
    return m.provenance.find(value) is not None


# ----- Iterators


def is_outside_iterator(m: Tracer, value: Any) -> bool:
    return type(value) in _ITERATORS and _is_outside(m, value)


@lookaside(next, stage=BEFORE_C, arity=ONE)
def _advance(m: Tracer, iterator: Any) -> Any:
    if not is_outside_iterator(m, iterator):
        return DECLINED
    if (item := m.ambient.tracker(Streams).draw(next, iterator, MISSING)) is MISSING:
        raise StopIteration
    return item


for _cls in _ITERATORS:
    lookaside(_cls.__iter__, arity=ONE)(lambda m, iterator: iterator)
    lookaside(_cls.__next__, arity=ONE)(operations.advance)

# ----- The `random` module. A generator that is made and seeded during the call is only arithmetic.

lookaside(_Twister.__new__)(lambda m, cls, *args, **kwargs: _Twister.__new__(cls))


@lookaside(_Twister.random, _Twister.getrandbits, _Twister.seed, with_original=True)
def _twist(fn: Any, m: Tracer, generator: Any, *args: Any) -> Any:
    if fn is _Twister.seed and not (args and isinstance(args[0], (int, torch.SymInt))):
        raise Abort(Reason.ODD_SEED)
    if _is_outside(m, generator):
        return m.ambient.tracker(Streams).draw(fn, generator, *args)
    return fn(generator, *map(concrete, args))


# These loop until they like what they draw, or keep state. Interpreted, they would branch on every draw.
_WHOLE = [fn for name, fn in vars(random.Random).items() if name.endswith("variate")]
_WHOLE += [random.Random.gauss, random.Random.triangular, random.Random.seed]


@lookaside(*_WHOLE, random.Random._randbelow, with_original=True)  # type: ignore[attr-defined]
def _sample(fn: Any, m: Tracer, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_unseeded = fn is random.Random.seed and (args or [kwargs.get("a")])[0] is None
    if type(generator) is not random.Random or not _is_outside(m, generator) or is_unseeded:
        return m.call_function(fn, (generator, *args), kwargs)
    return m.ambient.tracker(Streams).draw(fn, generator, *args, **kwargs)
