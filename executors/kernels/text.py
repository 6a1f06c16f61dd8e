"""Small things that every emitter needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sferic.executors.kernels.index import Affine, Var, iterations


class Lines:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line if line else "" for line in lines]

    @contextmanager
    def indented(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.add(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.add(closing)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"


def format_index(index: Affine, name: Callable[[Any], str]) -> str:
    terms = sorted(index.terms, key=lambda term: -abs(term[1]))
    parts = [name(atom) if stride == 1 else f"{stride} * {name(atom)}" for atom, stride in terms]
    return " + ".join([*parts, str(index.offset)] if index.offset or not parts else parts)


def unflatten(flat: str, variables: Sequence[Var], divide: str) -> Iterator[tuple[Var, str]]:
    """Each variable's value, from one counter that runs over all of them."""
    for position, var in enumerate(variables):
        step = iterations(variables[position + 1 :])
        quotient = flat if step == 1 else f"{flat} {divide} {step}"
        yield var, quotient if position == 0 else f"{quotient} % {var.extent}"


def identity(combine: str, dtype: torch.dtype) -> Any:
    """The value that a reduction starts from."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype is torch.bool:
        return combine == "minimum"
    limits = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return limits[combine == "minimum"]
