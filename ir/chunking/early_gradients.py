"""Take a loss's gradients while each chunk of logits is at hand, so that no product is computed twice.

The gradient that will reach the loss is not known then. But if it is one number, and all that follows is
linear in it, the chunks can take it for 1 and the backward pass can multiply.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch

from sferic.ir.chunking.chunks import Job
from sferic.ir.chunking.flow import Flow, kind_of
from sferic.ir.chunking.lines import Lines
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol, Effect

aten = torch.ops.aten

# An operator is linear in the arguments at any one of these sets of positions.
_ROWS: list[tuple[list[set[int]], str]] = [
    ([{0}], "neg div sum masked_fill new_zeros slice_backward tanh_backward sigmoid_backward"),
    ([{0}], "nll_loss_backward nll_loss2d_backward _log_softmax_backward_data _softmax_backward_data"),
    ([{0}, {1}], "mul mm bmm"),
    ([{0, 1}], "add sub"),
    ([{0, 3}], "scatter_add"),
]
_LINEAR_IN = {name: choices for choices, names in _ROWS for name in names.split()}
_MOVING = ("view", "permute", "slice", "cast")
_QUICK = (*_MOVING, "pointwise", "reduction", "gather")


@dataclasses.dataclass
class EarlyGradients:
    sinks: Sequence[BoundSymbol]
    factor: TensorProxy
    steps: list[BoundSymbol]  # later lines that make the sinks' inputs, from the factor and earlier tensors

    def job(self, out: Lines) -> Job:
        given = {self.factor: out.full((), 1, self.factor.dtype)}
        for op in self.steps:
            given[op.output] = out.again(op, given | _harmless_index(out, op, given))
        return Job(self.sinks, given)

    def scaled(self, out: Lines, gradient: TensorProxy) -> TensorProxy:
        """As in eager, a factor that is not finite gives NaN, and leaves the zeros of ignored rows."""
        dtype = compute_dtype(gradient.dtype)
        factor, gradient = out.to(self.factor, dtype), out.to(out.contiguous(gradient), dtype)
        factor = out.pointwise(aten.add.Tensor, factor, out.pointwise(aten.sub.Tensor, factor, factor))
        is_zero = out.pointwise(aten.eq.Scalar, gradient, 0, dtype=torch.bool)
        product = out.pointwise(aten.mul.Tensor, gradient, factor)
        return out.pointwise(aten.where.self, is_zero, gradient, product)


def _harmless_index(out: Lines, op: BoundSymbol, given: dict[Any, Any]) -> dict[Any, Any]:
    """Label smoothing gathers the class weights. A bad label must raise in its turn, and not in this copy."""
    if kind_of(op) != "gather":
        return {}
    x, dim, index = op.args
    last = x.shape[dim] - 1 if x.ndim else 0
    return {index: out.pointwise(aten.clamp.default, out.contiguous(given.get(index, index)), 0, last)}


def early_gradients(
    flow: Flow, sinks: Sequence[BoundSymbol], known: Collection[Any], later: Sequence[BoundSymbol]
) -> EarlyGradients | None:
    """`known` exist before the first chunk, and keep their values. `later` run between that and the sinks."""
    members, late = flow.leading_to(sinks), _Lateness(flow, known, later)
    position = {op: place for place, op in enumerate(later)}
    # Back from the inputs, to the first number through which all that comes late has to pass.
    steps, front = list[BoundSymbol](), {p for p in flow.inputs_of(sinks) if p in late}
    while len(front) != 1 or not _is_number(next(iter(front)), flow.product.output.device):
        makers = [op for p in front if (op := flow.producer.get(p)) in position]
        if not makers:
            return None
        steps.append(op := max(makers, key=position.__getitem__))
        front = front.difference(op.results) | {p for p in op.operands if p in late}
    (factor,) = front
    lines = [*steps, *members]
    if not all(map(late.keeps_linear, lines)):
        return None
    if any(p.dtype is torch.float16 for op in lines for p in op.results):  # type: ignore[attr-defined]
        return None  # without a GradScaler's factor, its gradients would underflow
    waiting = [p for op in lines for p in op.operands]
    while waiting:
        tensor = waiting.pop()
        if not (tensor in known or tensor in late or tensor in flow.frames or flow.producer[tensor] in steps):
            steps.append(flow.producer[tensor])
            waiting += steps[-1].operands
    return EarlyGradients(sinks, factor, sorted(steps, key=position.__getitem__))


def _is_number(value: Any, device: torch.device) -> bool:
    """With the layout that a new 1 has."""
    if type(value) is not TensorProxy or not value.dtype.is_floating_point:
        return False
    return value.layout.is_same(Layout.contiguous((), value.dtype, device))


class _Lateness:
    """The values that the chunks cannot have: all but the known, and what is quickly made from those."""

    def __init__(self, flow: Flow, known: Collection[Any], later: Sequence[BoundSymbol]) -> None:
        self._early = {*known}
        self._late_numbers = {p for op in later if Effect.NUMBERS in op.effects for p in op.results}
        self._overwritten = {tensor.storage for op in later for tensor in op.writes}
        quick = [op for op in later if kind_of(op) in _QUICK and (op.is_pure or kind_of(op) == "gather")]
        for op in (*quick, *(op for op in flow.producer.values() if op.results[0] in flow.frames)):
            if self._early.issuperset(op.operands) and self._can_run_sooner(op):
                self._early.add(op.output)

    def __contains__(self, value: Any) -> bool:
        return value not in self._early

    def _can_run_sooner(self, op: BoundSymbol) -> bool:
        tensors = [op.output, *op.operands]
        is_steady = all(type(t) is TensorProxy and t.storage not in self._overwritten for t in tensors)
        return is_steady and self._late_numbers.isdisjoint(op.variables)

    def keeps_linear(self, op: BoundSymbol) -> bool:
        """Whether its result is early, or else linear in its late operands."""
        if not self._can_run_sooner(op) or op.writes or op.effects & ~Effect.RAISES:
            return False
        if op.output not in self:
            return True
        if not op.output.dtype.is_floating_point or op.kwargs.get("rounding_mode"):
            return False
        if op.sym.name == "masked_fill" and not (isinstance(op.args[2], (int, float)) and op.args[2] == 0):
            return False
        places = {place for place, arg in enumerate(op.args) if isinstance(arg, TensorProxy) and arg in self}
        return places in ([{0}] if kind_of(op) in _MOVING else _LINEAR_IN.get(op.sym.name, []))
