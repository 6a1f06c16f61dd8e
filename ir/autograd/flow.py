"""The minimum cut of a flow network, by Dinic's algorithm.

A round pushes flow along paths of any length, provided that each step before the last leads away from the
source. In a model's long, thin network, all layers then fill at once, and the rounds stay few.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

_SOURCE, _SINK = 0, 1


class FlowNetwork:
    """Edge `e ^ 1` is the way back along edge `e`."""

    def __init__(self, source: Hashable, sink: Hashable) -> None:
        self._numbers = {source: _SOURCE, sink: _SINK}
        self._leaving: list[list[int]] = [[], []]
        self._heads: list[int] = []
        self._room: list[float] = []

    def add_edge(self, start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        tail, head = self._number(start), self._number(end)
        self._leaving[tail].append(len(self._heads))
        self._leaving[head].append(len(self._heads) + 1)
        self._heads += head, tail
        self._room += capacity, 0

    def _number(self, node: Hashable) -> int:
        if (number := self._numbers.setdefault(node, len(self._leaving))) == len(self._leaving):
            self._leaving.append([])
        return number

    def sink_side(self) -> set[Hashable]:
        """The fewest nodes that lie behind a minimum cut. Every path must have an edge of finite capacity."""
        while self._fill_paths(self._distances(_SOURCE, backward=False)):
            pass
        distances = self._distances(_SINK, backward=True)
        return {node for node, number in self._numbers.items() if distances[number] >= 0}

    def _distances(self, start: int, backward: bool) -> list[int]:
        """Along edges that have room and not through the sink, or -1."""
        distances, found = [-1] * len(self._leaving), [start]
        distances[start] = distances[_SINK] = 0
        for node in found:
            for edge in self._leaving[node]:
                if distances[head := self._heads[edge]] < 0 and self._room[edge ^ backward]:
                    distances[head] = distances[node] + 1
                    found.append(head)
        return distances

    def _fill_paths(self, distances: list[int]) -> bool:
        """Whether any path had room."""
        heads, room, untried = self._heads, self._room, [list(edges) for edges in self._leaving]
        path: list[int] = []
        node, has_pushed = _SOURCE, False
        while untried[_SOURCE]:
            if node == _SINK:
                del path[self._push(path) :]
                has_pushed = True
            elif not untried[node]:
                untried[heads[path.pop() ^ 1]].pop()
            elif room[edge := untried[node][-1]] and (
                heads[edge] == _SINK or distances[heads[edge]] == distances[node] + 1
            ):
                path.append(edge)
            else:
                untried[node].pop()
            node = heads[path[-1]] if path else _SOURCE
        return has_pushed

    def _push(self, path: list[int]) -> int:
        """Gives the position of the first edge that is now full."""
        rooms = [self._room[edge] for edge in path]
        amount = min(rooms)
        for edge in path:
            self._room[edge] -= amount
            self._room[edge ^ 1] += amount
        return rooms.index(amount)
