"""Take a trace away from torch's autograd, once its gradients are known to be unneeded or traced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from sferic.ir.control import CALL
from sferic.ir.passes.nesting import with_bodies
from sferic.ir.symbols import BoundSymbol, Level
from sferic.ir.trace import Trace


def untracked(
    bound_symbols: Iterable[BoundSymbol], keeps_autocast: Callable[[BoundSymbol], bool] = lambda call: True
) -> list[BoundSymbol]:
    """Unless it `keeps_autocast`, a call under autocast gives way to its casts and operators.

    That keeps casts that know no gradient out of autocast's cache, where eager code would find them.
    """
    result = []
    for bound in map(_with_untracked_bodies, bound_symbols):
        if bound.mode is None or not (bound.mode.grad or bound.differentiable or bound.mode.autocast):
            result.append(bound.replace(differentiable=False) if bound.differentiable else bound)
            continue
        is_call = bound.sym.level is Level.CALL and bool(bound.subsymbols)
        parts = untracked(bound.subsymbols, keeps_autocast) if is_call else bound.subsymbols
        if is_call and (
            (bound.mode.autocast and not keeps_autocast(bound)) or bound.kwargs.get("requires_grad")
        ):
            result += parts
        else:
            mode = bound.mode._replace(grad=False)
            result.append(bound.replace(mode=mode, differentiable=False, subsymbols=tuple(parts)))
    return result


def _with_untracked_bodies(bound: BoundSymbol) -> BoundSymbol:
    def untrack(body: Trace) -> Trace:
        lines = untracked(body.bound_symbols, lambda call: False)
        return dataclasses.replace(
            body, bound_symbols=lines, mode=body.mode and body.mode._replace(grad=False)
        )

    return bound if bound.sym.fn is CALL.fn else with_bodies(bound, untrack)
