"""Work out, element by element, what lines compute that look like a product, a softmax and a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.kernels.attention_problem import LEADS, PRODUCT, SAFE_SOFTMAX, Matrices, Problem, Score
from sferic.executors.kernels.elements import (
    Cut,
    Dataflow,
    Elements,
    Index,
    TooLarge,
    address,
    fresh_index,
    variables_of,
)
from sferic.executors.kernels.form import Expr, reachable
from sferic.executors.kernels.index import Affine, Split, Var
from sferic.executors.toolkit import prims_of
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import Size, are_same, is_one, is_static, is_zero, simplified, surely


class Landmarks(NamedTuple):
    """The three operators that are not pointwise."""

    scoring: BoundSymbol
    softmax: BoundSymbol
    mixing: BoundSymbol


class Reading(NamedTuple):
    problem: Problem
    checks_all_indices: bool  # of the lookups among the lines


class _Mismatch(Exception):
    """The lines are not attention, or not of a kind that the template takes."""


def _expect(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def read_attention(lines: Sequence[BoundSymbol], marks: Landmarks, out: TensorProxy) -> Reading | None:
    """`out` is the memory of the second product, in any shape."""
    parts = [prim for line in lines for op in line.operators() if op not in marks for prim in prims_of(op)]
    try:
        return _Reader(Dataflow(parts), marks).read(out)
    except (_Mismatch, Cut, Split, TooLarge):
        return None


class _Element(NamedTuple):
    """One score, and the loads of the elements that go with it."""

    score: Expr
    query: Expr
    key: Expr
    value: Expr
    out: Affine


class _Reader(Elements):
    def __init__(self, dataflow: Dataflow, marks: Landmarks) -> None:
        super().__init__(dataflow, ())
        self._marks = marks
        self._matrix = self._query = self._key = Affine()  # of the element that is being read

    def read(self, out: TensorProxy) -> Reading:
        scoring, softmax, mixing = self._marks
        query, (weights, value), scores = scoring.args[-2], mixing.args, softmax.output
        _expect(scores.ndim >= 2 and softmax.args[1] in (-1, scores.ndim - 1))
        _expect(scores.dtype in (value.dtype, torch.float32))
        _expect(softmax.args[0].dtype.itemsize <= scores.dtype.itemsize)
        for tensor in (scoring.output, weights):
            _expect(are_same(tensor.shape[-2:], scores.shape[-2:]))
            _expect(surely(math.prod(tensor.shape[:-2]), "==", math.prod(scores.shape[:-2])))
        sizes = (scores.shape[-2], scores.shape[-1], query.shape[-1], value.shape[-1])
        (index, element), *others = self.cover(fresh_index([*scores.shape[:-2], *sizes]), self._element)
        leads = variables_of(index[:-4])
        _expect(not others and len(leads) <= LEADS)
        row, column, term, value_term = map(_as_variable, index[-4:])

        def matrices(tensor: TensorProxy, position: Any, across: Var, along: Var) -> Matrices:
            lead = [0] * (LEADS - len(leads)) + [*map(position.stride, leads)]
            return Matrices(tensor, position.offset, lead, position.stride(across), position.stride(along))

        problem = Problem(
            [1] * (LEADS - len(leads)) + [var.extent for var in leads],
            *sizes,
            query=matrices(element.query.detail, element.query.index, row, term),
            key=matrices(element.key.detail, element.key.index, column, term),
            value=matrices(element.value.detail, element.value.index, column, value_term),
            out=matrices(out, element.out, row, value_term),
            is_safe=softmax.sym.fn is SAFE_SOFTMAX,
            score=Score(element.score, leads, row, column),
        )
        return Reading(problem, self.checks_all_indices(reachable([element.score])))

    def _element(self, index: Index) -> _Element:
        scoring, softmax, mixing = self._marks
        *lead, self._query, self._key, term, value_term = index
        shape = softmax.output.shape[:-2]
        self._matrix = Affine.combine((i, math.prod(shape[dim + 1 :])) for dim, i in enumerate(lead))
        self.visits.clear()  # an attempt that was split has left elements behind that need checking again
        weight = self.at(mixing.args[0], self._in(mixing.args[0], self._query, self._key))
        while weight.op == "cast" and weight.dtype in (mixing.output.dtype, torch.float32):
            weight = weight.args[0]
        _expect(_is_load_of(weight, softmax.output, index[:-2]))
        score = self.at(softmax.args[0], index[:-2])
        _expect(all(e.detail is not softmax.output for e in reachable([score])))
        query, key, value = (
            _before_widening(self.at(tensor, self._in(tensor, *own)))
            for tensor, own in (
                (scoring.args[-2], (self._query, term)),
                (scoring.args[-1], (term, self._key)),
                (mixing.args[1], (self._key, value_term)),
            )
        )
        made_here = (softmax.output, scoring.output)
        for load in (query, key, value):
            _expect(load.op == "load" and load.detail not in made_here and not load.inputs)
            _expect(load.dtype is mixing.output.dtype)
        out = address(mixing.output, self._in(mixing.output, self._query, value_term))
        return _Element(score, query, key, value, out)

    def _in(self, matrices: TensorProxy, row: Affine, column: Affine) -> Index:
        return (self._matrix, row, column)[-matrices.ndim :]

    def at(self, tensor: TensorProxy, index: Index) -> Expr:
        """A score may use the product of its own query and key, and no other."""
        expr, scoring = super().at(tensor, index), self._marks.scoring
        if expr.op != "load" or expr.detail is not scoring.output:
            return expr
        own = self._in(scoring.output, self._query, self._key)
        _expect(_is_load_of(expr, scoring.output, own))
        product = self.exprs.make(PRODUCT, torch.float32, index=expr.index)
        product = self._times(product, scoring.kwargs.get("alpha", 1))
        if len(scoring.args) == 3 and (beta := scoring.kwargs.get("beta", 1)) != 0:
            bias = self._as(torch.float32, self._broadcast(scoring.args[0], own))
            product = self.exprs.make("add", torch.float32, product, self._times(bias, beta))
        return self._as(expr.dtype, product)

    def _times(self, x: Expr, factor: Size) -> Expr:
        if is_static(factor) and factor == 1:
            return x
        return self.exprs.make(
            "mul", x.dtype, x, self.exprs.make("const", x.dtype, detail=simplified(factor))
        )

    def _as(self, dtype: torch.dtype, x: Expr) -> Expr:
        return x if x.dtype is dtype else self.exprs.make("cast", dtype, x)


def _before_widening(x: Expr) -> Expr:
    """The template sums in float32 anyway."""
    return x.args[0] if x.op == "cast" and x.dtype is torch.float32 else x


def _is_load_of(expr: Expr, tensor: TensorProxy, index: Index) -> bool:
    if expr.op != "load" or expr.detail is not tensor or expr.index is None:
        return False
    difference = Affine.combine([(expr.index, 1), (address(tensor, index), -1)])
    return not difference.terms and is_zero(difference.offset)


def _as_variable(position: Affine) -> Var:
    """A dimension of length one has none, so any will do."""
    _expect(
        len(position.terms) <= 1 and is_zero(position.offset) and all(is_one(s) for _, s in position.terms)
    )
    return (*variables_of((position,)), Var(1))[0]
