"""The private names of functorch, which is the machinery behind torch.func."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from sferic.ir.private.binding import find, optional, required

_C: Any = torch._C
_IN_C, _IN_PYTHON = "torch._C._functorch", "torch._functorch"


def _part(path: str) -> Any:
    return optional(path, "torch.func may run eagerly")


is_active = required("torch._C._are_functorch_transforms_active")
is_wrapped = required(f"{_IN_C}.is_functorch_wrapped_tensor")
is_batched = _part(f"{_IN_C}.is_batchedtensor")
is_tracking = _part(f"{_IN_C}.is_gradtrackingtensor")  # for grad or for jvp
unwrap = _part(f"{_IN_C}.get_unwrapped")
unwrap_if_dead = _part(f"{_IN_C}.unwrap_if_dead")  # as a wrapper is once its transform has ended
to_copy = _part("torch.ops.aten._to_copy.default")
zero_tensor = _part("torch.ops.aten._efficientzerotensor.default")
has_same_storage_size = _part("torch.ops.aten._has_same_storage_numel.default")


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    while is_wrapped(tensor):
        tensor = unwrap(tensor)
    return tensor


def has_batch(tensor: torch.Tensor) -> bool:
    return is_wrapped(tensor) and (is_batched(tensor) or has_batch(unwrap(tensor)))


def is_inside_jvp() -> bool:
    return bool(torch._functorch.eager_transforms.JVP_NESTING)


def has_duals() -> bool:
    """Whether plain tensors may have tangents. Under `torch.func.jvp` only its wrappers do."""
    return forward_ad._current_level >= 0 and not is_inside_jvp()


# ----- The stack, on which each transform that is running is one level

_depth = required(f"{_IN_C}.get_dynamic_layer_stack_depth")
top_level = _part(f"{_IN_PYTHON}.pyfunctorch.retrieve_current_functorch_interpreter")
wrap_tracking, unwrap_tracking = _part(f"{_IN_C}._wrap_for_grad"), _part(f"{_IN_C}._unwrap_for_grad")
wrap_batched, unwrap_batched = _part(f"{_IN_C}._add_batch_dim"), _part(f"{_IN_C}._unwrap_batched")
vmap_level = _part(f"{_IN_PYTHON}.vmap.vmap_increment_nesting")
SingleLevelFunction = _part("torch.autograd.function._SingleLevelFunction")
allowing_single_level = _part(f"{_IN_PYTHON}.utils.enable_single_level_autograd_function")
forward_gradients = _part("torch.autograd.forward_ad._set_fwd_grad_enabled")


def level_kinds() -> tuple[str, ...]:
    """Each is "Vmap", "Grad", "Jvp" or "Functionalize". The outermost comes first."""
    return tuple(level.key().name for level in _C._functorch.get_interpreter_stack() or ())


def without_levels() -> contextlib.AbstractContextManager[Any]:
    if not _depth():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


# ----- What a transform changes while it runs


class Switch(NamedTuple):
    getter: Callable[[], Any]
    restore: Callable[[Any], Any]
    setters: tuple[Any, ...]


_dual_levels: list[int] = []  # that the trace has entered, since torch's C++ cannot be asked


def _enter_dual_level() -> int:
    _dual_levels.append(_C._enter_dual_level())
    return _dual_levels[-1]


def _exit_dual_level(*, level: int) -> None:
    _C._exit_dual_level(level=level)
    del _dual_levels[-1:]


def _end_dual_levels(count: int) -> None:
    while len(_dual_levels) > count:
        _exit_dual_level(level=_dual_levels[-1])


_HOOKS = "torch._C._autograd._saved_tensors_hooks"
_allow_hooks, _refuse_hooks = _part(f"{_HOOKS}_enable"), _part(f"{_HOOKS}_disable")
_set_forward_gradients = _part("torch._C._set_fwd_grad_enabled")
_allow_requires_grad = _part(f"{_IN_C}.set_inplace_requires_grad_allowed")
_NESTING = {
    name: _part(f"{_IN_C}.{name}")
    for kind in ("vmap", "grad", "jvp")
    for name in (f"_{kind}_increment_nesting", f"_{kind}_decrement_nesting")
}
begin_grad = _NESTING["_grad_increment_nesting"]

FORWARD_GRADIENTS = Switch(
    required("torch._C._is_fwd_grad_enabled"), _set_forward_gradients, (_set_forward_gradients,)
)
SWITCHES = (
    FORWARD_GRADIENTS,
    Switch(_depth, _part(f"{_IN_C}.pop_dynamic_layer_stack_and_undo_to_depth"), (*_NESTING.values(),)),
    Switch(_dual_levels.__len__, _end_dual_levels, (_enter_dual_level, _exit_dual_level)),
    Switch(
        required(f"{_IN_C}.get_inplace_requires_grad_allowed"), _allow_requires_grad, (_allow_requires_grad,)
    ),
    Switch(
        required(f"{_HOOKS}_get_disabled_error_message"),
        lambda refusal: _allow_hooks() if refusal is None else _refuse_hooks(refusal, False),
        (_allow_hooks, _refuse_hooks),
    ),
)
# These count in globals of their modules.
COUNTING = (
    *(_part(f"{_IN_PYTHON}.eager_transforms.{step}_jvp_nesting") for step in ("enter", "exit")),
    *(forward_ad.enter_dual_level, forward_ad.exit_dual_level),
)

# ----- What else the Python of a transform calls

_remove_batch_dim = _part(f"{_IN_C}._remove_batch_dim")
WRAPPING = (wrap_tracking, unwrap_tracking, wrap_batched, unwrap_batched, _remove_batch_dim)
QUERIES = (is_active, is_wrapped, is_batched, is_tracking, _part(f"{_IN_C}.maybe_current_level"))
LAZY_LOADERS = (
    _part(f"{_IN_PYTHON}.vmap.lazy_load_decompositions"),
    _part("torch.autograd.forward_ad._maybe_load_decompositions"),
)

_IN_PLACE_OF = {
    **_NESTING,
    **{fn.__name__: fn for fn in (*WRAPPING, _enter_dual_level, _exit_dual_level)},
    **{name: _part(f"torch.{name}") for name in ("_make_dual", "_unpack_dual")},
}
# What to call in place of each key. Most keys only show a call to torch.export, in some releases.
DETOURS = {
    found: target
    for name, target in _IN_PLACE_OF.items()
    for found in (find(f"{_IN_PYTHON}.predispatch.{name}"), "dual_level" in name and find(f"torch._C.{name}"))
    if found
}


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def import_for_grad() -> None:
    """`torch.func.grad` looks at a setting of Dynamo's, and so imports it."""
    import torch._dynamo.compiled_autograd  # noqa: F401


def stops_compiled_autograd(fn: Any) -> bool:
    return (fn.__module__, fn.__name__) == ("torch._dynamo.compiled_autograd", "_disable")


def real_context(ctx: Any) -> Any:
    """A generated rule for vmap wraps the `ctx` of a custom function."""
    while isinstance(ctx, torch._functorch.autograd_function.WrappedCtx):
        ctx = ctx._pt_inner_ctx
    return ctx
