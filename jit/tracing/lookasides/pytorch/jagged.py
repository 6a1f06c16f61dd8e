"""Lookasides for jagged nested tensors. Their module is slow to import, so it is known by name."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import jagged_private, modes_private, torch_private

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(of_class=types.FunctionType, when=jagged_private.role_of)
def _by_role(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    role = jagged_private.role_of(fn)
    assert role is not None
    if role == "dummy":
        # The first call makes it, with the class's own handler, which `paused` would turn off.
        with torch_private.no_torch_function(), modes_private.no_dispatch_modes():
            dummy = fn()
        return m.recorder.runners.substituted(dummy)
    return m.recorder.tensors.visible(m.attribute(args[0], role))  # which may be an input's stand-in
