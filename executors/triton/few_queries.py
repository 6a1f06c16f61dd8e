"""Read `scaled_dot_product_attention` with a few queries as a problem for the template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Matrices, Problem, Score
from sferic.executors.kernels.elements import (
    Cut,
    Dataflow,
    Elements,
    Index,
    TooLarge,
    address,
    fresh_index,
    variables_of,
)
from sferic.executors.kernels.form import Expr
from sferic.executors.kernels.index import Affine, Split, Var
from sferic.executors.toolkit import prims_of
from sferic.executors.triton.attention_spread import has_few_queries
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import can_rely_on, hint, is_one, is_static, is_zero, simplified

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _arguments(call: BoundSymbol) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, call.args)) | call.kwargs


def keys_and_values(line: BoundSymbol) -> list[Any]:
    """Of a call of torch's attention. Any other line has none."""
    is_call = line.sym.fn is torch.nn.functional.scaled_dot_product_attention
    return [_arguments(line)[name] for name in ("key", "value")] if is_call else []


def problem_of(call: BoundSymbol, moves: Sequence[BoundSymbol], executor: Any) -> Problem | None:
    """It looks through `moves`, which may repeat the heads. None leaves unusual arguments to torch."""
    given = _arguments(call)
    (query, key, value, mask), out, scale = map(given.get, _PARAMETERS[:4]), call.output, given.get("scale")
    tensors: list[Any] = [query, key, value, out]
    is_plain = (
        not call.effects
        and all(type(t) is TensorProxy and executor.accepts(t) and not t.layout.neg for t in call.operands)
        and all(t.ndim == 4 and t.dtype is out.dtype and hint(t.numel()) for t in tensors)
        and out.dtype in DTYPES
        and (mask is None or mask.dtype in (torch.bool, out.dtype))
        and all(
            is_static(option) and not option
            for option in (given.get("dropout_p", 0), given.get("is_causal", 0))
        )
        and (scale is None or is_static(scale))
        and out.layout.is_dense
        and is_zero(out.layout.offset)
        and _have_plain_heads(*tensors[:3])
    )
    if not is_plain:
        return None
    elements = Elements(Dataflow([prim for line in moves for prim in prims_of(line)]), ())
    try:
        problem = _problem(elements, *tensors, mask, scale)  # type: ignore[call-arg]
    except (Cut, Split, TooLarge):
        return None
    return problem if problem and has_few_queries(problem) else None


def _have_plain_heads(query: TensorProxy, key: TensorProxy, value: TensorProxy) -> bool:
    (batches, heads, queries, width), key_heads = query.shape, key.shape[1]
    sizes = zip((batches, *key.shape[:3]), (key.shape[0], *value.shape[:3]))
    return (
        all(map(is_static, (heads, key_heads, queries, width)))
        and hint(heads) % hint(key_heads) == 0
        and all(can_rely_on(a, "==", b) for a, b in sizes)
    )


def _problem(
    elements: Elements,
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    out: TensorProxy,
    mask: Any,
    scale: Any,
) -> Problem | None:
    (batches, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    group, sizes = hint(heads) // hint(key_heads), (queries, keys, width, value.shape[3])
    row, column, term, value_term = map(Var, sizes)
    factor = hint(width) ** -0.5 if scale is None else float(simplified(scale))

    def element(leads: Index) -> tuple[Any, ...]:
        (batch, key_head, member), own, other = leads, Affine.of(row), Affine.of(column)
        head = Affine.combine([(key_head, group), (member, 1)])
        return (
            elements.at(query, (batch, head, own, Affine.of(term))),
            elements.at(key, (batch, key_head, other, Affine.of(term))),
            elements.at(value, (batch, key_head, other, Affine.of(value_term))),
            address(out, (batch, head, own, Affine.of(value_term))),
            _score(elements, (batch, head, own, other), mask, factor),
        )

    (index, (*loads, place, score)), *others = elements.cover(
        fresh_index([batches, key_heads, group]), element
    )
    if others or any(load.op != "load" for load in loads):
        return None
    leads = variables_of(index)

    def matrices(tensor: TensorProxy, position: Affine, across: Var, along: Var) -> Matrices:
        steps = [*map(position.stride, leads)]
        return Matrices(tensor, position.offset, steps, position.stride(across), position.stride(along))

    queried, keyed, valued = loads
    return Problem(
        [var.extent for var in leads],
        *sizes,
        query=matrices(queried.detail, queried.index, row, term),
        key=matrices(keyed.detail, keyed.index, column, term),
        value=matrices(valued.detail, valued.index, column, value_term),
        out=matrices(out, place, row, value_term),
        score=Score(score, leads, row, column),
    )


def _score(elements: Elements, index: Index, mask: TensorProxy | None, factor: float) -> Expr:
    def make(op: str, *args: Expr, **fields: Any) -> Expr:
        return elements.exprs.make(op, torch.float32, *args, **fields)

    product = make(PRODUCT, index=Affine.combine((position, 1) for position in index))
    score = make("mul", product, make("const", detail=factor))
    if mask is None:
        return score
    own = zip(index[len(index) - mask.ndim :], mask.shape)
    given = elements.at(mask, tuple(Affine() if is_one(size) else position for position, size in own))
    if mask.dtype is torch.bool:
        return make("where", given, score, make("const", detail=-torch.inf))
    return make("add", score, make("cast", given))
