"""The primitives that ATen operators decompose into, for executors that generate code.

Prims never promote types: the tensor operands of an elementwise prim share one dtype, and Python numbers
take that dtype. Elementwise prims broadcast. Every result is contiguous, except those of `view` and `copy`.

Called on proxies, a prim checks them, finds its result with its meta rule and adds a bound symbol to
the decomposition being collected. Called on tensors it computes with torch, which defines its meaning.
"""

from __future__ import annotations

import builtins
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from sferic.ir import codes, windows
from sferic.ir.control import loop
from sferic.ir.layout import Layout
from sferic.ir.printer import MODULES
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime.exits import branch, geometry, guard, runtime_assert
from sferic.ir.sizes import Shape, Size, is_one
from sferic.ir.subclasses import tensor_subclass_ctor
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol
from sferic.ir.tree import leaves

__all__ = ["branch", "geometry", "guard", "loop", "runtime_assert", "tensor_subclass_ctor"]

MODULES["prims"] = sys.modules[__name__]

_collected: contextvars.ContextVar[list[BoundSymbol] | None] = contextvars.ContextVar("prims", default=None)


@contextmanager
def collect() -> Iterator[list[BoundSymbol]]:
    """Gather the bound symbols of the prims that are called inside the block."""
    bound_symbols: list[BoundSymbol] = []
    token = _collected.set(bound_symbols)
    try:
        yield bound_symbols
    finally:
        _collected.reset(token)


class Prim:
    def __init__(
        self,
        name: str,
        meta: Callable[..., TensorProxy],
        compute: Callable[..., torch.Tensor],
        effects: Effect = Effect.NONE,
    ) -> None:
        self.meta, self.compute, self.effects = meta, compute, effects
        self.symbol = Symbol(name, self, Level.PRIM, f"prims.{name}")

    def bind(self, *args: Any) -> BoundSymbol:
        return BoundSymbol(self.symbol, args, {}, self.meta(*args), effects=self.effects)

    def __call__(self, *args: Any) -> Any:
        collected = _collected.get()
        if collected is None:
            return self.compute(*args)
        collected.append(self.bind(*args))
        return collected[-1].output


class Elementwise(Prim):
    """A prim whose every result element depends only on the operands' elements at the same place."""


def _new(shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> TensorProxy:
    return TensorProxy(Layout.contiguous(shape, dtype, device))


def broadcast_shape(tensors: Sequence[TensorProxy]) -> Shape:
    rank = max(tensor.ndim for tensor in tensors)
    shape: list[Size] = [1] * rank
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape, rank - tensor.ndim):
            if not is_one(size) and not is_one(shape[dim]) and shape[dim] != size:
                raise ValueError(f"the shapes {[t.shape for t in tensors]} do not broadcast")
            shape[dim] = shape[dim] if is_one(size) else size
    return tuple(shape)


def _common_dtype(tensors: Sequence[TensorProxy]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise TypeError(f"a prim needs tensors of one dtype, and got {list(tensors)}")
    return dtypes.pop()


def _as_tensor(operand: Any, like: torch.Tensor) -> torch.Tensor:
    """A number that is too large for a float becomes infinite."""
    if isinstance(operand, torch.Tensor):
        return operand
    exact_dtype = torch.float64 if like.is_floating_point() else like.dtype
    return like.new_full((), operand, dtype=exact_dtype).to(like.dtype)


def _elementwise(
    name: str, fn: Callable[..., torch.Tensor], result: torch.dtype | None = None
) -> Elementwise:
    def meta(*operands: Any) -> TensorProxy:
        tensors = leaves(operands, TensorProxy)
        dtype = _common_dtype(tensors)
        return _new(broadcast_shape(tensors), result or dtype, tensors[0].device)

    def compute(*operands: Any) -> torch.Tensor:
        like = leaves(operands, torch.Tensor)[0]
        return fn(*(_as_tensor(x, like) for x in operands)).contiguous()

    return Elementwise(name, meta, compute)


neg = _elementwise("neg", torch.neg)
abs = _elementwise("abs", torch.abs)
exp = _elementwise("exp", torch.exp)
exp2 = _elementwise("exp2", torch.exp2)
expm1 = _elementwise("expm1", torch.expm1)
log = _elementwise("log", torch.log)
log2 = _elementwise("log2", torch.log2)
log10 = _elementwise("log10", torch.log10)
log1p = _elementwise("log1p", torch.log1p)
sqrt = _elementwise("sqrt", torch.sqrt)
sin = _elementwise("sin", torch.sin)
cos = _elementwise("cos", torch.cos)
tanh = _elementwise("tanh", torch.tanh)
erf = _elementwise("erf", torch.erf)
floor = _elementwise("floor", torch.floor)
ceil = _elementwise("ceil", torch.ceil)
trunc = _elementwise("trunc", torch.trunc)
round = _elementwise("round", torch.round)  # halves go to the even neighbour
bitwise_not = _elementwise("bitwise_not", torch.bitwise_not)
bits = _elementwise("bits", lambda x: x.view(torch.int32).clone(), torch.int32)  # of a float32

add = _elementwise("add", torch.add)
sub = _elementwise("sub", torch.sub)
mul = _elementwise("mul", torch.mul)
div = _elementwise("div", torch.div)  # floats only
quotient = _elementwise("quotient", functools.partial(torch.div, rounding_mode="trunc"))  # integers only
fmod = _elementwise("fmod", torch.fmod)  # has the sign of the dividend
pow = _elementwise("pow", torch.pow)
atan2 = _elementwise("atan2", torch.atan2)
logaddexp = _elementwise("logaddexp", torch.logaddexp)
maximum = _elementwise("maximum", torch.maximum)  # NaN wins
minimum = _elementwise("minimum", torch.minimum)
bitwise_and = _elementwise("bitwise_and", torch.bitwise_and)
bitwise_or = _elementwise("bitwise_or", torch.bitwise_or)
bitwise_xor = _elementwise("bitwise_xor", torch.bitwise_xor)
shift_left = _elementwise("shift_left", torch.bitwise_left_shift)  # by less than the width
shift_right = _elementwise("shift_right", torch.bitwise_right_shift)

eq = _elementwise("eq", torch.eq, torch.bool)
ne = _elementwise("ne", torch.ne, torch.bool)
lt = _elementwise("lt", torch.lt, torch.bool)
le = _elementwise("le", torch.le, torch.bool)


def _where_meta(condition: TensorProxy, *branches: Any) -> TensorProxy:
    tensors = leaves(branches, TensorProxy)
    if condition.dtype is not torch.bool:
        raise TypeError(f"prims.where needs a boolean condition, and got {condition}")
    return _new(broadcast_shape([condition, *tensors]), _common_dtype(tensors), condition.device)


where = Elementwise("where", _where_meta, lambda c, a, b: torch.where(c, a, b).contiguous())
cast = Elementwise(
    "cast",
    lambda x, dtype: _new(x.shape, dtype, x.device),
    lambda x, dtype: x.to(dtype, copy=True, memory_format=torch.contiguous_format),
)

full = Prim(
    "full",
    lambda shape, value, dtype, device: _new(shape, dtype, device),
    lambda shape, value, dtype, device: torch.full(shape, value, dtype=dtype, device=device),
)
iota = Prim(
    "iota",
    lambda length, device: _new((length,), torch.int64, device),
    lambda length, device: torch.arange(length, device=device),
)


def _copy_meta(x: TensorProxy, shape: Shape, strides: Shape) -> TensorProxy:
    result = TensorProxy(Layout(tuple(shape), tuple(strides), x.dtype, x.device))
    if not result.layout.is_dense or broadcast_shape([x, result]) != result.shape:
        raise ValueError(f"cannot copy {x} to shape {shape} with strides {strides}")
    return result


copy = Prim("copy", _copy_meta, lambda x, shape, strides: x.new_empty_strided(shape, strides).copy_(x))
"""`x`, broadcast to a shape, in fresh memory with the given dense strides."""


def _view_meta(x: TensorProxy, shape: Shape, strides: Shape, offset: Size) -> TensorProxy:
    layout = x.layout._replace(shape=tuple(shape), strides=tuple(strides), offset=x.layout.offset + offset)
    return TensorProxy(layout, x.storage)


view = Prim(
    "view",
    _view_meta,
    lambda x, shape, strides, offset: x.as_strided(shape, strides, x.storage_offset() + offset),
)
"""Any view of `x`. The offset counts from the first element of `x`."""


def bind_view(base: Any, result: Any) -> BoundSymbol:
    """The `view` that makes a tensor which is already known from another in the same storage."""
    offset = result.layout.offset - base.layout.offset
    return view.bind(base, result.shape, result.strides, offset).replace(output=result)


def _cat_meta(tensors: Sequence[TensorProxy], dim: int) -> TensorProxy:
    shape = list(tensors[0].shape)
    shape[dim] = builtins.sum(tensor.shape[dim] for tensor in tensors)
    return _new(shape, _common_dtype(tensors), tensors[0].device)


cat = Prim("cat", _cat_meta, lambda tensors, dim: torch.cat(tensors, dim).contiguous())
flip = Prim(
    "flip", lambda x, dims: _new(x.shape, x.dtype, x.device), lambda x, dims: x.flip(dims).contiguous()
)


def _gather(x: torch.Tensor, dim: int, index: torch.Tensor, error: type[Exception]) -> torch.Tensor:
    if bool(((index < 0) | (index >= x.shape[dim])).any()):
        raise error("index out of range")
    return torch.gather(x, dim, index).contiguous()


gather = Prim(
    "gather", lambda x, dim, index, error: _new(index.shape, x.dtype, x.device), _gather, Effect.RAISES
)
"""`torch.gather`, raising `error` for an index out of range."""


class Write(Prim):
    """Stores into its first operand. The result is another name for that tensor."""

    def __init__(
        self, name: str, compute: Callable[..., torch.Tensor], effects: Effect = Effect.NONE
    ) -> None:
        super().__init__(
            name, lambda target, *rest: TensorProxy(target.layout, target.storage), compute, effects
        )

    def bind(self, *args: Any) -> BoundSymbol:
        return super().bind(*args).replace(writes=args[:1])


write = Write("write", torch.Tensor.copy_)
"""Overwrites a tensor with one of the same shape and dtype, whose layout is the target's, packed."""

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def _scatter(target: Any, dim: int, index: Any, values: Any, combine: str | None, error: Any) -> torch.Tensor:
    span = int(Layout.of(target).span)
    places = torch.arange(span, device=target.device).as_strided(target.shape, target.stride())
    arguments = 0, _gather(places, dim, index, error).flatten(), values.flatten()
    memory = target.as_strided((span,), (1,))
    if combine is None:
        memory.scatter_(*arguments)
    else:
        memory.scatter_reduce_(*arguments, _SCATTER_REDUCTIONS[combine])
    return target


scatter = Write("scatter", _scatter, Effect.RAISES)
"""Stores `values`, in order, where `gather` would read. `combine` names the prim that joins old and new."""


class Contraction(Prim):
    """Sums of products of `x` and a weight, its first two operands. Half types give float32, and int8 int32.

    The result's last dimension has the columns, `batch_dim` has the batches, and the others have the rows.
    """

    def __init__(
        self,
        name: str,
        shape: Callable[..., Shape],
        compute: Callable[..., torch.Tensor],
        batch_dim: int | None = None,
    ) -> None:
        def meta(x: TensorProxy, weight: TensorProxy, *options: Any) -> TensorProxy:
            if _sum_dtype(x) is not _sum_dtype(weight):
                raise TypeError(f"prims.{name} cannot multiply {x} by {weight}")
            return _new(shape(x, weight, *options), _sum_dtype(x), x.device)

        def widened(x: torch.Tensor, weight: torch.Tensor, *options: Any) -> torch.Tensor:
            return compute(x.to(_sum_dtype(x)), weight.to(_sum_dtype(x)), *options).contiguous()

        super().__init__(name, meta, widened)
        self.batch_dim = batch_dim


def _sum_dtype(x: Any) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32 if x.dtype.is_floating_point else torch.int32)


product = Contraction("product", lambda x, weight: (x.shape[0], weight.shape[0]), lambda x, w: x @ w.t())
"""Each row of a contiguous matrix `x`, times each row of `weight`, which a kernel computes on the fly."""

matmul = Contraction("matmul", lambda x, weight: (*x.shape[:2], weight.shape[2]), torch.bmm, batch_dim=0)
"""`torch.bmm`, of two tensors in memory."""

convolution = Contraction("convolution", windows.convolved_shape, windows.convolve, batch_dim=-2)
"""`x` in memory, times a weight in panels. `sferic.ir.windows` describes the arguments."""

stencil = Contraction("stencil", windows.stencil_shape, windows.apply_stencil)
"""A depthwise `convolution`."""

correlation = Contraction("correlation", windows.correlated_shape, windows.correlate)
"""A matrix times the windows of some images, which gives the gradient of a convolution's weight."""


class _QuantizedContraction(Contraction):
    def __init__(self, name: str) -> None:
        def meta(x: TensorProxy, weight: TensorProxy, columns: int, zero: TensorProxy | None) -> TensorProxy:
            return _new((x.shape[0], columns), torch.float32, x.device)

        def compute(x: torch.Tensor, weight: torch.Tensor, columns: int, zero: Any) -> torch.Tensor:
            return (x.float() - (0 if zero is None else zero)) @ codes.from_panels(weight)[:columns].t()

        Prim.__init__(self, name, meta, compute)
        self.batch_dim = None


quantized_product = _QuantizedContraction("quantized_product")
"""Each row of a contiguous int8 matrix, less its `zero` if any, times a weight in `codes`' panels."""


class Reduction(Prim):
    """Combines the elements along `dims` with an elementwise prim. Those dimensions keep size 1."""

    def __init__(self, name: str, combine: Elementwise, compute: Callable[..., torch.Tensor]) -> None:
        def meta(x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
            return _new([1 if d in dims else size for d, size in enumerate(x.shape)], x.dtype, x.device)

        super().__init__(name, meta, lambda x, dims: compute(x, dims).contiguous())
        self.combine = combine


def _prod(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    return functools.reduce(lambda t, dim: t.prod(dim, keepdim=True, dtype=x.dtype), dims, x)


sum = Reduction("sum", add, lambda x, dims: x.sum(dims, keepdim=True, dtype=x.dtype))
prod = Reduction("prod", mul, _prod)
amax = Reduction("amax", maximum, lambda x, dims: x.amax(dims, keepdim=True))
amin = Reduction("amin", minimum, lambda x, dims: x.amin(dims, keepdim=True))


class Scan(Prim):
    """Each element is combined with those before it along `dim`. A CPU keeps a float32 total in a double."""

    def __init__(self, name: str, combine: Elementwise, compute: Callable[..., torch.Tensor]) -> None:
        super().__init__(
            name,
            lambda x, dim: _new(x.shape, x.dtype, x.device),
            lambda x, dim: compute(x, dim).to(x.dtype).contiguous(),
        )
        self.combine = combine


cumsum = Scan("cumsum", add, torch.cumsum)
cumprod = Scan("cumprod", mul, torch.cumprod)
logcumsumexp = Scan("logcumsumexp", logaddexp, torch.logcumsumexp)
