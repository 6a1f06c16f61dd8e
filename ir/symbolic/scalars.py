"""The range within which an operator takes a symbolic number as it is.

Beyond it, torch raises that the value cannot be converted, or wraps it, or treats it as unsigned. Only
torch's own kernel runs there, in a trace for numbers that it treats alike.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.sizes import (
    FLOAT_LIMITS,
    INT64_LIMITS,
    NO_LIMITS,
    Limits,
    Symbolic,
    current_value,
    fits,
    fixed,
    is_float,
)
from sferic.ir.tree import leaves

_DOUBLE_TYPES = ("float", "Optional[float]")
_NUMBER_TYPES = ("number", "Optional[number]", *_DOUBLE_TYPES)
_DISTANCES = ("shifts", "diagonal")  # integers that no tensor's size limits
_DISTANCE_LIMITS = (-(2**62), 2**62)


@functools.cache
def limits_of(dtype: torch.dtype) -> Limits:
    if dtype is torch.bool:
        return NO_LIMITS
    info = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(dtype)
    return info.min, info.max


def _fits_or_is_fixed(number: Any, limits: Limits) -> bool:
    if not (answer := fits(number, limits)):
        fixed(number)
    return answer


def _is_plain_operand(number: Any) -> bool:
    """It becomes a tensor, whose conversion nothing checks. One more trace serves all unsigned integers."""
    if is_float(number) or fits(number, INT64_LIMITS):
        return True
    _fits_or_is_fixed(number, limits_of(torch.uint64))
    return False


def _is_in_range(number: Any, parameter: torch.Argument, dtype: torch.dtype) -> bool:
    if parameter.name in _DISTANCES:
        return _fits_or_is_fixed(number, _DISTANCE_LIMITS)
    if parameter.name == "other" or str(parameter.type) == "Tensor":
        return _is_plain_operand(number)
    if str(parameter.type) not in _NUMBER_TYPES:
        return True
    is_plain = _is_plain_operand(number)
    lower, upper = limits_of(dtype)
    if type(number) is not Symbolic or (number.is_float and upper >= FLOAT_LIMITS[1]):
        return is_plain
    return _fits_or_is_fixed(number, (-upper if number.is_float else lower, upper)) and is_plain


def are_in_range(op: OpOverload, args: Any, kwargs: Any, dtype: torch.dtype) -> bool:
    """`dtype` is that of the result. The answer for each number becomes a guard."""
    parameters = torch_private.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    answers = [
        _is_in_range(number, parameter, dtype)
        for parameter in parameters
        for number in leaves(given.get(parameter.name), (int, Symbolic))
    ]
    return all(answers)


def with_plain_doubles(op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For finding layouts. Those depend on no double that `ir/recording/doubles.py` keeps symbolic."""
    if not any(type(value) is Symbolic and value.is_float for value in (*args, *kwargs.values())):
        return args, kwargs
    parameters = torch_private.schema(op).arguments
    doubles = {parameter.name for parameter in parameters if str(parameter.type) in _DOUBLE_TYPES}
    return (
        tuple(current_value(value) if p.name in doubles else value for p, value in zip(parameters, args)),
        {name: current_value(value) if name in doubles else value for name, value in kwargs.items()},
    )
