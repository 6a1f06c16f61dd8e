"""Record the new lines in the lanes of a subclass under autograd. `lanes.py` says what those are."""

from __future__ import annotations

import collections
from typing import Any

from sferic.ir.autograd.engine import Edge
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbols import BoundSymbol
from sferic.ir.transforms.changes import Changes
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.ir.transforms.repeating import record_line, tracked_stand_in


class ChangedLanes:
    def __init__(self, recorder: GraphRecorder, changes: Changes, redirections: dict[Edge, Edge]) -> None:
        self._recorder, self._changes, self._redirections = recorder, changes, redirections
        self._lanes = recorder.lanes
        self._held: dict[Proxy, Any] = {}
        groups = collections.defaultdict(list)
        for line in changes.lines:
            origin = None if changes.is_kept(line) else changes.origin(line)
            if origin is not None and len(origin.results) == 1 and self._lanes.makes(origin.results[0]):
                groups[tuple(self._lanes.siblings(origin.results[0]).values())].append(line)
        # By line: the inner tensors of the subclass that it helps to make, and the lines that do so.
        self.waiting = {
            line: (inner, lines)
            for inner, lines in groups.items()
            if self._is_whole(inner, lines)
            for line in lines
        }

    def _is_whole(self, inner: tuple[Proxy, ...], lines: list[BoundSymbol]) -> bool:
        """Whether the lines make each inner tensor anew, from other lanes and from constants."""
        made = {proxy for line in lines for proxy in line.results}
        read = {proxy for line in lines for proxy in line.operands} - made
        is_view = any(line.is_view and line.results[0] in inner for line in lines)
        return made.issuperset(inner) and not is_view and all(map(self._can_read, read))

    def _can_read(self, proxy: Proxy) -> bool:
        places = self._recorder.places.get(proxy)
        is_constant = places is not None and not any(places.values()) and proxy not in self._recorder.hidden
        return self._lanes.holds(proxy) or is_constant

    def visit(self, line: BoundSymbol) -> list[BoundSymbol]:
        inner, lines = self.waiting.pop(line)
        mode = self._changes.mode(line)._replace(grad=True)
        made, results = record_line(self._recorder, line, mode, self._stand_in)
        self._held.update(results.items())
        if line is lines[-1]:
            parts = [self._held.pop(proxy) for proxy in inner]
            parts = [
                t if t.requires_grad else tracked_stand_in(self._recorder, t.sferic_proxy) for t in parts
            ]
            self._redirections[self._lanes.edge(inner[0])] = self._lanes.packed(inner[0], parts)
        return made

    def _stand_in(self, proxy: TensorProxy) -> Any:
        if proxy not in self._held and self._lanes.holds(proxy):
            self._held |= self._lanes.unpacked(proxy)
        return self._held[proxy] if proxy in self._held else stand_in_for(proxy)
