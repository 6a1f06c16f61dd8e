"""Blocks in which torch chooses kernels differently, or has some of its machinery turned off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.mode import current_autocast
from sferic.ir.private import modes_private, torch_private
from sferic.ir.proxies import SubclassTensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbols import BoundSymbol, Level
from sferic.tracing.ambient import ATTENTION, Tracker

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(F.scaled_dot_product_attention, F.multi_head_attention_forward, with_original=True)
def _attention(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """The trace runs under the caller's settings, so under others it names the kernel that was chosen."""
    changed = [m.ambient.is_changed(setting) for setting in ATTENTION]
    with m.recorder.collecting() as calls:
        result = m.call_torch(fn, args, kwargs)
        if any(changed):
            calls[:] = [part for call in calls for part in _pieces(m, call)]
    return result


def _pieces(m: Tracer, call: BoundSymbol) -> list[BoundSymbol]:
    if not call.subsymbols or call.sym.level is not Level.CALL:
        return [call]
    return [piece for part in m.recorder.split(call) for piece in _pieces(m, part)]


class _Switch:
    """Stands in for a guard object written in C++. Those act from when they are made."""

    def __init__(self, turn_back: Callable[[], None] = lambda: None) -> None:
        self.turn_back = turn_back

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        self.turn_back()


lookaside(_Switch.__enter__)(lambda m, switch: None)
lookaside(_Switch.__exit__)(lambda m, switch, *error: m.ambient.tracker(_Switches).close(switch))


class _Switches(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._open: list[_Switch] = []

    def open(self, switch: _Switch) -> _Switch:
        self._open.append(switch)
        return switch

    def close(self, switch: _Switch) -> None:
        self._open.remove(switch)
        switch.turn_back()

    def finish(self) -> None:
        if self._open:
            raise Abort(Reason.GUARD_OBJECT)


lookaside(*modes_private.IDLE_SWITCHES)(lambda m: m.ambient.tracker(_Switches).open(_Switch()))


@lookaside(torch_private.no_torch_dispatch)
def _without_dispatch(m: Tracer) -> _Switch:
    """Plain tensors have no handlers to turn off, and the recorder's must stay on."""
    block = contextlib.ExitStack()
    calls = block.enter_context(m.recorder.collecting())
    m.journal.on_undo(block.close)

    def turn_back() -> None:
        block.close()
        if any(isinstance(p, SubclassTensorProxy) for call in calls for p in call.operands):
            raise Abort(Reason.DISPATCH_OFF)

    return m.ambient.tracker(_Switches).open(_Switch(turn_back))


@lookaside(torch_private.no_autocast)
def _without_autocast(m: Tracer) -> _Switch:
    devices = [device for device, _ in current_autocast()]

    def turn(is_on: bool) -> None:
        for device in devices:
            m.invoke(torch.set_autocast_enabled, device, is_on)

    turn(False)
    return m.ambient.tracker(_Switches).open(_Switch(functools.partial(turn, True)))


# The caller has no dispatch mode, and the recorder's must not show.
lookaside(torch_private.dispatch_mode_count)(lambda m: 0)
