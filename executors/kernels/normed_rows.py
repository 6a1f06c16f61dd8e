"""A single row that is normalized and then multiplied by weights, as in a decoder.

Each program of the product normalizes the row for itself, in place of a launch. The row goes
to memory as it is before the norm, so a residual sum becomes the epilogue of the product before it.
"""

from __future__ import annotations

import collections

from sferic.executors.kernels.elements import Dataflow
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import hint, is_one, is_static, surely

_MOST_RESULTS = 3  # of one weight, for each element of the row: queries, keys and values


def normed_rows(dataflow: Dataflow, longest: int) -> dict[TensorProxy, TensorProxy]:
    """For each such factor, the row before its norm. For one long weight, the repeats would cost too much."""
    results = collections.defaultdict(list)
    for part in dict.fromkeys(dataflow.products.values()):
        if part.sym.fn is prims.product and is_one(part.args[0].shape[0]):
            results[dataflow.base(part.args[0])].append(hint(part.output.numel()))
    shared = (
        x
        for x, (first, *others) in results.items()
        if is_static(length := x.numel())
        and hint(length) <= longest
        and (others or first <= _MOST_RESULTS * hint(length))
    )
    found = {x: _before_norm(dataflow, x) for x in shared}
    return {x: row for x, row in found.items() if row is not None}


def _before_norm(dataflow: Dataflow, x: TensorProxy) -> TensorProxy | None:
    statistics = [
        t for t in _behind(dataflow, x, None) if isinstance(dataflow.producer[t].sym.fn, prims.Reduction)
    ]
    reduced = (dataflow.producer[statistic].args[0] for statistic in statistics)
    is_of_row = all(surely(tensor.numel(), "==", x.numel()) for tensor in reduced)
    if not statistics or not is_of_row or not all(is_one(statistic.numel()) for statistic in statistics):
        return None
    chain = statistics[:1]
    while chain[-1] in dataflow.producer and chain[-1] not in dataflow.products:
        operands = set(dataflow.producer[chain[-1]].operands)
        if len(operands) != 1:
            break
        chain.append(dataflow.base(operands.pop()))
    row = min(reversed(chain[1:]), key=lambda tensor: tensor.dtype.itemsize)
    kinds = [dataflow.producer[tensor].sym.fn for tensor in _behind(dataflow, x, row)]
    is_light = all(
        k in (prims.cast, prims.copy) or isinstance(k, (prims.Elementwise, prims.Reduction)) for k in kinds
    )
    return row if is_light else None


def _behind(dataflow: Dataflow, x: TensorProxy, row: TensorProxy | None) -> list[TensorProxy]:
    """In order, what leads to `x` since the last products or the `row`."""
    wanted, found = {x}, []
    for tensor in reversed(dataflow.producer):
        if tensor in wanted and tensor is not row and tensor not in dataflow.products:
            found.append(tensor)
            wanted.update(dataflow.sources(tensor))
    return found[::-1]
