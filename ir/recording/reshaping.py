"""Operators that give a tensor another shape in place, restated as ones that make a new tensor."""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.aten import operators
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.sizes import fixed

aten = torch.ops.aten

Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]

# Each has a twin without the underscore that makes a view.
_IN_PLACE_VIEWS = frozenset({"squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"})


def restated(op: OpOverload, args: Any, kwargs: Any) -> Call | None:
    """A call whose result has the memory and layout that `op` gives its first operand. None for no change."""
    name = operators.operator_name(op)
    if name in _IN_PLACE_VIEWS:
        overload = "int" if name == "transpose_" else torch_private.overload_name(op)
        return getattr(getattr(aten, name[:-1]), overload), args, kwargs
    memory_format = kwargs.get("memory_format")
    if name not in ("resize_", "resize_as_") or memory_format is torch.preserve_format:
        raise Abort(Reason.MEMORY_REPLACED, name)
    tensor, shape = args[0], args[1].shape if name == "resize_as_" else tuple(args[1])
    if tensor.shape == shape and memory_format is None:
        return None
    if tensor.storage.nbytes == 0:
        return emptied(tensor, shape, memory_format)
    wanted = Layout.of(torch.empty(tuple(map(fixed, shape)), device="meta", memory_format=memory_format))
    # No guard says how far an input's memory goes on beyond its last element.
    room = tensor.storage.nbytes // tensor.dtype.itemsize - tensor.layout.offset
    if wanted.span > (tensor.layout.span if tensor.storage.is_input else room):
        raise Abort(Reason.MEMORY_GROWN, name)
    return aten.as_strided.default, (tensor, wanted.shape, wanted.strides), {}


def emptied(like: TensorProxy, shape: Any, memory_format: Any = None) -> Call:
    options = {"dtype": like.dtype, "device": like.device, "memory_format": memory_format}
    return aten.empty.memory_format, (shape,), options


def take_layout(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """What the epilogue does to an input that the call has reshaped."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.set_(like)  # type: ignore[call-overload]
