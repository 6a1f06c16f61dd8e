"""One attention as the templates see it, and how torch's flash operators map onto that."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.kernels.form import Expr
from sferic.executors.kernels.index import Var
from sferic.executors.toolkit import leaves, named_arguments
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import Size, Symbolic, can_rely_on, is_one, simplified, surely


def _operator(name: str) -> Any:
    """If a new torch lacks one of these private operators, its stand-in matches no line."""
    return getattr(getattr(torch.ops.aten, name, None), "default", object())


FORWARD = _operator("_scaled_dot_product_flash_attention_for_cpu")
BACKWARD = _operator("_scaled_dot_product_flash_attention_for_cpu_backward")
SOFTMAX, SAFE_SOFTMAX = _operator("_softmax"), _operator("_safe_softmax")

DTYPES = (torch.float32, torch.bfloat16)
PRODUCT = "product"  # the op of the expression that stands for a query times a key
LEADS = 3  # indices that choose a matrix

_MOST_SINGLE_QUERIES = 4  # more fill enough of a vector's lanes to be taken together
_WIDEST_SINGLE_HEAD = 512  # as in attention_rows.h


class Matrices(NamedTuple):
    """Where a stack of matrices lies in a tensor, in elements."""

    tensor: TensorProxy | None = None
    offset: Size = 0
    lead: Sequence[Size] = (0,) * LEADS
    row: Size = 0
    column: Size = 0

    def words(self) -> list[Any]:
        itemsize = 0 if self.tensor is None else self.tensor.dtype.itemsize
        return [self.tensor, itemsize, self.offset, *self.lead, self.row, self.column]


_ABSENT = Matrices()


class Score(NamedTuple):
    """What goes into the softmax for one query and one key, if attention is spelled out."""

    value: Expr
    leads: Sequence[Var]
    query: Var
    key: Var


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The fields of attention.h. `gradients` are those of `out`, and then of `query`, `key` and `value`."""

    leads: Sequence[Size]
    queries: Size
    keys: Size
    width: Size
    value_width: Size
    query: Matrices
    key: Matrices
    value: Matrices
    out: Matrices
    mask: Matrices = _ABSENT
    log_sum: Matrices = _ABSENT
    is_causal: bool = False
    is_safe: bool = True
    scale: float | Symbolic | None = 1.0
    gradients: Sequence[Matrices] = ()
    score: Score | None = None

    @property
    def dtype(self) -> torch.dtype:
        assert self.query.tensor is not None
        return self.query.tensor.dtype

    @property
    def takes_single_queries(self) -> bool:
        """Whether it suits attention_rows.h, which reads the keys and values where they lie."""
        return (
            self.log_sum.tensor is not None
            and not self.gradients
            and surely(self.queries, "<=", _MOST_SINGLE_QUERIES)
            and all(is_one(x.column) for x in (self.query, self.key, self.value, self.out))
            and (self.mask.tensor is None or self.mask.tensor.dtype is self.dtype)
            and can_rely_on(self.width, "<=", _WIDEST_SINGLE_HEAD)
        )

    def words(self) -> list[Any]:
        sizes = [*self.leads, self.queries, self.keys, self.width, self.value_width]
        scale = [0, 0] if self.scale is None else [1, self.scale]
        matrices = (self.query, self.key, self.value, self.mask, self.out, self.log_sum, *self.gradients)
        return [*sizes, self.is_causal, self.is_safe, *scale, *(word for x in matrices for word in x.words())]


def problem_of(bound: BoundSymbol) -> Problem | None:
    """For one of the two flash operators. None leaves unusual arguments to torch, and its errors."""
    given = named_arguments(bound.sym.fn, bound.args, bound.kwargs)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    is_backward = bound.sym.fn is BACKWARD
    out, log_sum = (given["out"], given["logsumexp"]) if is_backward else bound.output
    gradients = [given["grad_out"], *bound.output] if is_backward else []
    like_query, like_key = [query, out, *gradients[:2]], [key, value, *gradients[2:]]
    tensors = leaves((bound.args, bound.kwargs), TensorProxy)
    is_plain = (
        all(t.device.type == "cpu" and t.dtype in DTYPES and not t.layout.neg for t in tensors)
        and all(t is not None and t.ndim == 4 and t.dtype is query.dtype for t in like_query + like_key)
        and all(_agree(t.shape, group[0].shape) for group in (like_query, like_key) for t in group)
        and _agree(query.shape[::3], key.shape[::3])
        and _agree(log_sum.shape, query.shape[:3])
        and log_sum.dtype is torch.float32
    )
    if not is_plain or given["dropout_p"]:
        return None
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if not can_rely_on(key_heads, ">", 0) or not can_rely_on(heads % key_heads, "==", 0):
        return None
    if mask is not None and not _is_mask_for(mask, query.dtype, (batches, heads, queries, keys)):
        return None
    group = simplified(heads // key_heads)

    def for_each_head(tensor: TensorProxy, strides: Sequence[Size] = ()) -> Matrices:
        batch, head, row, column = strides or tensor.strides
        return Matrices(tensor, 0, (batch, head * group, head), row, column)

    def shared(tensor: TensorProxy) -> Matrices:
        return Matrices(tensor, 0, (*tensor.strides[:2], 0), *tensor.strides[2:])

    scale = given["scale"]
    return Problem(
        (batches, key_heads, group),
        queries,
        keys,
        width,
        width,
        for_each_head(query),
        shared(key),
        shared(value),
        for_each_head(out),
        mask=_ABSENT if mask is None else for_each_head(mask, _broadcast_strides(mask)),
        log_sum=for_each_head(log_sum, (*log_sum.strides, 0)),
        is_causal=bool(given["is_causal"]),
        scale=scale if scale is None or (type(scale) is Symbolic and scale.is_float) else float(scale),
        gradients=[*map(for_each_head, gradients[:2]), *map(shared, gradients[2:])],
    )


def _agree(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Torch's operator assumes as much, so tracing has not always found it out."""
    return len(first) == len(second) and all(can_rely_on(a, "==", b) for a, b in zip(first, second))


def _is_mask_for(mask: TensorProxy, dtype: torch.dtype, scores: Sequence[Size]) -> bool:
    fits = all(is_one(own) or _agree([own], [size]) for own, size in zip(mask.shape[::-1], scores[::-1]))
    return fits and mask.ndim in (2, 4) and mask.dtype in (dtype, torch.float32)


def _broadcast_strides(mask: TensorProxy) -> list[Size]:
    return [0, 0, *(0 if is_one(size) else stride for size, stride in zip(mask.shape, mask.strides))][-4:]
