"""Lookasides for jagged nested tensors. Their module is slow to import, so it is known by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import MISSING
from sferic.ir.private import jagged_private

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def call(m: Tracer, fn: Any, args: Any) -> Any:
    """What a Python function gives, or MISSING if it must be interpreted."""
    role = jagged_private.role_of(fn)
    if role is None:
        return MISSING
    if role == "dummy":
        with m.recorder.paused():
            dummy = fn()
        return m.recorder.runners.substituted(dummy)
    return m.recorder.tensors.visible(m.attribute(args[0], role))  # which may be an input's stand-in
