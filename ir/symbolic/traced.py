"""The ints and floats that a traced program holds in place of Symbolic ones.

Torch takes them for its own SymInt and SymFloat. To Python they are as close to a plain number as an object
can be: whatever cannot stay symbolic, such as a hash or a string, restricts the trace to the present value.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from sferic.ir import sizes
from sferic.ir.sizes import COMPARISONS, Symbolic
from sferic.ir.symbolic import nodes
from sferic.ir.symbolic.nodes import Node

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
}


def is_traced(value: Any) -> bool:
    return type(value) in _CLASSES and type(value.node) is Node


def traced(number: Any) -> Any:
    """What the program holds for any number, Symbolic or torch's."""
    number = sizes.simplified(nodes.from_torch(number))
    if type(number) is not Symbolic:
        return number
    return (TracedFloat if number.is_float else TracedInt)(Node(number))


def concrete(value: Any) -> Any:
    return sizes.fixed(value.node.content) if is_traced(value) else value


def _binary(name: str, symbol: str, is_reflected: bool = False) -> Any:
    def method(self: Any, other: Any, *modulus: Any) -> Any:
        is_foreign_number = isinstance(other, (int, float, complex)) or type(other).__module__ == "numpy"
        is_plain = (type(other) in (int, float, bool) or is_traced(other)) and not modulus
        if not is_plain and not is_foreign_number and not modulus:
            return NotImplemented
        operands = [(nodes.from_torch if is_plain else concrete)(x) for x in (self, other)]
        left, right = operands[::-1] if is_reflected else operands
        if Symbolic not in (type(left), type(right)):
            return (
                pow(left, right, *map(concrete, modulus)) if modulus else getattr(operator, name)(left, right)
            )
        solver = sizes.solver_of(left, right)
        if symbol in COMPARISONS:
            return solver.decide(symbol, left, right)
        return traced(sizes.abbreviated(solver.calculate(symbol, left, right)))

    return method


def _unary(operation: Any) -> Any:
    return lambda self: traced(sizes.abbreviated(operation(nodes.from_torch(self))))


def _of_value(function: Any) -> Any:
    return lambda self, *args: function(concrete(self), *args)


def _round(self: Any, digits: Any = None) -> Any:
    if digits is None:
        return traced(nodes.rounding(round, "round")(nodes.from_torch(self)))
    return traced(nodes.call(round, "round", nodes.from_torch(self), nodes.from_torch(digits)))


_METHODS: dict[str, Any] = {
    **{f"__{name}__": _binary(f"__{name}__", symbol) for name, symbol in _OPERATORS.items()},
    **{f"__r{name}__": _binary(f"__{name}__", symbol, True) for name, symbol in _OPERATORS.items()},
    **{f"__{fn.__name__}__": _binary(fn.__name__, symbol) for symbol, fn in COMPARISONS.items()},
    **{f"__{fn.__name__}__": _of_value(fn) for fn in (hash, repr, str, format, int, float, complex)},
    **{f"__{fn.__name__}__": _unary(fn) for fn in (operator.neg, abs, bool)},
    **{
        f"__{fn.__name__}__": _unary(nodes.rounding(fn, f"math.{fn.__name__}"))
        for fn in (math.floor, math.ceil, math.trunc)
    },
    "__pos__": lambda self: self,
    "__round__": _round,
    "__divmod__": lambda self, other: (self // other, self % other),
    "__rdivmod__": lambda self, other: (other // self, other % self),
    "__array_ufunc__": None,  # NumPy's operators then leave the work to the reflected methods
}

TracedInt = type("TracedInt", (torch.SymInt,), _METHODS | {"__invert__": lambda self: -self - 1})
TracedFloat = type("TracedFloat", (torch.SymFloat,), dict(_METHODS))
_CLASSES = {TracedInt, TracedFloat, torch.SymInt, torch.SymFloat}
