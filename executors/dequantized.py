"""Spell a matrix product in prims where its weight is computed from something smaller, as in dequantization.

A back end may also ask for products of a single row, which only stream their weight. Other products stay
with torch's libraries, so these are not rules of the table: which products qualify
depends on the rest of the trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.decompositions.registry import decompose, decompose_with
from sferic.ir.decompositions.value import Value, apply, require
from sferic.ir.layout import Layout
from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import hint, is_one, is_zero, surely
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import Trace

aten = torch.ops.aten

Holding = Callable[[Value], Value]  # gives a factor in the dtype in which a back end multiplies

_MOST_STEPS = 100  # of the dequantization
_LEAST_COMPRESSION = 1.3
_FEWEST_STREAMED_ROWS = 64


def _transposed(x: Value) -> Value:
    return x.view(x.shape[::-1], x.proxy.strides[::-1])


def _mm(held: Holding, out: Layout, x: Value, weight: Value) -> Value:
    require(x.dtype in (torch.float32, torch.bfloat16, torch.float16) and not is_zero(x.proxy.numel()))
    return apply(prims.product, held(x).contiguous(), held(_transposed(weight)))


def _addmm(
    held: Holding, out: Layout, bias: Value, x: Value, weight: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    require(beta == alpha == 1)
    return _mm(held, out, x, weight) + bias.widened()


def _bmm(held: Holding, out: Layout, x: Value, weight: Value) -> Value:
    require(is_one(weight.shape[0]) or is_zero(weight.proxy.strides[0]))  # one weight for the whole batch
    rows = x.reshape((x.shape[0] * x.shape[1], x.shape[2]))
    return _mm(held, out, rows, weight.view(weight.shape[1:], weight.proxy.strides[1:]))


def _mv(held: Holding, out: Layout, weight: Value, x: Value) -> Value:
    return _mm(held, out, x.along(1, 2), _transposed(weight))


_SPELLINGS: dict[Any, Callable[..., Value]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.mv.default: _mv,
}


def open_dequantized_products(
    trace: Trace,
    accepts: Callable[[TensorProxy], bool] = lambda weight: True,
    in_own_dtype: bool = False,
    also_single_rows: bool = False,
) -> Trace:
    """The same trace, in which those products have prims for subsymbols, if the back end accepts the weight.

    The factors are widened to float32, unless they are wanted `in_own_dtype`, as by tensor cores.
    """
    producer = {p: op for bound in trace.bound_symbols for op in bound.operators() for p in op.results}
    held = (lambda factor: factor) if in_own_dtype else Value.widened
    singles = [op for op in producer.values() if also_single_rows and _streams_its_weight(op)]
    # A few results are not worth a launch, but they can share that of another product of their row.
    rows = {_factors(op)[0].storage for op in singles if hint(op.output.numel()) >= _FEWEST_STREAMED_ROWS}

    def opened(product: BoundSymbol) -> list[BoundSymbol] | None:
        x, weight = _factors(product)
        if product.subsymbols or not accepts(weight):
            return None
        if not (x.storage in rows and _streams_its_weight(product)) and not _is_expanded(weight, producer):
            return None
        parts = decompose_with(functools.partial(_SPELLINGS[product.sym.fn], held), product)
        return [product.replace(subsymbols=parts)] if parts else None

    rules = [Rule(OperatorPattern(op), opened) for op in _SPELLINGS]
    return trace.derive(apply_rules(trace.bound_symbols, rules), trace.origin)


def _has_two_matrices(product: BoundSymbol) -> bool:
    """The weight is then the second. Otherwise it comes first, and multiplies a vector."""
    return Trait.PRODUCT in traits(product.sym.fn)


def _factors(product: BoundSymbol) -> tuple[Any, Any]:
    """The rows or the vector, and the weight."""
    return (
        (product.args[-2], product.args[-1])
        if _has_two_matrices(product)
        else (product.args[1], product.args[0])
    )


def _streams_its_weight(op: BoundSymbol) -> bool:
    """Whether it is a product whose results are each the sum over a dense row of the weight."""
    if not any(op.sym.fn is product for product in _SPELLINGS):
        return False
    (along, across), (_, weight) = (-2, -1) if _has_two_matrices(op) else (-1, -2), _factors(op)
    return surely(op.output.numel(), "==", weight.shape[across]) and is_one(weight.strides[along])


class Computation(NamedTuple):
    operators: set[BoundSymbol]
    sources: list[TensorProxy]


def computation_of(weight: TensorProxy, producer: dict[Proxy, BoundSymbol]) -> Computation | None:
    """The fusible operations that lead to a weight, unless they are too many."""
    seen, waiting, found = {weight}, [weight], Computation(set(), [])
    while waiting and len(seen) < _MOST_STEPS:
        tensor = waiting.pop()
        op = producer.get(tensor)
        if op is not None and (op.sym.level is Level.PRIM or (op.sym.level is Level.ATEN and decompose(op))):
            found.operators.add(op)
            fresh = [p for p in op.operands if isinstance(p, TensorProxy) and p not in seen]
            seen.update(fresh)
            waiting += fresh
        else:
            found.sources.append(tensor)
    return None if waiting else found


def _is_expanded(weight: TensorProxy, producer: dict[Proxy, BoundSymbol]) -> bool:
    """Whether fusible operations make the weight from tensors that take less memory than it does."""
    if (found := computation_of(weight, producer)) is None or all(op.is_view for op in found.operators):
        return False
    return _LEAST_COMPRESSION * sum(map(_distinct_bytes, found.sources)) <= _distinct_bytes(weight)


def _distinct_bytes(tensor: TensorProxy) -> int:
    return min(hint(tensor.numel()), hint(tensor.layout.span)) * tensor.dtype.itemsize
