"""Guarded exits: a trace that depends on a tensor's value checks it, and leaves if it has changed."""

from __future__ import annotations

from typing import Any

import torch


class Exit(BaseException):
    """The data takes the program along another path than the trace was made for."""


class GuardExit(Exit):
    """The guard at `position` among a trace's guards saw `value`, which the trace was not made for."""

    def __init__(self, position: int, value: Any) -> None:
        super().__init__(f"guard {position} saw {value!r}")
        self.position, self.value = position, value


class ConditionExit(Exit):
    """The condition with this number does not hold, for these values of its variables."""

    def __init__(self, number: int, values: tuple[Any, ...]) -> None:
        super().__init__(f"condition {number} does not hold for {values}")
        self.number, self.values = number, values


class CodesExit(Exit):
    """Frozen codes have values that the trace has no room for. It has not begun."""


def branch(holds: bool, number: int, *values: Any) -> None:
    """If the condition does not hold, the program takes another path."""
    if not holds:
        raise ConditionExit(number, values)


def runtime_assert(holds: bool, number: int, *values: Any) -> None:
    """If the condition does not hold, the program raises, which it is left to do by itself."""
    if not holds:
        raise ConditionExit(number, values)


def outcome_key(value: Any) -> str:
    """Equal for interchangeable outcomes: NaN matches NaN, and -0.0 does not match 0.0."""
    return repr(value)


def guard(value: Any, expected: Any, position: int) -> None:
    if value is not expected and outcome_key(value) != outcome_key(expected):
        raise GuardExit(position, value)


def geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(tensor.shape), tensor.stride()
