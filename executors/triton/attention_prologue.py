"""Print the holes of attention, which run before its loop over the keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sferic.executors.kernels.form import Expr, reachable
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.triton import blocks
from sferic.executors.triton.attention_holes import NewRows
from sferic.executors.triton.rows import reduce_held
from sferic.executors.triton.writer import Writer
from sferic.ir.sizes import hint


def computed_queries(writer: Writer, pieces: Sequence[tuple[Affine, Expr]], term: Var, zeros: str) -> str:
    """Each piece is computed in the lanes of `term` that it covers."""
    queries = zeros
    for position, value in pieces:
        covered = _bind_to_lanes(writer, position, writer.names[term])
        _compute(writer, [value])
        queries = writer.let("queries", f"tl.where({covered}, {writer.names[value]}, {queries})")
    return queries


def _bind_to_lanes(writer: Writer, position: Affine, lanes: str) -> str:
    """Give each lane the variables' values that lead to it. Returns the mask of the lanes that have some."""
    rest = writer.let("rest", f"{lanes} - {position.offset}")
    conditions, values = [f"({rest} >= 0)"], {}
    for var, step in sorted(position.terms, key=lambda term: -hint(term[1])):
        values[var] = writer.let("i", f"{rest} // {step}")
        conditions.append(f"({values[var]} < {var.extent})")
        rest = writer.let("rest", f"{rest} % {step}") if hint(step) > 1 else "0"
    covered = writer.let("covered", " & ".join(conditions + [f"({rest} == 0)"] * (rest != "0")))
    for var, value in values.items():
        writer.bind(var, value, covered)  # type: ignore[arg-type]
    return covered


def store_new_rows(writer: Writer, writes: Sequence[Sequence[NewRows]], part: Var | None) -> None:
    """Blocks of keys go to the parts in turn, and so does the storing of their rows."""
    for write in writes:
        _hold(writer, [write[0].rows], 0)
        for piece in write:
            _hold(writer, piece.columns, 1)
            _compute(writer, [piece.store.value])
    for write in writes:
        for store, key, _, _ in write:
            checks = (e for e in reachable([store.value]) if e.op == "checked" and e.free <= store.index.free)
            wanted = [f"({writer.names[check]} == {writer.names[check.args[0]]})" for check in checks]
            if part is not None:
                wanted.append(f"(({writer.position(key)}) // RBLOCK % {part.extent} == {writer.names[part]})")
            writer.store(store.tensor, store.index, writer.names[store.value], when=wanted)
        writer.add("tl.debug_barrier()")  # other threads of this program go on to load these rows


def _hold(writer: Writer, variables: Sequence[Var], axis: int) -> None:
    writer.count(variables, axis, str(blocks.power_of_two(hint(iterations(variables)))))


def _compute(writer: Writer, values: Iterable[Expr]) -> None:
    exprs = [expr for expr in reachable(values) if expr not in writer.names]
    for statistic in (expr for expr in exprs if expr.op == "reduce"):
        _hold(writer, statistic.detail[1], 1)
    for expr in exprs:
        if expr.op == "reduce":
            reduce_held(writer, expr)
        else:
            writer.statements([expr])
