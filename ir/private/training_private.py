"""Private names of torch that spare a training call some of its cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.private.binding import optional

_SLOWER = "a training call costs a little more"
_ACCUMULATOR = optional(
    "torch._C._functions.AccumulateGrad", "gradients may reach their hooks in another order"
)
_FUNCTION_BASE = optional("torch._C._FunctionBase", _SLOWER, object)
_TENSOR_GUARDS = optional("torch._C._dynamo.guards.TensorGuards", _SLOWER, object)
_FIRST_TURN = 2**64 - 2


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python in which torch looks for transforms such as vmap."""
    apply = vars(_FUNCTION_BASE).get("apply")
    return function.apply if apply is None else apply.__get__(None, function)


def call_backward_directly(function: Any) -> None:
    """The engine calls its node's `apply`, in which torch would look for `backward` each time."""
    if (node_class := getattr(function, "_backward_cls", None)) is not None:
        node_class.apply = function.backward


def give_turns(node: Any, turns: Sequence[int]) -> None:
    """Accumulators share the highest sequence number, so the engine takes ready ones in no useful order."""
    for (target, _), turn in zip(node.next_functions if len(turns) > 1 else (), turns):
        if type(target) is _ACCUMULATOR:
            target._set_sequence_nr(_FIRST_TURN - turn)


def likeness_test(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether as many values have the examples' classes, sizes, strides, dtypes, devices and lazy bits."""
    if _TENSOR_GUARDS is object:
        return lambda *values: False
    return _TENSOR_GUARDS(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
