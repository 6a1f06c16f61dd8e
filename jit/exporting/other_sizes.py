"""What a trace assumes about the sizes of its arguments, and sizes for which that does not hold."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sferic.checking.walking import as_function
from sferic.exporting.calls import Dimension, ExampleCall, Sizes
from sferic.ir.printer import Constant
from sferic.tracing.sources import Source

LARGEST_TRIED = 1024  # tracing takes tensors of that size
_SMALL = range(16, 1, -1)  # at which a convolution or a slice may leave a single element
_LARGE = [2**exponent for exponent in range(11, 21)]

Group = frozenset[Dimension]


class _Guard(NamedTuple):
    template: str
    operands: tuple[Any, ...]  # dimensions and constants

    def holds(self, sizes: Sizes) -> bool:
        values = (sizes[operand] if type(operand) is Dimension else operand for operand in self.operands)
        try:
            return as_function(self.template, len(self.operands))(*values)
        except (ArithmeticError, ValueError):
            return False

    def reads(self, group: Group) -> bool:
        return not group.isdisjoint(self.operands)


class SizeAssumptions:
    """`ties` has the symbolic sizes and integers of a call. Those of one group are the same variable."""

    def __init__(self, call: ExampleCall, ties: list[Group], guards: Iterable[Source]) -> None:
        self.sizes, self._ties = call.sizes(), ties
        self._free = frozenset().union(*ties)
        self._groups = _with_their_counts(ties, self.sizes, call.state)
        first_places = call.first_places()

        def operand_for(source: Any) -> Any:
            if type(source) is not Source:
                return source.value if type(source) is Constant else source
            whole, dim = source.operands if source.template == "{}.shape[{}]" else (source, None)
            return Dimension(first_places.get(str(whole), ""), dim)

        self._guards: list[_Guard] = []
        for source in guards if ties else ():
            guard = _Guard(source.template, tuple(map(operand_for, source.operands)))
            read = [operand for operand in guard.operands if type(operand) is Dimension]
            if read and self.sizes.keys() >= set(read) and guard not in self._guards:
                self._guards.append(guard)

    def accepts(self, sizes: Sizes) -> bool:
        return (
            all(dim in self._free or sizes[dim] == size for dim, size in self.sizes.items())
            and all(len({sizes[dim] for dim in group}) == 1 for group in self._ties)
            and all(guard.holds(sizes) for guard in self._guards)
        )

    def keeps_equations(self, sizes: Sizes) -> bool:
        return all(equation.holds(sizes) for equation in self._equations())

    def broken_by(self, sizes: Sizes, names: dict[str, str]) -> str:
        """The first assumption that does not hold. `names` has the user's name for each place."""
        guard = next(guard for guard in self._guards if not guard.holds(sizes))
        return guard.template.format(
            *(x.spelled(names) if type(x) is Dimension else x for x in guard.operands)
        )

    def with_a_one(self) -> Iterator[Sizes]:
        """A symbolic size is at least 2, since torch treats 1 apart."""
        for group in itertools.filterfalse(_is_count, self._groups):
            yield self._changed(group, 1) or self.sizes | dict.fromkeys(group, 1)

    def others(self) -> Iterator[Sizes]:
        """Small ones, and the nearest on either side that break each assumption."""
        yield self.sizes | {dim: 1 for dim in self._free if dim.dim is not None}
        for group in self._groups:
            for guard in self._guards:
                yield from self._breaking(guard, group) if guard.reads(group) else ()
            small = (size for size in _SMALL if size < self._size_of(group) and not _is_count(group))
            yield from filter(None, (self._changed(group, size) for size in small))
        for count in filter(_is_count, self._ties):  # it goes on alone once a sliding window is full
            sizes = self.sizes | dict.fromkeys(count, self._size_of(count) + 1)
            if not all(guard.holds(sizes) for guard in self._guards if guard not in self._equations()):
                yield sizes

    def _size_of(self, group: Group) -> int:
        return self.sizes[next(iter(group))]

    def _breaking(self, guard: _Guard, group: Group) -> Iterator[Sizes]:
        own = self._size_of(group)
        marks = own, *map(int, re.findall(r"\d+", guard.template))
        near = {mark + step for mark in marks for step in (-1, 0, 1) if 0 < mark + step <= _LARGE[-1]}
        tried = sorted({*range(1, LARGEST_TRIED + 1), *_LARGE, *near})
        its_own = [g for g in self._equations(but=guard) if self._free.intersection(g.operands) <= group]
        for side in ([n for n in reversed(tried) if n < own], [n for n in tried if n > own]):
            for size in side:
                sizes = self.sizes | dict.fromkeys(group, size)
                if not guard.holds(sizes) and all(equation.holds(sizes) for equation in its_own):
                    yield self._changed(group, size, but=guard) or sizes
                    break

    def _equations(self, but: _Guard | None = None) -> list[_Guard]:
        return [guard for guard in self._guards if " == " in guard.template and guard is not but]

    def _changed(self, group: Group, size: int, but: _Guard | None = None) -> Sizes | None:
        """The other sizes follow as the equations between them require. None if they cannot."""
        sizes, equations = self.sizes | dict.fromkeys(group, size), self._equations(but)
        waiting = [other for other in self._groups if other != group]
        while broken := [equation for equation in equations if not equation.holds(sizes)]:
            if (other := next((each for each in waiting if broken[0].reads(each)), None)) is None:
                return None
            waiting.remove(other)
            # Those that read a size which is still to follow can be put right then.
            due = [broken[0], *(each for each in equations if not any(map(each.reads, waiting)))]
            mine, its = self._size_of(group), self._size_of(other)
            likely = its * size // (mine or 1), its + size - mine
            options = (
                sizes | dict.fromkeys(other, n) for n in (*likely, *range(1, LARGEST_TRIED + 1)) if n > 0
            )
            sizes = next((option for option in options if all(each.holds(option) for each in due)), sizes)
        return sizes


def _is_count(group: Group) -> bool:
    return all(dim.dim is None for dim in group)


def _with_their_counts(ties: list[Group], sizes: Sizes, state: frozenset[str]) -> list[Group]:
    """An integer of the state that equals one of the state's sizes is taken to count it."""
    groups = [group for group in ties if not _is_count(group)]
    for count in filter(_is_count, ties):
        value = sizes[next(iter(count))]
        counted = (
            g for g in groups if any(d.dim is not None and d.place in state and sizes[d] == value for d in g)
        )
        if (group := next(counted, None)) is None:
            groups.append(count)
        else:
            groups[groups.index(group)] = group | count
    return groups
