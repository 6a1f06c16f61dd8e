"""Keep symbolic numbers symbolic through the functions of Python's that would read their values."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, ONE, TWO
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.private import torch_private
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import FLOAT_LIMITS, Symbolic, current_value, extreme, fits, fixed, is_float
from sferic.ir.symbolic import nodes
from sferic.ir.symbolic.traced import TracedInt, concrete, is_traced, traced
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
# These take only real ints and floats, or would treat any other object as just that.
_WANT_REAL_NUMBERS = ("numpy", "_struct", "_json", "_decimal", "_datetime")
_HASHED, _MOST_KEYS = (dict, collections.Counter, set, frozenset), 32
_MOST_COMPARED = 64

# Functions without a row here get at a symbolic number through its special methods, which add the guards.


@lookaside(*_FUNCTIONS, stage=BEFORE_C, arity=ONE, with_original=True)
def _stay_symbolic(fn: Any, m: Tracer, value: Any) -> Any:
    return traced(_FUNCTIONS[fn](nodes.from_torch(value))) if is_traced(value) else DECLINED


@lookaside(min, max, arity=range(1, _MOST_COMPARED), with_original=True)
def _extreme(fn: Any, m: Tracer, *args: Any) -> Any:
    """A formula serves all outcomes. That takes numbers of one type, or the result's would vary."""
    is_sequence = len(args) == 1 and type(args[0]) in (tuple, list, torch.Size)
    items = args[0] if is_sequence and m.provenance.find(args[0]) is None else args
    if not 1 < len(items) < _MOST_COMPARED or not any(map(is_traced, items)):
        return DECLINED
    if {m.type_of(item) for item in items} not in ({int}, {float}):
        return DECLINED

    def pick(left: Any, right: Any) -> Any:
        return extreme(fn.__name__, left, right) if Symbolic in (type(left), type(right)) else fn(left, right)

    return traced(functools.reduce(pick, map(nodes.from_torch, items)))


@lookaside(*(cls.__contains__ for cls in (dict, set, frozenset)), stage=BEFORE_C, arity=TWO)
def _is_among(m: Tracer, container: Any, number: Any) -> Any:
    """Hashing would fix the number. One trace serves all that miss a few keys, such as milestones."""
    if type(number) is not TracedInt or type(container) not in _HASHED or len(container) > _MOST_KEYS:
        return DECLINED
    if not all(type(key) is int for key in container) or current_value(nodes.from_torch(number)) in container:
        return DECLINED
    return any(number == key for key in m.call(list, (container,), {}))


@lookaside(torch.Size.numel, stage=BEFORE_C, arity=ONE)
def _count_elements(m: Tracer, size: Any) -> Any:
    return math.prod(size) if m.recorder.numbers.keys else DECLINED


@lookaside(when=lambda fn: getattr(fn, "__objclass__", None) in (int, float), stage=BEFORE_C)
def _method_of_number(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not is_traced(args[0]):
        return DECLINED
    if hasattr(type(args[0]), fn.__name__) and fn.__name__.startswith("__"):
        return getattr(args[0], fn.__name__)(*args[1:], **kwargs)
    return m.call_native(fn, tuple(map(concrete, args)), kwargs)


def _wants_real_numbers(fn: Any) -> bool:
    module = str(getattr(fn, "__module__", None) or type(fn).__module__)
    return module.startswith(_WANT_REAL_NUMBERS) and not module.startswith("numpy.random")


@lookaside(when=_wants_real_numbers, stage=BEFORE_C)
def _with_real_numbers(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not m.recorder.numbers.keys or not any(map(is_traced, leaves((args, kwargs)))):
        return DECLINED
    return m.call_native(fn, *map_leaves(concrete, (args, kwargs)))


def blame_symbolic(m: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """C has refused these arguments. Tracing begins again without the symbolic numbers among them."""
    given = [value for arg in args for value in (arg if type(arg) in (tuple, torch.Size) else [arg])]
    numbers = (value.node.content for value in (*given, *kwargs.values()) if is_traced(value))
    if symbolic := [number for number in numbers if type(number) is Symbolic]:
        m.recorder.numbers.blame(symbolic, "a function written in C")


@lookaside(int, float, stage=BEFORE_C, arity=ONE, with_original=True)
def _read_tensor(fn: Any, m: Tracer, value: Any) -> Any:
    if not _is_readable(m, value):
        return DECLINED
    return m.call_native(fn, (m.call_torch(torch.Tensor.item, (value,), {}),), {})


def _is_readable(m: Tracer, value: Any) -> bool:
    if not kinds.is_tensor(value) or m.override(value, "__float__") or m.override(value, "__int__"):
        return False
    tensor = m.recorder.tensors.stand_in(value)
    with torch_private.no_torch_function():
        return type(tensor) is StandIn and m.recorder.numbers.can_read(tensor) and tensor.numel() == 1


@lookaside(len, arity=ONE)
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
