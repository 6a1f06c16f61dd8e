"""Find what an input held before a call that wrote to parts of it, even after further calls have."""

from __future__ import annotations

import weakref

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.runtime.snapshots import Snapshot, placed_in, shares_memory

# By storage. An entry lasts only while a backward pass may need it.
_latest: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


class History:
    """One call's writes to one input. It leads on to those of the next call, if nothing came in between."""

    def __init__(self, tensor: torch.Tensor, snapshot: Snapshot, version_before: int) -> None:
        self._tensor, self._version = tensor, torch_private.version(tensor)
        self._changes = [old for old in snapshot.contents if shares_memory(old, tensor)]
        self._next: History | None = None
        self._memory: torch.UntypedStorage | None = None  # a copy from before the call
        self._bytes = sum(old.values.nbytes for old in self._changes)  # with those of earlier calls
        key = torch_private.storage_identity(tensor)
        if (earlier := _latest.pop(key, None)) is not None and earlier._version == version_before:
            earlier._next = self
            self._bytes += earlier._bytes
        if self._bytes <= tensor.untyped_storage().nbytes():
            _latest[key] = self
        else:  # a graph that somebody keeps must not hold the writes of all later calls
            self._memory, self._changes = self._earlier_memory(), []

    def before(self) -> torch.Tensor | None:
        """A copy, or None if the input has had other writes since."""
        memory = self._earlier_memory()
        return None if memory is None else placed_in(memory, Layout.of(self._tensor))

    def _earlier_memory(self) -> torch.UntypedStorage | None:
        calls = [self]
        while (later := calls[-1]._next) is not None:
            calls.append(later)
        last = calls[-1]
        if last._memory is None and torch_private.version(last._tensor) != last._version:
            return None
        memory = (last._tensor.untyped_storage() if last._memory is None else last._memory).clone()
        for old in (old for call in reversed(calls) for old in reversed(call._changes)):
            old._replace(target=placed_in(memory, Layout.of(old.target))).put_back()
        return memory
