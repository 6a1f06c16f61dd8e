"""What the statements of a kernel cost.

The unit is one element's share of the cheapest vector operation on floats, which takes a core about 0.03 ns.
The figures count instructions, and serve only to tell a good plan from one that is several times worse.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from sferic.executors.kernels.form import Expr

_OPERATIONS = {
    **{"const": 0, "after": 0, "checked": 3, "div": 6, "sqrt": 8, "quotient": 12},
    **{"exp": 14, "exp2": 14, "expm1": 22, "log": 24, "log2": 24, "log10": 28, "log1p": 36},
    **{"tanh": 26, "erf": 26, "sin": 48, "cos": 48, "fmod": 48, "atan2": 60, "pow": 100},
}
_ROUNDINGS = {torch.bfloat16: 4, torch.float16: 8, torch.float8_e4m3fn: 10, torch.float8_e5m2: 10}


class Prices(NamedTuple):
    """What else a back end pays for. These suit a GPU, whose arithmetic is cheap beside its memory."""

    launch: int = 2**20
    byte: int = 32  # that one kernel writes and the next reads
    scalar: int = 1  # the factor on an operation that is not vectorized


def price(statement: Any) -> int:
    if not isinstance(statement, Expr):
        return 1
    operand = statement.args[-1].dtype if statement.args else statement.dtype
    if statement.op == "cast" and statement.dtype in _ROUNDINGS:
        return _ROUNDINGS[statement.dtype]
    if statement.op == "cast" and operand in _ROUNDINGS:  # which is held as a float already
        return 0
    return _OPERATIONS.get(statement.op, 1) * (2 if operand.itemsize == 8 else 1)


def total_price(statements: Iterable[Any]) -> int:
    return sum(map(price, statements))
