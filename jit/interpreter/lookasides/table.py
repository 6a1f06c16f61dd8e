"""The table of lookasides: functions that the machine calls in place of others.

A row is found by the callee itself, by its code, by its class, or by a test on it. Its lookaside takes the
machine and then the call's arguments. It gives the call's result, or DECLINED to leave that to the next row.

The rows for the callee itself are asked first and then those for its code, the newest first, so that one can
go in front of another. The rules by class or by test follow, in the order in which they were written.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

from sferic.interpreter.native import is_permanent

Lookaside = Callable[..., Any]
_Lookaside = TypeVar("_Lookaside", bound=Lookaside)

DECLINED: Any = object()
ONE, TWO, THREE = range(1, 2), range(2, 3), range(3, 4)


class Stage(enum.IntEnum):
    """When a row is asked. Instructions and lookasides that call C themselves begin at the second."""

    CALL = 0  # the program calls something
    BEFORE_C = 1  # that is written in C, and is about to run
    IN_C = 2  # the row lets it run, and the tracer watches what it calls in turn


CALL, BEFORE_C, IN_C = Stage


class _Row(NamedTuple):
    run: Lookaside
    takes_callee: bool
    arity: range | None
    when: Callable[[Any], Any] | None = None


_Rows = tuple[_Row, ...]
_Rule = tuple[type | tuple[type, ...], _Row]


@functools.lru_cache(maxsize=16)
def _test_results(rules: tuple[_Rule, ...]) -> dict[int, tuple[Any, _Rows]]:
    """The rows that each callee has passed, by its id. Every trace has a table, and they share these."""
    return {}


class _Section:
    """The rows of one stage."""

    def __init__(self) -> None:
        self.keyed: dict[int, _Rows] = {}  # by the id of a callee or of its code
        self.rules: tuple[_Rule, ...] = ()
        self._rules_by_class: dict[type, _Rows] = {}
        self._tested = _test_results(self.rules)

    def add_rules(self, *rules: _Rule) -> None:
        self.rules += rules
        self._rules_by_class, self._tested = {}, _test_results(self.rules)

    def rules_for(self, fn: Any) -> _Rows:
        """Most calls are to a few functions of C's, so each of those is tested only once."""
        if (tested := self._tested.get(id(fn))) is not None:
            return tested[1]
        kind = type(fn)
        if (rows := self._rules_by_class.get(kind)) is None:
            rows = tuple(row for classes, row in self.rules if issubclass(kind, classes))
            self._rules_by_class[kind] = rows
        if kind is not FunctionType and is_permanent(fn):
            rows = tuple(row._replace(when=None) for row in rows if row.when is None or row.when(fn))
            self._tested[id(fn)] = fn, rows  # which keeps the id valid
        return rows


class Lookasides:
    """Call the table to get a decorator that adds rows to it."""

    def __init__(self, *tables: Lookasides) -> None:
        """It begins with the rows of `tables`."""
        self._sections = [_Section() for _ in Stage]
        self._keys: list[Any] = [*tables]  # keeps the ids valid
        self.modules_in_c: set[str] = set()  # those that hold a row of the stage IN_C
        for table in tables:
            self.modules_in_c |= table.modules_in_c
            for own, other in zip(self._sections, table._sections):
                own.keyed |= {key: rows + own.keyed.get(key, ()) for key, rows in other.keyed.items()}
                own.add_rules(*other.rules)

    def __call__(
        self,
        *keys: Any,
        of_class: type | tuple[type, ...] | None = None,
        when: Callable[[Any], Any] | None = None,
        stage: Stage = CALL,
        arity: range | None = None,
        with_original: bool = False,
    ) -> Callable[[_Lookaside], _Lookaside]:
        """
        keys: callees, or code objects, each of which stands for all of its closures.
        of_class, when: a rule for the callees of these classes that pass this test, which sees only them.
        arity: a call with keywords or with another number of arguments is declined.
        with_original: the lookaside gets the callee before the machine. Those for code and rules always do.
        """

        def register(run: _Lookaside) -> _Lookaside:
            section = self._sections[stage]
            self._keys += keys
            for key in keys:
                row = _Row(run, with_original or type(key) is CodeType, arity)
                section.keyed[id(key)] = (row, *section.keyed.get(id(key), ()))
            if of_class is not None or when is not None:
                section.add_rules((of_class or object, _Row(run, True, arity, when)))
            if stage is IN_C:
                self.modules_in_c.add(run.__globals__["__name__"])
            return run

        return register

    def has_row_for(self, fn: Any) -> bool:
        return id(fn) in self._sections[CALL].keyed

    @contextmanager
    def without_rows_for(self, fn: Any) -> Iterator[None]:
        keyed = self._sections[CALL].keyed
        rows = keyed.pop(id(fn))
        try:
            yield
        finally:
            keyed[id(fn)] = rows

    def answer(
        self, stage: Stage, m: Any, fn: Any, args: tuple[Any, ...], kwargs: Any, only_rules: bool = False
    ) -> Any:
        """What the first row gives that does not decline the call, or else DECLINED."""
        section = self._sections[stage]
        rows = section.rules_for(fn)
        if not only_rules:
            if type(fn) is FunctionType:
                rows = section.keyed.get(id(fn.__code__), ()) + rows
            rows = section.keyed.get(id(fn), ()) + rows
        for run, takes_callee, arity, when in rows:
            if (arity is None or (len(args) in arity and not kwargs)) and (when is None or when(fn)):
                result = run(fn, m, *args, **kwargs) if takes_callee else run(m, *args, **kwargs)
                if result is not DECLINED:
                    return result
        return DECLINED


lookaside = Lookasides()  # for the language itself
tracing_lookaside = Lookasides()  # what the tracer adds
