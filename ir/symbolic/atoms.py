"""Polynomials over atoms, which are a trace's variables and whatever else is not a sum or a product."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from sferic.ir.proxies import NumberProxy
from sferic.ir.sizes import Spelling

Expr = Any  # an expanded sympy polynomial with integer coefficients
Term = tuple[int, tuple[Any, ...]]  # a coefficient, and the symbols that it is multiplied by

_HUGE = 2**512  # a bound beyond this is widened, since a float could not hold a product of two

_NEEDS_NO_BRACKETS = re.compile(r"\{\}|[\d.]+(e-?\d+)?|[\w.]+\([^()]*\)")


@dataclasses.dataclass(eq=False)
class Atom:
    """`value` is what it is in the traced call. `example` is the same, but avoids 0 and 1 where it can.

    The range of a float says nothing about infinities and NaN.
    """

    number: int  # in order of creation
    spelling: Spelling
    value: Any
    example: Any
    lower: float = -math.inf
    upper: float = math.inf
    variable: NumberProxy | None = None
    remainder_of: tuple[Any, Any] | None = None
    abbreviates: Expr | None = None


@functools.lru_cache(maxsize=2**14)
def terms(expr: Expr) -> tuple[Term, ...]:
    found = []
    for monomial, coefficient in expr.as_coefficients_dict().items():
        powers = {} if monomial == 1 else monomial.as_powers_dict()
        symbols = sorted((s for s, power in powers.items() for _ in range(power)), key=lambda s: s.name)
        found.append((int(coefficient), tuple(symbols)))
    return tuple(sorted(found, key=lambda term: (-len(term[1]), term[0] < 0, [s.name for s in term[1]])))


def evaluate(expr: Expr, value_of: Callable[[Any], Any]) -> Any:
    if expr.is_Symbol:  # which may stand for a float
        return value_of(expr)
    return sum(coefficient * math.prod(map(value_of, symbols)) for coefficient, symbols in terms(expr))


def run(spelling: Spelling, value_of: Callable[[NumberProxy], Any]) -> Any:
    """The value of an expression that Sferic has spelled, given those of its variables."""
    return _compiled(spelling.template, len(spelling.variables))(*map(value_of, spelling.variables))


@functools.lru_cache(maxsize=2**12)
def _compiled(template: str, count: int) -> Callable[..., Any]:
    names = [f"v{i}" for i in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", {"math": math})


def literal(value: Any) -> Spelling:
    if isinstance(value, float) and not math.isfinite(value):
        return Spelling("math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf")
    return Spelling(repr(value))


def joined(template: str, parts: Iterable[Spelling]) -> Spelling:
    parts = list(parts)
    variables = tuple(variable for part in parts for variable in part.variables)
    return Spelling(template.format(*(part.template for part in parts)), variables)


def bracketed(spelling: Spelling) -> Spelling:
    return spelling if _NEEDS_NO_BRACKETS.fullmatch(spelling.template) else joined("({})", [spelling])


def spell(expr: Expr, spell_atom: Callable[[Any], Spelling]) -> Spelling:
    if expr.is_Symbol:
        return spell_atom(expr)
    template, parts = "", []
    for coefficient, symbols in terms(expr):
        factors = ["{}"] * len(symbols)
        if abs(coefficient) != 1 or not symbols:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if template else "-") if coefficient < 0 else " + " if template else ""
        template += sign + " * ".join(factors)
        parts += [bracketed(spell_atom(symbol)) for symbol in symbols]
    return joined(template, parts)


def bounds(expr: Expr, atom_of: Callable[[Any], Atom]) -> tuple[float, float]:
    """The least and the most that the polynomial can be, going by each atom's range alone."""
    lower: float = 0
    upper: float = 0
    for coefficient, symbols in terms(expr):
        ends: list[float] = [coefficient]
        for atom in map(atom_of, symbols):
            ends = [a * b if a and b else 0 for a in _widened(ends) for b in (atom.lower, atom.upper)]
        least, most = _widened(ends)
        lower, upper = lower + least, upper + most
    return lower, upper


def _widened(ends: list[float]) -> tuple[float, float]:
    least, most = min(ends), max(ends)
    return -math.inf if least < -_HUGE else min(least, _HUGE), math.inf if most > _HUGE else max(most, -_HUGE)


def is_never_negative(expr: Expr, atom_of: Callable[[Any], Atom]) -> bool:
    if bounds(expr, atom_of)[0] >= 0:
        return True
    # Counted from the atoms' least values, `a * b - a` becomes a sum with no negative part.
    polynomial = terms(expr)
    least = {symbol.name: atom_of(symbol).lower for _, symbols in polynomial for symbol in symbols}
    if len(polynomial[0][1]) < 2 or -math.inf in least.values():
        return False
    shifted: collections.Counter[tuple[str, ...]] = collections.Counter()
    for coefficient, symbols in polynomial:
        for names, factor in _multiplied_out(tuple((s.name, int(least[s.name])) for s in symbols)):
            shifted[names] += coefficient * factor
    return all(coefficient >= 0 for coefficient in shifted.values())


@functools.lru_cache(maxsize=2**12)
def _multiplied_out(sums: tuple[tuple[str, int], ...]) -> tuple[tuple[tuple[str, ...], int], ...]:
    """The terms of a product of sums, each of an atom and a number. Sympy takes far longer to find them."""
    if not sums:
        return (((), 1),)
    name, number = sums[-1]
    found: collections.Counter[tuple[str, ...]] = collections.Counter()
    for names, factor in _multiplied_out(sums[:-1]):
        found[*names, name] += factor
        found[names] += factor * number
    return tuple((names, factor) for names, factor in found.items() if factor)
