"""Keep symbolic numbers symbolic through the functions of Python's that would read their values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import torch_private
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import FLOAT_LIMITS, Symbolic, fits, fixed, is_float
from sferic.ir.symbolic import nodes
from sferic.ir.symbolic.traced import concrete, is_traced, traced
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _in_math(name: str, is_defined: Callable[[Any], bool] = lambda x: True) -> Callable[..., Any]:
    """The guard on the domain stands for the error that eager raises outside it."""
    function = getattr(math, name)

    def symbolic(x: Any) -> Any:
        is_safe = (is_float(x) or fits(x, FLOAT_LIMITS)) and is_defined(x)
        return nodes.call(function, f"math.{name}", x) if is_safe else function(fixed(x))

    return symbolic


def _is_nan(x: Any) -> bool:
    return x != x


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    float: nodes.as_float,
    int: nodes.rounding(int, "int"),
    math.isnan: _is_nan,
    math.isfinite: nodes.is_finite,
    math.isinf: lambda x: not nodes.is_finite(x) and not _is_nan(x),
    math.sqrt: _in_math("sqrt", lambda x: x >= 0),
    math.exp: _in_math("exp", lambda x: x < 709),
    **{getattr(math, name): _in_math(name, lambda x: x > 0) for name in ("log", "log2", "log10")},
    **{getattr(math, name): _in_math(name, nodes.is_finite) for name in ("sin", "cos", "tan")},
    **{getattr(math, name): _in_math(name) for name in ("tanh", "atan", "erf", "fabs")},
}
_BY_ID = {id(function): symbolic for function, symbolic in _FUNCTIONS.items()}
# These take only real ints and floats, or would treat any other object as just that.
_WANT_REAL_NUMBERS = ("numpy", "_struct", "_json", "_decimal", "_datetime")


def call_native(m: Tracer, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Other functions get at a symbolic number through its special methods, which add the guards."""
    if (fn is int or fn is float) and len(args) == 1 and not kwargs and _is_readable(m, args[0]):
        args = (m.call_torch(torch.Tensor.item, args, {}),)
    if not m.recorder.numbers.keys:
        return m.natives.call(fn, args, kwargs)
    if len(args) == 1 and not kwargs and id(fn) in _BY_ID and is_traced(args[0]):
        return traced(_BY_ID[id(fn)](nodes.from_torch(args[0])))
    if fn is torch.Size.numel and len(args) == 1:
        return math.prod(args[0])
    given = [value for arg in args for value in (arg if type(arg) in (tuple, torch.Size) else [arg])]
    if getattr(fn, "__objclass__", None) in (int, float) and args and is_traced(args[0]):
        if hasattr(type(args[0]), fn.__name__) and fn.__name__.startswith("__"):
            return getattr(args[0], fn.__name__)(*args[1:], **kwargs)
        args = tuple(map(concrete, args))
    module = getattr(fn, "__module__", None) or type(fn).__module__
    if module.startswith(_WANT_REAL_NUMBERS) and any(map(is_traced, leaves((args, kwargs)))):
        args, kwargs = map_leaves(concrete, (args, kwargs))
    try:
        return m.natives.call(fn, args, kwargs)
    except TypeError:  # which the program must not catch, if a real number would have done
        numbers = (value.node.content for value in (*given, *kwargs.values()) if is_traced(value))
        m.recorder.numbers.blame([n for n in numbers if type(n) is Symbolic], "a function written in C")
        raise


def _is_readable(m: Tracer, value: Any) -> bool:
    if not kinds.is_tensor(value) or m.override(value, "__float__") or m.override(value, "__int__"):
        return False
    tensor = m.recorder.tensors.stand_in(value)
    with torch_private.no_torch_function():
        return type(tensor) is StandIn and m.recorder.numbers.can_read(tensor) and tensor.numel() == 1


@lookaside(len, arity=range(1, 2))
def _length(m: Tracer, value: Any) -> Any:
    is_plain_tensor = kinds.is_tensor(value) and m.lookup(m.type_of(value), "__len__") is torch.Tensor.__len__
    return (
        m.call_torch(torch.Tensor.__len__, (value,), {}) if is_plain_tensor else operations.length(m, value)
    )


@lookaside(*torch_private.CHECKS, with_original=True)
def _check(original: Any, m: Tracer, cond: Any, *args: Any, **kwargs: Any) -> None:
    """The comparison has just become a guard, and this makes it an assertion."""
    if cond is not True:
        m.call_function(original, (cond, *args), kwargs)
    elif m.recorder.numbers.keys:
        conditions = reversed(m.recorder.numbers.solver.conditions)
        for condition in itertools.takewhile(lambda c: c.location == m.location(), conditions):
            condition.is_assertion = True
