"""NumPy's random generators.

A Python number is drawn by the prologue, like one of `random`'s. An array is drawn by a line of the trace,
which the program may turn into a tensor. NumPy's work on such an array depends on its values. So a
self-contained function that draws one, as those that make masks do, becomes that line as a whole.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy
import torch

from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort, DeferredError
from sferic.ir.mode import current_autocast
from sferic.ir.proxies import Proxy
from sferic.ir.reasons import Reason
from sferic.ir.runtime.numpy_draws import Draw, NumpyGenerator, TensorWritten, draw_as_tensor, kind_of_draw
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import Effect, Symbol
from sferic.tracing import kinds, places
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred, examples, give_up, place
from sferic.tracing.lookasides.stdlib.generators import Streams
from sferic.tracing.lookasides.stdlib.numpy_arrays import Arrays
from sferic.tracing.lookasides.stdlib.self_contained import generators_of, is_numpy_generator
from sferic.tracing.snapshots import as_array, is_at_hand
from sferic.tracing.sources import Constant

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_KIND = Symbol("kind_of_draw", kind_of_draw)


class _Order(Tracker):
    """The prologue draws before any line does, so one trace cannot have both kinds in the program's order."""

    has_numbers = has_arrays = False


def _whole(code: types.CodeType) -> Hashable:
    return "one line", code


@lookaside(of_class=object, stage=BEFORE_C)
def _sample(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Cython's methods do not say which class they are from, so this goes by the first argument."""
    name = getattr(fn, "__name__", "")
    if not args or not is_numpy_generator(args[0]) or getattr(type(args[0]), name, DECLINED) is not fn:
        return DECLINED
    (generator, *rest), order = args, m.ambient.tracker(_Order)
    if m.provenance.find(generator) is None or name == "spawn" or name.startswith("_"):
        raise Abort(Reason.NUMPY_GENERATOR, name)
    is_plain = all(_is_plain(m, value) and not kinds.is_tensor(value) for value in (*rest, *kwargs.values()))
    example = fn(copy.deepcopy(generator), *examples(rest), **examples(kwargs)) if is_plain else None
    if type(example) in (int, float) and not order.has_arrays:
        order.has_numbers = True
        return m.ambient.tracker(Streams).draw(fn, *args, **kwargs)
    callers = (frame for frame in places.frames_from(m.frame) if not m.is_inspected(_whole(frame.code)))
    if whole := [_whole(frame.code) for frame in callers if generators_of(m, frame) is not None]:
        give_up(m, whole)
    if not kinds.is_array(example):
        raise Abort(Reason.NUMPY_GENERATOR, name) if name == "seed" else Abort(Reason.NUMPY_DRAW, name)
    return _as_line(m, types.MethodType(fn, generator), [generator], rest, kwargs)


@lookaside(of_class=types.FunctionType)
def _call_whole(fn: types.FunctionType, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Only for a function in which an earlier attempt has met such a draw."""
    if not m.fixed.keys or _whole(fn.__code__) not in m.fixed.keys or m.is_inspected(place(m)):
        return DECLINED
    frame = m.enter(fn)
    if (generators := generators_of(m, frame)) is None or not frame.bind_arguments(fn, args, kwargs):
        return DECLINED
    given = [*args, *kwargs.values(), *(m.read_field(fn, "__defaults__") or ())]
    generators += filter(is_numpy_generator, given)
    if m.read_field(fn, "__kwdefaults__") or not all(is_numpy_generator(v) or _is_plain(m, v) for v in given):
        return DECLINED
    # The guards accept another function with the same code, and this one may be changed.
    twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__)
    return _as_line(m, twin, generators, args, kwargs)


def _is_plain(m: Tracer, value: Any) -> bool:
    """Nothing can be stored in it."""
    if type(value) in (tuple, torch.Size):
        return all(_is_plain(m, item) for item in value)
    if kinds.is_tensor(value):
        return is_at_hand(m, value) and not m.attribute(value, "requires_grad")
    return is_traced(value) or kinds.is_value(value) or kinds.is_numpy_scalar_class(value)


def _as_line(m: Tracer, fn: Any, generators: list[Any], args: Any, kwargs: Any) -> Deferred:
    recorder, order, name = m.recorder, m.ambient.tracker(_Order), fn.__name__
    can_record = m.has_own_python and recorder.has_values and not m.function_modes.stack
    # Eager draws other numbers when it computes a checkpoint again.
    is_in_order = not recorder.is_in_checkpoint and not order.has_numbers
    if m.is_inspected(key := place(m)) or not (can_record and is_in_order and _pin(m, generators)):
        raise Abort(Reason.NUMPY_DRAW, name)
    order.has_arrays = True
    args, kwargs = recorder.tensors.proxies((tuple(args), kwargs))
    drawn, states = Proxy("array"), [NumpyGenerator(generator) for generator in dict.fromkeys(generators)]
    line = Symbol(name, Draw(fn, current_autocast())).bind(states, *args, **kwargs)
    recorder.emit(line.replace(output=drawn, effects=Effect.RANDOM | Effect.OPAQUE))
    try:
        array = recorder.real_value(drawn)
    except DeferredError as error:
        if type(error.__cause__) is not TensorWritten:  # it is the program's own, maybe of an earlier line
            raise
        array = None
    if not kinds.is_array(array) or array.dtype.kind not in "biuf":
        give_up(m, [key])
    if recorder.guard_on(_KIND.bind(drawn, output=Proxy())) != kind_of_draw(array):
        raise Abort(Reason.NUMPY_DRAW, name)
    tensor = recorder.opaque_calls.record_conversion(draw_as_tensor, drawn, (args, kwargs))
    m.ambient.tracker(Arrays).drawn.append(tensor)
    return Deferred(m, key, numpy.zeros([1] * array.ndim, array.dtype), as_array, tensor)


def _pin(m: Tracer, generators: list[Any]) -> bool:
    """The trace holds them as constants, so one that is new in each call would cost a trace each time."""
    for generator in generators:
        outside = m.provenance.find(generator)
        if outside is None or m.has_changed((str(outside.source), "generator"), id(generator)):
            return False
        m.provenance.check("{} is {}", outside.source, Constant(generator, "generator"))
    return True
