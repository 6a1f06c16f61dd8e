"""A size is an int, or a Symbolic number that is known only when the trace runs.

Code that is written for ints stays right on Symbolic ones: a comparison answers for the call that is being
traced, and makes the trace depend on that answer. The functions here ask without adding such a guard.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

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

Size: TypeAlias = "int | Symbolic"
"""A length, a stride or an offset: an int or a Symbolic."""

Number: TypeAlias = "float | Symbolic"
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


class SizeSolver(Protocol):
    """What a Symbolic number asks of the compilation that it belongs to. See symbolic/solver.py."""

    observations: dict[Any, Any]

    def calculate(self, symbol: str, left: Number, right: Number) -> Any: ...
    def call(self, function: str, *arguments: Number) -> Any: ...
    def rounded(self, function: str, number: Symbolic) -> Size: ...
    def simplify(self, number: Size) -> Size: ...
    def abbreviated(self, number: Symbolic) -> Size: ...
    def exact_quotient(self, dividend: Size, divisor: Size) -> Size | None: ...
    def spell(self, number: Number, in_atoms: bool = False) -> Spelling: ...
    def example(self, number: Symbolic) -> int: ...
    def value(self, number: Symbolic) -> int: ...
    def fix(self, number: Symbolic) -> int: ...
    def known(self, symbol: str, left: Number, right: Number) -> bool | None: ...
    def decide(self, symbol: str, left: Number, right: Number, is_assertion: bool = False) -> bool: ...
    def fits(self, number: Symbolic, lower: float, upper: float) -> bool: ...
    def depends_on_data(self, *numbers: Number) -> bool: ...
    def variables_behind(self, number: Symbolic) -> Iterable[Any]: ...
    def extreme(self, function: str, left: Number, right: Number, may_guard: bool = True) -> Any: ...
    def without_branching_on_data(self) -> AbstractContextManager[None]: ...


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

    def __init__(self, solver: SizeSolver, expr: Any, is_float: bool) -> None:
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


def is_number(value: object) -> bool:
    return type(value) is Symbolic or isinstance(value, (int, float))


def is_float(number: Number) -> bool:
    return number.is_float if type(number) is Symbolic else isinstance(number, float)


def hint(size: Size) -> int:
    """A typical value, for choices that change speed and nothing else."""
    return size.solver.example(size) if isinstance(size, Symbolic) else size


def current_value(size: Size) -> int:
    """The value in the call that is being traced."""
    return size.solver.value(size) if isinstance(size, Symbolic) else size


def fixed(size: Size) -> int:
    """The value in the call that is being traced, to which the trace is then restricted."""
    return size.solver.fix(size) if isinstance(size, Symbolic) else size


def simplified(size: Size) -> Size:
    """The size in the light of all that has been learnt since it was made, which may make it an int."""
    return size.solver.simplify(size) if isinstance(size, Symbolic) else size


def abbreviated(size: Size) -> Size:
    """For a step of a calculation that may go on and on: a long expression becomes a variable."""
    return size.solver.abbreviated(size) if isinstance(size, Symbolic) else size


def extreme(function: str, left: Number, right: Number) -> Any:
    """`min` or `max` of two numbers of one type, of which one is Symbolic, as a formula for both outcomes."""
    return abbreviated(solver_of(left, right).extreme(function, left, right, may_guard=False))


def running_totals(sizes: Iterable[Size]) -> list[Size]:
    """From 0 to the sum of all."""
    totals: list[Size] = [0]
    for size in sizes:
        totals.append(abbreviated(totals[-1] + size))
    return totals


def fits(number: Number, limits: Limits) -> bool:
    """Whether it is within the limits, as infinities and NaN always are. The answer becomes a guard."""
    if type(number) is Symbolic:
        return number.solver.fits(number, *limits)
    return limits[0] <= number <= limits[1] or (isinstance(number, float) and not math.isfinite(number))


def ints(sizes: Sequence[Size]) -> Sequence[int]:
    """The sizes of a real tensor's layout, or of an evaluated one, as the type that torch asks for."""
    return cast("Sequence[int]", sizes)


def is_static(size: Size) -> bool:
    return type(simplified(size)) is not Symbolic


def is_from_data(size: Size) -> bool:
    return type(size) is Symbolic and size.solver.depends_on_data(size)


COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def surely(left: Number, symbol: str, right: Number) -> bool:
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


def identity(size: Size) -> Hashable:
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


def solver_of(*numbers: object) -> SizeSolver:
    return next(number.solver for number in numbers if type(number) is Symbolic)
