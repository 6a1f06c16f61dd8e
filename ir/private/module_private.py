"""The private parts of nn.Module through which it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.ir.private.binding import required, watched

# `Module.__call__`. It hands over to what a module has under the name COMPILED_CALL, which is where
# `Module.compile` puts its work, and otherwise to the method PLAIN_CALL, which runs hooks and `forward`.
call = required("torch.nn.Module._wrapped_call_impl")
COMPILED_CALL = "_compiled_call_impl"
PLAIN_CALL = "_call_impl"

# The hook in which a lazy module makes its parameters.
initialize_lazily = watched("torch.nn.modules.lazy:LazyModuleMixin._infer_parameters")


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def children(module: torch.nn.Module) -> Iterable[torch.nn.Module | None]:
    """Several times as fast as `Module.children`."""
    return module._modules.values()


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
