"""Turn a batch norm with frozen statistics into a scale and a shift, and fold those into a frozen weight."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.aten import layouts, operators, probing
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.frozen import frozen_tensors
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import Trace

aten = torch.ops.aten

_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_VECTORS = ("weight", "bias", "running_mean", "running_var")

Test = Callable[[BoundSymbol], bool]


def fold_batch_norms(trace: Trace, is_replaced: Test, is_fused: Test) -> Trace:
    """The same trace if there is nothing to do. Two operators beat torch's one only if they are fused."""
    folding = _Folding(trace, is_replaced)
    for norm in folding.norms():
        if not folding.fold_into_weight(norm) and is_fused(norm):
            folding.scale_and_shift(norm)
    if not folding.replacements:
        return trace
    body = live_bound_symbols(folding.applied_to(trace.bound_symbols))
    return trace.derive(body, "Made by folding batch norms")


class _Lines:
    """Collects ATen operators, which take their mode and place from the one that they stand for."""

    def __init__(self, like: BoundSymbol) -> None:
        self.lines: list[BoundSymbol] = []
        self._like = like

    def __call__(self, op: Any, *args: Any, output: Any = None, **kwargs: Any) -> Any:
        if output is None:
            with torch_private.below_autograd(torch_private.dispatch_keys()):
                output = layouts.infer(op, args, kwargs).proxies(probing.tensor_operands(args, kwargs))
        fields: dict[str, Any] = {"mode": self._like.mode, "location": self._like.location}
        self.lines.append(operators.bind_operator(op, args, kwargs, output, **fields))
        return output

    def to(self, tensor: TensorProxy, dtype: torch.dtype) -> Any:
        return tensor if tensor.dtype is dtype else self(aten._to_copy.default, tensor, dtype=dtype)

    def along(self, vector: TensorProxy, dim: int, ndim: int) -> Any:
        return self(aten.view.default, vector, [-1, *[1] * (ndim - dim - 1)]) if dim < ndim - 1 else vector

    def factors(self, norm: BoundSymbol) -> tuple[TensorProxy, TensorProxy]:
        """The scale and the shift, in float32 or wider."""
        named, dtype = _arguments(norm), torch.promote_types(norm.args[0].dtype, torch.float32)
        weight, bias, mean, variance = (named[name] and self.to(named[name], dtype) for name in _VECTORS)
        padded = self(aten.add.Tensor, variance, named.get("eps", named.get("epsilon")))
        scale = self(aten.rsqrt.default, padded)
        scale = self(aten.mul.Tensor, scale, weight) if weight else scale
        center = self(aten.mul.Tensor, mean, scale)
        shift = self(aten.sub.Tensor, bias, center) if bias else self(aten.neg.default, center)
        scale.hint, shift.hint = "scale", "shift"
        return scale, shift


class _Folding:
    def __init__(self, trace: Trace, is_replaced: Test) -> None:
        self.replacements: dict[BoundSymbol, list[BoundSymbol]] = {}
        self._is_replaced, self._frozen = is_replaced, frozen_tensors(trace)
        lines = [(line, op) for line in live_bound_symbols(trace.bound_symbols) for op in line.operators()]
        self._line_of = {op: line for line, op in lines}
        self._maker = {result: op for _, op in lines for result in op.results}
        self._position = {result: i for i, (_, op) in enumerate(lines) for result in op.results}
        self._readers = collections.Counter[Proxy](operand for _, op in lines for operand in op.operands)

    def norms(self) -> list[BoundSymbol]:
        return [op for op in self._line_of if op.sym.fn in _BATCH_NORMS and self._is_constant(op)]

    def _is_constant(self, norm: BoundSymbol) -> bool:
        if not self._may_change(norm) or (named := _arguments(norm))["training"]:
            return False
        vectors = (named[name] for name in _VECTORS if named[name] is not None)
        has_statistics = named["running_mean"] is not None and named["running_var"] is not None
        is_only_result = not any(self._readers[other] for other in norm.results[1:])
        return has_statistics and is_only_result and self._frozen.issuperset(vectors)

    def _may_change(self, op: BoundSymbol) -> bool:
        line = self._line_of[op]
        is_taken = line.sym.executor is not None or self._is_replaced(line) or self._is_replaced(op)
        return op.sym.level is Level.ATEN and not is_taken

    def scale_and_shift(self, norm: BoundSymbol) -> None:
        x, result, make = norm.args[0], norm.output[0], _Lines(norm)
        scale, shift = (make.along(factor, 1, x.ndim) for factor in make.factors(norm))
        made = make.to(make(aten.add.Tensor, make(aten.mul.Tensor, x, scale), shift), x.dtype)
        if made.layout.is_same(result.layout):
            self.replacements[norm] = [*make.lines[:-1], make.lines[-1].replace(output=result)]

    def fold_into_weight(self, norm: BoundSymbol) -> bool:
        """Not in half types, where eager rounds the layer's result before it scales it."""
        x, result = norm.args[0], norm.output[0]
        layer = self._maker.get(x)
        if layer is None or self._readers[x] != 1 or x.dtype is not torch.float32:
            return False
        found = _weight_and_bias(layer) if self._may_change(layer) else None
        if found is None or not x.layout.is_same(result.layout):
            return False
        weight, channels, bias = found
        is_ready = all(self._position.get(p, -1) < self._position[x] for p in norm.operands[1:])
        if not (is_ready and weight.layout.is_dense and self._frozen.issuperset([weight, bias or weight])):
            return False
        make = _Lines(layer)
        scale, shift = make.factors(norm)
        folded = make(aten.mul.Tensor, weight, make.along(scale, channels, weight.ndim))
        if folded.strides != weight.strides:  # by which a convolution chooses its result's layout
            folded = make(aten.copy.default, weight, folded, output=TensorProxy(weight.layout.packed()))
        shift = make(aten.add.Tensor, make(aten.mul.Tensor, bias, scale), shift) if bias else shift
        folded.hint, shift.hint = (
            f"folded_{weight.hint or 'weight'}",
            f"folded_{(bias and bias.hint) or 'bias'}",
        )
        if layer.sym.fn is aten.convolution.default:
            make(aten.convolution.default, layer.args[0], folded, shift, *layer.args[3:], output=result)
        else:
            make(aten.addmm.default, shift, layer.args[-2], folded, output=result)
        # The old layer is left to dead code removal, since a call may name its result without reading it.
        self.replacements |= {layer: [layer, *make.lines], norm: []}
        return True

    def applied_to(self, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
        """A call gives way to its parts if one of them has changed."""
        applied: list[BoundSymbol] = []
        for line in lines:
            if line in self.replacements:
                applied += self.replacements[line]
            elif any(op in self.replacements for op in line.operators()):
                applied += self.applied_to(line.subsymbols)
            else:
                applied.append(line)
        return applied


def _arguments(op: BoundSymbol) -> dict[str, Any]:
    return operators.named_arguments(op.sym.fn, op.args, op.kwargs)


def _weight_and_bias(layer: BoundSymbol) -> tuple[TensorProxy, int, TensorProxy | None] | None:
    """Between them is the dimension of the weight along which the result's channels lie."""
    if layer.sym.fn not in (aten.convolution.default, aten.addmm.default, aten.mm.default):
        return None
    named = _arguments(layer)
    if layer.sym.fn is not aten.convolution.default:
        is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1
        bias = named["self"] if layer.sym.fn is aten.addmm.default else None
        return (named["mat2"], 1, bias) if is_plain else None
    if named["transposed"] and named["groups"] != 1:
        return None
    return named["weight"], 1 if named["transposed"] else 0, named["bias"]
