"""The one walk that applies rules to a trace's lines, and to the lines inside its calls."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from sferic.ir.aten.traits import operator_name
from sferic.ir.caching import cached_property
from sferic.ir.patterns.spellings import family
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import BoundSymbol, Level


class Block:
    """The lines of a trace or of one call. Its tables are made only if a pattern looks past one line."""

    def __init__(self, lines: Sequence[BoundSymbol]) -> None:
        self.lines = lines

    @cached_property
    def producers(self) -> dict[Proxy, BoundSymbol]:
        return {proxy: line for line in self.lines for proxy in line.results}

    @cached_property
    def positions(self) -> dict[BoundSymbol, int]:
        return {line: position for position, line in enumerate(self.lines)}


class Pattern(Protocol):
    families: Collection[str]  # of the lines at which a match can end

    def matches(self, last: BoundSymbol, block: Block) -> Iterable[BoundSymbol]:
        """For each match that ends at `last`, one line from what the pattern captured to those results."""


class OperatorPattern:
    """Any use of one ATen operator."""

    def __init__(self, op: OpOverload) -> None:
        self._op = op
        self.families: Collection[str] = [family(operator_name(op))]

    def matches(self, last: BoundSymbol, block: Block) -> Iterator[BoundSymbol]:
        if last.sym.fn is self._op and last.sym.level is Level.ATEN:
            yield last


class Rule(NamedTuple):
    pattern: Pattern
    replace: Callable[[BoundSymbol], Sequence[BoundSymbol] | None]  # the same results, or None to decline


def apply_rules(
    lines: Sequence[BoundSymbol],
    rules: Iterable[Rule],
    enters: Callable[[BoundSymbol], Any] = lambda call: True,
    opens_calls: bool = False,
) -> list[BoundSymbol]:
    """The first rule that accepts a match replaces its last line. The others are left to dead code removal.

    What a rule has made is not matched again, so the walk ends. A call whose parts have changed stays one
    line, which an executor may still run whole, unless the walk `opens_calls`.
    """
    rules_by_family = collections.defaultdict(list)
    for rule in rules:
        for name in rule.pattern.families:
            rules_by_family[name].append(rule)

    def replaced(line: BoundSymbol, block: Block) -> Sequence[BoundSymbol]:
        for rule in rules_by_family.get(family(line.sym.name), ()):
            for match in rule.pattern.matches(line, block):
                if (made := rule.replace(match)) is not None:
                    return made
        if line.sym.level is Level.CALL and line.subsymbols and enters(line):
            parts = tuple(walk(line.subsymbols))
            if parts != line.subsymbols:
                return parts if opens_calls else [line.replace(subsymbols=parts)]
        return [line]

    def walk(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
        block = Block(lines)
        return [made for line in lines for made in replaced(line, block)]

    return walk(lines)
