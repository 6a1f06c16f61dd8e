"""Ask the executors once about lines and regions that come again, as those of a model's layers do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sferic.executors.api import Executor, FusionExecutor, Region
from sferic.executors.regions import Assignment
from sferic.ir.passes.outlines import Outline, Outlines
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol


class Repeats:
    """For one trace. Only Sferic's own executors are known to answer alike for lines with one outline."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._outlines = Outlines()
        self._are_all_steady = all(executor._goes_by_outlines for executor in executors)
        self._assigned: dict[int, list[tuple[int, FusionExecutor | None]]] = {}  # by position in the outline
        self._fusable: dict[tuple[Executor, int], bool] = {}
        self._fused: dict[tuple[Executor, int], tuple[Outline, Sequence[BoundSymbol] | None]] = {}

    def assign(
        self, bound: BoundSymbol, assign: Callable[[BoundSymbol], list[Assignment]]
    ) -> list[Assignment]:
        if bound.writes or not self._are_all_steady:  # who may write depends on the storage
            return assign(bound)
        number, lines, _ = self._outlines.of(bound)
        if (known := self._assigned.get(number)) is not None:
            return [Assignment(lines[position], fuser) for position, fuser in known]
        assignments, positions = assign(bound), {line: position for position, line in enumerate(lines)}
        if all(each.bound in positions and each.replaced is None for each in assignments):
            self._assigned[number] = [(positions[each.bound], each.fuser) for each in assignments]
        return assignments

    def can_fuse(self, fuser: FusionExecutor, bound: BoundSymbol) -> bool:
        if not fuser._goes_by_outlines:
            return fuser.can_fuse(bound)
        if (key := (fuser, self._outlines.of(bound).number)) not in self._fusable:
            self._fusable[key] = fuser.can_fuse(bound)
        return self._fusable[key]

    def fuse(self, fuser: FusionExecutor, region: Region) -> Sequence[BoundSymbol] | None:
        if not fuser._goes_by_outlines or not all(type(output) is TensorProxy for output in region.outputs):
            return fuser.fuse(region)
        outline = self._outlines.of_all(region.bound_symbols, region.outputs)
        if (key := (fuser, outline.number)) in self._fused:
            earlier, kernels = self._fused[key]
            return None if kernels is None else [*map(earlier.copier_to(outline).line, kernels)]
        self._fused[key] = outline, (made := fuser.fuse(region))
        return made
