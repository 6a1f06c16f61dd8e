"""`flex_attention`, spelled out in ATen operators as eager computes it.

Torch's own Python checks the arguments and packs the results. These lookasides replace what it would hand to
torch.compile and to `vmap`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.fx.traceback

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.private import flex_private, torch_private
from sferic.ir.reasons import Reason
from sferic.tracing import places
from sferic.tracing.lookasides.pytorch import per_element

if TYPE_CHECKING:
    from sferic.interpreter.frame import Frame
    from sferic.tracing.tracer import Tracer

_ARGUMENTS_IN_A_GRAPH = 9


def _in_place_of(name: str) -> Any:
    return lookaside(of_class=types.FunctionType, when=functools.partial(flex_private.is_function, name=name))


def _runs(frame: Frame | None, *names: str) -> bool:
    return bool(frame and frame.code.co_name in names and frame.globals["__name__"] == flex_private.MODULE)


@lookaside(torch.compiler.is_dynamo_compiling)
def _is_compiling(m: Tracer) -> Any:
    """On this path `flex_attention` calls its operator directly, and does not warn of being slow."""
    return True if _runs(m.frame, "flex_attention") else DECLINED


@lookaside(of_class=types.FunctionType, when=flex_private.marks_static)
def _mark_static(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return None if _runs(m.frame, "flex_attention") else DECLINED


@lookaside(torch.fx.traceback.annotate)
def _annotate(m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Making a block mask leaves a note for torch.compile."""
    return m.invoke(contextlib.nullcontext) if _runs(m.frame, flex_private.LISTS_OF_BLOCKS) else DECLINED


@lookaside(of_class=flex_private.Operator, when=flex_private.is_operator)
def _operator(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == _ARGUMENTS_IN_A_GRAPH:
        args = _with_closures(*args)
    elif not _runs(m.frame, "flex_attention"):
        return DECLINED
    query, key, value, *rest = args
    if m.function_modes.stack or m.recorder.tensors.has_wrappers_in((query, key, value)):
        raise Abort(Reason.FLEX_ATTENTION_HANDLED)
    query, key, value = map(_as_autocast_would, (query, key, value))
    with torch_private.no_autocast():
        return _attend(m, query, key, value, *rest)


def _with_closures(*args: Any) -> tuple[Any, ...]:
    """In a graph of torch.compile's, what the two functions capture is passed to them."""
    *tensors, score_mod, (*blocks, mask_mod), scale, options, for_scores, for_mask = args
    block_mask = (*blocks, lambda *positions: mask_mod(*positions, *for_mask))
    return *tensors, lambda *operands: score_mod(*operands, *for_scores), block_mask, scale, options


def _as_autocast_would(tensor: torch.Tensor) -> torch.Tensor:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype is not torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast and tensor.is_floating_point() else tensor


def _attend(
    m: Tracer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    scale: Any,
    options: dict[str, Any],
) -> tuple[Any, Any, Any]:
    """Like eager, this asks the mask's function about every score, and never reads its lists of blocks."""
    if key.shape[0] != query.shape[0] and key.shape[0] != 1:
        raise RuntimeError(f"queries in a batch of {query.shape[0]} meet keys in a batch of {key.shape[0]}")
    if key.shape[2] == 0:
        raise IndexError("there are no keys to attend to")
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    precision = torch.float64 if query.dtype is torch.float64 else torch.float32
    scores = (query.to(precision) @ key.to(precision).transpose(-2, -1)) * scale
    scores = _modified(m, scores, score_mod, mask_mod=block_mask[-1])
    weights = flex_private.safe_softmax(scores, -1)
    value = value.expand(query.shape[0], -1, -1, -1) if value.shape[0] != query.shape[0] else value
    result = _laid_out_like(query, weights.to(query.dtype) @ value.to(query.dtype))
    if result.requires_grad and not flex_private.has_blocks_for_backward(block_mask):
        raise RuntimeError("gradients need a BlockMask that was made with compute_q_blocks=True")
    # The operator gives both statistics in base 2.
    logsumexp = _logsumexp(scores) / math.log(2) if options[flex_private.WANTS_LOGSUMEXP] else None
    maximum = scores.detach().amax(-1) / math.log(2) if options.get(flex_private.WANTS_MAXIMUM) else None
    return result, logsumexp, maximum


def _modified(m: Tracer, scores: torch.Tensor, score_mod: Any, mask_mod: Any) -> torch.Tensor:
    shape, precision = scores.shape, scores.dtype
    positions = per_element.grid(shape, scores.device)
    keep = per_element.call(m, mask_mod, positions, "mask_mod")
    scores = per_element.call(m, score_mod, [scores, *positions], "score_mod")
    if not (flex_private.is_function(mask_mod, "noop_mask") and scores.dtype is precision):
        scores = torch.where(keep, scores, torch.full((), -math.inf, dtype=precision, device=scores.device))
    return scores if scores.shape == shape else scores.expand(shape)


def _logsumexp(scores: torch.Tensor) -> torch.Tensor:
    if not scores.requires_grad:
        return scores.logsumexp(-1)
    is_masked = (scores == -math.inf).all(-1, keepdim=True)  # such a row's gradient would be NaN
    return scores.masked_fill(is_masked, 0).logsumexp(-1).masked_fill(is_masked.squeeze(-1), -math.inf)


def _laid_out_like(query: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Its dimensions lie in memory in the order of the query's, except that the last is innermost."""
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    if order == sorted(order):
        return result
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


@_in_place_of("create_mask")
def _create_mask(
    fn: Any, m: Tracer, /, mod_fn: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, device: Any = None
) -> torch.Tensor:
    if m.function_modes.stack:
        raise Abort(Reason.FLEX_ATTENTION_HANDLED)
    if device is None:
        device = m.invoke(torch.accelerator.current_accelerator) or "cpu"
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    positions = per_element.grid(shape, device)
    if flex_private.takes_scores(m.invoke(fn.__globals__[flex_private.KIND_OF_FUNCTION], mod_fn)):
        scores = per_element.call(m, mod_fn, [torch.zeros(shape, device=device), *positions], "score_mod")
        return ~scores.expand(shape).isneginf()
    return per_element.call(m, mod_fn, positions, "mask_mod").expand(shape)


@_in_place_of(flex_private.DENSE_BLOCKS)
def _dense_blocks(fn: Any, m: Tracer, /, counts: Any, columns: Any, width: Any = None) -> Any:
    """Which blocks a row's list names. Nothing here can raise, so a trace drops it if the lists go unread.

    That is right only for lists that torch has made, in which every column exists.
    """
    makers = "create_block_mask", flex_private.EMPTY_BLOCK_MASK
    if not any(_runs(frame, *makers) for frame in places.frames_from(m.frame)):
        return DECLINED
    is_listed = torch.arange(columns.shape[-1], device=counts.device) < counts.unsqueeze(-1)
    candidates = torch.arange(columns.shape[-1] if width is None else width, device=counts.device)
    return ((columns.unsqueeze(-1) == candidates) & is_listed.unsqueeze(-1)).any(-2).int()
