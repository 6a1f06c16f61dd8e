"""Follow the numbers that change between calls, such as a learning rate or an optimizer's count of steps.

A graph keeps the arguments of its launches. So once a number has changed, the kernels that can do so load it
from memory. Any other line gets a graph for each value, until the number turns out to be restless.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from sferic.ir.control import reads_a_size
from sferic.ir.proxies import NumberProxy, Proxy, TensorProxy
from sferic.ir.sizes import Symbolic
from sferic.ir.symbols import DELETE, BoundSymbol, numbers_in
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

_CALLS_OF_A_RESTLESS_NUMBER = 4  # in a row, each with a value that it has not had
_MOST_REMEMBERED = 256  # values of one number


class _Watch:
    def __init__(self) -> None:
        self._seen, self._streak = set[Any](), 0

    def note(self, value: Any) -> None:
        self._streak = 0 if value in self._seen else self._streak + 1
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(value)

    @property
    def has_changed(self) -> bool:
        return len(self._seen) > 1

    @property
    def is_restless(self) -> bool:
        return self._streak >= _CALLS_OF_A_RESTLESS_NUMBER


class ChangingNumbers:
    def __init__(self, trace: Trace) -> None:
        self.restless: set[Proxy] = set()
        self.stores: set[BoundSymbol] = set()  # the lines that put numbers in memory
        self._args, self._changed, self._stored = trace.args, set[Proxy](), set[Proxy]()
        self._lines: list[BoundSymbol] = []
        self._watches = {position: _Watch() for position in _positions_of_plain_numbers(trace)}

    def note(self, arguments: Sequence[Any]) -> bool:
        """Whether a number has changed for the first time in this call, or has become restless."""
        known = len(self._changed) + len(self.restless)
        for position, watch in list(self._watches.items()):
            watch.note(arguments[position])
            if watch.has_changed:
                self._changed.add(self._args[position])
            if watch.is_restless:
                self.restless.add(self._args[position])
                self._watches.pop(position, None)
        return len(self._changed) + len(self.restless) > known

    def through_memory(self, lines: list[BoundSymbol]) -> list[BoundSymbol]:
        """The numbers are stored before any other work. It gives the same lines until another one changes."""
        if self._stored == self._changed:
            return self._lines or lines
        self._stored = set(self._changed)
        opening = list(itertools.takewhile(reads_a_size, lines))
        at_hand = {*self._args, *(size for bound in opening for size in bound.results)}

        def is_wanted(number: Symbolic) -> bool:
            variables = number.spelling().variables
            return not self._stored.isdisjoint(variables) and at_hand.issuperset(variables)

        rest, stores, loading = lines[len(opening) :], [], dict[BoundSymbol, BoundSymbol]()
        executors: Any = dict.fromkeys(bound.sym.executor for bound in rest)
        for executor in filter(None, executors):
            claimed = [bound for bound in rest if bound.sym.executor is executor]
            if found := executor._with_stored_numbers(claimed, is_wanted):
                stores.append(found[0])
                loading |= found[1]
        self.stores = set(stores)
        self._lines = [*opening, *stores, *(loading.get(bound, bound) for bound in rest)]
        return self._lines


def _positions_of_plain_numbers(trace: Trace) -> list[int]:
    """Not those of sizes, which tend to come again."""
    tensors = leaves(
        [(b.operands, b.results) for b in trace.bound_symbols if b.sym is not DELETE], TensorProxy
    )
    sizes = {variable for number in numbers_in(tensors) for variable in number.spelling().variables}
    return [i for i, arg in enumerate(trace.args) if type(arg) is NumberProxy and arg not in sizes]
