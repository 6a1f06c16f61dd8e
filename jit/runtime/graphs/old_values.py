"""A replay saves the old values of written inputs in the graph's memory, and the call needs its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from sferic.ir.layout import Layout
from sferic.ir.runtime.snapshots import (
    Indices,
    OldValues,
    Snapshot,
    current_snapshot,
    placed_in,
    shares_memory,
)


class _Part(NamedTuple):
    """Old values without their target, since a graph holds no argument."""

    position: int  # of an argument in the target's storage
    address: int
    layout: Layout
    values: torch.Tensor
    indices: Indices | None


class CapturedOldValues:
    def __init__(self) -> None:
        self._parts: list[_Part] = []

    @contextmanager
    def capturing(self, args: Sequence[Any]) -> Iterator[None]:
        """A capture computes nothing, so the call's own snapshot must not hear of it."""
        token = current_snapshot.set(snapshot := Snapshot(()))
        try:
            yield
        finally:
            current_snapshot.reset(token)
        for old in snapshot.contents:
            position = next(
                i for i, arg in enumerate(args) if torch.is_tensor(arg) and shares_memory(old, arg)
            )
            self._parts.append(_Part(position, old.target.data_ptr(), Layout.of(old.target), *old[1:]))

    def hand_over(self, args: Sequence[Any]) -> None:
        """After a replay."""
        if not self._parts or (snapshot := current_snapshot.get()) is None:
            return
        for position, address, layout, values, indices in self._parts:
            memory = args[position].untyped_storage()
            offset = (address - memory.data_ptr()) // layout.dtype.itemsize
            own_indices = indices and [None if index is None else index.clone() for index in indices]
            target = placed_in(memory, layout._replace(offset=offset))
            snapshot.contents.append(OldValues(target, values.clone(), own_indices))
