"""Let products that stream frozen codes of four bits read two from each byte, and no zero points of zero."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from sferic.executors.dequantized import computation_of
from sferic.ir import codes, prims
from sferic.ir.decompositions.registry import decompose_with
from sferic.ir.decompositions.value import Value, apply, elementwise
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import hint, is_one
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace


class _Weight(NamedTuple):
    codes: TensorProxy
    zeros: list[TensorProxy]


def with_packed_codes(trace: Trace, most_rows: int) -> Trace:
    """For a trace whose dequantized products are open. With more rows, reading the weight is not the cost."""
    if not trace.ranges:
        return trace
    waiting = {p: weight for weight in _weights(trace, most_rows) for p in (weight.codes, *weight.zeros)}
    lines: list[BoundSymbol] = []
    substitution, done = Substitution(), set()
    for bound in trace.bound_symbols:
        for weight in (waiting[operand] for operand in bound.operands if operand in waiting):
            if weight.codes not in done:
                done.add(weight.codes)
                made = _unpacking(weight, trace.ranges[weight.codes], substitution)
                lines += (line.replace(mode=bound.mode, location=bound.location) for line in made)
        lines.append(substitution.apply(bound))
    return trace.derive(lines, trace.origin)


def _weights(trace: Trace, most_rows: int) -> Iterator[_Weight]:
    operators = [op for bound in trace.bound_symbols for op in bound.operators()]
    producer = {result: op for op in operators for result in op.results}
    readers = collections.defaultdict(set)
    for op in operators:
        for operand in op.operands:
            readers[getattr(operand, "storage", None)].add(op)
    for op in operators:
        if not any(
            part.sym.fn is prims.product and hint(part.args[0].shape[0]) <= most_rows
            for part in op.subsymbols
        ):
            continue
        weight: Any = op.args[-1]
        if (
            weight.ndim < 2
            or not is_one(weight.strides[-2])
            or not (found := computation_of(weight, producer))
        ):
            continue
        # Whatever else looks at an input must see the input itself.
        own = [p for p in found.sources if p in trace.ranges and readers[p.storage] <= found.operators]
        if len(packable := [p for p in own if _can_pack(p, weight)]) == 1:
            yield _Weight(
                packable[0], [p for p in own if trace.ranges[p] == codes.ZERO and p not in packable]
            )


def _can_pack(tensor: TensorProxy, weight: TensorProxy) -> bool:
    """Whether it has a code for each element of the weight, in rows that are whole runs."""
    length, columns = map(hint, weight.shape[-2:])
    is_plain = tensor.layout.offset == 0 and tensor.strides == contiguous_strides(tensor.shape)
    return is_plain and length % codes.RUN == 0 and tensor.numel() == length * columns


def _unpacking(weight: _Weight, found: codes.Range, substitution: Substitution) -> Iterator[BoundSymbol]:
    given = weight.codes
    is_signed = found == codes.SIGNED
    shape, dtype = (given.numel() // codes.RUN, codes.RUN // 2), torch.int8 if is_signed else torch.uint8
    packed = TensorProxy(Layout.contiguous(shape, dtype, given.device), hint="packed")
    yield codes.PACK.bind(given, codes.SIGNED if is_signed else codes.UNSIGNED, *weight.zeros, output=packed)

    def replaced(tensor: TensorProxy) -> Proxy:
        substitution.replace(tensor, new := TensorProxy(tensor.layout))
        return new

    line = codes.UNPACK.bind(packed, given.shape, given.dtype, output=replaced(given))
    yield line.replace(subsymbols=decompose_with(_unpack_in_prims, line))
    for zero in weight.zeros:
        yield prims.full.symbol.bind(zero.shape, 0, zero.dtype, zero.device, output=replaced(zero))


def _unpack_in_prims(out: Layout, packed: Value, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    is_signed = packed.dtype is torch.int8
    first = (
        elementwise(prims.shift_right, elementwise(prims.shift_left, packed, 4), 4)
        if is_signed
        else packed & 15
    )
    return apply(prims.cat, [first, elementwise(prims.shift_right, packed, 4)], 1)
