"""The shapes of common operators' results, for symbolic sizes. Other operators ask their meta kernels.

A rule takes the operator's arguments, with a Layout for each tensor. It gives a shape, or a list with
one for each result. It must `expect` all that a kernel made from the operator would rely on; what only
torch's own kernel needs, that kernel checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.aten.rules import Rules
from sferic.ir.layout import Layout
from sferic.ir.sizes import (
    NoShape,
    Shape,
    Size,
    Symbolic,
    current_value,
    expect,
    is_one,
    running_totals,
    surely,
)

RULES = Rules()
rule = RULES.register


class Operand(Layout):
    """A layout among an operator's arguments, which `tensors` can tell from a list of sizes."""

    __slots__ = ()


class Exactly(Layout):
    """A result whose strides the rule knows, so that it may have gaps."""

    __slots__ = ()


class OneOf(list[Shape]):
    """The shapes that a result may have. The real kernel's example shows which it is."""


def tensors(arguments: Any) -> list[Operand]:
    if isinstance(arguments, Operand):
        return [arguments]
    items = arguments.values() if isinstance(arguments, dict) else arguments
    return [t for item in items for t in tensors(item)] if isinstance(arguments, (tuple, list, dict)) else []


def expect_same(first: Sequence[Size], second: Sequence[Size]) -> None:
    expect(len(first), "==", len(second))
    for a, b in zip(first, second):
        expect(a, "==", b)


def _broadcast_size(a: Size, b: Size) -> Size:
    if is_one(a) or is_one(b) or surely(a, "==", b):
        return b if is_one(a) else a
    if current_value(a) != current_value(b):
        if a == 1:
            return b
        if b == 1:
            return a
    expect(a, "==", b)
    return a


def broadcast(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        pairs = itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1)
        result = tuple(_broadcast_size(a, b) for a, b in pairs)[::-1]
    return result


@rule("masked_fill floor_divide lerp hardswish _prelu_kernel native_dropout_backward softplus_backward")
@rule("gelu_backward leaky_relu_backward hardtanh_backward _softmax_backward_data _log_softmax_backward_data")
@rule("rsub isnan isinf __and__ __or__ __xor__ __lshift__ __rshift__ gelu silu_backward elu_backward")
@rule("softshrink_backward hardshrink_backward polar complex")
def pointwise(*args: Any, **kwargs: Any) -> Shape:
    return broadcast(*(tensor.shape for tensor in tensors((args, kwargs))))


@rule("_to_copy clone _softmax _log_softmax _safe_softmax tril triu flip roll fill zero")
@rule("cumsum cumprod logcumsumexp _logcumsumexp")
@rule("empty_like zeros_like ones_like full_like rand_like randn_like bernoulli normal.default uniform")
@rule("index_put index_add index_copy index_fill scatter scatter_add scatter_reduce")
@rule("exponential slice_scatter select_scatter")
def like_first(x: Layout, *args: Any, **kwargs: Any) -> Shape:
    return x.shape


rule("masked_scatter")(lambda x, mask, source: broadcast(x.shape, mask.shape))


@rule("copy")
def copy(target: Layout, source: Layout, non_blocking: bool = False) -> Shape:
    expect_same(broadcast(target.shape, source.shape), target.shape)
    return target.shape


@rule("empty.memory_format zeros.default ones.default full.default rand.default randn.default")
@rule("rand.generator randn.generator")
def created(shape: Sequence[Size], *args: Any, **kwargs: Any) -> Shape:
    for size in shape:
        expect(size, ">=", 0)
    return tuple(shape)


rule("new_empty new_zeros new_ones new_full")(lambda x, shape, *args, **kwargs: created(shape))
rule("scalar_tensor")(lambda *args, **kwargs: ())
rule("frexp native_dropout sort.default sort.stable")(lambda x, *args, **kwargs: [x.shape] * 2)
rule("_unsafe_index_put _index_put_impl")(like_first)


@rule("arange")
def arange(*bounds: Any, **options: Any) -> Shape:
    if any(b.is_float if type(b) is Symbolic else not isinstance(b, int) for b in bounds):
        raise NoShape("the length depends on how floats round")
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if step < 0:
        start, end, step = end, start, -step
    expect(end, ">=", start)
    return ((end - start + step - 1) // step,)


def _reduced_dims(x: Layout, dims: Any) -> set[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return {dim % len(x.shape) for dim in dims if x.shape}


@rule("sum mean prod logsumexp nansum any.default any.dim all.default all.dim")
def reduced(x: Layout, dims: Any = None, keepdim: bool = False, **options: Any) -> Shape:
    gone = _reduced_dims(x, dims)
    return tuple(1 if d in gone else size for d, size in enumerate(x.shape) if keepdim or d not in gone)


@rule("amax amin argmax argmin max.default min.default")
def extreme(x: Layout, dims: Any = None, keepdim: bool = False) -> Shape:
    for dim in _reduced_dims(x, dims):
        expect(x.shape[dim], ">", 0)
    return reduced(x, dims, keepdim)


rule("max.dim min.dim")(lambda *args, **kwargs: [extreme(*args, **kwargs)] * 2)
rule("linalg_vector_norm")(lambda x, order=2, dims=None, keepdim=False, **kw: reduced(x, dims, keepdim))
rule("var.correction std.correction")(reduced)
rule("var_mean.correction std_mean.correction")(lambda *args, **kwargs: [reduced(*args, **kwargs)] * 2)


def _resized(x: Layout, dim: int, *sizes: Size) -> Shape:
    if not x.shape:
        raise NoShape("some operators treat a tensor of no dimensions as a vector")
    dim %= len(x.shape)
    return (*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


@rule("topk")
def topk(x: Layout, k: Size, dim: int = -1, *options: Any) -> Any:
    shape = _resized(x, dim, k)
    expect(k, "<=", x.shape[dim])
    return [created(shape)] * 2


@rule("mm.default bmm.default")
def product(a: Layout, b: Layout) -> Shape:
    expect_same((*a.shape[:-2], a.shape[-1]), b.shape[:-1])
    return (*a.shape[:-1], b.shape[-1])


@rule("addmm.default baddbmm.default")
def biased_product(bias: Layout, a: Layout, b: Layout, **scales: Any) -> Shape:
    return copy(bias._replace(shape=product(a, b)), bias)


@rule("cat")
def cat(parts: Sequence[Layout], dim: int = 0) -> Shape:
    rank = max(len(part.shape) for part in parts)
    for part in parts:
        if len(part.shape) != rank:  # an empty vector may join anything
            expect_same(part.shape, (0,))
    parts = [part for part in parts if len(part.shape) == rank]
    for part in parts:
        expect_same(_resized(part, dim), _resized(parts[0], dim))
    return _resized(parts[0], dim, running_totals(part.shape[dim] for part in parts)[-1])


@rule("stack")
def stack(parts: Sequence[Layout], dim: int = 0) -> Shape:
    shape = parts[0].shape
    for part in parts:
        expect_same(part.shape, shape)
    dim %= len(shape) + 1
    return (*shape[:dim], len(parts), *shape[dim:])


@rule("constant_pad_nd")
def pad(x: Layout, widths: Sequence[Size], value: Any = 0) -> Shape:
    shape = list(x.shape)
    for position, width in enumerate(widths):
        shape[-1 - position // 2] += width
        expect(shape[-1 - position // 2], ">=", 0)
    return tuple(shape)


@rule("repeat")
def repeat(x: Layout, times: Sequence[Size]) -> Shape:
    shape = (1,) * (len(times) - len(x.shape)) + x.shape
    return tuple(size * count for size, count in zip(shape, created(times)))


rule("embedding")(lambda weight, indices, *options: (*indices.shape, weight.shape[1]))
rule("embedding_dense_backward")(lambda grad, indices, count, *options: (count, grad.shape[-1]))
rule("index_select")(lambda x, dim, index: _resized(x, dim, index.numel))
rule("slice_backward select_backward")(lambda grad, shape, *args: tuple(shape))
rule("nll_loss_backward mse_loss_backward")(lambda grad, x, *args: x.shape)


@rule("gather")
def gather(x: Layout, dim: int, index: Layout, sparse_grad: bool = False) -> Shape:
    expect(len(index.shape), "==", len(x.shape))  # which torch does not ask of an empty index
    for picked, size in zip(_resized(index, dim), _resized(x, dim)):
        expect(picked, "<=", size)
    return index.shape


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rule("index.Tensor _unsafe_index")
def index(x: Layout, indices: Sequence[Layout | None], selected: Size | None = None) -> Shape:
    """`selected` is the number of elements that are set in a mask among the indices."""
    shapes: list[Shape | None] = []
    for entry in indices:
        if entry is None:
            shapes.append(None)
        elif not is_mask(entry):
            shapes.append(entry.shape)
        elif selected is None:
            raise NoShape("the shape depends on the values of a mask")
        else:
            shapes += [(selected,)] * len(entry.shape)
    given = [dim for dim, shape in enumerate(shapes) if shape is not None]
    picked = broadcast(*(shape for shape in shapes if shape is not None))
    rest = [size for dim, size in enumerate(x.shape) if dim not in given]
    place = given[0] if given[-1] - given[0] < len(given) else 0  # in front, unless the indices are adjacent
    return (*rest[:place], *picked, *rest[place:])


@rule("native_layer_norm _fused_rms_norm")
def normalization(x: Layout, shape: Sequence[Size], *rest: Any) -> Any:
    for other in (shape, *(tensor.shape for tensor in tensors(rest))):
        expect_same(x.shape[-len(shape) :], other)
    statistics = (*x.shape[: -len(shape)], *[1] * len(shape))
    return [x.shape, *[statistics] * (len(rest) - 1)]


@rule("native_layer_norm_backward")
def layer_norm_backward(grad: Layout, x: Layout, shape: Sequence[Size], *saved: Any) -> Any:
    expect_same(x.shape[len(x.shape) - len(shape) :], tuple(shape))
    return [x.shape, tuple(shape), tuple(shape)]


rule("_fused_rms_norm_backward")(lambda *args: layer_norm_backward(*args)[:2])


@rule("native_batch_norm.default")
def batch_norm(x: Layout, *arguments: Any) -> Any:
    *vectors, training, _momentum, _eps = arguments
    for vector in tensors(vectors):
        expect_same(vector.shape, x.shape[1:2])
    return [x.shape, *[x.shape[1:2] if training or x.device.type != "cpu" else (0,)] * 2]


@rule("nll_loss_forward")
def nll_loss(x: Layout, target: Layout, weight: Any, reduction: int, ignore_index: Size) -> Any:
    expect_same(x.shape[:-1], target.shape)
    if weight is not None:
        expect_same(weight.shape, x.shape[-1:])
    return [() if reduction else target.shape, ()]


@rule("mse_loss huber_loss")
def loss(x: Layout, target: Layout, reduction: int = 1, *options: Any) -> Shape:
    shape = broadcast(x.shape, target.shape)
    return () if reduction else shape


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(query: Layout, *args: Any, **kwargs: Any) -> Any:
    return [query.shape, query.shape[:-1]]


rule("_scaled_dot_product_flash_attention_for_cpu_backward")(
    lambda grad, query, key, value, *args, **kwargs: [query.shape, key.shape, value.shape]
)
