"""Torch's higher-order operators in terms of flat branches and loops. The tracer interprets these functions.

In eager, Dynamo takes the structure off a body's results and puts it back on the operator's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.private import higher_order_private
from sferic.ir.private.higher_order_private import flatten, unflatten
from sferic.ir.runtime import control_flow


class _Flat:
    """A body that gives the leaves of its result, without any None, and remembers where they go."""

    def __init__(self, fn: Callable[..., Any], others: Sequence[Any]) -> None:
        self._fn, self._others = fn, others
        self.structure: Any = None

    def __call__(self, *args: Any) -> list[Any]:
        leaves, spec = flatten(self._fn(*args, *self._others))
        if self.structure is None:
            self.structure = spec, tuple([leaf is None for leaf in leaves])
        return [leaf for leaf in leaves if leaf is not None]

    def rebuilt(self, values: Sequence[Any]) -> Any:
        (spec, gaps), supply = self.structure, iter(values)
        return unflatten([None if is_gap else next(supply) for is_gap in gaps], spec)


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    if not isinstance(pred, torch.Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    if pred.numel() != 1 or not isinstance(operands, (tuple, list)):
        raise RuntimeError("cond takes one truth value, and a tuple of operands")  # eager's run will say more
    if_true, if_false = _Flat(true_fn, operands), _Flat(false_fn, operands)
    results = control_flow.cond(pred, if_true, if_false, ())
    if if_true.structure and if_false.structure and if_true.structure != if_false.structure:
        raise RuntimeError("the branches of cond give results of different structures")
    return (if_true if if_true.structure else if_false).rebuilt(results)


def where(pred: Any, if_true: Any, if_false: Any, captured: Sequence[Any]) -> list[Any]:
    """For a truth value that differs within a batch."""
    return [torch.where(pred, a, b) for a, b in zip(if_true(*captured), if_false(*captured))]


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    carries, spec = flatten(carried_inputs)
    step = _Flat(lambda *leaves: body_fn(*unflatten(leaves, spec)), ())
    results = control_flow.while_loop(lambda *leaves: [cond_fn(*unflatten(leaves, spec))], step, carries, ())
    return step.rebuilt(results[:-1]) if step.structure else unflatten(results[:-1], spec)


def while_loop_operator(cond_fn: Any, body_fn: Any, carries: Any, others: Any, **hints: Any) -> Any:
    return while_loop(
        lambda *args: cond_fn(*args, *others), lambda *args: body_fn(*args, *others), (*carries,)
    )


def scan_operator(combine_fn: Any, init: Any, xs: Any, additional_inputs: Any, **hints: Any) -> Any:
    step = _Flat(combine_fn, additional_inputs)
    return step.rebuilt(control_flow.scan(step, init, xs, ()))


def map_operator(fn: Any, xs: Any, others: Any) -> Any:
    return scan_operator(fn, (), xs, others)


def associative_scan_operator(combine_fn: Any, xs: Any, additional_inputs: Any) -> Any:
    combine = _Flat(combine_fn, additional_inputs)
    combine(*xs, *xs)  # for its structure, even if there is nothing to combine
    return combine.rebuilt(higher_order_private.associative_scan_by_halves(combine, xs))


OPERATORS: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop_operator,
    "scan": scan_operator,
    "map_impl": map_operator,
    "associative_scan": associative_scan_operator,
}
