"""Evaluate guards as they stand, which takes longer than printed Python but needs no compiling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sferic.ir.printer import MODULES, Constant
from sferic.tracing.prologue import Guards
from sferic.tracing.sources import Source


@functools.lru_cache(maxsize=1024)
def as_function(template: str, operand_count: int) -> Callable[..., Any]:
    names = [f"v{position}" for position in range(operand_count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", dict(MODULES))


class Walk:
    """One evaluation. `current` is the guard or the result that it has got to."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._values: dict[Source, Any] = {}
        self.current: Source | None = None

    def run(self, *call: Any) -> tuple[Any, ...] | int:
        """Takes and returns what the prologue does."""
        self._values = dict(zip(self._guards.parameters, call))
        for number, guard in enumerate(self._guards.conditions):
            if not self._evaluate(guard):
                return number
        return tuple(map(self._evaluate, self._guards.results))

    def value_of(self, operand: Any, *call: Any) -> Any:
        """One expression by itself, without the guards that come before it."""
        self._values = dict(zip(self._guards.parameters, call))
        return self._value(operand)

    def _evaluate(self, source: Source) -> Any:
        self.current = source
        return self._value(source)

    def _value(self, operand: Any) -> Any:
        if type(operand) is not Source:
            return operand.value if type(operand) is Constant else operand
        if operand not in self._values:
            operands = [self._value(inner) for inner in operand.operands]
            self._values[operand] = as_function(operand.template, len(operands))(*operands)
        return self._values[operand]
