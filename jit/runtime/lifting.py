"""Run a function of tensors under the caller's transforms of torch.func, with compiled code.

A kernel cannot take a transform's wrappers. So the innermost transform is taken off the operands and put
inside the function, and so on until the operands are plain. The function that results is jitted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from sferic.ir.private import functorch_private as functorch
from sferic.ir.tree import map_leaves

Flat = Callable[..., Sequence[Any]]  # takes tensors and numbers, and gives them
Positions = tuple[int, ...]


class Lifted:
    """`run` calls a function on plain operands. It is given the same object for the same function."""

    def __init__(self, fn: Flat, run: Callable[[Flat, Sequence[Any]], Sequence[Any]]) -> None:
        self._fn, self._run = fn, run
        self._derived: dict[tuple[Any, ...], Lifted] = {}

    def __call__(self, operands: Sequence[Any]) -> Sequence[Any]:
        operands = _on_tensors(functorch.unwrap_if_dead, operands)
        if not functorch.is_active():
            return self._run(self._fn, operands)
        level = functorch.top_level()
        return RULES[level.key().name](self, level, operands)

    def under(self, transform: Callable[..., Sequence[Any]], *settings: Any) -> Lifted:
        if (key := (transform, *settings)) not in self._derived:
            self._derived[key] = Lifted(functools.partial(transform, self._fn, *settings), self._run)
        return self._derived[key]


# ----- vmap


def _lift_vmap(lifted: Lifted, level: Any, operands: Sequence[Any]) -> Sequence[Any]:
    number = level.level()
    plain, dims = _without_batches(operands, number)
    size = () if any(dim is not None for dim in dims) else (level.batch_size(),)
    batched = lifted.under(_batched, dims, level.randomness())
    with level.lower():
        results = batched([*plain, *size])
    return _with_batches(results[: len(results) // 2], results[len(results) // 2 :], number)


def _batched(fn: Flat, dims: tuple[int | None, ...], randomness: str, *operands: Any) -> Sequence[Any]:
    """Unlike `torch.vmap` this leaves each result as it is, and gives its batch dimension after them all."""
    sizes = [operand.shape[dim] for operand, dim in zip(operands, dims) if dim is not None] or operands[-1:]
    with functorch.vmap_level(sizes[0], randomness) as number:
        results, result_dims = _without_batches(fn(*_with_batches(operands, dims, number)), number)
    return (*results, *result_dims)


def _without_batches(values: Sequence[Any], number: int) -> tuple[list[Any], tuple[int | None, ...]]:
    pairs = [
        functorch.unwrap_batched(v, number) if isinstance(v, torch.Tensor) else (v, None) for v in values
    ]
    return [value for value, _ in pairs], tuple(dim for _, dim in pairs)


def _with_batches(values: Sequence[Any], dims: Sequence[int | None], number: int) -> list[Any]:
    return [v if dim is None else functorch.wrap_batched(v, dim, number) for v, dim in zip(values, dims)]


# ----- jvp


def _lift_jvp(lifted: Lifted, level: Any, operands: Sequence[Any]) -> Sequence[Any]:
    number = level.level()
    is_on = functorch.FORWARD_GRADIENTS.getter()
    pairs = {i: forward_ad.unpack_dual(t) for i, t in enumerate(operands) if is_on and _is_floating(t)}
    tangents = {i: pair.tangent for i, pair in pairs.items() if pair.tangent is not None}
    plain = _untracked([*operands, *tangents.values()], number)
    with level.lower():
        results = (lifted.under(_pushed_forward, tuple(tangents)) if tangents else lifted)(plain)
    results = _tracked(results, number)
    if not tangents:
        return results
    primals, pushed = results[: len(results) // 2], results[len(results) // 2 :]
    return [p if tangent is None else forward_ad.make_dual(p, tangent) for p, tangent in zip(primals, pushed)]


def _pushed_forward(fn: Flat, varied: Positions, *operands: Any) -> Sequence[Any]:
    """The results, and then for each a tangent or None. The operands end with the tangents of `varied`."""
    operands, tangents = operands[: -len(varied)], operands[-len(varied) :]
    results: list[Any] = []
    places: list[int] = []

    def duals(*given: torch.Tensor) -> tuple[Any, Any]:
        results.extend(fn(*_replaced(operands, varied, given)))
        floating = [i for i, result in enumerate(results) if _is_floating(result)]
        places.extend(i for i in floating if forward_ad.unpack_dual(results[i]).tangent is not None)
        # Torch wants at least one result.
        return [*(results[i] for i in places), given[0]], [r for r in results if isinstance(r, torch.Tensor)]

    pushed, tensors = torch.func.jvp(duals, tuple(operands[i] for i in varied), tangents, has_aux=True)[-2:]
    primals = _replaced(results, [i for i, r in enumerate(results) if isinstance(r, torch.Tensor)], tensors)
    return (*primals, *_replaced([None] * len(results), places, pushed))


# ----- grad and vjp


def _lift_grad(lifted: Lifted, level: Any, operands: Sequence[Any]) -> Sequence[Any]:
    operands = level.lift(operands, {})[0]
    if not (torch.is_grad_enabled() and any(map(_needs_gradient, operands))):
        return _beneath(lifted, level, operands)
    with functorch.allowing_single_level():
        return _Recomputing.apply(lifted, level, functorch.FORWARD_GRADIENTS.getter(), *operands)


def _beneath(lifted: Lifted, level: Any, operands: Sequence[Any]) -> Sequence[Any]:
    number = level.level()
    with level.lower():
        results = lifted(_untracked(operands, number))
    return _tracked(results, number)


class _Recomputing(functorch.SingleLevelFunction):
    """A node in one level's graph. It saves only operands, which any further transform can differentiate."""

    @staticmethod
    def forward(ctx: Any, lifted: Lifted, level: Any, has_tangents: bool, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.lifted, ctx.numbers = lifted, [None if isinstance(o, torch.Tensor) else o for o in operands]
        ctx.save_for_backward(*[o if isinstance(o, torch.Tensor) else None for o in operands])
        with torch.enable_grad(), functorch.forward_gradients(has_tangents):  # for the levels beneath
            return tuple(_beneath(lifted, level, operands))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        operands = [number if t is None else t for t, number in zip(ctx.saved_tensors, ctx.numbers)]
        wanted = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed)
        given = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        found = (
            ctx.lifted.under(_pulled_back, wanted, tuple(given))([*operands, *given.values()])
            if given
            else ()
        )
        return (None, None, None, *_replaced([None] * len(operands), wanted, found))


def _pulled_back(fn: Flat, wanted: Positions, given: Positions, *operands: Any) -> Sequence[Any]:
    """The gradients of the `wanted` operands. The last operands are those of the `given` results."""
    operands, gradients = operands[: -len(given)], operands[-len(given) :]

    def chosen(*varied: torch.Tensor) -> tuple[Any, ...]:
        results = fn(*_replaced(operands, wanted, varied))
        return tuple(results[i] for i in given)

    return torch.func.vjp(chosen, *[operands[i] for i in wanted])[1](gradients)


RULES = {"Vmap": _lift_vmap, "Jvp": _lift_jvp, "Grad": _lift_grad}


def _tracked(values: Sequence[Any], number: int) -> Sequence[Any]:
    return _on_tensors(lambda tensor: functorch.wrap_tracking(tensor, number), values)


def _untracked(values: Sequence[Any], number: int) -> Sequence[Any]:
    return _on_tensors(lambda tensor: functorch.unwrap_tracking(tensor, number), values)


def _on_tensors(change: Callable[[torch.Tensor], torch.Tensor], values: Sequence[Any]) -> Sequence[Any]:
    return map_leaves(change, list(values), torch.Tensor)


def _replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    by_position = dict(zip(positions, others))
    return [by_position.get(i, value) for i, value in enumerate(values)]


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
