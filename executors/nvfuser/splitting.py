"""Give a region's small results fusions of their own.

When nvFuser 0.2.36 makes a result in a kernel that also broadcasts it, it can index that result by the
kernel's larger shape, and so write past its end. Results of reductions are indexed rightly, and stay.
"""

from __future__ import annotations

import collections
from typing import Any

from sferic.executors.api import Region
from sferic.executors.kernels.executor import behind
from sferic.executors.toolkit import prims_of
from sferic.ir import prims
from sferic.ir.sizes import identity, surely


def split(region: Region) -> list[Region]:
    """What two of the parts need, each computes for itself."""
    results: list[Any] = [result for bound in region.bound_symbols for result in bound.results]
    tensors: list[Any] = [*region.inputs, *results]
    reduced: set[Any] = set()
    for prim in (prim for bound in region.bound_symbols for prim in prims_of(bound)):
        if isinstance(prim.sym.fn, prims.Reduction) or not reduced.isdisjoint(prim.operands):
            reduced.add(prim.output)
    groups = collections.defaultdict(list)
    for output in (result for result in results if result in region.outputs):
        is_whole = output in reduced or all(surely(output.numel(), ">=", t.numel()) for t in tensors)
        groups[None if is_whole else tuple(map(identity, output.shape))].append(output)
    return [region] if len(groups) == 1 else [_making(outputs, region) for outputs in groups.values()]


def _making(outputs: list[Any], region: Region) -> Region:
    parts = behind(region.bound_symbols, region.inputs, outputs)
    read = {operand for part in parts for operand in part.operands}
    return Region(tuple(parts), tuple(x for x in region.inputs if x in read), tuple(outputs))
