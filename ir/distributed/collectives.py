"""The operators through which ranks communicate.

A collective is started by one bound symbol and awaited by another. A functional one returns a tensor that
is not ready before `wait_tensor`. One that works in place, as `dist.all_reduce` does, returns a work object.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.aten.operators import named_arguments, operator_name
from sferic.ir.private.distributed_private import (
    ALL_GATHER_INTO_TENSOR,
    FUNCTIONAL_NAMESPACES,
    REDUCE_SCATTER_TENSOR,
)
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.symbols import BoundSymbol, Level, Symbol

# The operators behind torch.distributed's functions, and what traces call them.
IN_PLACE = {
    "allreduce_": "all_reduce_",
    "allreduce_coalesced_": "all_reduce_coalesced_",
    "allgather_": "all_gather_",
    ALL_GATHER_INTO_TENSOR: "all_gather_into_tensor_",
    "reduce_scatter_": "reduce_scatter_",
    REDUCE_SCATTER_TENSOR: "reduce_scatter_tensor_",
    "alltoall_": "all_to_all_",
    "alltoall_base_": "all_to_all_single_",
    "broadcast_": "broadcast_",
    "reduce_": "reduce_",
    "gather_": "gather_",
    "scatter_": "scatter_",
    "recv_": "recv_",
    "send": "send",
    "barrier": "barrier",
}


def is_in_place(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "c10d" and operator_name(op) in IN_PLACE


def is_functional(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace in FUNCTIONAL_NAMESPACES and not is_wait(op)


def is_collective(op: Any) -> bool:
    return is_functional(op) or is_in_place(op)


def is_wait(op: Any) -> bool:
    is_functional_wait = isinstance(op, OpOverload) and op.namespace in FUNCTIONAL_NAMESPACES
    return op is wait or (is_functional_wait and operator_name(op) == "wait_tensor")


def group_name(collective: BoundSymbol) -> str:
    arguments = named_arguments(collective.sym.fn, collective.args, collective.kwargs)
    group = arguments.get("group_name", arguments.get("process_group"))
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return getattr(group, "group_name", str(group))


def written_argument(op: OpOverload, args: Any) -> Any:
    """What an in-place collective writes. Its schema does not say."""
    return args[0] if operator_name(op).endswith("_") else ()


def wait(work: Any, *tensors: torch.Tensor) -> None:
    """`tensors` are those that the collective uses. Naming them keeps their readers behind the wait."""
    work.wait()


def _wait_syntax(printer: Any, bound: BoundSymbol) -> str:
    return f"{printer.constant(wait, 'wait')}({printer.arguments(bound.args)})"


WAIT = Symbol("wait", wait, Level.ATEN, syntax=_wait_syntax)


def work_that_calls(on_wait: Callable[[], None]) -> Any:
    """A `torch.distributed.Work` that torch can wait for. It lasts only while Python holds it."""
    work = work_class()()
    work.on_wait = on_wait
    return work


def is_work(value: Any) -> bool:
    return torch.distributed.is_available() and type(value) is work_class()


@functools.cache
def work_class() -> Any:
    class Work(torch.distributed.Work):  # some builds of torch have no such class
        on_wait: Callable[[], None]

        def wait(self, timeout: Any = None) -> bool:
            self.on_wait()
            return True

    return Work
