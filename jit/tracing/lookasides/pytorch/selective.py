"""A checkpoint's `context_fn`. A selective one asks its policy which results to save after all."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd.min_cut import ask_to_save
from sferic.ir.errors import Abort
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.sizes import Symbolic
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@dataclasses.dataclass
class _Selection:
    """What the program holds in place of both of torch's dispatch modes."""

    policy: Any


@lookaside(create_selective_checkpoint_contexts)
def _contexts(m: Tracer, policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> Any:
    policy = m.invoke(list, policy_fn_or_list) if type(policy_fn_or_list) is list else policy_fn_or_list
    if not (all(isinstance(op, OpOverload) for op in policy) if type(policy) is list else callable(policy)):
        raise TypeError("a policy is a function or a list of overloads")  # the eager run says which is not
    return (_Selection(policy),) * 2


def policy_of(m: Tracer, context_fn: Any) -> Any:
    """None if its contexts do nothing."""
    forward, again = m.invoke(tuple, m.invoke(context_fn))
    if type(forward) is type(again) is contextlib.nullcontext:
        return None
    if type(forward) is not _Selection or forward is not again:
        raise Abort(Reason.CHECKPOINT_CONTEXT)
    return forward.policy


def apply_policy(m: Tracer, policy: Any, lines: Sequence[BoundSymbol]) -> None:
    saved: set[Any] = set()
    for op in (op for line in lines for op in line.operators()):
        if not saved.isdisjoint(tensor.storage for tensor in op.writes):
            raise Abort(Reason.CHECKPOINT_RESULT_WRITTEN)
        is_asked = isinstance(op.sym.fn, OpOverload) and op.sym.fn is not torch.ops.aten.detach.default
        if is_asked and _wants_saved(m, policy, op):
            ask_to_save(op)
            saved.update(tensor.storage for tensor in leaves(op.output, TensorProxy))


def _wants_saved(m: Tracer, policy: Any, op: BoundSymbol) -> bool:
    if type(policy) is list:
        return op.sym.fn in policy
    values = map_leaves(to_torch, (op.args, op.kwargs, op.output), Symbolic)
    args, kwargs, output = m.recorder.tensors.visible(map_leaves(stand_in_for, values, TensorProxy))
    context = types.SimpleNamespace(is_recompute=False, op_output=output)
    answer = m.invoke(policy, context, m.outside(op.sym.fn), *args, **kwargs)
    return any(answer is each for each in _SAVING)
