"""The private names of torch for a tensor's place in autograd's graph."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C


def is_writable_view(view: torch.Tensor) -> bool:
    """Autograd refuses a write to a view that was made without gradients, or together with others."""
    return _C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT


def version_or_raise(tensor: torch.Tensor) -> int:
    """An inference tensor has none."""
    return tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def will_be_reached(node: Any) -> bool:
    """Inside a backward pass: whether it wants the gradients that go to the node."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # torch's answer for a leaf whose gradient `autograd.grad` is to return
        return True


def run_backward(root: torch.Tensor, seed: torch.Tensor) -> None:
    """`root.backward(seed)`, without a call that a mode of torch's would see."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((root,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def allowing_draws() -> Any:
    """A backward pass for a batch of gradients forbids random operators, which a second run may need."""
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._dispatch_key_parse("VmapMode")))


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))


def push_saved_tensor_hooks(pack: Any, unpack: Any) -> None:
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def pop_saved_tensor_hooks() -> None:
    _C._autograd._pop_saved_tensors_default_hooks()


def mute_saved_tensor_hooks(is_muted: bool) -> None:
    _C._autograd._saved_tensors_hooks_set_tracing(is_muted)
