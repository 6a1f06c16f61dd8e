"""The gradient of a value that was assigned under a mask, or at indices that may repeat.

Torch's formulas select the places that were written, and then sum them to the value's shape. The selection
has a size that depends on data, and the sum does not. So the two are recorded as one step.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sferic.ir.aten.operators import operator_name
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.sizes import surely
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbols import Effect, Symbol

aten = torch.ops.aten

# The second edge of each leads to the assigned value. The last one hides the node of a write to a view.
_ASSIGNING = ("IndexPutBackward0", "IndexPutImplBackward0", "IndexFillBackward1", "CopySlices")
_MASK_DTYPES = (torch.bool, torch.uint8)


def _selected_sum(gradient: torch.Tensor, indices: list[Any], shape: Sequence[int]) -> torch.Tensor:
    return aten.index(gradient, indices).sum_to_size(shape).contiguous()


SELECTED_SUM = Symbol("selected_sum", _selected_sum)


def without_selections(recorder: Recorder, node: Any) -> AbstractContextManager[Any]:
    """For the block in which the node runs. A second derivative needs torch's own steps."""
    if type(node).__name__ not in _ASSIGNING or torch.is_grad_enabled() or len(node.next_functions) != 2:
        return nullcontext()
    target, slot = node.next_functions[1]
    if target is None:
        return nullcontext()
    shape, _, _ = torch_private.gradient_slot(target, slot)
    return _Summing(recorder, tuple(map(from_torch, shape)))


class _Summing(torch_private.DispatchMode):
    def __init__(self, recorder: Recorder, shape: tuple[Any, ...]) -> None:
        super().__init__()
        self._recorder, self._shape = recorder, shape
        self._repeating: Any = None  # indices that the formula takes for distinct

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func) if set(types) <= {StandIn} else None
        if name == "index" and any(i is not None and i.dtype in _MASK_DTYPES for i in args[1]):
            return self._under_masks(*args)
        if name == "_unique":
            self._repeating = args[0]
            return args[0], args[0]
        if name == "index_select" and args[2] is self._repeating:
            gradient, dim, index = args
            return gradient.where(
                torch.zeros_like(gradient, dtype=torch.bool).index_fill(dim, index, True), 0
            )
        return func(*args, **kwargs or {})

    def _under_masks(self, gradient: Any, indices: list[Any]) -> torch.Tensor:
        (first, mask), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
        behind = gradient.dim() - first - mask.dim()
        is_shared = len(self._shape) <= behind or surely(self._shape[-behind - 1], "==", 1)
        if is_shared and not others and mask.device == gradient.device and mask.dim():
            selected = gradient.where(mask.bool().reshape(*mask.shape, *[1] * behind), 0)
            return selected.sum(tuple(range(first, first + mask.dim()))).unsqueeze(first)
        output = TensorProxy(Layout.contiguous(self._shape, gradient.dtype, gradient.device))
        bound = SELECTED_SUM.bind(*self._recorder.tensors.proxies((gradient, indices)), self._shape)
        self._recorder.emit(bound.replace(output=output, effects=Effect.OPAQUE))  # it waits for a GPU
        return stand_in_for(output)
