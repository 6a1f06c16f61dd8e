"""Names under which torch may do the same thing. They only suggest a match: `sameness.py` decides."""

from __future__ import annotations

import functools

_ROWS = [
    "add radd",
    "sub rsub subtract",
    "mul rmul multiply",
    "div rdiv truediv rtruediv divide true_divide",
    "floor_divide floordiv rfloordiv",
    "remainder mod rmod",
    "pow rpow square",
    "matmul rmatmul mm bmm mv dot",
    "neg negative",
    "abs absolute",
    "bitwise_and and rand",
    "bitwise_or or ror",
    "bitwise_xor xor rxor",
    "bitwise_not invert",
    "ne not_equal",
    "lt less",
    "le less_equal",
    "gt greater",
    "ge greater_equal",
    "sigmoid expit",
    "clamp clip",
    "cat concat concatenate",
    "transpose t T mT swapaxes swapdims",
    "reshape view flatten",
    "to to_copy type type_as float double half bfloat16 int long bool",
]
_FAMILIES = {name: row.split()[0] for row in _ROWS for name in row.split()}

# Python hands `2 - x` to the tensor, so a trace has the operands the other way round.
EITHER_ORDER = {"add", "sub", "mul", "div", "floor_divide", "remainder", "pow"}

# These leave no line if they give their operand back, or only pick one of an operation's results.
MAY_LEAVE_NO_LINE = {"to", "contiguous", "reshape", "dropout", "getitem", "values", "indices"}


@functools.lru_cache(maxsize=4096)
def family(name: str) -> str:
    name = name.strip("_")
    return _FAMILIES.get(name, name)
