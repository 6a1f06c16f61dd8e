"""Lookasides for what programs ask of torch.cuda besides operators."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import flow
from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import cuda_private
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import give_up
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


class _CudnnBlocks(Tracker):
    """Until CUDA starts, only a read can tell whether `cudnn.flags` has acted. So the trace leaves it out."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.depth = 0

    def need_real_flags(self) -> None:
        if self.depth:
            give_up(self.m, [_CudnnBlocks])

    finish = need_real_flags


@lookaside(torch.backends.cudnn.set_flags)
def _set_cudnn_flags(m: Tracer, /, *flags: Any, **named: Any) -> Any:
    """`flags` calls this again with what it has returned."""
    blocks = m.ambient.tracker(_CudnnBlocks)
    is_block = m.frame is not None and m.frame.code is inspect.unwrap(torch.backends.cudnn.flags).__code__
    # A later piece may come to the end of a block that has really begun.
    is_allowed = is_block and not m.is_inspected(_CudnnBlocks) and not m.cutter.is_resumed
    if not is_allowed or torch.cuda.is_initialized():
        blocks.need_real_flags()
        return DECLINED
    blocks.depth += -1 if flags[0] is blocks else 1
    return (blocks,)


@lookaside(*cuda_private.CUDNN_SETTING_GETTERS)
def _read_cudnn_flag(m: Tracer, *args: Any) -> Any:
    m.ambient.tracker(_CudnnBlocks).need_real_flags()
    return DECLINED
