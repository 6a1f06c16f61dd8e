"""Run a torch function on real values, to learn whether it may be one line of a trace, and what it gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir.aten import operators, probing
from sferic.ir.private import shapes_private, torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves, map_leaves


class Rehearsal(NamedTuple):
    observation: probing.Observation
    sources: list[set[int]]  # for each result, the positions of the operands to which its gradient flows


class _Unsuitable(Exception):
    pass


class _OnlyPure(torch_private.DispatchMode):
    """Stops the call before it does what it must not do twice."""

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.listed: list[torch.Tensor] = []  # the results of operators that give a list
        self._storages = set(map(torch_private.storage_identity, operands))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = map(
            torch_private.storage_identity, operators.written_operands(func, args, kwargs, torch.Tensor)
        )
        has_effects = operators.operator_effects(func, args, kwargs) & (Effect.RANDOM | Effect.OPAQUE)
        if has_effects or not self._storages.isdisjoint(written):
            raise _Unsuitable
        result = func(*args, **kwargs)
        self.listed += result if type(result) is list else []
        return result


def rehearse(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    values: dict[TensorProxy, torch.Tensor],
    tracked: Sequence[bool],
) -> Rehearsal | None:
    """None if the call is not pure, or has results or gradients that one line cannot stand for."""
    operands = {proxy: value.detach() for proxy, value in values.items()}
    with warnings.catch_warnings(action="ignore"):  # the trace will warn when it runs
        try:
            sources = _sources(fn, args, kwargs, operands, tracked)
        except _Unsuitable:
            return None
        with torch.no_grad():  # and without the mode, under which some functions take other paths
            return Rehearsal(probing.observe_pure(fn, args, kwargs, operands), sources)


def _sources(
    fn: Callable[..., Any], args: Any, kwargs: Any, operands: dict[TensorProxy, Any], tracked: Sequence[bool]
) -> list[set[int]]:
    with shapes_private.own_autograd():
        inputs = {i: tensor.requires_grad_() for i, tensor in enumerate(operands.values()) if tracked[i]}
        args, kwargs = map_leaves(operands.__getitem__, (args, kwargs), TensorProxy)
        with _OnlyPure(list(operands.values())) as mode:
            results = leaves(fn(*args, **kwargs))
        are_plain = all(type(result) is torch.Tensor and result.layout is torch.strided for result in results)
        if not are_plain or len(set(map(torch_private.storage_identity, results))) < len(results):
            raise _Unsuitable
        if not set(map(id, mode.listed)).isdisjoint(map(id, results)):  # their number may depend on a size
            raise _Unsuitable
        return [_reached(result, inputs) if result.requires_grad else set() for result in results]


def _reached(result: torch.Tensor, inputs: dict[int, torch.Tensor]) -> set[int]:
    seed, wanted = torch.zeros_like(result), list(inputs.values())
    try:
        gradients = torch.autograd.grad(result, wanted, seed, retain_graph=True, allow_unused=True)
    except Exception as error:  # which eager raises only in a backward pass
        raise _Unsuitable from error
    given = {position: gradient for position, gradient in zip(inputs, gradients) if gradient is not None}
    if any(gradient.layout is not torch.strided for gradient in given.values()):
        raise _Unsuitable
    return set(given)
