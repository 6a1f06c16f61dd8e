"""The trace of guards, and its summary for people."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
import textwrap
import types
from collections.abc import Callable, Sequence
from typing import Any

from sferic.ir.printer import Constant
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import RETURN, BoundSymbol
from sferic.ir.trace import Trace
from sferic.tracing.sources import Source, template_symbol

_MOST_LINES_IN_FULL = 100
_WIDTH = 100
_KINDS = {
    "classes": (type, types.MappingProxyType),
    "the globals of modules": (types.ModuleType, dict),
    "the code, defaults and closures of functions": (types.FunctionType, types.CellType),
}


@dataclasses.dataclass
class Guards:
    """When a trace holds, and where its inputs are."""

    parameters: list[Source]  # the function, and the call's positional and keyword arguments
    conditions: list[Source]  # by the number that the prologue returns for one that fails
    results: list[Source]  # the tensors in `Recorded.loaded`, then the outside objects for the epilogue
    reads_subclasses: bool
    had_handlers_on: bool  # which matters only then, and which no guard can ask while the prologue runs
    has_callers_modes: bool
    find_locks: Callable[..., Any] | None  # takes what the prologue does, and gives the locks to hold

    @functools.cached_property
    def prologue(self) -> Trace:
        return PrologueBuilder(self.parameters, self.conditions, self.results).build()


@dataclasses.dataclass(eq=False, repr=False)
class Prologue(Trace):
    """A long one prints as its summary. `format()` gives the whole text."""

    guards: Sequence[Source] = ()

    def __repr__(self) -> str:
        return self.format() if len(self.bound_symbols) <= _MOST_LINES_IN_FULL else self.summary()

    def summary(self) -> str:
        """The guards by the object that they check. Numbered objects, such as layers, share a line."""
        subjects: dict[str, list[str]] = collections.defaultdict(list)
        for guard in self.guards:
            subject, detail = _subject(guard)
            subjects[subject].append(detail)
        lines = [self.origin, f"{len(self.guards):,} guards, by object. Call format() for the whole text."]
        for subject in sorted(subjects, key=lambda subject: (subject in _KINDS, subject)):
            details = ", ".join(dict.fromkeys(filter(None, subjects[subject])))
            text = f"{len(subjects[subject]):5} on {subject}{': ' if details else ''}{details}"
            lines += textwrap.wrap(text, _WIDTH, subsequent_indent=" " * 11, max_lines=4, placeholder=" ...")
        return "\n".join(f"# {line}" for line in lines)


def _subject(guard: Source) -> tuple[str, str]:
    """The object that a guard is about, and which part of it."""
    start = guard.start
    first = guard.operands[0] if type(guard.operands[0]) is Source else guard
    if first.template.startswith("{}()") or (isinstance(start, Source) and start.operands):
        return "the state of torch and Python", str(first).partition("(")[0]
    if isinstance(start, Constant):
        kinds = (kind for kind, classes in _KINDS.items() if isinstance(start.value, classes))
        return next(kinds, "other objects"), start.hint.removesuffix("_attributes")
    *holders, name = [start.template, *(re.sub(r"^\d+$", "*", key) for key in guard.path)]
    return (".".join(holders), "" if name.startswith("_") else name) if holders else (name, "")


class PrologueBuilder:
    """A prologue returns the values that the other traces need, or the number of the guard that failed."""

    def __init__(
        self, parameters: Sequence[Source], guards: Sequence[Source], results: Sequence[Source]
    ) -> None:
        self._proxies = {source: Proxy(source.template) for source in parameters}
        self._parameters = tuple(self._proxies.values())
        self._guards, self._results = guards, results
        self._uses: collections.Counter[Source] = collections.Counter()
        self._bound_symbols: list[BoundSymbol] = []
        for source in (*guards, *results):
            self._count(source)

    def _count(self, source: Source) -> None:
        self._uses[source] += 1
        if self._uses[source] == 1:
            for operand in source.operands:
                if type(operand) is Source:
                    self._count(operand)

    def build(self) -> Trace:
        for number, guard in enumerate(self._guards):
            template, operands = self._flatten(guard, self._private_operand(guard))
            symbol = template_symbol("guard", f"if not ({template}): return {{}}")
            self._bound_symbols.append(symbol.bind(*operands, number))
        results = tuple(self._proxy(source) for source in self._results)
        origin = "Made by the interpreter: checks all that the computation assumed, and finds its inputs"
        lines = [*self._bound_symbols, RETURN.bind(results)]
        return Prologue("prologue", self._parameters, lines, origin, guards=self._guards)

    def _proxy(self, source: Source) -> Proxy:
        if source not in self._proxies:
            template, operands = self._flatten(source)
            self._proxies[source] = Proxy("_".join(source.path[-2:]) or None)
            load = template_symbol("load", template)
            self._bound_symbols.append(load.bind(*operands, output=self._proxies[source]))
        return self._proxies[source]

    def _private_operand(self, guard: Source) -> Source | None:
        """The first operand, if this guard uses it more than once and nothing else uses it."""
        first = guard.operands[0] if guard.operands else None
        if type(first) is not Source or first in self._proxies:
            return None
        return first if 1 < sum(operand is first for operand in guard.operands) == self._uses[first] else None

    def _flatten(self, source: Source, private: Source | None = None) -> tuple[str, list[Any]]:
        """An operand that is used once is written in place; one that is shared gets a variable.

        All private operands share one variable, since every variable past the 256th is slower to reach.
        """
        holes: list[str] = []
        operands = []
        for operand in source.operands:
            if type(operand) is not Source:
                holes.append("{}")
                operands.append(operand)
            elif operand is private and holes:
                holes.append("_")
            elif operand is private or (self._uses[operand] == 1 and operand not in self._proxies):
                template, inner = self._flatten(operand)
                holes.append(f"(_ := {template})" if operand is private else template)
                operands += inner
            else:
                holes.append("{}")
                operands.append(self._proxy(operand))
        return source.template.format(*holes), operands
