"""Lookasides for what optimizers call besides operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
