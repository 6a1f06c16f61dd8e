"""What autograd gives a backward trace is nearly always like the last time, and one native call can tell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import training_private
from sferic.ir.proxies import opaque_kind


class _Lesson(NamedTuple):
    numbers: list[Any]
    is_alike: Callable[..., bool]
    spans: list[tuple[int, int]]  # of each tensor in elements, with the size of one
    copies: dict[int, tuple[int, ...]]  # the strides for those that need others, as a sum's gradient does


class Familiar:
    """Converts tensors as the last ones were converted, if they have the same layouts."""

    def __init__(self) -> None:
        self._lesson: _Lesson | None = None

    def __reduce__(self) -> Any:
        return Familiar, ()  # a lesson holds native objects, and is soon learnt again

    def convert(self, values: Sequence[Any], numbers: list[Any]) -> Sequence[Any] | None:
        if (lesson := self._lesson) is None or lesson.numbers != numbers or not lesson.is_alike(*values):
            return None
        for tensor, (span, itemsize) in zip(values, lesson.spans):
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * itemsize:
                return None
        if not lesson.copies:
            return values
        converted = list(values)
        for i, strides in lesson.copies.items():
            converted[i] = values[i].new_empty_strided(values[i].shape, strides).copy_(values[i])
        return converted

    def learn(self, values: Sequence[Any], converted: Sequence[Any], numbers: list[Any]) -> None:
        if len(values) == len(converted) and all(map(_is_repeatable, values, converted)):
            spans = [(int(Layout.of(tensor).span), tensor.itemsize) for tensor in values]
            copies = {i: new.stride() for i, new in enumerate(converted) if new is not values[i]}
            self._lesson = _Lesson(numbers, training_private.likeness_test(values), spans, copies)


def _is_repeatable(old: Any, new: Any) -> bool:
    """Whether a plain tensor was left as it was, or copied to other dense strides."""
    if type(old) not in (torch.Tensor, torch.nn.Parameter) or opaque_kind(old):
        return False
    if old is new:
        return True
    layout = Layout.of(new)
    is_copy = (old.shape, old.dtype, old.device) == (layout.shape, layout.dtype, layout.device)
    return is_copy and layout.is_dense and not (layout.conj or layout.neg) and old.stride() != layout.strides
