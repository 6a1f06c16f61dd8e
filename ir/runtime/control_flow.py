"""Branches and loops over flat tuples of tensors, as a trace runs them. Each body is a nested trace.

Where a body cannot be one, the tracer interprets these same functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Any]
Tensors = Sequence[Any]


def cond(pred: Any, if_true: Body, if_false: Body, captured: Tensors) -> Tensors:
    return if_true(*captured) if pred else if_false(*captured)


def while_loop(goes_on: Body, step: Body, carries: Tensors, captured: Tensors) -> Tensors:
    """The last carries, and then the number of steps."""
    count = 0
    while goes_on(*carries, *captured)[0]:
        carries = step(*carries, *captured)
        count += 1
    return (*(carries if count else _copies(carries)), torch.full((), count, device="cpu"))


def scan(step: Body, carries: Tensors, xs: Tensors, captured: Tensors) -> Tensors:
    """A step gives the next carries and then a row of each result. This gives the last ones, and all rows."""
    count, rows = len(carries), []
    for row in _rows(xs):
        results = step(*carries, *row, *captured)
        carries = results[:count]
        rows.append(results[count:])
    return (*carries, *_stacked(rows))


def reverse_loop(
    step: Body,
    pull: Body,
    count: Any,
    carries: Tensors,
    xs: Tensors,
    captured: Tensors,
    sums: Tensors,
    row_gradients: Tensors,
) -> Tensors:
    """The gradients of either loop. `step` finds the carries again, and `pull` takes `sums` one step back.

    Those begin with the gradients of the carries, and go on with what each captured tensor has got so far.
    """
    rows = _rows(xs) or [()] * int(count)
    history, found = [carries], []
    for row in rows[:-1]:
        history.append(step(*history[-1], *row, *captured))
    for row, gradients in reversed(list(zip(rows, _rows(row_gradients) or [()] * len(rows)))):
        results = pull(*history.pop(), *row, *captured, *sums, *gradients)
        sums = results[: len(sums)]
        found.append(results[len(sums) :])
    return (*(sums if rows else _copies(sums)), *_stacked(found[::-1]))


def _rows(tensors: Tensors) -> list[tuple[Any, ...]]:
    return list(zip(*[tensor.unbind() for tensor in tensors]))


def _stacked(rows: list[Tensors]) -> list[torch.Tensor]:
    return [torch.stack(column) for column in zip(*rows)]


def _copies(values: Tensors) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]
