"""Sums over the rows of a matrix, such as a bias's gradient, built up by a kernel that works row by row.

On a CPU that reads memory in order, and only once where the same kernel also computes whole rows.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

from sferic.executors.kernels.elements import Dataflow, Index, address
from sferic.executors.kernels.form import reachable
from sferic.executors.kernels.index import Affine
from sferic.executors.kernels.loops import Piece
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import can_rely_on, hint, is_one, is_static

_FEWEST_ROWS = 64
_MOST_ROWS = 2**17  # beyond this, adding floats one after the other loses too much
_SHORTEST_ROW = 32


class ColumnSum(NamedTuple):
    summand: TensorProxy
    dims: tuple[int, ...]


class CannotAccumulate(Exception):
    """The kernel's rows are not those of the sum."""


def column_sums(dataflow: Dataflow, longest_row: int, may_be_symbolic: bool) -> dict[TensorProxy, ColumnSum]:
    found = {}
    for tensor, part in dataflow.producer.items():
        if part.sym.fn is prims.sum and tensor.dtype is torch.float32:
            summand, dims = part.args
            strides = [
                (d in dims, hint(summand.strides[d])) for d, n in enumerate(summand.shape) if not is_one(n)
            ]
            across = min((stride for is_summed, stride in strides if is_summed), default=0)
            is_by_rows = all(stride < across for is_summed, stride in strides if not is_summed)
            rows = math.prod(summand.shape[dim] for dim in dims)
            if (
                is_by_rows
                and (may_be_symbolic or is_static(tensor.numel()))
                and hint(tensor.numel()) >= _SHORTEST_ROW
                and hint(rows) >= _FEWEST_ROWS
                and can_rely_on(tensor.numel(), ">", 0)
                and can_rely_on(tensor.numel(), "<=", longest_row)
                and can_rely_on(rows, "<=", _MOST_ROWS)
            ):
                found[tensor] = ColumnSum(summand, tuple(dims))
    return found


def accumulate(pieces: list[Piece], sums: dict[TensorProxy, ColumnSum], index: Index) -> None:
    """Turn the stores to the sums, which stand for their summands, into accumulations."""
    if len(pieces) != 1 or any(expr.op == "scan" for expr in reachable(s.value for s in pieces[0].stores)):
        raise CannotAccumulate
    (piece,) = pieces
    for position, store in enumerate(piece.stores):
        if store.tensor in sums:
            column = address(
                store.tensor,
                tuple(Affine() if d in sums[store.tensor].dims else i for d, i in enumerate(index)),
            )
            rows = tuple(var for var in piece.variables if var not in column.free)
            if piece.outer not in (None, rows):
                raise CannotAccumulate
            piece.outer = rows
            piece.stores[position] = dataclasses.replace(store, index=column, accumulates=True)
