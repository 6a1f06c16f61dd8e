"""Operators that are written by hand in C, once for all sizes: matrix products, and attention."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.c.compiler import Compiler, header
from sferic.executors.c.steps import NativeStep, words_to_bytes
from sferic.executors.toolkit import Trait, backed, leaves, map_leaves, named_arguments, stride_order, traits
from sferic.ir import BoundSymbol, Layout, Level, TensorProxy
from sferic.ir.sizes import are_same, hint, identity, is_one, is_static, surely

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.bfloat16)
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default

# In multiplications. Below the first, calling a library costs about as much as its work.
_MOST_SMALL_WORK, _LEAST_LARGE_WORK = 2**19, 2**22
FEWEST_SMALL = 16  # in a trace, to be worth the time that a routine takes to build
_FEWEST_COLUMNS, _ROWS_PER_WEIGHT = 16, 8  # reading a weight takes as long as multiplying it by so many rows
_FEWEST_WIDE_COLUMNS = 128  # fewer would leave much of a wide panel empty
_MOST_QUERIES, _WIDEST_HEAD, _MOST_DOT_ROWS, _MOST_STREAMED_ROWS = 8, 512, 16, 4  # as in the headers


def is_faster_here(compiler: Compiler, product: BoundSymbol) -> bool:
    """On AMD's processors, MKL reaches two thirds of the peak. No other maker's has been measured."""
    macros, a = compiler.identity, product.args[-2]
    if a.dtype is torch.bfloat16 and "__AVX512BF16__" in macros and hint(a.shape[-2]) > _ROWS_PER_WEIGHT:
        return False  # torch's library has instructions for it, which do twice the work of ours
    return "__znver" in macros and "__FMA__" in macros


def _is_plain(bound: BoundSymbol) -> bool:
    tensors: list[Any] = bound.operands
    return all(
        t.dtype is tensors[0].dtype and t.dtype in _DTYPES and t.device.type == "cpu" and not t.layout.neg
        for t in tensors
    )


def _is_product(bound: BoundSymbol) -> bool:
    if bound.sym.level is not Level.ATEN or Trait.PRODUCT not in traits(bound.sym.fn):
        return False
    has_options = bound.kwargs or not all(isinstance(arg, TensorProxy) for arg in bound.args)
    if has_options or bound.writes or not _is_plain(bound):
        return False
    out = bound.output.layout
    moving = [stride for size, stride in zip(out.shape, out.strides) if not is_one(size)]
    wanted = zip(out.shape, Layout.contiguous(out.shape, out.dtype, out.device).strides)
    return are_same(moving, (stride for size, stride in wanted if not is_one(size)))


def _is_attention(bound: BoundSymbol) -> bool:
    if bound.sym.fn is not _ATTENTION or not _is_plain(bound):
        return False
    query, key, value = bound.args[:3]
    has_dropout = named_arguments(_ATTENTION, bound.args, bound.kwargs)["dropout_p"]
    rows_are_whole = all(is_one(tensor.strides[-1]) for tensor in (query, key, value, bound.output[0]))
    return (
        not has_dropout
        and rows_are_whole
        and all(map(is_static, (query.shape[1], key.shape[1], query.shape[3])))
        and query.shape[3] <= _WIDEST_HEAD
        and are_same(key.shape, value.shape)
        and are_same(query.shape[::3], key.shape[::3])
    )


def _work(bound: BoundSymbol, extra_rows: int = 0) -> Any:
    a, b = bound.args[-2:]
    return math.prod(a.shape[:-2]) * (a.shape[-2] + extra_rows) * a.shape[-1] * b.shape[-1]


def _is_small(bound: BoundSymbol, compiler: Compiler) -> bool:
    """Whether a routine gains by saving the cost of a call, and loses nothing on the work."""
    if bound.sym.fn is _ATTENTION:
        query, key = bound.args[:2]
        work, queries = query.numel() * key.shape[2], query.shape[2]
        return surely(queries, "<=", _MOST_QUERIES) or surely(work, "<=", _MOST_SMALL_WORK // 8)
    is_fast = is_faster_here(compiler, bound) and hint(bound.output.shape[-1]) >= _FEWEST_COLUMNS
    return is_fast or surely(_work(bound), "<=", _MOST_SMALL_WORK)


def _is_large(bound: BoundSymbol) -> bool:
    is_wide = bound.sym.fn is not _ATTENTION and hint(bound.output.shape[-1]) >= _FEWEST_COLUMNS
    return is_wide and hint(_work(bound, _ROWS_PER_WEIGHT)) >= _LEAST_LARGE_WORK


def chosen_among(operators: list[BoundSymbol], find_compiler: Callable[[], Compiler]) -> list[BoundSymbol]:
    """Those of a trace's operators for which a routine beats torch's library."""
    possible = [bound for bound in operators if _is_product(bound) or _is_attention(bound)]
    large = list(filter(_is_large, possible))
    if not large and len(possible) < FEWEST_SMALL:
        return []
    compiler = find_compiler()
    large = [bound for bound in large if is_faster_here(compiler, bound)]
    small = [bound for bound in possible if _is_small(bound, compiler)]
    return large + small if len(small) >= FEWEST_SMALL else large


def _padded(values: Sequence[Any], filler: int) -> list[Any]:
    return [*[filler] * (3 - len(values)), *values]


def _broadcast_strides(layout: Layout) -> list[Any]:
    return [0 if is_one(size) else stride for size, stride in zip(layout.shape, layout.strides)]


def _product_words(arguments: dict[str, Any], results: Sequence[Any], layout: Callable[[Any], Layout]) -> Any:
    *biases, a, b = (value for name, value in arguments.items() if name not in ("alpha", "beta"))
    bias = biases[0] if biases else None
    bias_strides = _broadcast_strides(layout(bias)) if biases else []
    sizes = [*_padded(layout(results[0]).shape, 1), layout(a).shape[-1]]
    strides = (_padded(strides, 0) for strides in (layout(a).strides, layout(b).strides, bias_strides))
    return [a, b, bias, *results, *sizes, *(stride for three in strides for stride in three)]


def _attention_words(
    arguments: dict[str, Any], results: Sequence[Any], layout: Callable[[Any], Layout]
) -> Any:
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    (batches, heads, queries, width), (_, key_heads, keys, _) = layout(query).shape, layout(key).shape
    scale = 1 / math.sqrt(width) if arguments["scale"] is None else float(arguments["scale"])
    mask_strides = [0] * 4 if mask is None else [0, 0, *_broadcast_strides(layout(mask))][-4:]
    strides = [layout(tensor).strides for tensor in (query, key, value, *results)]
    strides.insert(3, tuple(mask_strides))
    sizes = [batches, heads, key_heads, queries, keys, width, int(arguments["is_causal"]), scale]
    return [
        query,
        key,
        value,
        mask,
        *results,
        *sizes,
        *(s for own in strides for s in own[:3]),
        mask_strides[3],
    ]


def _has_few_rows(a: TensorProxy, b: TensorProxy) -> bool:
    """Then the build can leave out the panels."""
    is_dots = is_one(a.strides[-1]) and is_one(b.strides[-2])
    most = _MOST_DOT_ROWS if is_dots else _MOST_STREAMED_ROWS if is_one(b.strides[-1]) else -1
    return is_static(a.shape[-2]) and a.shape[-2] <= most


class _Expected(NamedTuple):
    """What a routine relies on in an operand. It reads the other strides from the tensor."""

    dtype: torch.dtype
    sizes: list[Any]  # an int, or the identity of a symbolic size
    unit_strides: list[int]  # the dimensions that have one

    @classmethod
    def of(cls, tensor: TensorProxy) -> _Expected:
        units = [dim for dim, stride in enumerate(tensor.strides) if is_one(stride)]
        return cls(tensor.dtype, [*map(identity, tensor.shape)], units)

    def fits(self, x: torch.Tensor, seen: dict[Any, int]) -> bool:
        """`seen` has the values that the symbolic sizes had in other operands."""
        return (
            (x.dtype, x.ndim, x.is_cpu, x.is_neg()) == (self.dtype, len(self.sizes), True, False)
            and all(x.stride(dim) == 1 for dim in self.unit_strides)
            and all(
                n == (size if type(size) is int else seen.setdefault(size, n))
                for size, n in zip(self.sizes, x.shape)
            )
        )


class Routine:
    """Takes the operator's own arguments. A trace that runs launches it as a `step`, with no Python."""

    native_step: Any = None

    def __init__(self, bound: BoundSymbol) -> None:
        self.operator, is_product = bound.sym.fn, bound.sym.fn is not _ATTENTION
        self.name = bound.sym.name if is_product else "attention"
        self._words = _product_words if is_product else _attention_words
        options = [f"#define IS_FLOAT {int(bound.args[0].dtype is torch.float32)}"]
        if is_product and _has_few_rows(*bound.args[-2:]):
            options.append("#define FEW_ROWS")
        if is_product and hint(bound.output.shape[-1]) >= _FEWEST_WIDE_COLUMNS:
            options.append("#define MAY_BE_WIDE")
        headers = ("product.h", "elements.h", "matmul.h" if is_product else "attention.h")
        self.source = "\n".join([*options, *map(header, headers)])
        self._orders = [stride_order(t.shape, t.strides)[::-1] for t in leaves(bound.output)]
        self._expected = [_Expected.of(tensor) for tensor in leaves((bound.args, bound.kwargs), TensorProxy)]

    def load(self, library: ctypes.CDLL) -> None:
        self.native_step = library.step

    def export(self, name: str) -> dict[str, str]:
        """An export calls torch's operator, since the routine was chosen for this processor."""
        return {f"{name}.py": f"import torch\n\nrun = torch.ops.{self.operator}\n"}

    def step(self, bound: BoundSymbol) -> NativeStep:
        arguments = named_arguments(self.operator, bound.args, bound.kwargs)
        return NativeStep(
            self.native_step, self._words(arguments, leaves(bound.output), lambda proxy: proxy.layout)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(backed, (args, kwargs), torch.Tensor)
        sizes: dict[Any, int] = {}
        tensors = leaves((args, kwargs), torch.Tensor)
        if not all(expected.fits(tensor, sizes) for expected, tensor in zip(self._expected, tensors)):
            return self.operator(*args, **kwargs)  # a library has given something else than when traced
        if self.operator is _ATTENTION:
            outlines = [(args[0].shape, args[0].dtype), (args[0].shape[:3], torch.float32)]
        else:
            outlines = [((*args[-2].shape[:-1], args[-1].shape[-1]), args[0].dtype)]
        results = [
            torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
            for (shape, dtype), order in zip(outlines, self._orders)
        ]
        words = self._words(named_arguments(self.operator, args, kwargs), results, Layout.of)
        self.native_step(
            words_to_bytes(map_leaves(torch.Tensor.data_ptr, words, torch.Tensor)), torch.get_num_threads()
        )
        return results[0] if len(results) == 1 else tuple(results)
