"""Random operators in a training step: cheap to save, and possible to run again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.aten import operators
from sferic.ir.layout import Layout
from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime import randomness
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite

aten = torch.ops.aten


def draw_mask(shape: Any, strides: Any, probability: float, device: torch.device) -> torch.Tensor:
    """On the CPU, the values that `bernoulli_` draws do not depend on the dtype."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device).bernoulli_(probability)


DRAW_MASK = Symbol("draw_mask", draw_mask)


def with_boolean_masks(bound_symbols: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Have dropout draw booleans, which take a byte each to save, and let the arithmetic on them fuse."""
    rules = [Rule(OperatorPattern(aten.bernoulli_.float), _as_mask)]
    return apply_rules(bound_symbols, rules, lambda call: Effect.RANDOM in call.effects, opens_calls=True)


def _as_mask(bound: BoundSymbol) -> list[BoundSymbol] | None:
    if not _is_plain_draw(bound):
        return None
    target, probability = bound.args[0], [*bound.args[1:], 0.5][0]
    mask = TensorProxy(Layout(target.shape, target.strides, torch.bool, target.device), hint="mask")
    fields = {"mode": bound.mode, "location": bound.location}
    draw = DRAW_MASK.bind(target.shape, target.strides, probability, target.device, output=mask)
    return [
        draw.replace(effects=Effect.RANDOM, **fields),
        operators.bind_operator(aten.copy_.default, (target, mask), {}, target, **fields),
    ]


def _is_plain_draw(bound: BoundSymbol) -> bool:
    target = bound.args[0]
    return target.device.type == "cpu" and target.layout.is_dense and bound.kwargs.get("generator") is None


def replayable(draw: BoundSymbol) -> tuple[BoundSymbol, BoundSymbol]:
    """An operation that notes the generator's state before `draw`, and one that draws again from it."""
    generator = randomness.generators_used([draw])[-1]
    state = TensorProxy(Layout.of(generator.get_state()), hint="random_state")
    note = Symbol("random_state", generator.get_state).bind(output=state)
    again = Symbol(f"{draw.sym.name}_again", functools.partial(_draw_again, generator, draw.sym.fn))
    fields = {"mode": draw.mode, "location": draw.location}
    return note.replace(effects=Effect.RANDOM, **fields), composite(
        again, (state, *draw.args), draw.kwargs, draw.output, (), **fields
    )


def _draw_again(
    generator: torch.Generator, draw: Any, state: torch.Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    current = generator.get_state()
    generator.set_state(state)
    try:
        return draw(*args, **kwargs)
    finally:
        generator.set_state(current)
