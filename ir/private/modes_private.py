"""The private names of torch behind its modes, its switches and the hooks of modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir.private.binding import optional, required, watched

_C: Any = torch._C

# The getter and the setter of each setting that chooses a kernel for attention.
ATTENTION_SETTINGS = (
    *(
        (required(f"torch._C._get_{name}_sdp_enabled"), required(f"torch._C._set_sdp_use_{name}"))
        for name in ("flash", "mem_efficient", "cudnn", "math", "overrideable")
    ),
    (required("torch._C._get_sdp_priority_order"), required("torch._C._set_sdp_priority_order")),
)

# Blocks that turn off machinery which is never on in a trace.
IDLE_SWITCHES = (watched("torch._C._DisableFuncTorch"), watched("torch._C._DisablePythonDispatcher"))

make_subclass = watched("torch._C.TensorBase._make_subclass")

new_tensor = watched("torch._C.TensorBase.__new__")
new_variable = watched("torch._C._LegacyVariableBase.__new__")

push_function_mode = required("torch._C._push_on_torch_function_stack")
pop_function_mode = required("torch._C._pop_torch_function_stack")
# The handlers of subclasses stay on.
no_dispatch_modes = required("torch.utils._python_dispatch._disable_current_modes")


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(position) for position in range(_C._len_torch_function_stack())]


@contextmanager
def no_modes() -> Iterator[None]:
    """Take the modes off their stacks, so that the block can put others there."""
    with no_function_modes(), no_dispatch_modes():
        yield


@contextmanager
def no_function_modes() -> Iterator[None]:
    modes = [pop_function_mode() for _ in function_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


# This passes a module's inputs or outputs through `pass_through`, and hands the node to a callback.
watch_gradients = watched("torch.utils.hooks.BackwardHook._apply_on_tensors")
pass_through = optional(
    "torch.nn.modules._functions.BackwardHookFunction", "modules with backward hooks run eagerly"
)
