"""Find the layouts of an ATen operator's results.

Meta kernels may disagree with the real ones about strides and about what is an error, and generated
kernels rely on exact strides. So the real kernel runs once for each distinct signature, on zeros.
Views, which have one implementation, and custom operators, which may have effects, run on meta tensors.
"""

from __future__ import annotations

import mmap
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.ir.aten.operators import written_operands
from sferic.ir.aten.traits import Trait, operator_name, traits
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.runtime.randomness import preserved_random_state
from sferic.ir.sizes import current_value
from sferic.ir.tree import leaves, map_leaves, signature

_META = torch.device("meta")
_MEMO_SIZE = 50_000
_FEWEST_MAPPED_BYTES = 2**22
_PRODUCT_DTYPES = {
    "cpu": (torch.float32, torch.bfloat16),
    "cuda": (torch.float32, torch.bfloat16, torch.half),
}


class Result:
    """A tensor result, in terms that hold for every call with the same signature."""

    def __init__(self, layout: Layout, nbytes: int, same_as: int | None, view_of: int | None) -> None:
        self.layout, self.nbytes = layout, nbytes
        self.same_as, self.view_of = same_as, view_of  # positions among the tensor operands

    def with_layout(self, layout: Layout) -> Result:
        """A view, or a tensor that starts its memory, with other sizes."""
        if layout.shape is self.layout.shape or self.view_of is not None:
            return Result(layout, self.nbytes, self.same_as, self.view_of)
        count = layout.numel if layout.is_dense else layout.span
        return Result(layout, count * layout.dtype.itemsize, self.same_as, self.view_of)


class Observation(NamedTuple):
    """What one run of an operator showed."""

    output: Any  # with a Result for each tensor
    reshaped: dict[int, Layout]  # operands whose own layout the operator changed
    needed_values: bool = False

    def proxies(self, operands: list[TensorProxy]) -> Any:
        """The output, for a call on these operands."""

        def proxy(result: Result) -> TensorProxy:
            if result.same_as is not None:
                return operands[result.same_as]
            if result.view_of is not None:
                return TensorProxy(result.layout, operands[result.view_of].storage)
            return TensorProxy(result.layout, Storage(result.nbytes))

        return map_leaves(proxy, self.output, Result)


_memo: dict[Any, Observation] = {}
# A run sets the process's warning filters and random state aside, so threads take turns.
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def tensor_operands(args: Any, kwargs: Any) -> list[TensorProxy]:
    return leaves((args, kwargs), TensorProxy)


def key_of(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Equal for calls whose results have the same layouts."""
    operands = tensor_operands(args, kwargs)
    first_positions = {proxy: position for position, proxy in reversed(list(enumerate(operands)))}
    repeats = tuple(first_positions[proxy] for proxy in operands)  # `out` may or may not be an input too
    return op, torch.get_default_dtype(), signature((args, kwargs), _describe), repeats


def recall(op: OpOverload, args: Any, kwargs: Any) -> Observation | None:
    """What `infer` has said of such a call before."""
    return _memo.get(key_of(op, args, kwargs))


def infer(op: OpOverload, args: Any, kwargs: Any) -> Observation:
    """Raises what the operator raises on made-up data, which the real data may not provoke."""
    if (known := _memo.get(key := key_of(op, args, kwargs))) is not None:
        return known
    if len(_memo) >= _MEMO_SIZE:
        _memo.clear()
    if (foreseen := _plain_product(op, args, kwargs) or _plain_lookup(op, args)) is not None:
        return _memo.setdefault(key, foreseen)
    on_meta = Trait.VIEW in traits(op) or op.namespace != "aten"
    devices = [tensor.device for tensor in tensor_operands(args, kwargs)]
    with _lock, preserved_random_state(op, args, kwargs, devices):
        return _memo.setdefault(key, _observe(op, args, kwargs, _meta_tensor if on_meta else _made_up(op)))


def _plain_product(op: OpOverload, args: Any, kwargs: Any) -> Observation | None:
    """Multiplying large matrices of zeros would take as long as the call itself, for a known answer."""
    if Trait.PRODUCT not in traits(op) or kwargs or not all(isinstance(arg, TensorProxy) for arg in args):
        return None
    *biases, a, b = args
    rank = 3 if op.name().endswith("bmm") else 2
    if not (a.ndim == b.ndim == rank and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]):
        return None
    layout = Layout.contiguous((*a.shape[:-1], b.shape[-1]), a.dtype, a.device)
    is_alike = all((t.dtype, t.device) == (a.dtype, a.device) for t in args)
    is_usual = a.dtype in _PRODUCT_DTYPES.get(a.device.type, ()) and layout.numel
    if not (is_alike and is_usual and all(bias.shape == b.shape[-1:] for bias in biases)):
        return None
    return Observation(Result(layout, layout.numel * a.dtype.itemsize, None, None), {})


def _plain_lookup(op: OpOverload, args: Any) -> Observation | None:
    """On a GPU, a table of zeros would take as much memory as the real one."""
    if op is not torch.ops.aten.embedding.default:
        return None
    table, indices = args[:2]
    is_usual = (
        table.ndim == 2 and table.dtype.is_floating_point and indices.dtype in (torch.int32, torch.int64)
    )
    if not (is_usual and table.device == indices.device and table.device.type == "cuda"):
        return None
    layout = Layout.contiguous((*indices.shape, table.shape[1]), table.dtype, table.device)
    is_empty = not (layout.numel and table.numel())
    return (
        None if is_empty else Observation(Result(layout, layout.numel * table.dtype.itemsize, None, None), {})
    )


def infer_on_meta(op: Any, args: Any, kwargs: Any) -> Observation:
    """For operators that reject zeros, when there is no real data to try."""
    return _observe(op, args, kwargs, _meta_tensor)


def infer_from_values(
    op: OpOverload, args: Any, kwargs: Any, values: dict[TensorProxy, torch.Tensor], perform: Any
) -> Observation:
    """Run the operator, by way of `perform`, on the real data, which stays as it is."""
    written = written_operands(op, args, kwargs)

    def example(proxy: TensorProxy) -> torch.Tensor:
        if proxy not in written:
            return values[proxy]
        scratch = _zeros(proxy)
        return scratch.copy_(values[proxy]) if proxy.layout.span >= proxy.numel() else scratch

    with preserved_random_state(op, args, kwargs, [proxy.device for proxy in values]):
        return _observe(perform, args, kwargs, example)


def observe_pure(fn: Any, args: Any, kwargs: Any, values: dict[TensorProxy, torch.Tensor]) -> Observation:
    """For any function that writes to no operand. The caller sees to the random generators."""
    return _observe(fn, args, kwargs, values.__getitem__)


def zeros_are_safe(op: OpOverload, operands: list[TensorProxy]) -> bool:
    """Integer operands may be pivots, offsets or lengths, which kernels trust to be valid."""
    return Trait.SAFE_ON_ZEROS in traits(op) or all(
        p.dtype not in (torch.int32, torch.int64) for p in operands
    )


def may_harm_device(op: OpOverload, operands: list[TensorProxy]) -> bool:
    """The CPU's kernels raise on invalid integers, where a GPU's write out of bounds or end the context.

    Those that a gradient's own operator gets are indices or seeds, for which zero is valid.
    """
    is_on_gpu = any(operand.device.type == "cuda" for operand in operands)
    return is_on_gpu and not zeros_are_safe(op, operands) and not operator_name(op).endswith("_backward")


def _observe(op: OpOverload, args: Any, kwargs: Any, example: Callable[[TensorProxy], Any]) -> Observation:
    """Run the operator on an example of each operand."""
    operands = tensor_operands(args, kwargs)
    examples = {proxy: example(proxy) for proxy in dict.fromkeys(operands)}
    tensors = [examples[proxy] for proxy in operands]
    before = [Layout.of(tensor) for tensor in tensors]
    real_args, real_kwargs = map_leaves(examples.__getitem__, (args, kwargs), TensorProxy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the trace will warn when it runs
        output = op(*real_args, **real_kwargs)

    def describe(result: torch.Tensor) -> Result:
        if result.layout is not torch.strided or result.is_nested or result.is_quantized:
            raise Abort(Reason.NOT_STRIDED, op)
        layout = Layout.of(result)
        memory = torch_private.storage_identity(result)
        same_as = next((i for i, t in enumerate(tensors) if t is result), None)
        view_of = next(
            (i for i, t in enumerate(tensors) if torch_private.storage_identity(t) == memory), None
        )
        if view_of is not None:
            shift = (operands[view_of].layout.offset - before[view_of].offset) * before[
                view_of
            ].dtype.itemsize
            offset = layout.offset + shift // layout.dtype.itemsize
            layout = layout._replace(device=operands[view_of].device, offset=offset)
        elif layout.device == _META and operands and kwargs.get("device") is None:
            layout = layout._replace(device=max((p.device for p in operands), key=lambda d: d.type != "cpu"))
        return Result(layout, result.untyped_storage().nbytes(), same_as, view_of)

    reshaped = {i: Layout.of(t) for i, t in enumerate(tensors) if Layout.of(t) != before[i]}
    return Observation(map_leaves(describe, output, torch.Tensor), reshaped)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, TensorProxy):
        return leaf.layout, leaf.storage.nbytes
    if isinstance(leaf, torch.Tensor):
        return Layout.of(leaf)
    if isinstance(leaf, torch.Generator):
        return leaf.device
    if isinstance(leaf, (Proxy, torch.UntypedStorage, torch.ScriptObject)):
        raise Abort(Reason.ODD_OPERAND, type(leaf).__name__)
    return leaf


def _made_up(op: OpOverload) -> Callable[[TensorProxy], torch.Tensor]:
    if Trait.ASSERTS_ON_ZEROS in traits(op):
        return lambda proxy: _zeros(proxy).fill_(1)
    return _zeros


def _zeros(proxy: TensorProxy) -> torch.Tensor:
    layout = proxy.layout._replace(offset=0)
    nbytes = layout.span * layout.dtype.itemsize
    if nbytes >= _FEWEST_MAPPED_BYTES and layout.device.type == "cpu" and hasattr(mmap, "MAP_PRIVATE"):
        # Such pages cost nothing until they are touched, and a lookup touches few.
        memory = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    else:
        memory = torch.zeros(nbytes, dtype=torch.uint8, device=layout.device)
    return layout.over(memory.view(layout.dtype) if layout.span else memory.new_empty(0, dtype=layout.dtype))


def _meta_tensor(proxy: TensorProxy) -> torch.Tensor:
    length = current_value(proxy.storage.nbytes) // proxy.dtype.itemsize
    return proxy.layout.over(torch.empty(length, dtype=proxy.dtype, device=_META))
