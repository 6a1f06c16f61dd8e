"""Arrange stores and the expressions behind them into nests of loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from sferic.executors.kernels.form import TRANSCENDENTAL, Epilogue, Expr, Exprs, Loop, Nest, Store, reachable
from sferic.executors.kernels.index import Affine, IndexAtom, Var, iterations
from sferic.ir.sizes import Shape, can_rely_on, hint, is_one, is_static, is_zero, surely

# The last variable of an elementwise nest becomes an inner loop, unless it is long enough to be shared out.
LONGEST_INNER_LOOP = 2**14
_MOST_KEPT_ROWS = 4  # of the longest that may be kept


@dataclasses.dataclass
class Piece:
    """Stores over one box of the iteration space. `outer` is None if nothing is reduced."""

    variables: tuple[Var, ...]
    outer: tuple[Var, ...] | None
    stores: list[Store]
    keeps_order: bool = False  # of the variables, which otherwise follow memory


class LoopBuilder:
    """`longest_kept_row` is the most iterations for which a loop may keep its values for a later one."""

    def __init__(self, longest_kept_row: int) -> None:
        self._longest_kept_row = longest_kept_row
        self._exprs = Exprs()
        self._variables: dict[tuple[str, Shape], tuple[Var, ...]] = {}

    def nests(self, pieces: Iterable[Piece]) -> list[Nest]:
        """Pieces over the same outer extents share a nest: the two halves of a row are written together."""
        merged: dict[tuple[Var, ...], list[Store]] = {}
        for piece in pieces:
            outer, stores = self._normalize(piece)
            merged.setdefault(outer, []).extend(stores)
        return [self._linearize(outer, stores) for outer, stores in merged.items()]

    def epilogue(self, roles: Sequence[Sequence[Var]], stores: list[Store]) -> Epilogue:
        """`roles` has the variables of the batch, the row and the column. They keep their order."""
        indices = _indices(stores)
        renaming: dict[IndexAtom, Affine] = {}
        batch, row, column = (
            self._rename(letter, _merged(role, indices), renaming) for letter, role in zip("gij", roles)
        )
        stores = self._renamed(stores, renaming, {})
        return Epilogue(batch, row, column, [*reachable(store.value for store in stores), *stores])

    # ----- Order and merge the variables, and give loops of the same extents the same ones

    def _normalize(self, piece: Piece) -> tuple[tuple[Var, ...], list[Store]]:
        exprs, indices = reachable(store.value for store in piece.stores), _indices(piece.stores)
        renaming: dict[IndexAtom, Affine] = {}
        if piece.outer is None:
            runs = _runs(piece.variables, indices)
            split = len(runs) - (len(runs) > 1 and hint(iterations(runs[-1])) <= LONGEST_INNER_LOOP)
            outer = self._rename("x", runs[:split], renaming)
            self._rename("r", runs[split:], renaming)
            renamed_loops = {}
        else:
            runs_of = _merged if piece.keeps_order else _runs
            outer = self._rename("x", runs_of(piece.outer, indices), renaming)
            stored_over = tuple(var for var in piece.variables if var not in piece.outer)
            loops = [stored_over, *(expr.detail[1] for expr in exprs if expr.op == "reduce")]
            renamed_loops = {loop: self._rename("r", runs_of(loop, indices), renaming) for loop in loops}
        return outer, self._renamed(piece.stores, renaming, renamed_loops)

    def _renamed(
        self,
        stores: list[Store],
        renaming: dict[IndexAtom, Affine],
        renamed_loops: dict[tuple[Var, ...], tuple[Var, ...]],
    ) -> list[Store]:
        new: dict[Expr, Expr] = {}
        for expr in reachable(store.value for store in stores):
            detail = (expr.detail[0], renamed_loops[expr.detail[1]]) if expr.op == "reduce" else expr.detail
            index = None if expr.index is None else expr.index.substitute(renaming)
            args = [new[arg] for arg in expr.args]
            new[expr] = self._exprs.make(
                expr.op, expr.dtype, *args, index=index, detail=detail, extent=expr.extent
            )
            new[expr].origin = expr.origin
            if expr.op == "checked":
                renaming[expr] = Affine.of(new[expr])
        return [
            dataclasses.replace(s, index=s.index.substitute(renaming), value=new[s.value]) for s in stores
        ]

    def _rename(
        self, letter: str, runs: list[list[Var]], renaming: dict[IndexAtom, Affine]
    ) -> tuple[Var, ...]:
        extents = tuple(map(iterations, runs))
        fresh = tuple(Var(extent, f"{letter}{position}") for position, extent in enumerate(extents))
        variables = self._variables.setdefault((letter, extents), fresh)
        for run, variable in zip(runs, variables):
            renaming.update(dict.fromkeys(run, Affine()))
            renaming[run[-1]] = Affine.of(variable)
        return variables

    # ----- Put each statement in a loop

    def _linearize(self, outer: tuple[Var, ...], stores: list[Store]) -> Nest:
        reductions = [expr for expr in reachable(store.value for store in stores) if expr.op == "reduce"]
        loops: dict[tuple[int, tuple[Var, ...]], Loop] = {}
        loop_stores: dict[Loop, list[Store]] = {}
        for reduction in reductions:
            variables = reduction.detail[1]
            loops.setdefault((reduction.depth, variables), Loop(variables)).reductions.append(reduction)
        outer_stores = []
        for store in stores:
            if inner := store.index.free - set(outer):
                variables = next(v for v in self._variables.values() if set(v) == inner)
                depths = [depth for depth, over in loops if over == variables and depth > store.value.depth]
                loop = loops.setdefault(
                    (min(depths, default=store.value.depth + 1), variables), Loop(variables)
                )
                loop_stores.setdefault(loop, []).append(store)
            else:
                outer_stores.append(store)

        nest = Nest(outer, [])
        placer = _Placer(nest, self._longest_kept_row)
        for _, loop in sorted(loops.items(), key=lambda item: item[0][0]):
            placer.add_loop(loop, loop_stores.get(loop, []))
        for store in outer_stores:
            placer.place(store.value, None)
        nest.body += outer_stores
        return nest


class _Placer:
    """Puts an expression before the loops if it depends on the outer variables alone, else in the loop."""

    def __init__(self, nest: Nest, longest_kept_row: int) -> None:
        self._nest, self._longest_kept_row = nest, longest_kept_row
        self._outer = frozenset(nest.outer)
        self._placed: dict[Expr, Loop | None] = {}

    def add_loop(self, loop: Loop, stores: list[Store]) -> None:
        for reduction in loop.reductions:
            self.place(reduction.args[0], loop)
        for store in stores:
            self.place(store.value, loop)
        loop.body += stores
        self._nest.body.append(loop)
        self._placed.update(dict.fromkeys(loop.reductions))

    def _has_room(self, loop: Loop) -> bool:
        """Kept rows must fit in a core's cache, or in a GPU's registers."""
        longest = self._longest_kept_row
        kept = sum(len(e.keeps) * (e.length if is_static(e.length) else longest) for e in self._nest.loops)
        return kept < _MOST_KEPT_ROWS * longest and can_rely_on(loop.length, "<=", longest)

    def place(self, expr: Expr, loop: Loop | None) -> None:
        if expr.free <= self._outer:
            loop = None
        if expr in self._placed:
            earlier = self._placed[expr]
            if earlier is None or loop is None or earlier is loop or expr in loop.reuses:
                return
            if expr in earlier.keeps or (_is_worth_keeping(expr, loop) and self._has_room(loop)):
                earlier.keeps += [] if expr in earlier.keeps else [expr]
                loop.reuses.append(expr)
                return
        for part in expr.inputs:
            self.place(part, loop)
        assert expr.free <= self._outer.union(loop.variables if loop else ()), "a variable is out of scope"
        (self._nest.body if loop is None else loop.body).append(expr)
        self._placed[expr] = loop


def without_reuse(loop: Loop) -> Loop:
    """The loop, computing for itself what it would have taken from an earlier one."""
    again = reachable(loop.reuses, within=frozenset(loop.variables))
    return Loop(loop.variables, list(dict.fromkeys([*again, *loop.body])), loop.reductions)


def _is_worth_keeping(expr: Expr, loop: Loop) -> bool:
    """Loading it again from the cache, and a cheap step or two, cost no more than a row buffer."""
    parts = reachable([expr], within=frozenset(loop.variables))
    loads = [part for part in parts if part.op == "load"]
    is_strided = any(
        load.index and not any(is_one(stride) for _, stride in load.index.terms) for load in loads
    )
    return is_strided or len(loads) > 1 or len(parts) > 3 or any(part.op in EXPENSIVE for part in parts)


EXPENSIVE = frozenset({*TRANSCENDENTAL, "pow", "atan2", "sqrt", "fmod", "scan"})


def _indices(stores: list[Store]) -> list[Affine]:
    exprs = reachable(store.value for store in stores)
    return [*(store.index for store in stores), *(e.index for e in exprs if e.index is not None)]


def _runs(variables: Sequence[Var], indices: Sequence[Affine]) -> list[list[Var]]:
    """The variables from the slowest in memory to the fastest, in runs that can be one loop."""
    if not variables:
        return []
    leading = max(
        indices, key=lambda index: sum(not is_zero(index.stride(var)) for var in variables), default=Affine()
    )
    ordered = sorted(variables, key=lambda var: (-abs(hint(leading.stride(var))), hint(var.extent) == 1))
    return _merged(ordered, indices)


def _merged(variables: Sequence[Var], indices: Sequence[Affine]) -> list[list[Var]]:
    runs: list[list[Var]] = []
    for var in variables:
        if runs and all(surely(i.stride(runs[-1][-1]), "==", i.stride(var) * var.extent) for i in indices):
            runs[-1].append(var)
        else:
            runs.append([var])
    return runs
