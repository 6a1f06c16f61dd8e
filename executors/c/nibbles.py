"""Find weights that are a function of four bits, and of numbers that all lanes of a vector share.

Such a function has 16 values, which fill one wide vector. So it is computed once for the 16 codes, and each
lane looks its own up with one instruction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sferic.executors.kernels.form import Expr, reachable
from sferic.executors.kernels.index import Var

# The operations on a byte whose result depends on one half of it, and whether that is the high one.
_TAKING_HALF = {("bitwise_and", 15): False, ("shift_left", 4): False, ("shift_right", 4): True}


class Nibble(NamedTuple):
    byte: Expr  # a load
    is_high: bool


def nibble_taken_by(expr: Expr) -> Nibble | None:
    if len(expr.args) != 2 or expr.dtype not in (torch.int8, torch.uint8):
        return None
    byte, operand = expr.args
    if byte.op != "load" or operand.op != "const" or type(operand.detail) is not int:
        return None
    is_high = _TAKING_HALF.get((expr.op, operand.detail))
    return None if is_high is None else Nibble(byte, is_high)


def nibbles_behind(values: Sequence[Expr], fast: Var) -> list[Nibble] | None:
    """For each value, the only nibble through which it depends on `fast`. None unless all have one."""
    found: dict[Expr, set[Nibble | None]] = {}
    for expr in reachable(values, frozenset([fast])):
        if (nibble := nibble_taken_by(expr)) or expr.op == "load":
            found[expr] = {nibble}
        else:
            found[expr] = {source for arg in expr.args for source in found.get(arg, ())}
    nibbles = [nibble for value in values if len(found[value]) == 1 for nibble in found[value] if nibble]
    return nibbles if len(nibbles) == len(values) else None
