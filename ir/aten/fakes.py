"""Ask a custom operator's fake implementation which of its results' sizes depend on data."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable
from typing import Any

from sferic.ir.aten import probing
from sferic.ir.private import shapes_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.tree import leaves


def sizes_from_data(op: OpOverload, args: Any, kwargs: Any) -> dict[tuple[int, int], Hashable] | None:
    """By result and dimension, with equal labels for equal sizes. None if the fake cannot tell.

    They are those that differ between two runs in which `new_dynamic_size` gives other numbers.
    """
    with contextlib.suppress(Exception):
        probing.infer(op, args, kwargs)  # which is usually known already, and cannot ask for such a size
        return {}
    try:
        first, second = (_shapes(op, args, kwargs, start) for start in (2, 4))
    except Exception:
        return None
    return {
        (position, dim): pair
        for position, shapes in enumerate(zip(first, second))
        for dim, pair in enumerate(zip(*shapes))
        if pair[0] != pair[1]
    }


def _shapes(op: OpOverload, args: Any, kwargs: Any, start: int) -> list[Any]:
    counts = itertools.count(start)
    fake = shapes_private.fake_kernel(op, lambda min=0, max=None: min + next(counts))
    results = leaves(probing.infer_on_meta(fake, args, kwargs).output, probing.Result)
    return [result.layout.shape for result in results]
