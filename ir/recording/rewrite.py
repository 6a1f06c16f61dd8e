"""For transforms: compute a bound symbol's results in another way, written as ordinary torch code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.aten.operators import function_name
from sferic.ir.errors import InvalidTraceError
from sferic.ir.mode import Mode
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.plain_numbers import plain
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.detached import call_on_proxies, detached_trace
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import Symbolic
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import BoundSymbol, Symbol, composite
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves, map_leaves


def rewrite(bound: BoundSymbol, fn: Callable[..., Any]) -> list[BoundSymbol]:
    """Bound symbols that make the results of `bound` as `fn(*bound.args, **bound.kwargs)` does.

    They can be claimed and fused like any others. The results keep their shapes, dtypes and strides.
    """
    if bound.mode is not None and bound.mode.autocast:
        # A function that makes its own casts gives the right dtypes only without autocast's.
        with contextlib.suppress(RuntimeError):
            return rewrite_in_its_mode(bound.replace(mode=bound.mode._replace(autocast=())), fn)
    return rewrite_in_its_mode(bound, fn)


def rewrite_in_its_mode(bound: BoundSymbol, fn: Callable[..., Any]) -> list[BoundSymbol]:
    """The autocast that `bound` runs under applies to `fn` as well."""
    outputs, operands = leaves(bound.output, TensorProxy), leaves(bound.operands, TensorProxy)
    if bound.writes or not outputs or any(o.storage is p.storage for o in outputs for p in operands):
        raise InvalidTraceError(f"`{bound}` cannot be rewritten, since it does not only make new tensors")

    def run(args: Any, kwargs: Any) -> list[torch.Tensor]:
        results = leaves(fn(*args, **kwargs), torch.Tensor)
        found = [result.sferic_proxy for result in results if isinstance(result, StandIn)]
        if [(p.shape, p.dtype) for p in found] != [(p.shape, p.dtype) for p in outputs]:
            raise InvalidTraceError(f"`{bound}` cannot be rewritten by a function that gives {found}")
        taken = {operand.storage for operand in operands}
        return [as_fresh(result, output, taken) for result, output in zip(results, outputs)]

    recorded = record_under(bound.mode, run, plain((bound.args, bound.kwargs)))
    if not set(recorded.args) <= set(bound.operands):
        raise InvalidTraceError(f"`{bound}` cannot be rewritten by a function that reads other tensors")
    substitution = Substitution()
    for result, output in zip(recorded.output, outputs):
        substitution.replace(result, output)
    lines = [_in_place_of(bound, substitution.apply(part)) for part in recorded.bound_symbols[:-1]]
    if not (bound.mode and bound.mode.grad) or all(line.mode is None or line.mode.grad for line in lines):
        return lines
    # Those may be the forward of a custom function, whose backward only `fn` itself leads to.
    symbol = Symbol(function_name(fn), fn, runs_users_code=True)
    place = {"mode": bound.mode, "location": bound.location, "differentiable": bound.differentiable}
    return [composite(symbol, bound.args, bound.kwargs, bound.output, lines, **place)]


def record_under(mode: Mode | None, fn: Callable[..., Any], args: Any) -> Trace:
    """What `fn(*args)` does on proxies, with the grad mode and the autocast of `mode`."""
    with (mode or Mode.current()._replace(autocast=())).entered(), detached_trace() as recorded:
        call_on_proxies(fn, map_leaves(to_torch, args, Symbolic))
    return recorded


def as_fresh(result: Any, output: TensorProxy, taken: set[Any]) -> Any:
    """The result, or a copy if it does not have the output's layout in memory of its own."""
    proxy = result.sferic_proxy
    if proxy.storage in taken or (proxy.layout, proxy.storage.nbytes) != (
        output.layout,
        output.storage.nbytes,
    ):
        result = result.new_empty_strided(*map_leaves(to_torch, (output.shape, output.strides))).copy_(result)
    taken.add(result.sferic_proxy.storage)
    return result


def _in_place_of(bound: BoundSymbol, part: BoundSymbol) -> BoundSymbol:
    for proxy in part.results:
        if proxy not in bound.results:
            proxy.name = ""  # the trace that takes it in has names of its own
    mode = bound.mode
    if mode is not None and part.mode is not None:  # `fn` may have switched these itself
        mode = mode._replace(grad=part.mode.grad, autocast=part.mode.autocast)
    parts = tuple(_in_place_of(bound, inner) for inner in part.subsymbols)
    return part.replace(
        location=bound.location, mode=mode, differentiable=bound.differentiable, subsymbols=parts
    )
