"""Inference mode, which one piece of a call may enter and another leave."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.mode import AUTOCAST_DEVICES
from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import AUTOCAST, GRAD, Tracker

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _switches() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, AUTOCAST_DEVICES)


def _set_switches(grad: bool, *autocast: bool) -> None:
    GRAD.setter(grad)
    for device, is_on in zip(AUTOCAST_DEVICES, autocast):
        AUTOCAST.setter(device, is_on)


class Block:
    """What the program holds in place of torch's guard, which restores the switches when it is left."""

    real: Any  # once an epilogue has opened it

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled, self.was_enabled = is_enabled, torch.is_inference_mode_enabled()
        self.switches = _switches()

    def open(self) -> None:
        _set_switches(*self.switches)
        self.real = torch_private.InferenceMode(self.is_enabled)
        self.real.__enter__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        self.real.__exit__(None, None, None)


class _Blocks(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.open: dict[Block, Any] = {}  # each with torch's guard
        self.has_left_one = False  # that an earlier piece has entered

    def finish(self) -> None:
        if self.open and self.m.cutter.cut is None:
            raise Abort(Reason.MODE_LEFT_OPEN)
        for block in self.open:
            self.m.journal.record(Block.open, block)
        if self.open or self.has_left_one:
            self.m.journal.record(_set_switches, *_switches())


@lookaside(torch_private.InferenceMode)
def _enter(m: Tracer, is_enabled: bool) -> Block:
    """It takes effect when it is made, and tracing may stop before the program enters it."""
    block = Block(is_enabled)
    m.ambient.tracker(_Blocks).open[block] = guard = torch_private.InferenceMode(is_enabled)
    m.ambient.enter(guard, may_stay=True)
    return block


@lookaside(Block.__exit__)
def _leave(m: Tracer, block: Block, *error: Any) -> None:
    blocks = m.ambient.tracker(_Blocks)
    if block in blocks.open:
        return m.ambient.leave(blocks.open.pop(block))
    # The real guard must outlast tracing. Another one shows the state that leaving it will bring back.
    m.ambient.enter(torch_private.InferenceMode(m.attribute(block, "was_enabled")), may_stay=True)
    with torch_private.no_torch_function():
        _set_switches(*m.attribute(block, "switches"))
    m.journal.record(Block.__exit__, block)
    blocks.has_left_one = True


lookaside(torch.is_inference_mode_enabled)(lambda m: torch.is_inference_mode_enabled())
