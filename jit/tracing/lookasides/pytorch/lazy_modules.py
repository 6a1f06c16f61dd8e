"""A lazy module makes its parameters once, for good, and tracing then starts again with an ordinary one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.private import module_private
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import kinds
from sferic.tracing.cuts import CutsChanged

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(module_private.initialize_lazily, with_original=True)
def _initialize(fn: Any, m: Tracer, owner: Any, module: Any, *call: Any) -> None:
    """That happens ahead of the rest of the call, so nothing before it may draw numbers or have effects."""
    recorder, call = m.recorder, map_leaves(concrete, m.freeze(call))
    is_plain = all(kinds.is_tensor(leaf) or kinds.is_value(leaf) for leaf in leaves(call))
    is_plain = is_plain and not recorder.tensors.has_wrappers_in(call) and not recorder.functorch.sees(call)
    if (
        recorder.effects & (Effect.RANDOM | Effect.OPAQUE)
        or m.side_effect_count()
        or not is_plain
        or m.provenance.find(module) is None
    ):
        raise Abort(Reason.LAZY_MODULE, type(module).__name__)
    values = map_leaves(lambda tensor: recorder.real_value(recorder.proxy(tensor)), call, torch.Tensor)
    with recorder.paused():
        fn(owner, module, *values)
    raise CutsChanged
