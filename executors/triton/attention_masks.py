"""Work out from attention's score which keys are hidden, so that whole blocks of them can be skipped."""

from __future__ import annotations

import functools
import math

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Score
from sferic.executors.kernels.form import Expr, Exprs, reachable
from sferic.ir.sizes import is_static

_HIDING = -1e4  # a constant this low is meant as a mask


class Masking:
    """`is_hidden` needs no product. If `may_hide_more`, the scores are worth a test of their own."""

    def __init__(self, score: Score) -> None:
        self._key, self._make = score.key, Exprs().make
        self._hidden = functools.cache(self._when_hidden)
        exprs = reachable([score.value])
        self._with_product: set[Expr] = set()
        for expr in exprs:
            if expr.op == PRODUCT or not self._with_product.isdisjoint(expr.inputs):
                self._with_product.add(expr)
        self.without_product = [expr for expr in exprs if expr not in self._with_product]
        # A bad index is an error in a hidden block too.
        self.checks = [expr for expr in exprs if expr.op == "checked"]
        self.is_hidden = self._hidden(score.value) if self._with_product.isdisjoint(self.checks) else None
        self.may_hide_more = any(
            (self._is_given(expr) or _is_at_most(expr, _HIDING))
            and (self.is_hidden is None or not _is_at_most(expr, -math.inf))
            for expr in exprs
        )

    def _is_given(self, expr: Expr) -> bool:
        """Whether it may be an additive mask in memory."""
        return expr.op == "load" and expr.dtype.is_floating_point and self._key in expr.free

    def _when_hidden(self, expr: Expr) -> Expr | None:
        """A condition under which it is minus infinity, for any finite product. None stands for never."""
        if not expr.dtype.is_floating_point:
            return None
        if expr not in self._with_product:
            if not any(self._is_given(part) or _is_at_most(part, -math.inf) for part in reachable([expr])):
                return None
            return self._make("eq", torch.bool, expr, self._make("const", expr.dtype, detail=-math.inf))
        if expr.op == "cast":
            return self._hidden(expr.args[0])
        if expr.op == "add":
            first, second = map(self._hidden, expr.args)
            return (
                self._make("bitwise_or", torch.bool, first, second) if first and second else first or second
            )
        if expr.op == "where" and expr.args[0] not in self._with_product:
            first, second = map(self._hidden, expr.args[1:])
            never = self._make("const", torch.bool, detail=False)
            if first or second:
                return self._make("where", torch.bool, expr.args[0], first or never, second or never)
        return None


def _is_at_most(expr: Expr, bound: float) -> bool:
    return expr.op == "const" and is_static(expr.detail) and expr.detail <= bound
