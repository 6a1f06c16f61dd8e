"""Give a value that the backward pass computes again the bits that it had in the forward pass.

The last bit shows wherever a value is compared: the gradient of `amax` looks for the elements that equal the
maximum, and a router picks its experts again. But an executor may choose its code by an operator's
neighbours, which differ between the passes. So such an operator is claimed once, by itself, and both passes
run the result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from sferic.ir import prims
from sferic.ir.decompositions import decompose
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.symbols import RETURN, BoundSymbol, Effect, Level
from sferic.ir.trace import Trace

Test = Callable[[BoundSymbol], bool]

_STEPS = {
    prims.eq,
    prims.ne,
    prims.lt,
    prims.le,
    prims.floor,
    prims.ceil,
    prims.trunc,
    prims.round,
    prims.fmod,
}
_ACCUMULATING = {prims.sum, prims.prod, prims.product, prims.cumsum, prims.cumprod, prims.logcumsumexp}
# Among the operators that have no prims. Any other may compare.
_SMOOTH = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"}
# Torch's threads may add up their terms in any order.
_UNORDERED = {"index_add", "index_put", "index_reduce", "put", "scatter_add", "scatter_reduce"}


def _prims(op: BoundSymbol) -> Sequence[BoundSymbol]:
    return [op] if op.sym.level is Level.PRIM else decompose(op)


def _floats(proxies: Iterable[Proxy]) -> list[TensorProxy]:
    tensors = (p for p in proxies if isinstance(p, TensorProxy))
    return [t for t in tensors if t.dtype.is_floating_point or t.dtype.is_complex]


def jumps(op: BoundSymbol) -> bool:
    """Whether a change in the last bit of an operand may change a result by much more."""
    if op.is_view or op.sym.name in _SMOOTH or op.sym.name.startswith("_scaled_dot_product"):
        return False
    parts = [part for part in _prims(op) if _floats(part.operands)]
    return not parts or any(part.sym.fn in _STEPS or not _floats(part.results) for part in parts)


def matches_elements(op: BoundSymbol) -> bool:
    """Whether it looks for the elements of one tensor that equal those of another."""
    return any(
        part.sym.fn in (prims.eq, prims.ne) and len(_floats(part.operands)) == 2 for part in _prims(op)
    )


def depends_on_order(op: BoundSymbol) -> bool:
    """Whether there is more than one right way to round it. There may be, if it has no prims."""
    parts = _prims(op)
    return not parts or any(p.sym.fn in _ACCUMULATING and _floats(p.results) for p in parts)


def is_unordered(op: BoundSymbol) -> bool:
    return op.sym.name in _UNORDERED and bool(_floats(op.results))


def reaching(
    test: Test, values: Collection[Any], backwards: Sequence[Trace], tangents: Collection[Any]
) -> set[Any]:
    """Those of the values that lead to an operator that passes the test, other than through a gradient."""

    def storages(proxies: Iterable[Any]) -> set[Any]:
        return {p.storage for p in proxies if isinstance(p, TensorProxy)}

    body = [op for backward in backwards for op in backward.bound_symbols[:-1]]
    gradients, derived = storages(tangents), storages(values)
    for op in body:
        read, made = storages(op.operands), storages((*op.results, *op.writes))
        if read & gradients:
            gradients |= made
        elif read & derived:
            derived |= made
    found: set[Any] = set()
    for op in reversed(body):
        leads_on = found & storages((*op.results, *op.writes))
        if leads_on or (derived & storages(_floats(op.operands)) and test(op)):
            found |= derived & storages(op.operands)
    return {value for value in values if value.storage in found}


def with_same_bits(
    forward: Trace,
    backwards: Sequence[Trace],
    compared: Collection[Proxy],
    is_replaced: Test,
    is_context_free: Test,
    claim: Callable[[Trace], Trace],
) -> list[Trace]:
    """The forward trace and the backward ones, which then compute the `compared` values alike."""
    claimed: dict[Proxy, tuple[BoundSymbol, list[BoundSymbol]]] = {}

    def in_forward(bound: BoundSymbol) -> list[BoundSymbol]:
        is_compared = any(p in compared for op in bound.operators() for p in op.results)
        if not is_compared or bound.is_view or is_replaced(bound):
            return [bound]
        if bound.sym.level is Level.CALL:  # backward has its operators, so executors must be offered those
            return [line for part in bound.subsymbols for line in in_forward(part)] or [bound]
        if Effect.RANDOM in bound.effects or is_context_free(bound):
            return [bound]
        alone = Trace(
            "repeated",
            tuple(dict.fromkeys(bound.operands)),
            [bound, RETURN.bind(tuple(bound.results))],
            "One operator of both passes",
            forward.mode,
            forward.names,
        )
        lines = claim(alone).bound_symbols[:-1]
        claimed.update(dict.fromkeys(bound.results, (bound, lines)))
        return lines

    def in_backward(bound: BoundSymbol) -> list[BoundSymbol]:
        original, lines = next((claimed[p] for p in bound.results if p in claimed), (bound, [bound]))
        if original is bound or original.sym is not bound.sym:  # the latter unpacks a saved result
            return [bound]
        renaming = Substitution()  # of the results that are saved as well
        for old, new in zip(original.results, bound.results, strict=True):
            renaming.replace(old, new)
        return [*map(renaming.apply, lines)]

    origin = "Made by giving both passes the same code for the values that backward compares"
    passes = [(forward, in_forward), *((backward, in_backward) for backward in backwards)]
    return [
        trace.derive([line for bound in trace.bound_symbols for line in lines_for(bound)], origin)
        for trace, lines_for in passes
    ]
