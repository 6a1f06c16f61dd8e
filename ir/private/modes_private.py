"""The private names of torch behind its modes, its switches and the hooks of modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import BackwardHook

_C: Any = torch._C

# The getter and the setter of each setting that chooses a kernel for attention.
ATTENTION_SETTINGS = (
    *(
        (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
        for name in ("flash", "mem_efficient", "cudnn", "math", "overrideable")
    ),
    (_C._get_sdp_priority_order, _C._set_sdp_priority_order),
)

# Blocks that turn off machinery which is never on in a trace.
IDLE_SWITCHES = (_C._DisableFuncTorch, _C._DisablePythonDispatcher)

make_subclass = _C.TensorBase._make_subclass

push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
no_dispatch_modes: Any = _disable_current_modes  # the handlers of subclasses stay on


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(position) for position in range(_C._len_torch_function_stack())]


@contextmanager
def no_modes() -> Iterator[None]:
    """Take the modes off their stacks, so that the block can put others there."""
    modes = [pop_function_mode() for _ in function_modes()]
    try:
        with no_dispatch_modes():
            yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


# This passes a module's inputs or outputs through `pass_through`, and hands the node to a callback.
watch_gradients = BackwardHook._apply_on_tensors
pass_through: Any = BackwardHookFunction
