"""The places at which a function's calls are cut into pieces: in loops, at branches and at untraced lines."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from sferic.interpreter import flow, generators
from sferic.interpreter.suspension import (
    Place,
    Site,
)
from sferic.ir.location import Location
from sferic.ir.reasons import Reason

# What one piece makes comes from outside for the next. So these may stop a piece, and not the whole call.
DUE_TO_A_CUT = frozenset(
    {
        *(Reason.C_CHANGES_OBJECT, Reason.C_METHOD, Reason.UNGUARDABLE, Reason.SPECIAL_ATTRIBUTE),
        *(Reason.ARRAY_VIEW, Reason.LARGE_ARRAY, Reason.ARRAY_CHANGED, Reason.ARRAYS_TENSOR_CHANGED),
        *(Reason.INPUT_RESHAPED, Reason.INPUT_RESHAPED_BY, Reason.TRACKED_INPUT_RESHAPED),
        *(Reason.BACKWARD_BEYOND_CALL, Reason.GRAD_BEYOND_CALL, Reason.INNER_BACKWARD_INPUT_HOOK),
        *(Reason.BRANCH_AFTER_TRACKED_WRITE, Reason.TRACKED_INPUT_CHANGED, Reason.INPUT_PLACEMENTS),
        *(Reason.SHARED_INPUTS_COPIED, Reason.WARNINGS_RECORDED, Reason.ITERATED_LIST_CHANGED),
    }
)


class Cut(NamedTuple):
    code: CodeType
    position: int  # of the instruction before which calls are suspended


class Break(NamedTuple):
    """Why a line runs as it is."""

    cause: str
    hint: str
    location: Location | None
    is_expected: bool


@dataclasses.dataclass
class Cuts:
    """What one function's traces have found out."""

    verdicts: dict[Cut, bool] = dataclasses.field(default_factory=dict)  # False where a cut was no use
    unrolled: set[CodeType] = dataclasses.field(default_factory=set)  # whose loops are not to be cut
    over_rows: set[CodeType] = dataclasses.field(default_factory=set)  # of a tensor, whose number has changed
    is_enabled: bool = True
    allows_breaks: bool = False
    allows_rolling: bool = False
    breaks: dict[Cut, Break] = dataclasses.field(default_factory=dict)
    forks: set[Location] = dataclasses.field(default_factory=set)  # whose functions are cut at each branch
    new_forks: dict[Cut, Location] = dataclasses.field(default_factory=dict)  # that the last trace has found
    _sites: dict[Any, Site] = dataclasses.field(default_factory=dict)

    def may_cut(self, code: CodeType) -> bool:
        if not self.is_enabled or generators.suspends(code):
            return False
        counts = "range" in code.co_names or code in self.over_rows
        has_loops = any(not loop.is_for or counts for loop in flow.loops(code).values())
        return (has_loops or self.has_forks(code)) and code not in self.unrolled

    def has_forks(self, code: CodeType) -> bool:
        wanted = {fork.line for fork in self.forks if fork.filename == code.co_filename}
        return bool(wanted) and any(line in wanted for _, _, line in code.co_lines())

    def positions_in(self, code: CodeType) -> list[int]:
        cuts = (*self.breaks, *(cut for cut, is_cut in self.verdicts.items() if is_cut))
        return [cut.position for cut in cuts if cut.code == code]

    def is_break(self, site: Site) -> bool:
        return bool(self.breaks) and Cut(site.places[-1].code, site.places[-1].position) in self.breaks

    def site(self, found: Sequence[Place]) -> Site:
        """The same object for the same places, since a guard compares it by identity."""
        key = tuple(
            (id(place.code), id(place.globals), id(place.builtins), place.position) for place in found
        )
        if key not in self._sites:
            self._sites.setdefault(key, Site(found))  # another thread may have been quicker
        return self._sites[key]

    def stored_site(self, fields: Sequence[tuple[Any, ...]]) -> Site:
        """The one at which a trace from disk ends. Traces that are made here will end there too."""
        last = (found := [Place(*place) for place in fields])[-1]
        if self.is_enabled and not self.may_cut(last.code):
            self.forks.add(Site(found).location)
        if not self.may_cut(last.code) or not self.verdicts.setdefault(Cut(last.code, last.position), True):
            raise LookupError("this process does not cut that loop")
        return self.site(found)


class CutsChanged(BaseException):
    """Tracing begins again."""
