"""Run a torch function on real values, to learn whether it may be one line of a trace, and what it gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.aten import operators, probing
from sferic.ir.private import shapes_private, torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime import randomness
from sferic.ir.runtime.opaque_calls import with_leaves
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves, map_leaves


class Rehearsal(NamedTuple):
    observation: probing.Observation
    are_tracked: list[bool]  # for each result
    is_random: bool
    saves_results: bool  # for its gradient, so that they must not be overwritten


class Unsuitable(Exception):
    """The call has effects, or results or gradients that one line cannot stand for."""


class _Watching(torch_private.DispatchMode):
    """Stops the call before it does what cannot be taken back."""

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.is_random = False
        self.listed: list[torch.Tensor] = []  # the results of operators that give a list
        self._storages = _memory_of(operands)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = operators.written_operands(func, args, kwargs, torch.Tensor)
        effects = operators.operator_effects(func, args, kwargs)
        if Effect.OPAQUE in effects or self._storages & _memory_of(written):
            raise Unsuitable
        self.is_random |= Effect.RANDOM in effects
        result = func(*args, **kwargs)
        self.listed += result if type(result) is list else []
        return result


def rehearse(
    fn: Callable[..., Any], arguments: Any, values: dict[TensorProxy, torch.Tensor], tracked: Sequence[bool]
) -> Rehearsal:
    """`tracked` has one for each tensor among the arguments. Raises `Unsuitable`, or what the call raises."""
    real = map_leaves(values.__getitem__, arguments, TensorProxy)
    draws = Snapshot(randomness.generators(real, [proxy.device for proxy in values]))
    try:
        with warnings.catch_warnings(action="ignore"), shapes_private.own_autograd():  # the trace will warn
            (args, kwargs), inputs = with_leaves(real, tracked)
            with shapes_private.only_mode(watching := _Watching(list(values.values()))):
                results = leaves(fn(*args, **kwargs))
            _check(results, inputs, [*watching.listed, *values.values()])
            saves_results = _saves_results([result for result in results if result.requires_grad], inputs)
            # Under a dispatch mode some functions take another path, and lay their results out otherwise.
            seen = probing.observe_pure(
                lambda *a, **kw: _call_tracked(fn, (a, kw), tracked), arguments[0], arguments[1], values
            )
    finally:
        draws.restore()
    return Rehearsal(seen, [result.requires_grad for result in results], watching.is_random, saves_results)


def _call_tracked(fn: Callable[..., Any], arguments: Any, tracked: Sequence[bool]) -> Any:
    (args, kwargs), _ = with_leaves(arguments, tracked)
    return fn(*args, **kwargs)


def _check(results: list[Any], inputs: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    """A result may be no view of an operand, and no item of a list, whose length may depend on a size."""
    are_plain = all(type(result) is torch.Tensor and result.layout is torch.strided for result in results)
    if not are_plain or len(_memory_of(results)) < len(results):
        raise Unsuitable
    if _memory_of(others) & _memory_of(results):
        raise Unsuitable
    for result in (result for result in results if result.requires_grad):
        # A tape gives every input a dense gradient, also where eager gives none or a sparse one.
        gradients = torch.autograd.grad(result, inputs, torch.zeros_like(result), True, allow_unused=True)
        if any(gradient is None or gradient.layout is not torch.strided for gradient in gradients):
            raise Unsuitable


def _saves_results(roots: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    if not roots:
        return False
    torch_private.increment_version(roots)
    try:
        torch.autograd.grad(roots, inputs, list(map(torch.zeros_like, roots)))
    except RuntimeError:
        return True
    return False


def _memory_of(tensors: Sequence[torch.Tensor]) -> set[int]:
    return set(map(torch_private.storage_identity, tensors))
