"""Multiply in integers where both factors are dequantized: bytes, times frozen codes of four bits.

The sums within a run of codes are then exact, and the scales apply to those. So a result is rounded less
often than eager's. This goes by the arithmetic in the trace, whoever has written it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.executors.reshaping import Lines
from sferic.ir import codes, prims
from sferic.ir.decompositions.value import NoDecomposition, Value, apply, require
from sferic.ir.layout import Layout
from sferic.ir.passes.frozen import frozen_tensors
from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, are_same, fixed, is_one, is_zero, surely
from sferic.ir.symbols import BoundSymbol, Level, Symbol
from sferic.ir.trace import Trace

aten = torch.ops.aten

_LONGEST_ROW = 2**15  # as in quantized.h
_EXACT = (torch.int16, torch.int32, torch.int64, torch.float32)  # for the difference of two bytes


class _Shared(NamedTuple):
    """Each of its elements applies to so many consecutive ones of a factor."""

    tensor: TensorProxy
    span: Size


class _Quantized(NamedTuple):
    """A factor that is `(levels - zero) * scale`. All three lie in order."""

    levels: TensorProxy
    zero: _Shared | None
    scale: _Shared


def open_quantized_products(trace: Trace, is_able: Callable[[], bool]) -> Trace:
    """The same trace, in which such products are spelled with `prims.quantized_product`."""
    if not trace.ranges or not is_able():
        return trace
    opened = _Products(trace).opened
    rules = [Rule(OperatorPattern(op), opened) for op in (aten.mm.default, aten.addmm.default)]
    return trace.derive(apply_rules(trace.bound_symbols, rules), trace.origin)


class _Products:
    """A method raises NoDecomposition where the trace does anything else than it looks for."""

    def __init__(self, trace: Trace) -> None:
        self._ranges = {proxy.storage: (proxy, found) for proxy, found in trace.ranges.items()}  # type: ignore[attr-defined]
        self._frozen, self._written = frozen_tensors(trace), trace.written_storages()
        self._outside_calls = {*trace.args, *(p for bound in trace.bound_symbols for p in bound.results)}
        operators = (op for bound in trace.bound_symbols for op in bound.operators())
        self._producer = {result: op for op in operators for result in op.results}

    def opened(self, op: BoundSymbol) -> list[BoundSymbol] | None:
        try:
            lines = self._spelled(op)
        except NoDecomposition:
            return None
        # It stays one line, which another executor may still replace whole.
        return [op.replace(sym=dataclasses.replace(op.sym, level=Level.CALL), subsymbols=lines)]

    def _spelled(self, op: BoundSymbol) -> tuple[BoundSymbol, ...]:
        require(not (op.kwargs or op.subsymbols) and all(isinstance(arg, TensorProxy) for arg in op.args))
        *biases, x, weight = op.args
        require(op.output.dtype is torch.float32 and weight.layout.is_static and _is_in_order(x.layout))
        (length, columns), rows, lines = map(fixed, weight.shape), x.shape[0], Lines(op)
        require(length % codes.RUN == 0 and 0 < length <= _LONGEST_ROW and weight.strides == (1, length))
        packed = self._packed(self._quantized(self._whole(weight)), columns, length, lines)
        own = self._quantized(x)

        def for_each_row(shared: _Shared) -> TensorProxy:
            is_single = is_one(shared.tensor.numel())
            require(is_single or surely(shared.span, "==", length))
            return self._view(shared.tensor, (rows, 1), (int(not is_single), 1), lines)

        levels = self._view(own.levels, (rows, length), (length, 1), lines)
        arguments = levels, packed, columns, own.zero and for_each_row(own.zero), for_each_row(own.scale)
        lines.multiply(_MULTIPLY, _in_prims, (*arguments, *biases), op.output)
        return tuple(lines.made)

    def _packed(self, weight: _Quantized, columns: int, length: int, lines: Lines) -> TensorProxy:
        scale, span = weight.scale
        require(scale in self._frozen and fixed(span) % codes.RUN == 0)
        self._input_within(weight.levels, codes.SIGNED)
        zeros = [self._input_within(weight.zero.tensor, codes.ZERO)] if weight.zero else []
        levels = self._view(weight.levels, (columns, length), (length, 1), lines)
        scales = self._view(scale, (scale.numel(), fixed(span) // codes.RUN), (1, 0), lines)
        layout = Layout.contiguous(codes.shape_in_panels(columns, length), torch.uint8, levels.device)
        packed = TensorProxy(layout, hint="packed")
        return lines.add(codes.PACK_IN_PANELS.bind(levels, scales, *zeros, output=packed))

    def _input_within(self, tensor: TensorProxy, wanted: codes.Range) -> Any:
        given, found = self._ranges.get(tensor.storage, (None, None))
        require(found == wanted and tensor in self._frozen)
        return given

    def _view(self, tensor: TensorProxy, shape: Any, strides: Any, lines: Lines) -> TensorProxy:
        """From the first element of `tensor`, which may be known only inside another line."""
        base = tensor
        while base not in self._outside_calls:
            require((op := self._producer[base]).is_view)
            (base,) = op.operands  # type: ignore[assignment]
        return lines.add(prims.view.bind(base, shape, strides, tensor.layout.offset - base.layout.offset))

    def _whole(self, tensor: TensorProxy) -> TensorProxy:
        """What a dense view is a view of, for as long as that has the same elements."""
        require(tensor.storage not in self._written and not tensor.layout.neg)
        if (op := self._producer.get(tensor)) is None or not op.is_view:
            return tensor
        base: Any = op.operands[0]
        is_same = are_same((base.numel(), base.layout.offset), (tensor.numel(), tensor.layout.offset))
        return self._whole(base) if is_same and base.layout.is_dense else tensor

    def _origin(self, tensor: TensorProxy) -> tuple[TensorProxy, Any, tuple[Any, ...]]:
        """The tensor behind views and exact conversions, with the operator and the operands that make it."""
        require(isinstance(tensor, TensorProxy) and _is_in_order(tensor.layout))
        require(_is_in_order((tensor := self._whole(tensor)).layout))
        if (op := self._producer.get(tensor)) is None or tensor.dtype not in _EXACT:
            return tensor, None, ()
        if op.sym.fn is aten._to_copy.default:
            return self._origin(op.args[0])
        return tensor, None if op.kwargs else op.sym.fn, op.args

    def _bytes(self, tensor: TensorProxy) -> TensorProxy:
        require((found := self._origin(tensor)[0]).dtype is torch.int8 and found.device.type == "cpu")
        return found

    def _quantized(self, factor: TensorProxy) -> _Quantized:
        scaled, operator, operands = self._origin(factor)
        require(operator is aten.mul.Tensor and scaled is self._whole(factor))
        require(all(isinstance(operand, TensorProxy) for operand in operands))
        integers, scale = operands if are_same(operands[0].shape, scaled.shape) else operands[::-1]
        require(are_same(integers.shape, scaled.shape) and scale.dtype is torch.float32)
        self._whole(scale)
        levels, operator, operands = self._origin(integers)
        zero = None
        if operator is aten.sub.Tensor:
            zero = _Shared(self._bytes(operands[1]), _span(operands[1], levels))
            require(are_same(operands[0].shape, levels.shape))
            levels = operands[0]
        return _Quantized(self._bytes(levels), zero, _Shared(scale, _span(scale, scaled)))


def _is_in_order(layout: Layout) -> bool:
    usual = Layout.contiguous(layout.shape, layout.dtype, layout.device).strides
    return all(is_one(n) or surely(a, "==", b) for n, a, b in zip(layout.shape, layout.strides, usual))


def _span(shared: TensorProxy, whole: TensorProxy) -> Size:
    """`shared` must broadcast along the last dimensions alone."""
    shape = [1] * (whole.ndim - shared.ndim) + list(shared.shape)
    while shape and is_one(shape[-1]):
        shape.pop()
    require(_is_in_order(shared.layout) and are_same(shape, whole.shape[: len(shape)]))
    require(not is_zero(shared.numel()))
    return math.prod(whole.shape[len(shape) :])


def _scaled(sums: Any, scale: Any, biases: Any) -> Any:
    """A scale that is not finite gives NaN, as it does in eager for any level that equals the zero point."""
    return sum(biases, sums * (scale + (scale - scale)))


def _in_prims(
    out: Layout,
    x: Value,
    weight: Value,
    columns: int,
    zero: Any,
    scale: Value,
    *biases: Value,
    **outline: Any,
) -> Value:
    return _scaled(apply(prims.quantized_product, x, weight, columns, zero), scale, biases)


def _in_torch(
    x: Any,
    weight: Any,
    columns: int,
    zero: Any,
    scale: Any,
    *biases: Any,
    shape: Any,
    strides: Any,
    dtype: Any,
) -> Any:
    result = _scaled(prims.quantized_product(x, weight, columns, zero), scale, biases)
    return result.new_empty_strided(shape, strides).copy_(result)


_MULTIPLY = Symbol("quantized_mm", _in_torch, Level.ATEN)
