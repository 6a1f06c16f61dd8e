"""The layouts of results whose size depends on data, as those of `nonzero` and `unique` do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sferic.ir.aten import operators, shapes
from sferic.ir.aten.layouts import runs_in_order
from sferic.ir.aten.probing import Observation, Result
from sferic.ir.layout import Layout, dense_strides
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import current_value
from sferic.ir.tree import leaves, map_leaves


def with_selection(
    op: OpOverload, args: Any, kwargs: Any, seen: Observation, count: Callable[[int], Any]
) -> Any:
    """For an operator whose result has a size that depends on data, or None if no rule covers it.

    `count` makes a variable, given its dimension in the first result.
    The result is the observation with that variable in it.
    """
    name, results = operators.operator_name(op), leaves(seen.output, Result)
    layouts, _ = map_leaves(lambda proxy: shapes.Operand(*proxy.layout), (args, kwargs), TensorProxy)
    x, first = layouts[0], results[0].layout
    if any(result.view_of is not None for result in results) or op.namespace != "aten":
        return None
    order = None
    predicted: list[Any]
    if name == "nonzero" and first.device.type in ("cpu", "cuda"):
        predicted, order = [(count(0), len(x.shape))], [0, 1]
    elif name in ("masked_select", "bincount", "repeat_interleave") and len(results) == 1:
        predicted = [(count(0),)]
    elif name == "index" and (dim := _masked_dim(x, layouts[1])) is not None:
        predicted = [shapes.index(x, layouts[1], count(dim))]
    elif name in _UNIQUE and operators.named_arguments(op, args, kwargs).get("dim") is None and x.shape:
        named, distinct = operators.named_arguments(op, args, kwargs), (count(0),)
        wants = [True, named["return_inverse"], named.get("return_counts")]
        predicted = [shape if wanted else None for shape, wanted in zip([distinct, x.shape, distinct], wants)]
    else:
        return None
    lifted = {}
    for result, shape in zip(results, predicted):
        shape = result.layout.shape if shape is None else shape
        strides = dense_strides(shape, order or range(len(shape))[::-1])
        layout = result.layout._replace(shape=tuple(shape), strides=strides)
        now, real = layout.evaluated(current_value), result.layout
        moves = (a != b for size, a, b in zip(real.shape, real.strides, now.strides) if size > 1)
        if now.shape != real.shape or (real.numel and any(moves)):
            return None
        lifted[result] = result.with_layout(layout)
    return seen._replace(output=map_leaves(lifted.__getitem__, seen.output, Result))


_UNIQUE = ("_unique", "_unique2", "unique_consecutive")


def _masked_dim(x: Layout, indices: Any) -> int | None:
    """Where a mask stands, if it is the only index and the tensor is laid out in order."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not runs_in_order(x) or not math.prod(map(current_value, x.shape)):
        return None
    return given[0][0]
