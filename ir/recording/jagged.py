"""Trace through jagged nested tensors.

Their class keeps its own sizes, and names a ragged size by the identity of a tensor of offsets, in a table
of torch's. So it is always made by its constructor, and its handlers run as they are, on stand-ins. They
depend only on their operands.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from sferic.ir.layout import Layout
from sferic.ir.private import jagged_private, torch_private
from sferic.ir.private.jagged_private import OFFSETS, RAGGED_DIM, VALUES, is_dummy, is_jagged
from sferic.ir.symbolic.nodes import layout_of
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_ON_META = {"device": torch.device("meta"), "dtype": torch.int64}

MISSING_META_KERNELS: dict[Any, Any] = {
    torch.ops.aten._padded_dense_to_jagged_forward.default: lambda dense, offsets, total: dense.new_empty(
        total, *dense.shape[len(offsets) + 1 :]
    )
}


def layout_of_jagged(members: dict[str, Any]) -> Layout:
    """Only for show: the ragged size is given as the length of all rows together."""
    values, offsets = layout_of(members[VALUES]), layout_of(members[OFFSETS])
    return values._replace(shape=(offsets.shape[0] - 1, *values.shape), strides=(0, *values.strides))


def build(members: dict[str, Any]) -> Any:
    with jagged_private.taking_symbolic_sizes():
        return jagged_private.build(members)


class JaggedTensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_running = False  # the class's own code, which must see only stand-ins

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        with self._recorder.paused():
            jagged_private.dummy()  # or torch would make it of stand-ins, and keep it
        was_running, self.is_running = self.is_running, True
        try:
            with jagged_private.taking_symbolic_sizes():
                result = fn(*self._recorder.tensors.stand_ins(args))
        finally:
            self.is_running = was_running
        return self._recorder.tensors.stand_ins(self.with_traced_dummy(result))

    def handle(self, handler: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        """`handler` is the class's `__torch_function__` or `__torch_dispatch__`."""
        is_call = handler.__name__ == "__torch_function__"
        if is_call and any(map(jagged_private.is_ragged_size, leaves((args, kwargs)))):
            self._recorder.keeps_autograd = False  # the call names this batch's ragged size
        if (rule := _RULES.get(fn)) is not None:
            result = self.call(lambda args, kwargs: rule(*args, **kwargs), args, kwargs)
            if result is not None:
                return result
        # A function mode would turn the call of a composite kernel back into a call of its operator.
        is_decomposed = not is_call and jagged_private.is_decomposed(fn)
        with torch_private.no_torch_function() if is_decomposed else nullcontext():
            return self.call(handler, fn, (handler.__self__,), args, kwargs)

    def with_traced_dummy(self, tree: Any) -> Any:
        """Torch's dummy gives way to one that the trace makes, and that dead code removal drops."""

        def swap(tensor: Any) -> Any:
            if not is_dummy(tensor):
                return tensor
            with torch_private.no_torch_function():
                empty = self._recorder.handle_operator(torch.ops.aten.empty.memory_format, ([2],), _ON_META)
            with self._recorder.paused():
                return build({VALUES: empty, OFFSETS: empty})

        return (
            map_leaves(swap, tree, torch.Tensor) if any(map(is_dummy, leaves(tree, torch.Tensor))) else tree
        )

    def around(self, values: torch.Tensor, like: Any) -> Any:
        """A jagged tensor with these values, and the rows of another."""
        with self._recorder.paused():
            return build(jagged_private.members(like) | {VALUES: values})


# ----- In place of torch's handlers that cannot be traced. None leaves a call to torch.


def _matmul_gradients(gradient: Any, rows: Any, weight: Any, is_wanted: list[bool]) -> Any:
    """Torch multiplies row by row, and a backward trace cannot know the rows' lengths."""
    is_packed = (
        is_jagged(rows) and rows.dim() == 3 and getattr(rows, RAGGED_DIM) == 1 and rows.lengths() is None
    )
    if gradient is None or not is_packed or weight.dim() != 2:
        return None
    return (
        gradient @ weight.t() if is_wanted[0] else None,
        getattr(rows, VALUES).t() @ getattr(gradient, VALUES) if is_wanted[1] else None,
    )


def _padded_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """On the CPU torch uses strided nested tensors, which cannot be traced."""
    operands = query, key, value
    is_usual = all(
        is_jagged(t) and t.is_cpu and t.dim() == 4 and getattr(t, RAGGED_DIM) == 2 and t.lengths() is None
        for t in operands
    )
    if not is_usual or attn_mask is not None or dropout_p or is_causal or options.get("enable_gqa"):
        return None
    if key.shape[2] != value.shape[2] or not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return None
    rows = [tensor.transpose(1, 2) for tensor in operands]
    widths = [jagged_private.longest_row(tensor) for tensor in (query, key, key)]
    queries, keys, values = [
        tensor.to_padded_tensor(0.0, (tensor.shape[0], width, *tensor.shape[2:])).transpose(1, 2)
        for tensor, width in zip(rows, widths)
    ]
    is_present = torch.arange(widths[1], device="cpu") < key.offsets().diff()[:, None, None, None]
    result = F.scaled_dot_product_attention(queries, keys, values, is_present, **options)
    return jagged_private.from_padded(result.transpose(1, 2), rows[0]).transpose(1, 2)


_RULES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.matmul_backward.default: _matmul_gradients,
    F.scaled_dot_product_attention: _padded_attention,
}
