"""Trace through jagged nested tensors.

Their class keeps its own sizes, and names a ragged size by the identity of a tensor of offsets, in a table
of torch's. So it is always made by its constructor, and its handlers run as they are, on stand-ins. They
depend only on their operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F

from sferic.ir.adapters.interface import Adapter, Handlers, Members, RecorderView, Runner
from sferic.ir.aten import shapes
from sferic.ir.layout import Layout
from sferic.ir.private import jagged_private, torch_private
from sferic.ir.private.jagged_private import LENGTHS, OFFSETS, RAGGED_DIM, VALUES, is_dummy, is_jagged
from sferic.ir.sizes import Size, ints
from sferic.ir.symbolic.nodes import layout_of
from sferic.ir.tree import leaves, map_leaves

_ON_META = {"device": torch.device("meta"), "dtype": torch.int64}

# ----- The operators between a jagged tensor's values and a padded tensor


@shapes.rule(jagged_private.PAD_ROWS)
def _padded_shape(
    values: Layout, offsets: Sequence[Layout], max_lengths: Sequence[Size], *args: Any, **kwargs: Any
) -> tuple[Size, ...]:
    return (offsets[0].shape[0] - 1, *max_lengths, *values.shape[1:])


@shapes.rule(jagged_private.JOIN_ROWS)
def _joined_shape(dense: Layout | torch.Tensor, offsets: Sequence[Any], total_L: Size) -> tuple[Size, ...]:
    return (total_L, *dense.shape[len(offsets) + 1 :])


def _join_on_meta(dense: torch.Tensor, offsets: Sequence[torch.Tensor], total_L: Size) -> torch.Tensor:
    return dense.new_empty(ints(_joined_shape(dense, offsets, total_L)))


class JaggedAdapter(Adapter):
    noun, size_noun = "jagged tensor", "ragged size"
    runs_natively = True
    keeps_own_sizes = True
    meta_kernels = MappingProxyType(
        {getattr(torch.ops.aten, jagged_private.JOIN_ROWS).default: _join_on_meta}
    )
    payload = VALUES

    def owns(self, cls: type) -> bool:
        return jagged_private.is_jagged_class(cls)

    def runner(self, recorder: RecorderView) -> Runner:
        return JaggedRunner(recorder)

    def members(self, wrapper: Any) -> Members:
        return {name: getattr(wrapper, name) for name in jagged_private.MEMBERS}

    def layout(self, wrapper: Any) -> Layout:
        """Only for show: the ragged size is given as the length of all rows together."""
        values, offsets = layout_of(getattr(wrapper, VALUES)), layout_of(getattr(wrapper, OFFSETS))
        return values._replace(shape=(offsets.shape[0] - 1, *values.shape), strides=(0, *values.strides))

    def construct(self, members: Members) -> Any:
        return jagged_private.build(members)

    def is_own_size(self, value: Any) -> bool:
        return jagged_private.is_ragged_size(value)

    def varying_dims(
        self, holder: Any, inner: torch.Tensor, marked: frozenset[int], by_nature: bool
    ) -> set[int]:
        ragged = getattr(holder, RAGGED_DIM)
        outer = marked | {ragged} if by_nature else marked
        if inner is getattr(holder, VALUES):
            return {dim - 1 for dim in outer if dim}
        follows = ragged if self.carries_a_number(holder, inner) else 0  # offsets and lengths: the batch
        return {0} if follows in outer else set()

    def carries_a_number(self, holder: Any, inner: torch.Tensor) -> bool:
        return any(inner is getattr(holder, name) for name in jagged_private.EXTREMES)

    def frame(self, inner: Members) -> Members:
        return {name: inner[name] for name in (OFFSETS, LENGTHS) if name in inner}


class JaggedRunner(Runner):
    def __init__(self, recorder: RecorderView) -> None:
        super().__init__(recorder)
        self._ragged_sources: dict[int, torch.Tensor] = {}  # the offsets or lengths of inputs

    def bypass_function(self, fn: Any) -> Callable[..., Any] | None:
        """The constructor asks for the size of its values' storage."""
        return fn if self.hides_real_inputs and fn is torch.Tensor.untyped_storage else None

    def bypass_operator(self, op: Any, args: Any) -> Callable[..., Any] | None:
        is_query = args and is_jagged(args[0]) and jagged_private.is_layout_query(op)
        return functools.partial(_answer_layout_query, op) if is_query else None

    def substituted(self, tree: Any) -> Any:
        """Torch's dummy gives way to one that the trace makes, and that dead code removal drops."""
        if not any(map(is_dummy, leaves(tree, torch.Tensor))):
            return tree
        return map_leaves(lambda t: self._traced_dummy() if is_dummy(t) else t, tree, torch.Tensor)

    def _traced_dummy(self) -> Any:
        with torch_private.no_torch_function():
            empty = self.recorder.handle_operator(torch.ops.aten.empty.memory_format, ([2],), _ON_META)
        with self.recorder.paused():
            return self.construct({VALUES: empty, OFFSETS: empty})

    def takes(self, handlers: Handlers) -> bool:
        return all(map(jagged_private.is_jagged_class, handlers))

    def handle(
        self, handlers: Handlers, mode: AbstractContextManager[Any], fn: Any, args: Any, kwargs: Any
    ) -> Any:
        (handler,) = handlers.values()
        with mode:
            return self.recorder.tensors.visible(self._run_handler(handler, fn, args, kwargs))

    def _run_handler(self, handler: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        is_call = handler.__name__ == "__torch_function__"
        if is_call and any(map(jagged_private.is_ragged_size, leaves((args, kwargs)))):
            self.recorder.keeps_autograd = False  # the call names this batch's ragged size
        if (rule := _RULES.get(fn)) is not None:
            result = self._call(lambda args, kwargs: rule(*args, **kwargs), args, kwargs)
            if result is not None:
                return result
        # A function mode would turn the call of a composite kernel back into a call of its operator.
        is_decomposed = not is_call and jagged_private.is_decomposed(fn)
        with torch_private.no_torch_function() if is_decomposed else nullcontext():
            return self._call(handler, fn, (handler.__self__,), args, kwargs)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        with self.recorder.paused():
            jagged_private.dummy()  # or torch would make it of stand-ins, and keep it
        outer, self.hides_real_inputs = self.hides_real_inputs, True
        try:
            with jagged_private.taking_symbolic_sizes():
                result = fn(*self.recorder.tensors.stand_ins(args))
        finally:
            self.hides_real_inputs = outer
        return self.recorder.tensors.stand_ins(self.substituted(result))

    def construct(self, members: Members) -> Any:
        with jagged_private.taking_symbolic_sizes():
            return jagged_private.build(members)

    def guard_input(self, members: Members) -> None:
        """Two inputs have the same ragged size exactly if one object says where their rows lie."""
        source = members[OFFSETS] if members[LENGTHS] is None else members[LENGTHS]
        for other in self._ragged_sources.values():
            self.recorder.host.keep_apart(source, other)
        self._ragged_sources[id(source)] = source


def _answer_layout_query(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch_private.no_torch_function():
        return args[0].__torch_dispatch__(op, (), args, kwargs)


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
