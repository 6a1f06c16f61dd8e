"""Decide where runs of kernels end, so that linking them costs next to no memory.

A run holds what it is given and what it gives from its start to its end, and one buffer for the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import hint, is_static

_SPARE_SHARE, _SPARE_BYTES = 1 / 16, 2**18  # beyond the most that the trace holds without runs
_LARGEST_BUFFER = 24 * 2**20  # a larger one would come from the system, and its pages fault on each call
_MOST_UNBOUNDED = 2  # tensors of symbolic size, unless the trace returns them anyway
_MOST_MISFITS = 16  # in a row, after which no later end is looked for


class Footprints:
    """The lifetimes of a trace's storages, in positions of its lines. The caller's own do not count."""

    def __init__(self, lines: Sequence[BoundSymbol]) -> None:
        self._lines = lines
        self._birth: dict[Any, int] = {}
        self._death: dict[Any, int] = {}
        for position, line in enumerate(lines):
            for storage in _storages(line.operands):
                self._birth.setdefault(storage, -1)
            for storage in _storages(line.results):
                self._birth.setdefault(storage, position)
            self._death |= dict.fromkeys(_storages([*line.operands, *line.results]), position)
        changes = [0] * (len(lines) + 2)
        for storage, birth in self._birth.items():
            changes[birth + 1] += hint(storage.nbytes)
            changes[self._death[storage] + 2] -= hint(storage.nbytes)
        self._held = list(itertools.accumulate(changes))[1:]  # while each line runs
        self._limit = max(self._held) * (1 + _SPARE_SHARE) + _SPARE_BYTES

    def longest_run(self, positions: Sequence[int]) -> int:
        """How many of these kernels, from the first on, one run may have."""
        start, is_returned = positions[0], len(self._lines) - 1
        made = [s for s in _storages(self._lines[start].results) if self._birth[s] == start]
        outside = self._held[start] - sum(hint(storage.nbytes) for storage in made)
        alive: dict[Any, int] = {}  # what the run has made, with the number of its kernel
        in_buffer: list[int] = []  # while each kernel runs
        unbounded: set[Any] = set()
        best, buffer = 1, 0
        for number, position in enumerate(positions):
            line = self._lines[position]
            if len(unbounded) >= _MOST_UNBOUNDED or number > best + _MOST_MISFITS:
                break
            touched = _storages([*line.operands, *line.results])
            unbounded.update(s for s in touched if not is_static(s.nbytes) and self._death[s] != is_returned)
            alive |= dict.fromkeys(_storages(line.results), number)
            in_buffer.append(0)
            for storage in (s for s in touched if s in alive and s not in unbounded):
                if self._death[storage] == position:
                    for during in range(alive.pop(storage), number + 1):
                        in_buffer[during] += hint(storage.nbytes)
                        buffer = max(buffer, in_buffer[during])
            if (
                buffer <= _LARGEST_BUFFER
                and outside + buffer + sum(hint(s.nbytes) for s in alive) <= self._limit
            ):
                best = number + 1
        return best


def _storages(proxies: Sequence[Any]) -> list[Any]:
    tensors = (proxy for proxy in proxies if isinstance(proxy, TensorProxy))
    return list(dict.fromkeys(tensor.storage for tensor in tensors if not tensor.storage.is_input))
