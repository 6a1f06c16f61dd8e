"""Record a `_foreach_` operator as one operator for each tensor of its lists.

They become the parts of the user's call. So they can fuse, and if none does, torch runs the call itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten.operators import written_operands
from sferic.ir.aten.traits import operator_name
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.recording.modes import OperatorMode

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

# What each does to one tensor, where that is not the method of the same name.
_FOR_ONE: dict[str, Callable[..., Any]] = {
    "maximum": torch.clamp_min,
    "maximum_": torch.clamp_min_,
    "minimum": torch.clamp_max,
    "minimum_": torch.clamp_max_,
    "pow": torch.pow,  # whose base may be a number
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "addcmul": lambda x, a, b, value=1: x.addcmul(a, b, value=value),
    "addcmul_": lambda x, a, b, value=1: x.addcmul_(a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: x.addcdiv(a, b, value=value),
    "addcdiv_": lambda x, a, b, value=1: x.addcdiv_(a, b, value=value),
}
_WITHOUT_A_TWIN = {"copy", "zero", "powsum"}


@functools.cache
def _for_one(op: OpOverload) -> Callable[..., Any] | None:
    prefix, _, name = operator_name(op).partition(torch_private.FOREACH)
    if op.namespace != "aten" or prefix or name in _WITHOUT_A_TWIN or torch_private.out_arguments(op):
        return None
    return _FOR_ONE.get(name) or getattr(torch.Tensor, name, None)


def can_unroll(op: OpOverload, args: Any) -> bool:
    """Torch's operator is left to refuse lists that do not match, and to read a tensor of several factors."""
    if _for_one(op) is None:
        return False
    lengths = {len(arg) for arg in args if isinstance(arg, (list, tuple))}
    shared = [arg for arg in args if isinstance(arg, torch.Tensor)]
    is_operand = not shared or (len(args) == 2 and not shared[0].dim())
    return len(lengths) == 1 and 0 not in lengths and is_operand


def unroll(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor] | None:
    fn: Any = _for_one(op)
    count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
    columns = [arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]
    with OperatorMode(recorder):
        results = [fn(*row, **kwargs) for row in zip(*columns)]
    if not (written := written_operands(op, args, kwargs, torch.Tensor)):
        return results
    torch_private.increment_version(list(written))  # which the operator's kernel does itself
    return None
