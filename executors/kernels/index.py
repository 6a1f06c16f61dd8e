"""Positions in tensors, as sums of loop variables times constants."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sferic.ir.sizes import Size, exact_quotient, hint, is_one, is_static, is_zero, simplified, surely

_serial_numbers = itertools.count()


class IndexAtom:
    """An integer from 0 to `extent` - 1. `free` holds the loop variables that it depends on."""

    free: frozenset[Var]

    def __init__(self, extent: Size) -> None:
        self.extent = simplified(extent)
        self.serial = next(_serial_numbers)


class Var(IndexAtom):
    def __init__(self, extent: Size, name: str = "") -> None:
        super().__init__(extent)
        self.name = name
        self.free = frozenset([self])


def iterations(variables: Iterable[Var]) -> Size:
    return math.prod(var.extent for var in variables)


class Affine(NamedTuple):
    offset: Size = 0
    terms: tuple[tuple[IndexAtom, Size], ...] = ()

    @staticmethod
    def of(atom: IndexAtom) -> Affine:
        return Affine(0, () if is_static(atom.extent) and atom.extent <= 1 else ((atom, 1),))

    @staticmethod
    def combine(parts: Iterable[tuple[Affine, Size]], offset: Size = 0) -> Affine:
        """The sum of the parts, each times its factor."""
        terms: dict[IndexAtom, Size] = {}
        for part, factor in parts:
            offset += part.offset * factor
            for atom, stride in part.terms:
                terms[atom] = terms.get(atom, 0) + stride * factor
        moving = ((atom, stride) for atom, stride in terms.items() if not is_zero(stride))
        return Affine(simplified(offset), tuple(sorted(moving, key=lambda term: term[0].serial)))

    def shifted(self, distance: Size) -> Affine:
        return Affine(self.offset + distance, self.terms)

    def stride(self, atom: IndexAtom) -> Size:
        return next((stride for term, stride in self.terms if term is atom), 0)

    def substitute(self, replacements: Mapping[IndexAtom, Affine]) -> Affine:
        parts = ((replacements.get(atom, Affine(0, ((atom, 1),))), stride) for atom, stride in self.terms)
        return Affine.combine(parts, self.offset)

    @property
    def is_plain(self) -> bool:
        """Whether it is made of loop variables alone, with nothing looked up."""
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    @property
    def free(self) -> frozenset[Var]:
        return frozenset(var for atom, _ in self.terms for var in atom.free)

    @property
    def lowest(self) -> Size:
        return self.offset + sum(stride * (atom.extent - 1) for atom, stride in self.terms if stride < 0)

    @property
    def highest(self) -> Size:
        return self.offset + sum(stride * (atom.extent - 1) for atom, stride in self.terms if stride >= 0)

    def enumerates(self, count: Size) -> bool:
        """Whether this takes each value below `count` exactly once as its variables run."""
        expected = 1
        for atom, stride in sorted(self.terms, key=lambda term: (abs(hint(term[1])), hint(term[0].extent))):
            if not isinstance(atom, Var) or not surely(abs(stride), "==", expected):
                return False
            expected *= atom.extent
        return surely(expected, "==", count) and is_zero(self.lowest)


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
        times = _quotient(abs(stride), divisor) * (-1 if stride < 0 else 1)
        whole.append((Affine.of(atom), times))
        rest.append((Affine.of(atom), stride - times * divisor))
    carry = _carry(Affine.combine(rest, position.offset).lowest, divisor)
    remainder = Affine.combine(rest, position.offset - carry * divisor)
    if surely(remainder.lowest, ">=", 0) and surely(remainder.highest, "<", divisor):
        return Affine.combine(whole, carry), remainder
    for atom, stride in remainder.terms:
        inner = exact_quotient(divisor, abs(stride))
        if inner is None or not isinstance(atom, Var):
            continue
        outer = exact_quotient(atom.extent, inner)
        if outer is not None and not is_one(outer):
            raise Split(atom, [Affine.combine([(Affine.of(Var(outer)), inner), (Affine.of(Var(inner)), 1)])])
    raise NotAffine


# These two only guess where sizes are symbolic, and `divide` then proves that the guess was right.


def _quotient(stride: Size, divisor: Size) -> Size:
    if is_static(stride) and is_static(divisor):
        return stride // divisor
    return 0 if (quotient := exact_quotient(stride, divisor)) is None else quotient


def _carry(lowest: Size, divisor: Size) -> Size:
    if is_static(divisor):
        return lowest // divisor
    quotient = exact_quotient(lowest, divisor)
    return hint(lowest) // max(1, hint(divisor)) if quotient is None else quotient


def is_below(position: Affine, boundary: Size) -> bool:
    """Raises Split if a loop has to become two loops in a row, one for each answer."""
    if (is_all_below := surely(position.highest, "<", boundary)) or surely(position.lowest, ">=", boundary):
        return is_all_below
    atom, stride = max(position.terms, key=lambda term: abs(hint(term[1])), default=(None, 0))
    if not isinstance(atom, Var):
        raise NotAffine
    # `at` is the first value of the variable at which some position lies across the boundary.
    if all(map(is_static, (position.lowest, position.highest, boundary, stride))):
        distance = boundary - position.highest if stride > 0 else position.lowest - boundary + 1
        at = max(1, min(atom.extent - 1, atom.extent - 1 - (-distance) // abs(stride)))
    else:
        at = boundary - position.offset
        is_inside = surely(at, ">=", 0) and surely(at, "<=", atom.extent)
        if len(position.terms) > 1 or not is_one(stride) or not is_inside:
            raise NotAffine
    raise Split(atom, [Affine.of(Var(at)), Affine.of(Var(atom.extent - at)).shifted(at)])
