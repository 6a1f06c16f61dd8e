"""The private names of torch that belong to no subject of another file in this folder."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from sferic.ir.private import functorch_private
from sferic.ir.private.binding import find, required, watched

if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload, OpOverloadPacket = required("torch._ops.OpOverload"), required("torch._ops.OpOverloadPacket")
    TorchDispatchMode = required("torch.utils._python_dispatch.TorchDispatchMode")

__all__ = ["OpOverload", "OpOverloadPacket"]

_C: Any = torch._C

# C++ that asks a subclass for its sizes or strides leaves the answer in attributes with these endings.
CACHED_SIZES = ("sizes_capsule", "sizes_capsule_len", "strides_capsule", "strides_capsule_len")

TensorBase = required("torch._C.TensorBase")
VariableFunctions = required("torch._C._VariableFunctions")
set_grad_enabled = required("torch._C._set_grad_enabled")
InferenceMode = required("torch._C._InferenceMode")
log_api_usage = watched("torch._C._log_api_usage_once")
HAS_TORCH_FUNCTION = tuple(
    watched(f"torch._C._has_torch_function{end}") for end in ("", "_unary", "_variadic")
)
no_torch_function = required("torch._C.DisableTorchFunction")
no_torch_dispatch = required("torch._C._DisableTorchDispatch")
preserved_dispatch_keys = required("torch._C._PreserveDispatchKeyGuard")
disabled_torch_function = required("torch._C._disabled_torch_function_impl")
torch_function_mode_count = required("torch._C._len_torch_function_stack")
torch_function_mode_at = watched("torch._C._get_function_stack_at")
is_torch_function_mode_enabled = watched("torch._C._is_torch_function_mode_enabled")
dispatch_mode_count = required("torch._C._len_torch_dispatch_stack")
is_any_autocast_enabled = required("torch._C._is_any_autocast_enabled")
make_wrapper_subclass = required("torch._C.TensorBase._make_wrapper_subclass")
CHECKS = tuple(watched(f"torch._check{end}") for end in ("", "_index", "_value"))

COMPOSITE = required("torch._C.DispatchKey.CompositeImplicitAutograd")


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch wraps the handler in a decorator that imports Dynamo, which takes seconds.
        return False


def is_transformed() -> bool:
    """Whether torch.func, forward-mode differentiation or torch.jit.trace is watching."""
    has_duals = forward_ad._current_level >= 0 and functorch_private.has_duals()  # the first half is quicker
    return _C._are_functorch_transforms_active() or has_duals or _C._is_tracing()


def liftable_levels() -> tuple[str, ...]:
    """The transforms that are watching, if all are vmap, grad or jvp. Otherwise none."""
    kinds = functorch_private.level_kinds()
    is_liftable = {*kinds} <= {"Vmap", "Grad", "Jvp"} and not (
        functorch_private.has_duals() or _C._is_tracing()
    )
    return kinds if is_liftable else ()


def schema(op: OpOverload) -> Any:
    return op._schema


def out_arguments(op: OpOverload) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments if parameter.is_out]


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def custom_op_overload(definition: Any) -> OpOverload:
    return definition._opoverload


def is_composite(op: OpOverload) -> bool:
    """Whether the operator is only a C++ function that calls other operators."""
    name = op.name()
    return _is_atens_composite(name) if name.startswith("aten::") else _is_composite(name)


def _is_composite(name: str) -> bool:
    if not _C._dispatch_has_kernel(name):
        return False
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(name, COMPOSITE) and not has_kernel(name, "CPU") and not has_kernel(name, "CUDA"))


_is_atens_composite = functools.cache(_is_composite)  # a library's operators may yet get kernels


def call_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op._op_dk(COMPOSITE, *args, **kwargs)


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def generator_identity(generator: Any) -> int:
    return generator._cdata


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)


def dispatch_keys() -> tuple[Any, Any]:
    """This thread's included and excluded dispatch keys."""
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


@contextmanager
def plain_torch(keys: tuple[Any, Any]) -> Iterator[None]:
    """Run torch on real tensors with the given `dispatch_keys()`, even from inside a handler."""
    levels = functorch_private.without_levels()
    with no_torch_function(), levels, _C._ForceDispatchKeyGuard(*keys), no_torch_dispatch():
        yield


@contextmanager
def below_autograd(keys: tuple[Any, Any]) -> Iterator[None]:
    """`plain_torch` for single ATen operators, which autograd and autocast have already seen."""
    with plain_torch(keys), _C._DisableAutocast(), _C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
        yield


def set_metadata(wrapper: torch.Tensor, memory: Any, offset: Any, shape: Any, strides: Any) -> None:
    """Change the shape of a tensor that has no data. The meta kernel does so on any device."""
    with preserved_dispatch_keys():
        _C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(wrapper, memory, offset, shape, strides)


def has_meta_kernel(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "Meta"))


# ----- Private functions, by the names under which a torch function mode sees them

QUERIES = frozenset(
    {"_assert", "_has_compatible_shallow_copy_type", "_is_zerotensor", "_parse_to", "_set_grad_enabled"}
)
MEMORY_ACCESSORS = frozenset({"_cdata", "_typed_storage"})
TENSOR_HOOKS = "_backward_hooks"
VERSION = "_version"
GRAPH_ACCESSORS = frozenset({"_base", "_is_view", TENSOR_HOOKS})
FUSED_ADAM, FUSED_ADAMW = "_fused_adam_", "_fused_adamw_"
FUSED_SGD, FUSED_ADAGRAD = "_fused_sgd_", "_fused_adagrad_"
CHECK_AND_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"

# ----- Private operators

FOREACH = "_foreach_"  # how the names of those that work on lists begin
read_scalar = required("torch.ops.aten._local_scalar_dense.default")
unsafe_view = required("torch.ops.aten._unsafe_view.default")
assert_async = required("torch.ops.aten._assert_async.msg")
LOG_SOFTMAX = watched("torch.ops.aten._log_softmax.default")
INTEGER_PRODUCT = watched("torch.ops.aten._int_mm.default")
CPU_ATTENTION = watched("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default")

# ----- Tensor subclasses

no_subclass_function = required("torch._C.DisableTorchFunctionSubclass")
with_subclass_function = required("torch._C._EnableTorchFunction")
is_subclass_function_enabled = required("torch._C._is_torch_function_enabled")


def has_dispatch_handler(cls: type) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


correct_aliasing = watched("torch.utils._python_dispatch.return_and_correct_aliasing")


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # one was made in inference mode
        return list(map(version, tensors))


def set_versions(tensors: list[torch.Tensor], numbers: list[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(numbers))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


# ----- Autograd

FunctionMeta: Any = type(torch.autograd.Function)
has_storage = required("torch._C._has_storage")
_apply = vars(torch.autograd.Function)["apply"]
unbound_apply = getattr(_apply, "__func__", _apply)  # written in C since torch 2.14
group_by_device_and_dtype = watched("torch._C._group_tensors_by_device_and_dtype")
no_autocast = required("torch._C._DisableAutocast")
no_autograd = required("torch._C._AutoDispatchBelowAutograd")


def gradient_slot(node: Any, slot: int) -> tuple[tuple[int, ...], torch.dtype, Any]:
    """The shape, dtype and device of the gradient that a node expects for one of its forward results."""
    expected = node._input_metadata[slot]
    return tuple(expected.shape), expected.dtype, getattr(expected, "device", None)  # new in later releases


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def give_turn(accumulator: Any, turn: int) -> None:
    """Accumulators share the highest sequence number, so the engine takes ready ones in no useful order."""
    accumulator._set_sequence_nr(2**64 - 2 - turn)


backward_pass_id = required("torch._C._current_graph_task_id")
# Neither `autograd.grad` nor `inputs=`.
accumulates_everywhere = required("torch.autograd._is_checkpoint_valid")


def after_backward_pass(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_autocast_rule(op: OpOverload, device: str) -> bool:
    name = op.name()
    return bool(
        _C._dispatch_has_kernel(name)
        and _C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device.upper()}")
    )


CONTEXT_BOOKKEEPING = ("_pt_metadata",)  # what torch keeps on the `ctx` of an operator that takes lists
SETUP_CONTEXT = "_setup_context_fn"  # an attribute of what `register_autograd` has filled in


def registered_gradient(op: OpOverload, frame: Any) -> tuple[Any, Any] | None:
    """The `ctx` and the registration, if the frame leads from a user's `register_autograd` to `op`."""
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith("torch."):
        if (module, frame.f_code.co_name) == ("torch._library.autograd", "forward"):
            variables = frame.f_locals
            owner = getattr(variables["info"]._backward_fn, "__module__", None) or ""
            is_users = variables["op"] is op and not owner.startswith("torch.")
            return (variables["ctx"], variables["info"]) if is_users else None
        frame = frame.f_back
    return None


def divert_setup_context(registration: Any, ctx: Any, replacement: Any) -> None:
    """For the call that is under way. Other threads may use the operator meanwhile."""
    original = registration._setup_context_fn

    def once(**arguments: Any) -> Any:
        if arguments["ctx"] is not ctx:
            return original(**arguments)
        registration._setup_context_fn = original
        return replacement(**arguments)

    registration._setup_context_fn = once


def function_of(node: Any) -> Any:
    """The autograd.Function that made a node."""
    return node._forward_cls


def keeps_graph() -> bool:
    """Inside a backward pass: whether it was started with `retain_graph`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def slot_count(node: Any) -> int:
    return len(node._input_metadata)


def saved_by(node: Any, name: str) -> torch.Tensor:
    return getattr(node, f"_saved_{name}")


def increment_version(tensors: torch.Tensor | list[torch.Tensor]) -> None:
    torch.autograd.graph.increment_version(tensors)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def context_class(function: Any) -> type:
    """The class of the `ctx` of an autograd.Function."""
    return function._backward_cls


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks, such as those of an enclosing checkpoint, must not see stand-ins."""
    was_tracing = _C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


# ----- Names by which the tracer knows torch's code

OPERATOR_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft", "nested", "sparse")}
FUNCTION_MODULES = {"torch.nn.functional", "torch.functional", "torch._tensor", "torch._lowrank"}
# Functions such as F.max_pool2d are made here, and only claim to be from one of the above.
BORROWING_MODULE = "torch._jit_internal"
CONVERT_RESULTS = "_convert"  # with which the default `__torch_function__` gives results their class
MEMBER_TABLES = {"_modules", "_parameters", "_buffers"}  # where an nn.Module keeps its attributes
DEFAULT_DEVICE_MODE = "DeviceContext"
# What users call a part of torch, by how the names of its modules begin.
PUBLIC_NAMES = {"torch._dynamo": "torch.compile", "torch.jit._": "TorchScript"}
# What the functions in C are called that only read a setting.
QUERY_NAME = re.compile(r"_?(get|is|are|has|cuda_get|cuda_is|accelerator_get|dispatch_has)_?[a-zA-Z]")

# ----- Living beside torch.compile and torch.export

IS_ANOTHER_COMPILERS_TENSOR: tuple[Any, ...] = (
    watched("torch._is_functional_tensor"),
    watched("torch._C._functorch.is_legacy_batchedtensor"),
    *filter(None, [find("torch._C._is_fake_tensor")]),  # new in torch 2.14
)


_DYNAMOS_WRAPPERS = {
    ("torch._compile", "inner"),
    ("torch._dynamo.eval_frame", "_fn"),
    ("torch._dynamo.eval_frame", "compile_wrapper"),
}


def is_dynamos_wrapper(fn: Any) -> bool:
    """Whether a Python function only wraps another, to hand it to torch.compile or to hide it from that."""
    return (fn.__globals__.get("__name__"), fn.__code__.co_name) in _DYNAMOS_WRAPPERS


def is_hidden_from_compilers(fn: Any) -> bool:
    """Whether `torch.compiler.disable` has made the wrapper."""
    return bool(vars(fn).get("_torchdynamo_disable"))


def lifts_dynamos_limit(fn: Any) -> bool:
    """Whether a Python function gives the block in which torch.compile may compile any number of times."""
    return (fn.__module__, fn.__name__) == ("torch._dynamo.utils", "disable_cache_limit")


def is_dynamos_bookkeeping(fn: Any) -> bool:
    """Once torch.compile has run, each new nn.Module is announced to it. A traced one need not be."""
    return fn.__globals__.get("__name__") == "torch._dynamo.mutation_guard" and fn.__name__ == "tag"


def tell_export_of_call(fn: Any, args: tuple[Any, ...], result: Any, name: str) -> None:
    """Put a call that has already run in the graph that torch.export is recording, if it is recording one."""
    from torch._export import wrappers

    mode: Any = wrappers._maybe_find_pre_dispatch_tf_mode_for_export()
    if mode is not None:
        wrappers._emit_flat_apply_call(
            tracer=mode.tracer,
            spec_name=name,
            const_target_for_apply=fn,
            graphable_args=(args, {}),
            track_value=result,
            call_spec_cache_key=name,
        )


# The number that this thread's next node of autograd will get.
next_sequence_number = required("torch._C._autograd._get_sequence_nr")
