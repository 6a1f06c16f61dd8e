"""Lookasides that keep an optimizer's step count out of the guards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import torch_private

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(torch_private.group_by_device_and_dtype)
def _group_tensors(m: Tracer, *args: Any) -> Any:
    m.exposure.deeply(args)
    return m.recorder.tensors.visible(
        torch_private.group_by_device_and_dtype(*m.recorder.tensors.stand_ins(args))
    )


@lookaside(torch_private.optimizer_step_value())
def _step_count(m: Tracer, step: Any) -> Any:
    """Adam's count stays a tensor, or every step would be another trace. Doubles match Python's floats."""
    is_adam = m.frame is not None and m.frame.code.co_name == torch_private.ADAM_STEP
    return (step.double() if is_adam else step.item()) if isinstance(step, torch.Tensor) else step


@lookaside(torch.Tensor.addcdiv_)
def _addcdiv(m: Tracer, target: Any, numerator: Any, denominator: Any, *, value: Any = 1) -> Any:
    """Keeps Adam's step size in its tensor. As in eager, half types are rounded only at the end."""
    operands = (target, numerator, denominator)
    is_alike = all(isinstance(x, torch.Tensor) for x in (*operands, value)) and all(
        x.dtype is target.dtype and x.dim() == target.dim() for x in operands
    )
    if (
        is_alike
        and target.is_floating_point()
        and not (value.dim() or value.requires_grad or value.is_complex())
    ):
        wide = torch.promote_types(target.dtype, torch.float32)
        return target.add_(numerator.to(wide) * value.to(wide) / denominator.to(wide))
    return m.call_torch(torch.Tensor.addcdiv_, operands, {"value": value})
