"""A size is an int, or a Symbolic number that is known only when the trace runs.

Code that is written for ints stays right on Symbolic ones: a comparison answers for the call that is being
traced, and makes the trace depend on that answer. The functions here ask without adding such a guard.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from sferic.ir.symbolic.solver import Solver

__all__ = [
    "Shape",
    "Size",
    "Symbolic",
    "are_same",
    "can_rely_on",
    "current_value",
    "exact_quotient",
    "fixed",
    "hint",
    "identity",
    "is_one",
    "is_static",
    "is_zero",
    "simplified",
    "surely",
]

Size: TypeAlias = Any
"""A length, a stride or an offset: an int or a Symbolic."""

Shape: TypeAlias = tuple[Size, ...]

Limits: TypeAlias = tuple[float, float]
NO_LIMITS, SIZE_LIMITS = (-math.inf, math.inf), (0, 2**56)
INT64_LIMITS, FLOAT_LIMITS = (-(2**63), 2**63 - 1), (-sys.float_info.max, sys.float_info.max)


class SymbolicShape(tuple[Size, ...]):
    """A `torch.Size` with Symbolic numbers in it, which the real one cannot hold."""


class Spelling(NamedTuple):
    """A Python expression, with a `{}` for each of the variables."""

    template: str
    variables: tuple[Any, ...] = ()

    def fill(self, name: Callable[[Any], str]) -> str:
        return self.template.format(*map(name, self.variables))

    def __str__(self) -> str:
        return self.fill(lambda variable: variable.name or variable.hint)


def _arithmetic(symbol: str) -> tuple[Any, Any]:
    def method(self: Symbolic, other: Any) -> Any:
        return self.solver.calculate(symbol, self, other) if is_number(other) else NotImplemented

    def reflected(self: Symbolic, other: Any) -> Any:
        return self.solver.calculate(symbol, other, self) if is_number(other) else NotImplemented

    return method, reflected


def _comparison(symbol: str) -> Any:
    def method(self: Symbolic, other: Any) -> Any:
        return self.solver.decide(symbol, self, other) if is_number(other) else NotImplemented

    return method


class Symbolic:
    """An int or a float that is computed from a trace's variables. Equal expressions are one object."""

    __slots__ = ("expr", "is_float", "solver")

    def __init__(self, solver: Solver, expr: Any, is_float: bool) -> None:
        self.solver, self.expr, self.is_float = solver, expr, is_float

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __pow__, __rpow__ = _arithmetic("**")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self.solver.call("-", self) if self.is_float else self * -1

    def __abs__(self) -> Any:
        return self.solver.call("abs", self) if self.is_float else self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self.solver.fix(self))

    def __int__(self) -> int:
        return int(self.solver.fix(self))

    def __float__(self) -> float:
        return float(self.solver.fix(self))

    def spelling(self) -> Spelling:
        return self.solver.spell(self)

    def __repr__(self) -> str:
        return str(self.spelling())


def is_number(value: Any) -> bool:
    return type(value) is Symbolic or isinstance(value, (int, float))


def is_float(number: Any) -> bool:
    return number.is_float if type(number) is Symbolic else isinstance(number, float)


def hint(size: Size) -> Any:
    """A typical value, for choices that change speed and nothing else."""
    return size.solver.example(size) if type(size) is Symbolic else size


def current_value(size: Size) -> Any:
    """The value in the call that is being traced."""
    return size.solver.value(size) if type(size) is Symbolic else size


def fixed(size: Size) -> Any:
    """The value in the call that is being traced, to which the trace is then restricted."""
    return size.solver.fix(size) if type(size) is Symbolic else size


def simplified(size: Size) -> Size:
    """The size in the light of all that has been learnt since it was made, which may make it an int."""
    return size.solver.simplify(size) if type(size) is Symbolic else size


def abbreviated(size: Size) -> Size:
    """For a step of a calculation that may go on and on: a long expression becomes a variable."""
    return size.solver.abbreviated(size) if type(size) is Symbolic else size


def running_totals(sizes: Iterable[Size]) -> list[Size]:
    """From 0 to the sum of all."""
    return list(itertools.accumulate(sizes, lambda total, size: abbreviated(total + size), initial=0))


def fits(number: Any, limits: Limits) -> bool:
    """Whether it is within the limits, as infinities and NaN always are. The answer becomes a guard."""
    if type(number) is Symbolic:
        return number.solver.fits(number, *limits)
    return limits[0] <= number <= limits[1] or (isinstance(number, float) and not math.isfinite(number))


def is_static(size: Size) -> bool:
    return type(simplified(size)) is not Symbolic


COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def surely(left: Size, symbol: str, right: Size) -> bool:
    """Whether the comparison is known to hold in every call."""
    if type(left) is not Symbolic and type(right) is not Symbolic:
        return COMPARISONS[symbol](left, right)
    return solver_of(left, right).known(symbol, left, right) is True


def can_rely_on(left: Size, symbol: str, right: Size) -> bool:
    """Whether the comparison holds, for a choice whose other side is always right.

    It becomes a guard if it holds now and the prologue can check it.
    """
    if surely(left, symbol, right):
        return True
    holds = COMPARISONS[symbol](current_value(left), current_value(right))
    return (
        holds and not solver_of(left, right).depends_on_data(left, right) and COMPARISONS[symbol](left, right)
    )


def identity(size: Size) -> Any:
    """What to compare in place of a size, to ask whether two are the same expression."""
    size = simplified(size)
    return (id(size),) if type(size) is Symbolic else size


def is_one(size: Size) -> bool:
    return surely(size, "==", 1)


def is_zero(size: Size) -> bool:
    return surely(size, "==", 0)


def are_same(first: Iterable[Size], second: Iterable[Size]) -> bool:
    first, second = tuple(first), tuple(second)
    return len(first) == len(second) and all(a is b or surely(a, "==", b) for a, b in zip(first, second))


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor`, if that is known to be whole."""
    if type(dividend) is not Symbolic and type(divisor) is not Symbolic:
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    return solver_of(dividend, divisor).exact_quotient(dividend, divisor)


class NoShape(ValueError):
    """A shape rule has no answer: eager raises for these arguments, or the rule does not cover them."""


def expect(left: Size, symbol: str, right: Size) -> None:
    """Require a comparison without which eager raises. A runtime assertion checks what is not known."""
    if type(left) is not Symbolic and type(right) is not Symbolic:
        holds = COMPARISONS[symbol](left, right)
    else:
        holds = solver_of(left, right).decide(symbol, left, right, is_assertion=True)
    if not holds:
        raise NoShape(f"expected {left} {symbol} {right}")


def solver_of(*numbers: Any) -> Solver:
    return next(number.solver for number in numbers if type(number) is Symbolic)
