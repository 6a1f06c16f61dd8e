"""Small things that every emitter needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.ir.sizes import Size, hint, is_one, is_zero


class KernelText(str):
    """Generated code. `subjects` has, by the number of a line, the tensor that the line works on."""

    subjects: dict[int, Any]

    @classmethod
    def joined(cls, parts: Iterable[str], separator: str = "\n") -> KernelText:
        parts, first = list(parts), 0
        subjects: dict[int, Any] = {}
        for part in parts:
            subjects |= {first + line: tensor for line, tensor in getattr(part, "subjects", {}).items()}
            first += part.count("\n") + separator.count("\n")
        source = cls(separator.join(parts))
        source.subjects = subjects
        return source

    def __radd__(self, header: str) -> KernelText:
        return KernelText.joined([header, self], "")


class Lines:
    def __init__(self, depth: int = 0) -> None:
        self._lines: list[str] = []
        self._subjects: dict[int, Any] = {}
        self._depth = depth

    def add(self, *lines: str, about: Any = None) -> None:
        if about is not None:
            self._subjects |= dict.fromkeys(range(len(self._lines), len(self._lines) + len(lines)), about)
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
        source = KernelText("\n".join(self._lines) + "\n")
        source.subjects = self._subjects
        return source


def format_index(index: Affine, name: Callable[[Any], str], spell: Callable[[Size], str] = str) -> str:
    """`spell` is the kernel's, where sizes may be symbolic."""
    terms = sorted(index.terms, key=lambda term: -abs(hint(term[1])))
    parts = [name(atom) if is_one(stride) else f"{spell(stride)} * {name(atom)}" for atom, stride in terms]
    return " + ".join(parts if parts and is_zero(index.offset) else [*parts, spell(index.offset)])


def unflatten(
    flat: str, variables: Sequence[Var], divide: str, spell: Callable[[Size], str] = str
) -> Iterator[tuple[Var, str]]:
    """Each variable's value, from one counter that runs over all of them."""
    for position, var in enumerate(variables):
        step = iterations(variables[position + 1 :])
        quotient = flat if is_one(step) else f"{flat} {divide} {spell(step)}"
        yield var, quotient if position == 0 else f"{quotient} % {spell(var.extent)}"


def identity(combine: str, dtype: torch.dtype) -> Any:
    """The value that a reduction starts from."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if combine == "logaddexp":
        return -math.inf
    if dtype is torch.bool:
        return combine == "minimum"
    limits = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return limits[combine == "minimum"]
