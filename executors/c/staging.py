"""Choose the loads and stores of a loop over lanes that go through a buffer, in a loop of their own.

Compilers do not find the processor's conversions of float16, and one access with gaps can keep them from
vectorizing all the arithmetic around it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.c.expressions import TYPES
from sferic.executors.kernels.costs import total_price
from sferic.executors.kernels.form import Expr, Store, reachable
from sferic.executors.kernels.index import Var
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import is_one, is_zero

_LEAST_ARITHMETIC = 12  # for each access with gaps


class Buffer(NamedTuple):
    """It holds what memory does, or else the `floats` of a run of float16."""

    name: str
    kind: str
    floats: Expr | None

    @staticmethod
    def of(access: Expr | Store, name: str, body: Sequence[Any], var: Var) -> Buffer:
        if not _is_converted(access, body, var):
            return Buffer(name, TYPES[tensor_of(access).dtype][1], None)
        if isinstance(access, Expr):
            return Buffer(name, "float", access)
        is_cast = access.value.op == "cast" and access.value in body  # which the conversion does anyway
        return Buffer(name, "float", access.value.args[0] if is_cast else access.value)


def tensor_of(access: Expr | Store) -> TensorProxy:
    return access.tensor if isinstance(access, Store) else access.detail


def accesses(body: Sequence[Any]) -> list[Any]:
    return [s for s in body if isinstance(s, Store) or s.op == "load"]


def has_gaps(access: Any, var: Var) -> bool:
    is_lookup = any(atom is not var and var in atom.free for atom, _ in access.index.terms)
    return is_lookup or not (is_zero(stride := access.index.stride(var)) or is_one(abs(stride)))


def staged(body: Sequence[Any], var: Var) -> list[Any]:
    if not any(map(_is_float16, accesses(body))) and total_price(body) < 2 * _LEAST_ARITHMETIC:
        return []
    gapped = [access for access in accesses(body) if has_gaps(access, var) and _can_move(access, body, var)]
    steps = {step for access in gapped for step in locating(access, body)}
    is_heavy = total_price(s for s in body if s not in steps) >= _LEAST_ARITHMETIC * (1 + len(gapped))
    return [a for a in accesses(body) if _is_converted(a, body, var) or (is_heavy and a in gapped)]


def locating(access: Any, body: Sequence[Any]) -> list[Expr]:
    """The statements that find the place of a lookup."""
    return [expr for expr in _behind(access) if expr in body]


def _behind(access: Any) -> list[Expr]:
    return reachable(atom for atom, _ in access.index.terms if isinstance(atom, Expr))


def _can_move(access: Any, body: Sequence[Any], var: Var) -> bool:
    if isinstance(access, Store):
        return access.index.is_plain and not access.accumulates
    return all(expr in body and expr.op != "scan" for expr in _behind(access) if var in expr.free)


def _is_float16(access: Any) -> bool:
    return tensor_of(access).dtype is torch.float16


def _is_converted(access: Any, body: Sequence[Any], var: Var) -> bool:
    """Whether it is a run of float16. One that is only moved needs no conversion to be stored."""
    is_moved = isinstance(access, Store) and access.value.op == "load" and access.value in body
    is_run = _is_float16(access) and is_one(access.index.stride(var)) and not has_gaps(access, var)
    return is_run and not is_moved and _can_move(access, body, var) and not locating(access, body)
