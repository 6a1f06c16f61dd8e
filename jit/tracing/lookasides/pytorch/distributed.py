"""Lookasides for torch.distributed.

Its functions run as they are, on stand-ins: they check their arguments and call operators, which the
recorder sees. What they read besides their arguments is fixed for as long as the default group lasts.
"""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.adapters.dtensor import DTensorRunner
from sferic.ir.distributed import collectives
from sferic.ir.errors import Abort
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.tree import leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_QUERIES = (
    "is_available is_initialized get_rank get_world_size get_backend get_group_rank get_global_rank "
    "get_process_group_ranks"
)
_COLLECTIVES = (
    "all_reduce all_reduce_coalesced all_gather all_gather_into_tensor all_gather_single reduce_scatter "
    "reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single broadcast reduce gather "
    "scatter send recv isend irecv barrier"
)


@lookaside(of_class=type, when=distributed_private.is_distributed_code)
def _make(cls: type, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if cls.__name__ == "DeviceMesh":
        raise Abort(Reason.MESH_MADE)
    is_known = distributed_private.is_dtensor(cls) or distributed_private.is_description(cls)
    return _call_known(m, cls, args, kwargs) if is_known else DECLINED


@lookaside(of_class=types.FunctionType, when=distributed_private.is_distributed_code)
def _call(fn: types.FunctionType, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if distributed_private.is_fsdp_code(fn):
        raise Abort(Reason.FSDP_HOOKS)
    if distributed_private.depends_only_on_arguments(fn):
        return _call_known(m, fn, args, kwargs)
    if distributed_private.is_meshs_method(fn):
        raise Abort(Reason.MESH_METHOD, fn.__name__)
    return DECLINED


def _call_known(m: Tracer, fn: Any, args: Any, kwargs: Any) -> Any:
    if not distributed_private.takes_symbolic_sizes(fn):
        args, kwargs = m.recorder.tensors.visible(m.recorder.tensors.with_fixed_sizes((args, kwargs)))
    m.exposure.deeply((args, kwargs))
    return (
        _call_natively(m, fn, args, kwargs) if all(map(_is_understood, leaves((args, kwargs)))) else DECLINED
    )


def _is_understood(value: Any) -> bool:
    return (
        kinds.is_tensor(value)
        or kinds.is_value(value)
        or is_traced(value)
        or isinstance(value, (FunctionCtx, torch_private.OpOverload, *distributed_private.PROCESS_GROUPS))
    )


def _call_natively(m: Tracer, fn: Any, args: Any, kwargs: Any) -> Any:
    recorder = m.recorder
    if leaves((args, kwargs), (torch.Tensor, FunctionCtx)):
        _guard_groups(m, args, kwargs)
        result = recorder.runners[DTensorRunner].call(fn, *recorder.tensors.stand_ins((args, kwargs)))
        return recorder.tensors.visible(result)
    with recorder.paused():
        result = fn(*args, **kwargs)
    return list(result) if type(result) is list else result  # it may be a mesh's own


def _guard_groups(m: Tracer, args: Any, kwargs: Any) -> None:
    default = m.provenance.poll(distributed_private.default_group, (), {})
    for group in leaves((default, args, kwargs), dist.ProcessGroup):
        if type(group).__module__ != dist.ProcessGroup.__module__:
            raise Abort(Reason.PYTHON_GROUP, type(group).__name__)


def _query(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.provenance.poll(distributed_private.default_group, (), {})
    m.exposure.deeply((args, kwargs))
    with m.recorder.paused():
        return fn(*args, **kwargs)


def _collective(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs))
    if (strange := next((v for v in leaves((args, kwargs)) if not _is_understood(v)), None)) is not None:
        raise Abort(Reason.COLLECTIVE_ARGUMENT, fn.__name__, type(strange).__name__)
    if m.recorder.tensors.has_wrappers_in((args, kwargs)):
        raise Abort(Reason.COLLECTIVE_OF_SUBCLASS, fn.__name__)
    if m.provenance.poll(distributed_private.is_coalescing, (), {}):
        raise Abort(Reason.COALESCING)
    _guard_groups(m, args, kwargs)
    with torch_private.no_torch_function():
        return m.recorder.runners[DTensorRunner].call(fn, *m.recorder.tensors.stand_ins((args, kwargs)))


def _wait(m: Tracer, work: Any, timeout: Any = None) -> bool:
    if timeout is not None:
        raise Abort(Reason.WAIT_WITH_TIMEOUT)
    return work.wait()


def _batch(m: Tracer, operations: Any) -> list[Any]:
    works = []
    for operation in m.invoke(list, operations):
        fn, tensor, peer, group, tag = (
            m.attribute(operation, name) for name in ("op", "tensor", "peer", "group", "tag")
        )
        if distributed_private.coalesces(group or distributed_private.default_group(), tensor.device):
            raise Abort(Reason.BATCHED_TRANSFERS)
        works.append(m.invoke(fn, tensor, peer, group, tag))
    return works


def _refuse_ddp(m: Tracer, *args: Any, **kwargs: Any) -> Any:
    raise Abort(Reason.DDP)


def _functions(names: str) -> list[types.FunctionType]:
    return [getattr(dist, name) for name in names.split() if hasattr(dist, name)]


if distributed_private.IS_AVAILABLE:
    _group = vars(dist.ProcessGroup)
    _group_queries = (
        *(_group[name].__func__ for name in ("rank", "size", "name")),
        _group["group_name"].fget,
    )
    lookaside(*_functions(_QUERIES), *_group_queries, with_original=True)(_query)
    lookaside(*_functions(_COLLECTIVES), with_original=True)(_collective)
    lookaside(dist.batch_isend_irecv)(_batch)
    lookaside(collectives.work_class().wait)(_wait)
    lookaside(torch.nn.parallel.DistributedDataParallel.forward)(_refuse_ddp)
