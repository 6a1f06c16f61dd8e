"""The private names of torch.distributed that Sferic uses.

DTensor, device meshes and FSDP take seconds to import, so they are known here by name.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

_C: Any = torch._C
_DTENSOR = "torch.distributed.tensor"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_MESH = "torch.distributed.device_mesh"


def is_distributed_code(fn: Any) -> bool:
    """For a Python function or a class."""
    module = fn.__module__
    return type(module) is str and module.startswith(("torch.distributed", "torch._C._distributed"))


# ----- Collectives

IS_AVAILABLE = dist.is_available()
PROCESS_GROUPS: tuple[type, ...] = (dist.ProcessGroup,) if IS_AVAILABLE else ()


def wait_tensor(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor.default(tensor)


def awaited(value: Any) -> Any:
    """The tensor inside a wrapper that waits at its first use. Anything else stays as it is."""
    cls = type(value)
    return (
        value.trigger_wait()
        if cls.__name__ == "AsyncCollectiveTensor" and cls.__module__ == _FUNCTIONAL
        else value
    )


def register_work(tensor: torch.Tensor, work: Any) -> None:
    """Have `wait_tensor` wait for this work."""
    _C._distributed_c10d._register_work(tensor, work)


def default_group() -> Any:
    return dist.group.WORLD


def is_coalescing() -> bool:
    """Whether torch.distributed's functions only queue their collectives, for a context manager to issue."""
    return bool(dist.distributed_c10d._world.pg_coalesce_state)


def coalesces(group: Any, device: torch.device) -> bool:
    return group._get_backend(device).supports_coalescing


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


@contextmanager
def waiting_at_once() -> Iterator[None]:
    """Functional collectives return awaited tensors rather than wrappers that wait at their first use.

    That is always correct, so it does no harm to other threads either.
    """
    module: Any = sys.modules.get(_FUNCTIONAL) or types.SimpleNamespace(
        _maybe_wrap_tensor=None, wait_tensor=None
    )
    original, module._maybe_wrap_tensor = module._maybe_wrap_tensor, module.wait_tensor
    try:
        yield
    finally:
        module._maybe_wrap_tensor = original


FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
ALL_GATHER_INTO_TENSOR, REDUCE_SCATTER_TENSOR = "_allgather_base_", "_reduce_scatter_base_"

# Their schemas hide that they write to an operand.
UNDECLARED_TRANSFERS = frozenset({"isend", "irecv", "batch_p2p_ops"})

# ----- DTensor

LOCAL, SPEC = "_local_tensor", "_spec"

_DESCRIPTIONS = {"Placement", "DeviceMesh", "DTensorSpec", "RedOpType"}
_DESCRIBING_MODULES = {_MESH, f"{_DTENSOR}.placement_types", f"{_DTENSOR}._dtensor_spec"}
_COMPUTING_MODULES = {
    _FUNCTIONAL,
    f"{_DTENSOR}._redistribute",
    f"{_DTENSOR}._utils",
    f"{_DTENSOR}._collective_utils",
}
_MESH_QUERIES = {
    "size",
    "ndim",
    "shape",
    "device_type",
    "mesh_dim_names",
    "get_group",
    "get_all_groups",
    "get_rank",
    "get_local_rank",
    "get_coordinate",
    "_sym_get_coordinate",
    "_is_current_rank_part_of_mesh",
    "__getitem__",
    "__eq__",
    "__hash__",
    "__repr__",
}


def is_dtensor(cls: type) -> bool:
    return cls.__name__ == "DTensor" and cls.__module__.startswith(_DTENSOR)


def is_description(cls: type) -> bool:
    """Whether instances are placements, meshes or the like, which nothing changes once they are made."""
    module = cls.__module__
    return type(module) is str and "distributed" in module and _is_description(cls)


@functools.cache
def _is_description(cls: type) -> bool:
    return is_distributed_code(cls) and any(base.__name__ in _DESCRIPTIONS for base in cls.__mro__)


def depends_only_on_arguments(fn: types.FunctionType) -> bool:
    """Whether a function of torch.distributed reads no state but caches and the process groups."""
    module, name = fn.__globals__.get("__name__"), fn.__qualname__
    if module == _MESH:
        return name.startswith("DeviceMesh.") and fn.__name__ in _MESH_QUERIES
    if module == f"{_DTENSOR}._api":
        return name.startswith(("_ToTorchTensor.", "_FromTorchTensor."))
    is_known = module in _DESCRIBING_MODULES or module in _COMPUTING_MODULES
    return is_known and not name.startswith(("AsyncCollectiveTensor.", "ExplicitRedistributionContext."))


def takes_symbolic_sizes(fn: Any) -> bool:
    """DTensor puts sizes in its specs and its caches, which outlive a trace."""
    return not fn.__module__.startswith(_DTENSOR)


def is_meshs_method(fn: types.FunctionType) -> bool:
    return fn.__globals__.get("__name__") == _MESH and fn.__qualname__.startswith("DeviceMesh.")


def dtensor_settings() -> tuple[Any, ...]:
    """What DTensor's dispatch depends on: `implicit_replication`, and the handlers of `loss_parallel`."""
    module = sys.modules.get(f"{_DTENSOR}._api")
    if module is None:
        return ()
    dispatcher = module.DTensor._op_dispatcher
    return dispatcher._allow_implicit_replication, len(dispatcher._custom_op_handlers)


def draws_across_ranks(op: Any, dtensor: Any) -> bool:
    """On an accelerator, DTensor moves the generator to this rank's part of the stream for a draw."""
    return dtensor._spec.mesh.device_type != "cpu" and op in dtensor._op_dispatcher._random_ops


def with_partials_replicated(spec: Any) -> Any:
    from torch.distributed.tensor import Replicate

    if not any(placement.is_partial() for placement in spec.placements):
        return spec
    placements = tuple(Replicate() if placement.is_partial() else placement for placement in spec.placements)
    return type(spec)(spec.mesh, placements, spec.tensor_meta)


def mask_buffers(dtensor: Any) -> list[Any]:
    """Where a sharded lookup keeps a mask until its result is reduced. They belong to DTensor's caches."""
    return [p.mask_buffer for p in dtensor._spec.placements if hasattr(p, "mask_buffer")]


def is_faking() -> bool:
    """DTensor finds a result's global shape by running the operator on fake tensors."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


# ----- FSDP


def is_fsdp_code(fn: Any) -> bool:
    return (getattr(fn, "__module__", None) or "").startswith("torch.distributed.fsdp")


def has_fsdp_hooks(module: torch.nn.Module) -> bool:
    hooks = object.__getattribute__(module, "_forward_pre_hooks")  # runs none of the user's code
    return bool(hooks) and any(map(is_fsdp_code, hooks.values()))


def share_fsdp_state(module: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Have FSDP take `twin` for the sharded module too, since it finds those by identity."""
    states = sys.modules.get("torch.distributed._composable_state")
    if states is None or (state := states._get_module_state(module)) is None:
        return
    if states._get_module_state(twin) is None:
        states._insert_module_state(twin, state)
