"""Plain torch for the higher-order operators that Dynamo makes of plain torch.

Their own code is meant for AOTAutograd. A checkpoint's, for one, would draw its random numbers anew.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from sferic.ir.private import dynamo_private


def in_plain_torch(module: GraphModule) -> GraphModule:
    """A copy, also of the graphs inside it. Dynamo goes on using the original."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, in_plain_torch(child))
    for node in result.graph.nodes:
        if (operator := dynamo_private.higher_order_name(node.target)) is None:
            continue
        getattr(torch.ops.higher_order, operator)  # which caches it, and would fail the first trace's guards
        if operator in _PLAIN and _takes(_PLAIN[operator], node):
            node.target = _PLAIN[operator]
    result.meta["context"] = dynamo_private.checkpoint_context(module) or noop_context_fn
    result.recompile()
    return result


def _takes(fn: Callable[..., Any], node: torch.fx.Node) -> bool:
    """Releases of torch differ. An operator that is called in another way stays, and runs as it is."""
    try:
        inspect.signature(fn).bind(*node.args, **node.kwargs)
    except TypeError:
        return False
    return True


class _CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, positions: Any, *args: Any) -> Any:
        non_differentiable, dirty, ctx.watched = positions
        results, kept = forward(*args)
        listed = results if isinstance(results, tuple | list) else [results]
        ctx.mark_non_differentiable(*[listed[position] for position in non_differentiable])
        if dirty:
            ctx.mark_dirty(*[listed[position] for position in dirty])
        ctx.save_for_backward(*[kept[position] for position in ctx.watched])
        ctx.kept = [None if position in ctx.watched else value for position, value in enumerate(kept)]
        ctx.backward_body = backward
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = dict(zip(ctx.watched, ctx.saved_tensors))
        kept = [saved.get(position, value) for position, value in enumerate(ctx.kept)]
        return None, None, None, *ctx.backward_body(*gradients, *kept)


def custom_function(
    forward: GraphModule,
    backward: GraphModule,
    *args: Any,
    non_differentiable_idx: Sequence[int],
    saved_for_backward_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
) -> Any:
    positions = non_differentiable_idx, dirty_idx, saved_for_backward_idx
    return _CustomFunction.apply(forward.forward, backward.forward, positions, *args)


def checkpointed(body: GraphModule, *args: Any, preserve_rng_state: bool = True, **settings: Any) -> Any:
    """Dynamo has made parameters into arguments, so a reentrant checkpoint would be no different."""
    return checkpoint(
        body.forward,
        *args,
        use_reentrant=False,
        preserve_rng_state=preserve_rng_state,
        context_fn=body.meta["context"],
    )


def hooked(tensor: torch.Tensor, hook: GraphModule, *captured: Any) -> torch.Tensor:
    tensor.register_hook(lambda gradient: hook.forward(gradient, *captured))
    return tensor


def region(body: GraphModule, identifier: str, *args: Any) -> Any:
    return body.forward(*args)


_PLAIN: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": custom_function,
    "tag_activation_checkpoint": checkpointed,
    "register_hook": hooked,
    "invoke_subgraph": region,
}
