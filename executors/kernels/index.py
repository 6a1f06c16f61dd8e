"""Positions in tensors, as sums of loop variables times constants."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sferic.ir.layout import Size

_serial_numbers = itertools.count()


class Atom:
    """An integer from 0 to `extent` - 1. `free` holds the loop variables that it depends on."""

    free: frozenset[Var]

    def __init__(self, extent: Size) -> None:
        self.extent = extent
        self.serial = next(_serial_numbers)


class Var(Atom):
    def __init__(self, extent: Size, name: str = "") -> None:
        super().__init__(extent)
        self.name = name
        self.free = frozenset([self])


def iterations(variables: Iterable[Var]) -> Size:
    return math.prod(var.extent for var in variables)


class Affine(NamedTuple):
    offset: Size = 0
    terms: tuple[tuple[Atom, Size], ...] = ()

    @staticmethod
    def of(atom: Atom) -> Affine:
        return Affine(0, ((atom, 1),) if atom.extent > 1 else ())

    @staticmethod
    def combine(parts: Iterable[tuple[Affine, Size]], offset: Size = 0) -> Affine:
        """The sum of the parts, each times its factor."""
        terms: dict[Atom, Size] = {}
        for part, factor in parts:
            offset += part.offset * factor
            for atom, stride in part.terms:
                terms[atom] = terms.get(atom, 0) + stride * factor
        return Affine(
            offset, tuple(sorted(((a, s) for a, s in terms.items() if s), key=lambda t: t[0].serial))
        )

    def shifted(self, distance: Size) -> Affine:
        return Affine(self.offset + distance, self.terms)

    def stride(self, atom: Atom) -> Size:
        return next((stride for term, stride in self.terms if term is atom), 0)

    def substitute(self, replacements: Mapping[Atom, Affine]) -> Affine:
        parts = ((replacements.get(atom, Affine(0, ((atom, 1),))), stride) for atom, stride in self.terms)
        return Affine.combine(parts, self.offset)

    @property
    def free(self) -> frozenset[Var]:
        return frozenset(var for atom, _ in self.terms for var in atom.free)

    @property
    def lowest(self) -> Size:
        return self.offset + sum(min(0, stride * (atom.extent - 1)) for atom, stride in self.terms)

    @property
    def highest(self) -> Size:
        return self.offset + sum(max(0, stride * (atom.extent - 1)) for atom, stride in self.terms)

    def enumerates(self, count: Size) -> bool:
        """Whether this takes each value below `count` exactly once as its variables run."""
        expected = 1
        for atom, stride in sorted(self.terms, key=lambda term: abs(term[1])):
            if not isinstance(atom, Var) or abs(stride) != expected:
                return False
            expected *= atom.extent
        return expected == count and self.lowest == 0


class Split(Exception):
    """Everything would be affine if the loop over `var` were replaced by a loop over each of `pieces`."""

    def __init__(self, var: Var, pieces: list[Affine]) -> None:
        self.var, self.pieces = var, pieces


class NotAffine(Exception):
    pass


def divide(position: Affine, divisor: Size) -> tuple[Affine, Affine]:
    """The quotient and the remainder. Raises Split if a loop has to become two nested loops first."""
    whole, rest = [], []
    for atom, stride in position.terms:
        times = int(math.copysign(abs(stride) // divisor, stride))
        whole.append((Affine.of(atom), times))
        rest.append((Affine.of(atom), stride - times * divisor))
    carry = Affine.combine(rest, position.offset).lowest // divisor
    remainder = Affine.combine(rest, position.offset - carry * divisor)
    if remainder.highest < divisor:
        return Affine.combine(whole, carry), remainder
    for atom, stride in remainder.terms:
        inner = divisor // abs(stride)
        if (
            isinstance(atom, Var)
            and divisor % stride == 0
            and atom.extent % inner == 0
            and atom.extent > inner
        ):
            high, low = Affine.of(Var(atom.extent // inner)), Affine.of(Var(inner))
            raise Split(atom, [Affine.combine([(high, inner), (low, 1)])])
    raise NotAffine


def is_below(position: Affine, boundary: Size) -> bool:
    """Raises Split if a loop has to become two loops in a row, one for each answer."""
    if position.highest < boundary or position.lowest >= boundary:
        return position.highest < boundary
    atom, stride = max(position.terms, key=lambda term: abs(term[1]))
    if not isinstance(atom, Var):
        raise NotAffine
    # The first value of the variable at which some position lies across the boundary.
    distance = boundary - position.highest if stride > 0 else position.lowest - boundary + 1
    at = max(1, min(atom.extent - 1, atom.extent - 1 - (-distance) // abs(stride)))
    raise Split(atom, [Affine.of(Var(at)), Affine.of(Var(atom.extent - at)).shifted(at)])
