"""What attention with a few queries takes over from earlier kernels: its queries, and a cache's new rows.

Each program computes its own queries. A new row of keys or values is computed and stored by the one program
that goes on to read that row, so no program depends on another.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sferic.executors.kernels.attention_problem import Matrices, Problem
from sferic.executors.kernels.elements import Cut, Dataflow, Elements, Index, TooLarge, variables_of
from sferic.executors.kernels.form import Expr, Store, reachable
from sferic.executors.kernels.index import Affine, Split, Var, iterations
from sferic.executors.kernels.stores import store_for, stored_value
from sferic.executors.toolkit import has_distinct_elements
from sferic.executors.triton.attention_spread import Spread
from sferic.ir import BoundSymbol, TensorProxy, prims
from sferic.ir.layout import Layout
from sferic.ir.sizes import Size, are_same, exact_quotient, hint, is_one, is_static, is_zero, surely

_ROW = -2  # the dimension of a cache that counts its rows
_MOST_NEW_ROWS = 16
_LONGEST_STATISTIC = 256  # such as the norm of a head


class NewRows(NamedTuple):
    """A store to a piece of each new row. `key` is the row's number among the keys."""

    store: Store
    key: Affine
    rows: Var
    columns: tuple[Var, ...]


@dataclasses.dataclass(frozen=True)
class Holes:
    """`queries` has each piece of a query: where it lies, and its elements. With none, they are in memory."""

    problem: Problem
    queries: Sequence[tuple[Affine, Expr]] = ()
    writes: Sequence[Sequence[NewRows]] = ()

    @property
    def stores(self) -> list[Store]:
        return [piece.store for write in self.writes for piece in write]

    @property
    def exprs(self) -> list[Expr]:
        return reachable([*(value for _, value in self.queries), *(store.value for store in self.stores)])


class _Unfit(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise _Unfit


def fill_holes(problem: Problem, parts: Sequence[BoundSymbol], given: Collection[Any]) -> Holes | None:
    """`parts` are the prims to take over, and `given` the tensors that are in memory without them."""
    try:
        return _Filler(problem, parts).fill(given)
    except (_Unfit, Cut, Split, TooLarge):
        return None


class _Filler(Elements):
    can_scan = False

    def __init__(self, problem: Problem, parts: Sequence[BoundSymbol]) -> None:
        self._problem, self._spread = problem, Spread(problem)
        variables = (*self._spread.leads, *self._spread.rows)
        query, steps = problem.query, self._spread.steps(problem.query)
        shape = (*(var.extent for var in variables), problem.width)
        view = prims.view.bind(query.tensor, shape, (*map(steps.get, variables), query.column), query.offset)
        self._queries, self._row = view.output, tuple(map(Affine.of, variables))
        super().__init__(Dataflow([*parts, view]), ())

    def fill(self, given: Collection[Any]) -> Holes:
        problem, writes, sides = self._problem, [], {"key": self._problem.key, "value": self._problem.value}
        pieces = []
        if self.dataflow.base(self._queries) in self.dataflow.producer:
            term = Affine.of(Var(problem.width))
            pieces = self.cover((term,), lambda index: self.at(self._queries, (*self._row, *index)))
        for write in self.dataflow.writes:
            target = self.dataflow.writes[write].args[0]
            readers = [name for name in sides if self._may_overlap(name, target)]
            _expect(readers and all(self._layout(name).is_same(self._layout(readers[0])) for name in readers))
            writes.append(self._new_rows(write, readers[0]))
            base = self.dataflow.base(target)  # a launcher may copy an input, so one must serve for both
            for name in readers:
                sides[name] = sides[name]._replace(
                    tensor=base, offset=self._layout(name).offset - base.layout.offset
                )
        queries = [(term, value) for (term,), value in pieces]
        holes = Holes(dataclasses.replace(problem, key=sides["key"], value=sides["value"]), queries, writes)
        self._check(holes, given)
        return holes

    def _check(self, holes: Holes, given: Collection[Any]) -> None:
        problem, exprs = holes.problem, holes.exprs
        assert problem.score is not None
        loaded = [e.detail for e in (*exprs, *reachable([problem.score.value])) if e.op == "load"]
        loaded += [] if holes.queries else [problem.query.tensor]
        written = {store.tensor.storage for store in holes.stores}
        _expect(all(tensor in given for tensor in (*loaded, problem.key.tensor, problem.value.tensor)))
        _expect(not any(tensor.storage in written for tensor in loaded))
        _expect(not self.nested and self.checks_all_indices(exprs))
        across = {*self._spread.leads, *self._spread.rows, *(w[0].rows for w in holes.writes)}
        for statistic in (expr for expr in exprs if expr.op == "reduce"):
            length = iterations(statistic.detail[1])
            _expect(statistic.free <= across and is_static(length) and hint(length) <= _LONGEST_STATISTIC)
        _expect(all(hint(step) > 0 for term, _ in holes.queries for _, step in term.terms))

    def _layout(self, side: str) -> Layout:
        """Of the keys or the values: a dimension for each of a program's leads, the rows and the columns."""
        matrices: Matrices = getattr(self._problem, side)
        assert matrices.tensor is not None
        leads, whole = self._spread.leads, matrices.tensor.layout
        width = self._problem.width if side == "key" else self._problem.value_width
        return whole._replace(
            shape=(*(var.extent for var in leads), self._problem.keys, width),
            strides=(*map(self._spread.steps(matrices).__getitem__, leads), matrices.row, matrices.column),
            offset=whole.offset + matrices.offset,
        )

    def _may_overlap(self, side: str, target: TensorProxy) -> bool:
        if getattr(self._problem, side).tensor.storage is not target.storage:
            return False
        read, written = self._layout(side), target.layout
        _expect(read.dtype is written.dtype)
        return not any(
            surely(a.offset + a.span, "<=", b.offset) for a, b in ((read, written), (written, read))
        )

    def _new_rows(self, write: TensorProxy, side: str) -> list[NewRows]:
        part, read = self.dataflow.writes[write], self._layout(side)
        target, shape = part.args[0], stored_value(self.dataflow, write).shape
        is_scatter = part.sym.fn is prims.scatter
        _expect(not is_scatter or part.args[4] is None)
        roles = _roles(shape, target.strides, read, part.args[1] if is_scatter else None)
        along = roles.index(_ROW) if _ROW in roles else None
        rows = Var(1 if along is None else shape[along])
        _expect(is_static(rows.extent) and hint(rows.extent) <= _MOST_NEW_ROWS)
        first = _first_row(target.layout.offset, 1 if along is None else target.shape[along], read)

        def store_at(columns: Index) -> Store:
            index = (*map(Affine.of, (*self._spread.leads, rows)), *columns)
            own = tuple(Affine() if role is None else index[role] for role in roles)
            store = store_for(self, write, own)
            _expect(store.index.free.issuperset(variables_of(own)))
            return store

        return [
            NewRows(
                store,
                Affine.of(store.value.args[1] if is_scatter else rows).shifted(first),
                rows,
                variables_of(columns),
            )
            for columns, store in self.cover((Affine.of(Var(read.shape[-1])),), store_at)
        ]


def _roles(shape: Sequence[Size], strides: Sequence[Size], read: Layout, picked: int | None) -> list[Any]:
    """For each dimension of a write, the one of `read` that it runs along, counted from the end, or None."""
    free, roles = list(range(-len(read.shape), 0)), list[Any]()
    for dim, (size, stride) in enumerate(zip(shape, strides)):
        fitting = [
            role
            for role in free
            if are_same([stride], [read.strides[role]])
            and (
                picked in (None, dim)
                if role == _ROW
                else dim != picked and are_same([size], [read.shape[role]])
            )
        ]
        is_idle = is_one(size) and dim != picked
        _expect(is_idle or fitting)
        roles.append(None if is_idle else fitting[0])
        free = [role for role in free if role != roles[-1]]
    _expect(all(role == _ROW or is_one(read.shape[role]) for role in free))
    return roles


def _first_row(offset: Size, count: Size, read: Layout) -> Size:
    """The number of the first of `count` rows. None of them may lie in another row, or in another matrix."""
    (*leads, keys, width), step = read.shape, read.strides[_ROW]
    first = None if is_zero(step) else exact_quotient(offset - read.offset, step)
    if first is None or not surely(first, ">=", 0):
        raise _Unfit
    rows = keys if surely(first + count, "<=", keys) else first + count
    _expect(surely(keys, "<=", rows) and has_distinct_elements(read._replace(shape=(*leads, rows, width))))
    return first
