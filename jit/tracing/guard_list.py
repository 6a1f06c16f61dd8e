"""The guards of one trace in their order, and the shortest way to spell each kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.location import Location
from sferic.ir.printer import Constant
from sferic.tracing import kinds
from sferic.tracing.sources import Source

_HAS_TYPE = "type({}) is {}"
# For an address that only tells objects apart. A process that loads the trace puts in its own.
HAS_STRIDES = "{}.stride() == {}"
KEY_ADDRESS = "id({}) == {}"


class GuardList:
    def __init__(self, locate: Callable[[], Location | None]) -> None:
        self._locate = locate
        self._guards: list[Source] = []
        self._implied: set[Source] = set()
        self._merged: dict[Source, Source] = {}

    def check(self, template: str, *operands: Any, label: str | None = None) -> Source:
        self._guards.append(Source(template, *operands, label=label, location=self._locate()))
        return self._guards[-1]

    def check_type(self, source: Source, cls: type) -> None:
        self.check(_HAS_TYPE, source, cls)

    def check_empty(self, source: Source) -> None:
        if (last := self._guards[-1]).template == _HAS_TYPE and last.operands[0] is source:
            operands = *self._guards.pop().operands, source  # as for a module's hooks
            self.check(f"{_HAS_TYPE} and not {{}}", *operands, label="{0} is an empty {1}")
        else:
            self.check("not {}", source, label="{0} is empty")

    def check_equal(self, value: Any, source: Source) -> None:
        kind = type(value)
        is_inexact = isinstance(value, (float, complex, range)) or kinds.is_numpy_scalar(value)
        if kind is float and math.isnan(value):
            sign = math.copysign(1, value)
            self.check(
                "type({}) is {} and {} != {} and {}(1, {}) == {}",
                source,
                kind,
                source,
                source,
                math.copysign,
                source,
                sign,
                label="{0} is nan",
            )
        elif is_inexact and not (kind is float and value):
            text = repr(value)  # tells -0.0 from 0.0, and one empty range from another
            self.check("type({}) is {} and repr({}) == {}", source, kind, source, text, label="{0} is {3}")
        else:
            self.check("type({}) is {} and {} == {}", source, kind, source, value, label="{0} == {3}")

    def check_tensor(self, tensor: torch.Tensor, source: Source, shape: Any, strides: Any) -> None:
        self.check("{}.shape == {}", source, shape)
        self.check(HAS_STRIDES, source, strides)
        self.check("{}.dtype is {}", source, tensor.dtype)
        flags = {"requires_grad": tensor.requires_grad, "is_neg()": tensor.is_neg()}
        if tensor.is_cpu:
            flags["is_cpu"] = True
        else:
            self.check("{}.device == {}", source, tensor.device)
        if tensor.is_complex():
            flags["is_conj()"] = tensor.is_conj()
        for flag, value in flags.items():
            self.check(f"{'' if value else 'not '}{{}}.{flag}", source, label=f"{{0}}.{flag} is {value}")
        if not any(tensor.stride()):  # sparse tensors have zero strides
            self.check("{}.layout is {}", source, tensor.layout)

    def guard_count(self) -> int:
        return len(self._guards)

    def read_between(self, first: int, last: int) -> set[Source]:
        """What the guards with these numbers look at."""
        return {o for guard in self._guards[first:last] for o in guard.operands if type(o) is Source}

    def drop(self, guard: Source) -> None:
        """Another guard implies this one."""
        self._implied.add(guard)

    def replace(self, guards: Sequence[Source], stronger: Source) -> None:
        """`stronger` implies them all, and takes the place of the first."""
        self._merged[guards[0]] = stronger
        self._implied.update(guards[1:])

    def remaining(self) -> list[Source]:
        return [self._merged.get(guard, guard) for guard in self._guards if guard not in self._implied]


def lacks_all(mapping: Constant, guards: Sequence[Source]) -> Source:
    """One guard in place of these, each of which says that the mapping lacks a name."""
    names = tuple(guard.operands[0] for guard in guards)
    label = "{0} lack {1}"
    return Source("{}.keys().isdisjoint({})", mapping, names, label=label, location=guards[0].location)
