"""The schedule of a nest that reduces no row: each program takes one tile, XBLOCK by RBLOCK.

Where a tensor is read along one variable and written along another, those two span the tile, so that both
move whole cache lines. Triton turns the tile in shared memory.
"""

from __future__ import annotations

from contextlib import nullcontext

from sferic.executors.kernels.form import Expr, Loop, Nest, Store
from sferic.executors.triton import blocks
from sferic.executors.triton.accesses import main_accesses, vector_length, with_fastest_last
from sferic.executors.triton.column_sums import RowWalk
from sferic.executors.triton.partials import Plan


def plan_tiles(plan: Plan, nest: Nest) -> None:
    transposed = _transposed(nest)
    nest, writer = transposed or nest, plan.writer()
    writer.runs_along_rows = transposed is None
    rows, columns = (
        blocks.typical(nest.rows),
        max((blocks.typical(loop.length) for loop in nest.loops), default=1),
    )
    width = blocks.summed_tile_width(columns)
    walk = RowWalk(plan, writer, nest, width)
    for_the_row = [statement for statement in nest.body if not isinstance(statement, Loop)]

    # The loops of a row, such as the pieces of a concatenation, take the row's tiles one after the other.
    counts = [writer.block_count(loop.length, "RBLOCK") for loop in nest.loops]
    across = f"({' + '.join(counts)})" if len(counts) > 1 else "".join(counts)
    if not nest.loops:
        with walk.rows("tl.program_id(0)", {}):
            walk.statements(for_the_row)
    else:
        writer.add(f"row, tile = tl.program_id(0) // {across}, tl.program_id(0) % {across}")
    for position, loop in enumerate(nest.loops):
        tile = writer.let("tile", " - ".join(["tile", *counts[:position]])) if position else "tile"
        is_own = f"if ({tile} >= 0) & ({tile} < {counts[position]}):"
        with writer.scope(is_own) if len(counts) > 1 else nullcontext():
            writer.count(loop.variables, 1, "RBLOCK", tile)
            with walk.rows("row", {loop.variables: "RBLOCK"}):
                walk.statements(s for s in for_the_row if isinstance(s, Expr) or not position)
                walk.statements(loop.body)

    vector = vector_length(nest)
    if walk.sums:
        schedule, candidates = "tiles_with_column_sums", blocks.for_summed_rows(rows, columns, width, vector)
    elif transposed:
        schedule, candidates = "transposed_tiles", blocks.for_transposed_tiles(rows, columns, vector)
    else:
        schedule, candidates = "tiles", blocks.for_tiles(rows, columns, vector)
    plan.functions.append(writer.finish(schedule, f"{walk.programs} * {across or 1}", candidates))
    walk.finish()


def _transposed(nest: Nest) -> Nest | None:
    """The nest with its rows along a tensor that its columns stride through, if it has such a tensor."""
    if not nest.loops and len(nest.outer) > 1:
        body: list[Expr | Store] = list(nest.statements())
        nest = Nest(nest.outer[:-1], [Loop(nest.outer[-1:], body)])
    columns = {var for loop in nest.loops for var in loop.variables}
    outer = with_fastest_last(nest.outer, (a for a in main_accesses(nest) if a.position.free & columns))
    return None if outer is None else Nest(outer, nest.body)
