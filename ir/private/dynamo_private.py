"""The private names behind `torch.compile`. Nothing here imports Dynamo, which takes seconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sferic.ir.private.binding import optional

_Function = TypeVar("_Function", bound=Callable[..., Any])
_set_strategy = optional(
    "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
    "torch.compile looks into jitted calls",
    NotImplemented,
)


def hidden_from_dynamo(fn: _Function) -> _Function:
    """As `torch.compiler.disable` would make it, but without a wrapper for each call to pass."""
    if _set_strategy is not NotImplemented:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        _set_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    vars(fn)["_torchdynamo_disable"] = True
    return fn


def is_compiled_module(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("torch._dynamo.eval_frame", "OptimizedModule")


def higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def example_of(placeholder: torch.fx.Node) -> Any:
    """A fake tensor or a symbolic number."""
    return placeholder.meta.get("example_value")


def is_boxed_float(placeholder: torch.fx.Node) -> bool:
    """Dynamo passes a float that may change as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    return body.meta.get("_checkpoint_context_fn")
