"""Stand-ins for built-in functions that take iterables and callbacks.

Most run natively, on iterators and callbacks that lead back into the interpreter.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import ONE, TWO, lookaside
from sferic.interpreter.native import is_builtin_class
from sferic.interpreter.operations import BINARY, binary, each, truth

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


class Callback(functools.partial[Any]):
    """A function of the program's that C may call."""

    def __reduce__(self) -> Any:
        return operator.getitem, (self.args, 0)


def callback(m: Machine, fn: Any) -> Any:
    return Callback(m.invoke, fn) if callable(fn) else fn


def _predicate(m: Machine, fn: Any) -> Any:
    return lambda item: truth(m, item if fn is None else m.invoke(fn, item))


def _spreading(m: Machine, fn: Any) -> Any:
    return lambda items: m.invoke(fn, *each(m, items))


lookaside(any, arity=ONE)(lambda m, items: any(truth(m, item) for item in each(m, items)))
lookaside(all, arity=ONE)(lambda m, items: all(truth(m, item) for item in each(m, items)))
lookaside(itertools.starmap, arity=TWO)(lambda m, fn, rows: map(_spreading(m, fn), each(m, rows)))
lookaside(itertools.compress, arity=TWO)(
    lambda m, items, flags: itertools.compress(each(m, items), map(_predicate(m, None), each(m, flags)))
)


@lookaside(iter, arity=range(1, 3))
def _iter(m: Machine, value: Any, sentinel: Any = MISSING) -> Any:
    if sentinel is MISSING:
        return operations.iterate(m, value)
    return m.call_native(iter, (callback(m, value), sentinel), {})


@lookaside(sum)
def _sum(m: Machine, items: Any, /, start: Any = 0) -> Any:
    items = list(each(m, items))
    if all(type(item) in operations.SCALARS for item in (start, *items)):
        return sum(items, start)  # which compensates for rounding
    return functools.reduce(functools.partial(binary, m, BINARY["+"]), items, start)


@lookaside(itertools.accumulate)
def _accumulate(m: Machine, /, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    step = functools.partial(binary, m, BINARY["+"]) if func is None else callback(m, func)
    return itertools.accumulate(each(m, iterable), step, initial=initial)


def _takes_iterables(
    fn: Any, iterables: slice, callbacks: tuple[int | str, ...] = (), adapt: Callable[..., Any] = callback
) -> None:
    @lookaside(fn)
    def stand_in(m: Machine, /, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        positions: list[int | str] = [*range(len(args))[iterables]]
        for place in (*positions, *{"iterable"}.intersection(kwargs)):
            if operations.iterates_in_python(m, arguments[place]):
                arguments[place] = each(m, arguments[place])
        for place in callbacks:
            if place in arguments:
                arguments[place] = adapt(m, arguments[place])
        return m.call_native(
            fn, tuple(arguments[i] for i in range(len(args))), {k: arguments[k] for k in kwargs}
        )


NONE, FIRST, SECOND, ALL, REST = slice(0), slice(1), slice(1, 2), slice(None), slice(1, None)
_fn: Any
for _fn in (list, tuple, set, frozenset, enumerate, collections.deque, math.prod, math.fsum):
    _takes_iterables(_fn, FIRST)
for _name in ("islice", "cycle", "pairwise", "tee", "batched"):
    if hasattr(itertools, _name):
        _takes_iterables(getattr(itertools, _name), FIRST)
for _fn in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations):
    _takes_iterables(_fn, FIRST)
for _fn in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    _takes_iterables(_fn, ALL)
for _fn in (list.extend, list.__iadd__, list.__init__, set.update, collections.deque.extend, str.join):
    _takes_iterables(_fn, REST)
for _name in ("union", "intersection", "difference", "issubset", "issuperset", "isdisjoint"):
    _takes_iterables(getattr(set, _name), REST)
_takes_iterables(tuple.__new__, SECOND)
for _fn in (bisect.bisect_left, bisect.bisect_right, bisect.insort_left, bisect.insort_right):
    _takes_iterables(_fn, NONE, ("key",))
for _fn in (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile):
    _takes_iterables(_fn, SECOND, (0,), _predicate)
for _fn in (re.Pattern.sub, re.Pattern.subn):
    _takes_iterables(_fn, NONE, (1, "repl"))
_takes_iterables(map, REST, (0,))
_takes_iterables(functools.reduce, SECOND, (0,))
_takes_iterables(functools.cmp_to_key, NONE, (0, "mycmp"))
_takes_iterables(itertools.groupby, FIRST, (1, "key"))


def _takes_items(fn: Any, position: int) -> None:
    @lookaside(fn)
    def stand_in(m: Machine, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == position + 1:
            source = args[position]
            if attributes.find(m, source, "keys") is not MISSING:
                items: Any = operations.mapping_items(m, source)
            else:
                items = [tuple(each(m, item)) for item in each(m, source)]
            for item in items:  # hashes each key where the tracer sees it
                m.call_native(dict.__contains__, ({}, item[0] if item else None), {})
            args = (*args[:position], items)
        if position and fn.__objclass__ is not dict and not is_builtin_class(type(args[0])):
            for key, value in [*(args[1] if len(args) > 1 else ()), *kwargs.items()]:
                operations.set_item(m, args[0], key, value)  # OrderedDict calls a subclass's __setitem__
            return None
        return m.call_native(fn, args, kwargs)


for _cls in (dict, collections.OrderedDict):
    _takes_items(_cls, 0)
    _takes_items(_cls.__init__, 1)
    _takes_items(_cls.update, 1)
