"""Spell products and convolutions in prims, for a back end that has templates for factors in memory.

A convolution's weight is laid out in panels by operators of its own, and so is a frozen weight of a matrix
product. With `frozen=True` those run once. Any other weight is multiplied where it lies.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from sferic.executors import convolutions
from sferic.executors.convolutions import Convolution
from sferic.ir import prims
from sferic.ir.decompositions.registry import decompose_alike
from sferic.ir.decompositions.value import Value, apply, require
from sferic.ir.layout import Layout
from sferic.ir.passes.frozen import frozen_tensors
from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import Size, hint, is_one, is_zero
from sferic.ir.symbols import BoundSymbol, Effect, Level
from sferic.ir.trace import Trace

aten = torch.ops.aten

_MATRIX_PRODUCTS = (
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    torch_private.INTEGER_PRODUCT,
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FEWEST_PACKED_ROWS = 17  # fewer only stream the weight, in whatever order it has


class Candidate(NamedTuple):
    """An operator that could be spelled. Its work is that of one matrix product of these sizes."""

    operator: BoundSymbol
    dtype: torch.dtype
    rows: Size
    columns: Size
    length: Size
    batches: Size = 1
    convolution: Convolution | None = None


def open_products(
    trace: Trace, choose: Callable[[list[Candidate]], Iterable[Candidate]], packs_weights: bool = True
) -> Trace:
    """The same trace, in which the operators that the back end chooses can be fused."""
    operators = [op for bound in trace.bound_symbols if not bound.differentiable for op in bound.operators()]
    producer = {result: op for op in operators for result in op.results}
    is_written = trace.written_storages().__contains__
    candidates = [_candidate(op, producer, is_written) for op in operators if _is_plain(op)]
    chosen = {candidate.operator: candidate for candidate in choose([*filter(None, candidates)])}
    if not chosen:
        return trace
    frozen = frozen_tensors(trace) if packs_weights else ()

    def opened(op: BoundSymbol) -> list[BoundSymbol] | None:
        spelled = _spelled(chosen[op], frozen) if op in chosen else None
        return None if spelled is None else [spelled]

    rules = [Rule(OperatorPattern(op), opened) for op in (*_MATRIX_PRODUCTS, *convolutions.OPERATORS)]
    return trace.derive(apply_rules(trace.bound_symbols, rules), trace.origin)


def _is_plain(op: BoundSymbol) -> bool:
    if op.sym.level is not Level.ATEN or op.sym.fn not in (*_MATRIX_PRODUCTS, *convolutions.OPERATORS):
        return False
    tensors: list[Any] = op.operands
    dtypes = [tensor.dtype for tensor in tensors]
    if op.sym.fn is torch_private.INTEGER_PRODUCT:
        is_served = dtypes in ([torch.int8, torch.int8], [torch.uint8, torch.int8])
    else:
        is_served = len(set(dtypes)) == 1 and dtypes[0] in _DTYPES
    return (
        not op.writes
        and not op.effects & ~Effect.RAISES
        and not any(isinstance(arg, torch.Tensor) for arg in op.args)
        and is_served
        and not any(t.layout.neg or is_zero(t.numel()) for t in tensors)
    )


def _candidate(
    op: BoundSymbol, producer: dict[Proxy, BoundSymbol], is_written: Callable[[Any], bool]
) -> Candidate | None:
    if op.sym.fn in _MATRIX_PRODUCTS:
        x, weight = op.args[-2:]
        if op.kwargs or not all(isinstance(arg, TensorProxy) for arg in op.args):
            return None
        return Candidate(op, x.dtype, x.shape[-2], weight.shape[-1], x.shape[-1], math.prod(x.shape[:-2]))
    if (found := convolutions.describe(op, producer, is_written)) is None:
        return None
    rows = found.x.shape[0] * math.prod(axis[0] for axis in found.axes)
    length = found.channels * math.prod(axis[1] for axis in found.axes)
    return Candidate(op, found.dtype, rows, found.columns, length, found.groups, found)


def _spelled(candidate: Candidate, frozen: Collection[TensorProxy]) -> BoundSymbol | None:
    op, convolution = candidate.operator, candidate.convolution
    if convolution is None and _is_worth_packing(candidate, frozen):
        convolution = convolutions.of_matrices(op)
    if convolution is None:
        parts = decompose_alike(_matmul, op)
        return op.replace(subsymbols=parts) if parts else None
    # It stays one line, which another executor may still replace whole.
    lines = convolutions.spell(convolution, op)
    return op.replace(sym=dataclasses.replace(op.sym, level=Level.CALL), subsymbols=lines) if lines else None


def _is_worth_packing(candidate: Candidate, frozen: Collection[TensorProxy]) -> bool:
    *biases, x, weight = candidate.operator.args
    return (
        weight in frozen
        and weight.ndim == 2
        and weight.layout.is_static
        and all(bias.shape == weight.shape[1:] for bias in biases)
        and hint(candidate.rows) >= _FEWEST_PACKED_ROWS
        and x.dtype is not torch.float16
        and is_one(x.strides[1])
        and weight.shape[0] * weight.dtype.itemsize % 4 == 0
    )


def _matmul(out: Layout, *operands: Value) -> Value:
    *biases, x, weight = operands
    require(out.is_dense)
    factors = (each.reshape((1, *each.shape)) if each.ndim == 2 else each for each in (x, weight))
    sums = apply(prims.matmul, *factors).reshape(out.shape)
    return sums + biases[0].widened() if biases else sums
