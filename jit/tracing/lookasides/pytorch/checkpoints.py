"""`torch.utils.checkpoint`: its function is traced once, and the minimum cut saves nothing from inside it."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd import engine
from sferic.ir.autograd.functions import apply_function
from sferic.ir.autograd.reentrant import ReentrantResults
from sferic.ir.autograd.repeated_writes import repeat_in_backward
from sferic.ir.errors import Abort
from sferic.ir.private.torch_private import next_sequence_number, no_torch_function
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import is_zero
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.tree import leaves
from sferic.tracing import kinds
from sferic.tracing.counts import Counts
from sferic.tracing.lookasides.pytorch import selective
from sferic.tracing.lookasides.pytorch.saved_hooks import SavedHooks
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(checkpoint)
def _checkpoint(
    m: Tracer,
    function: Any,
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Any = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    if m.ambient.tracker(SavedHooks).depth and torch.is_grad_enabled():
        raise Abort(Reason.CHECKPOINT_UNDER_HOOKS)
    if use_reentrant is not None and not use_reentrant:
        policy = None if context_fn is noop_context_fn else selective.policy_of(m, context_fn)
        return _recomputed(m, function, args, kwargs, preserve_rng_state, early_stop, policy)
    if kwargs or debug or context_fn is not noop_context_fn:
        raise ValueError("a reentrant checkpoint takes no keywords")  # the eager run that follows says which
    tracked = [arg for arg in args if kinds.is_tensor(arg) and arg.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        with engine.backward_mode(create_graph=False, keep_autocast=True):
            return m.call(function, args, {})
    first = next_sequence_number()
    with m.recorder.collecting() as parts:
        result = _recomputed(m, function, args, {}, preserve_rng_state, stops_early=False)
    inside = range(first, next_sequence_number())
    result = _as_one_function(m, result, tracked[0], _storages_made(parts))
    m.recorder.tensors.seal(inside)
    return result


def _recomputed(
    m: Tracer,
    function: Any,
    args: Any,
    kwargs: Any,
    keeps_random_state: bool,
    stops_early: bool,
    policy: Any = None,
) -> Any:
    recorder, before, first = m.recorder, m.side_effect_count(), next_sequence_number()
    with recorder.checkpointing(), recorder.collecting() as parts:
        result = m.call(function, args, kwargs)
    if not torch.is_grad_enabled():
        return result
    if policy is not None:
        selective.apply_policy(m, policy, parts)
    draws = not keeps_random_state and any(Effect.RANDOM in part.effects for part in parts)
    if draws or m.side_effect_count() != before:
        raise Abort(Reason.CHECKPOINT_EFFECTS)
    written = {
        t.storage for part in parts for op in part.operators() for t in op.writes if t.storage.is_input
    }
    if written and (not stops_early or any(part.differentiable for part in parts)):
        with no_torch_function():
            tracked = [t for t in recorder.tensors.stand_ins(leaves(result, torch.Tensor)) if t.requires_grad]
        is_read = any(counter.storage in written for counter in m.ambient.tracker(Counts).numbers)
        is_plain = bool(tracked) and not (is_read or policy is not None or recorder.is_in_checkpoint)
        made = range(first, next_sequence_number())
        if not (is_plain and repeat_in_backward(parts, tracked, made, stops_early)):
            raise Abort(Reason.CHECKPOINT_EFFECTS)
        m.ambient.tracker(SecondRuns).risked_by_line("a checkpoint that updates buffers")
        recorder.keeps_autograd = False  # a second run would not write again
    return result


def _as_one_function(m: Tracer, result: Any, argument: torch.Tensor, made: set[Storage]) -> Any:
    """Autograd sees a function's result, or the items of a tuple. It does not look deeper."""
    items = m.invoke(list, result) if isinstance(result, tuple) else [result]
    positions = [position for position, item in enumerate(items) if _can_have_gradient(item)]
    if positions:
        results = _apart_from_saved([items[position] for position in positions], made)
        anchor = None if any(tensor.requires_grad for tensor in results) else argument
        tracked = apply_function(m.recorder, ReentrantResults, (anchor, *results), {})
        for position, tensor in zip(positions, tracked):
            items[position] = tensor
    return tuple(items) if isinstance(result, tuple) else items[0]


def _can_have_gradient(value: Any) -> bool:
    return kinds.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _storages_made(parts: list[BoundSymbol]) -> set[Storage]:
    operators = (op for part in parts for op in part.operators() if not op.is_view)
    return {result.storage for op in operators for result in op.results if isinstance(result, TensorProxy)}


def _apart_from_saved(results: list[Any], made: set[Storage]) -> list[Any]:
    """The program may overwrite a result, since eager computes the checkpoint's values again.

    One that shares its memory with an argument or with another result must go on doing so.
    """
    owners = collections.Counter(r.sferic_proxy.storage for r in results if type(r) is StandIn)

    def is_alone(proxy: TensorProxy) -> bool:
        is_whole = proxy.layout.is_dense and is_zero(proxy.layout.offset)
        return is_whole and proxy.storage in made and owners[proxy.storage] == 1

    return [r.clone() if type(r) is StandIn and is_alone(r.sferic_proxy) else r for r in results]
