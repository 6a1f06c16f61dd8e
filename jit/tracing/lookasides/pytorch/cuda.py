"""Lookasides for what programs ask of torch.cuda besides operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import flow
from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import cuda_private
from sferic.tracing.lookasides.stdlib.library import poll

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _next_instruction(m: Tracer) -> tuple[str, Any] | None:
    """The name and the operand of the one that gets this call's result."""
    step = m.frame and flow.first_from(m.frame.instructions, m.frame.position)
    return (step.name, step.value) if step else None


def is_capturing() -> bool:
    return torch.accelerator.current_stream().is_capturing()


class _CurrentStream:
    """Stands in for it until the next instruction, which asks the one thing that a trace can guard."""

    def is_capturing(self) -> bool:
        return is_capturing()


lookaside(is_capturing, with_original=True)(poll)


@lookaside(torch.accelerator.current_stream, arity=range(1))
def _current_stream(m: Tracer) -> Any:
    """Optimizers ask this wherever a GPU is visible."""
    _, operand = _next_instruction(m) or (None, None)
    return _CurrentStream() if operand == "is_capturing" else DECLINED


@lookaside(*cuda_private.DEVICE_EXCHANGES)
def _exchange_device(m: Tracer, index: int) -> Any:
    """`torch.cuda.device` does nothing for the current GPU, or for a negative index."""
    if index < 0:
        return -1
    return index if poll(torch.cuda.current_device, m) == index else DECLINED


@lookaside(torch.cuda.get_device_properties, arity=range(2), with_original=True)
def _properties(fn: Any, m: Tracer, device: Any = None) -> Any:
    """They never change, and each trace is guarded by the current device."""
    m.exposure.deeply(device)
    with m.recorder.paused():
        return m.provenance.pin(fn(device)).value


lookaside(*cuda_private.PROPERTY_GETTERS, with_original=True)(lambda fn, m, properties: fn(properties))


@lookaside(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop, torch.cuda.nvtx.mark, with_original=True)
def _label(fn: Any, m: Tracer, /, *args: Any) -> Any:
    """Operations are fused across the ends of a range, so the epilogue repeats those after the work."""
    if _next_instruction(m) != ("POP_TOP", None):  # the depth that it returns is not known yet
        return DECLINED
    return m.journal.record(fn, *args)
