"""Read `scaled_dot_product_attention` with a few queries as a problem for the template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Matrices, Problem, Score
from sferic.executors.kernels.form import Exprs
from sferic.executors.kernels.index import Affine, Var
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import Size, can_rely_on, hint, is_one, is_static, is_zero, simplified

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def problem_of(call: BoundSymbol) -> Problem | None:
    """None leaves unusual arguments to torch."""
    given: dict[str, Any] = dict(zip(_PARAMETERS, call.args)) | call.kwargs
    (query, key, value, mask), out, scale = map(given.get, _PARAMETERS[:4]), call.output, given.get("scale")
    tensors: list[Any] = [query, key, value, out]
    is_plain = (
        all(
            type(t) is TensorProxy and t.ndim == 4 and t.dtype is out.dtype and not t.layout.neg
            for t in tensors
        )
        and (
            mask is None
            or (type(mask) is TensorProxy and mask.dtype in (torch.bool, out.dtype) and not mask.layout.neg)
        )
        and all(
            is_static(option) and not option
            for option in (given.get("dropout_p", 0), given.get("is_causal", 0))
        )
        and (scale is None or is_static(scale))
        and out.layout.is_dense
        and is_zero(out.layout.offset)
    )
    return _problem(*tensors, mask, scale) if is_plain else None  # type: ignore[call-arg]


def _problem(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, out: TensorProxy, mask: Any, scale: Any
) -> Problem | None:
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if (
        not all(map(is_static, (heads, key_heads, width)))
        or not hint(key_heads * width)
        or hint(heads) % hint(key_heads)
    ):
        return None
    if not all(
        can_rely_on(a, "==", b) for a, b in zip((batches, *key.shape[:3]), (key.shape[0], *value.shape[:3]))
    ):
        return None
    group = hint(heads) // hint(key_heads)
    leads, row, column = (Var(batches), Var(key_heads), Var(group)), Var(queries), Var(keys)

    def for_each_head(tensor: TensorProxy, strides: Sequence[Size]) -> Matrices:
        return Matrices(tensor, 0, (strides[0], strides[1] * group, strides[1]), *strides[2:])

    make = Exprs().make
    factor = hint(width) ** -0.5 if scale is None else float(simplified(scale))
    product = make(PRODUCT, torch.float32, index=Affine(0, ((row, 1), (column, 1))))
    score = make("mul", torch.float32, product, make("const", torch.float32, detail=factor))
    if mask is not None:
        own = [0 if is_one(size) else stride for size, stride in zip(mask.shape, mask.strides)]
        _, _, lead, *steps = for_each_head(mask, [0, 0, 0, *own][-4:])
        terms = zip((*leads, row, column), (*lead, *steps))
        loaded = make(
            "load", mask.dtype, index=Affine.combine((Affine.of(v), n) for v, n in terms), detail=mask
        )
        if mask.dtype is torch.bool:
            score = make(
                "where", torch.float32, loaded, score, make("const", torch.float32, detail=-torch.inf)
            )
        else:
            score = make("add", torch.float32, score, make("cast", torch.float32, loaded))
    shared = (Matrices(t, 0, (*t.strides[:2], 0), *t.strides[2:]) for t in (key, value))
    return Problem(
        [var.extent for var in leads],
        queries,
        keys,
        width,
        value.shape[3],
        for_each_head(query, query.strides),
        next(shared),
        next(shared),
        for_each_head(out, out.strides),
        score=Score(score, leads, row, column),
    )
