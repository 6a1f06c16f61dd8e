"""torch.cond, while_loop, scan and map: one line with nested traces, or else Python's `if` and `while`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from sferic.interpreter.lookasides.table import DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.suspension import passes_result_on
from sferic.ir.autograd.control_flow import Nesting
from sferic.ir.errors import Abort, UntraceableBackward
from sferic.ir.private import functorch_private, higher_order_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.runtime import control_flow
from sferic.tracing.lookasides.pytorch import higher_order
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_PUBLIC = {torch.cond: higher_order.cond, torch.while_loop: higher_order.while_loop}
_NESTED: dict[Any, Callable[..., Any]] = {
    control_flow.cond: Nesting.cond,
    control_flow.while_loop: Nesting.while_loop,
    control_flow.scan: Nesting.scan,
}


@lookaside(*_PUBLIC, with_original=True)
@passes_result_on
def _function(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.outside(_PUBLIC[fn]), args, kwargs)


@lookaside(of_class=higher_order_private.Operator, when=lambda op: op.name() in higher_order.OPERATORS)
@passes_result_on
def _operator(op: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.outside(higher_order.OPERATORS[op.name()]), args, kwargs)


@lookaside(higher_order_private.run_under_dynamo)
@passes_result_on
def _without_dynamo(m: Tracer, fn: Any, *args: Any) -> Any:
    return m.call(fn, args, {})


@lookaside(*_NESTED, with_original=True)
def _nest(fn: Any, m: Tracer, *args: Any) -> Any:
    """A body that fails may have changed anything, so tracing starts again, and then declines here."""
    if m.recorder.functorch.sees(()):
        is_mixed = fn is control_flow.cond and functorch_private.has_batch(args[0])
        return m.call(m.outside(higher_order.where), args, {}) if is_mixed else DECLINED
    place = m.location()
    key: Any = fn, place and (place.filename, place.line)
    if not m.nests_traces or key in m.opaque_backwards:
        return DECLINED

    def give_up() -> NoReturn:
        raise UntraceableBackward(key)

    m.ambient.tracker(SecondRuns).risked_by(key)
    effects = m.side_effect_count()
    try:
        results = _NESTED[fn](Nesting(m.recorder, give_up), *(_for_recorder(m, arg) for arg in args))
    except Abort as abort:
        is_retry = isinstance(abort, UntraceableBackward) and abort.function not in m.opaque_backwards
        if is_retry or isinstance(abort, NeedsConcrete) or abort.reason is Reason.CONTROL_FLOW:
            raise
        give_up()
    except Exception:  # if it is the program's own error, it comes again
        give_up()
    if m.side_effect_count() != effects:
        raise Abort(Reason.CONTROL_FLOW, "changes a Python object")
    return tuple(results)


def _for_recorder(m: Tracer, arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg
    return m.invoke(list, arg) if isinstance(arg, (tuple, list)) else functools.partial(m.invoke, arg)
