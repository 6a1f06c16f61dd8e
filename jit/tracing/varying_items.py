"""Lists and dicts from outside whose numbers and strings change from call to call.

C walks a container without asking the interpreter. So it is given a twin, which holds what the program gets
for each item. A twin would not show a change, so a container that the call changes has none.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import give_up
from sferic.tracing.provenance import VARYING, Outside

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_MOST_ITEMS = 256
_DICTS = (dict, collections.OrderedDict)


def twin_of(m: Tracer, container: Any) -> Any:
    """The container itself if no item of it varies. Otherwise all that it holds is now guarded."""
    if type(container) not in (list, *_DICTS) or (outside := m.provenance.find(container)) is None:
        return container
    return m.ambient.tracker(Twins).of(outside)


def _key(outside: Outside) -> Any:
    return str(outside.source), "items"


class Twins(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._twins: dict[Outside, Any] = {}

    def of(self, outside: Outside) -> Any:
        container, provenance = outside.value, self.m.provenance
        if not outside.is_fully_known and self._may_vary(outside):
            provenance.read_all(outside, may_vary=True)
            if outside.substitutes:
                self._twins[outside] = twin = container.copy()
                for key, substitute in outside.substitutes.items():
                    twin[key] = substitute
                provenance.originals[id(twin)] = outside
        return self._twins.get(outside, container) if outside.original is None else container

    def _may_vary(self, outside: Outside) -> bool:
        container = outside.value
        if outside.original is not None or len(container) > _MOST_ITEMS:
            return False
        is_list = type(container) is list
        if not any(
            type(item) in (*VARYING, tuple) for item in (container if is_list else container.values())
        ):
            return False
        has_names = is_list or all(type(key) is str for key in container)
        return has_names and not self.m.is_inspected(_key(outside))

    def finish(self) -> None:
        if changed := [_key(outside) for outside in self._twins if outside.original is not None]:
            give_up(self.m, changed)
