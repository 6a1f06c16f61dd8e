"""The table of rules, and the driver that applies one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from sferic.ir import prims
from sferic.ir.aten.rules import Rules
from sferic.ir.decompositions.value import NoDecomposition, Value, apply, require
from sferic.ir.decompositions.writes import spell_write
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.outlines import Outlines
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Symbolic, are_same, is_zero, simplified, surely
from sferic.ir.symbolic.conditions import Undecided, assuming_for
from sferic.ir.symbolic.scalars import are_in_range
from sferic.ir.symbols import BoundSymbol, Effect, Level, numbers_in
from sferic.ir.tree import leaves, map_leaves

# A rule takes the layout of the first result and then the operator's arguments, with a Value for each tensor.
# What it returns is cast, broadcast and laid out to match the operator's results.
RULES = Rules()
rule = RULES.register

_shared: ContextVar[tuple[Outlines, dict[Any, Any]]] = ContextVar("shared_decompositions")


def decompose(bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    """The bound symbol one level down: ATen operators for a call, prims for an ATen operator.

    Empty for a prim, and for an operator that has no rule. Asking again gives the same objects.
    """
    if bound.parts or bound.sym.level is not Level.ATEN:
        return bound.parts
    if bound.is_view:
        views = (prims.bind_view(bound.operands[0], result) for result in bound.results)
        bound.decomposition = tuple(view.replace(location=bound.location) for view in views)
    elif bound.writes:
        bound.decomposition = _attempt(lambda: spell_write(bound, decompose), bound)
    elif (found := RULES.find(bound.sym.fn)) is not None:
        bound.decomposition = decompose_alike(found, bound)
    return bound.decomposition


def decompose_with(fn: Callable[..., Any], bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    """The prims that a rule gives for an operator, or none if it does not cover the arguments."""
    return _attempt(lambda: _apply_rule(fn, bound), bound)


@contextmanager
def sharing_decompositions() -> Iterator[None]:
    """Inside this block a rule runs once for all operators with one outline, and the others get copies."""
    token = _shared.set((Outlines(), {}))
    try:
        yield
    finally:
        _shared.reset(token)


def decompose_alike(fn: Callable[..., Any], bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    """`decompose_with` for a rule that goes by nothing but its arguments."""
    if (shared := _shared.get(None)) is None:
        return decompose_with(fn, bound)
    outlines, made = shared
    outline = outlines.of(bound)
    if (key := (fn, outline.number)) not in made:
        made[key] = outline, decompose_with(fn, bound)
        return made[key][1]
    earlier, parts = made[key]
    return tuple(map(earlier.copier_to(outline).line, parts))


def _attempt(spell: Callable[[], tuple[BoundSymbol, ...]], bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    numbers = numbers_in((bound.args, bound.kwargs, bound.output))
    try:
        with assuming_for(bound), numbers[0].solver.without_branching_on_data() if numbers else nullcontext():
            return spell()
    except (NoDecomposition, Undecided):
        return ()


def _apply_rule(fn: Callable[..., Any], bound: BoundSymbol) -> tuple[BoundSymbol, ...]:
    require(not bound.effects & ~Effect.RAISES)
    tensors = leaves((bound.args, bound.kwargs, bound.output), TensorProxy)
    require(
        all(t.device == tensors[0].device and not t.dtype.is_complex and not t.layout.neg for t in tensors)
    )
    outputs = leaves(bound.output)
    first = next(output for output in outputs if output is not None)
    require(not is_zero(first.numel()))
    if isinstance(bound.sym.fn, OpOverload):
        require(are_in_range(bound.sym.fn, bound.args, bound.kwargs, first.dtype))
    args, kwargs = map_leaves(
        Value, map_leaves(simplified, (bound.args, bound.kwargs), Symbolic), TensorProxy
    )
    substitution = Substitution()
    with prims.collect() as parts:
        values = leaves(fn(first.layout.evaluated(), *args, **kwargs))
        taken = set(bound.operands)
        for value, output in zip(values, outputs, strict=True):
            if output in bound.results:
                made = _conform(value, output, {t.storage for t in leaves(list(taken), TensorProxy)}, parts)
                substitution.replace(made, output)
                taken.add(made)
    live = live_bound_symbols([substitution.apply(part) for part in parts], bound.results)
    return tuple(part.replace(location=bound.location) for part in live)


def _conform(
    value: Value | None, output: TensorProxy, taken: set[Any], parts: list[BoundSymbol]
) -> TensorProxy:
    """A fresh tensor with the output's layout that holds the value."""
    require(output.layout.is_dense and output.layout.offset == 0)
    if value is None or is_zero(output.numel()):
        value = apply(prims.full, output.shape, 0, output.dtype, output.device)
    value = value.to(output.dtype)
    if surely(value.proxy.numel(), "==", output.numel()) and not are_same(value.shape, output.shape):
        value = value.reshape(output.shape)
    is_view = any(part.output is value.proxy and part.is_view for part in parts)
    if is_view or value.proxy.storage in taken or not value.proxy.layout.is_same(output.layout):
        value = apply(prims.copy, value, output.shape, output.strides)
    return value.proxy
