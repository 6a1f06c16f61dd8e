"""The schedules of a nest that reduces or scans its rows.

A program takes XBLOCK rows. A short row is held whole in registers, and read once. A long one is looped
over, RBLOCK elements at a time. If the rows are too few to fill a GPU, programs also share out the loops.
"""

from __future__ import annotations

import torch

from sferic.executors.kernels.form import Expr, Loop, Nest, Store
from sferic.executors.kernels.index import Var
from sferic.executors.kernels.text import identity
from sferic.executors.triton import blocks, expressions
from sferic.executors.triton.accesses import main_accesses, vector_length, with_fastest_last
from sferic.executors.triton.column_sums import RowWalk, accumulations
from sferic.executors.triton.expressions import constant, operation
from sferic.executors.triton.partials import Partials, Plan
from sferic.executors.triton.writer import Writer
from sferic.ir.sizes import fixed, hint, is_static


def plan_rows(plan: Plan, nest: Nest) -> None:
    sums_columns = any(map(accumulations, nest.loops))
    across = None if sums_columns else _across_rows(nest)
    nest = Nest(across or nest.outer, nest.body)
    rows, longest = blocks.typical(nest.rows), max(blocks.typical(loop.length) for loop in nest.loops)
    passes = sum(bool(loop.reductions) for loop in nest.loops)
    is_whole = sums_columns or any(loop.scans for loop in nest.loops)
    splits = 1 if is_whole else blocks.splits_of_loops(rows, longest, passes, across is not None)
    if splits > 1:
        _plan_split_rows(plan, nest, Var(splits), across is not None)
        return

    writer = plan.writer()
    writer.runs_along_rows = across is None
    held = {
        loop.variables: blocks.power_of_two(hint(loop.length))
        for loop in nest.loops
        if is_static(loop.length) and hint(loop.length) <= blocks.LONGEST_HELD_ROW and across is None
    }
    for variables, width in held.items():
        writer.count(variables, 1, str(width))
    walk = RowWalk(plan, writer, nest, max(held.values(), default=1))
    with walk.rows("tl.program_id(0)", {variables: str(width) for variables, width in held.items()}):
        for statement in nest.body:
            if not isinstance(statement, Loop):
                walk.statements([statement])
            elif statement.variables in held:
                walk.statements(statement.body)
                for reduction in statement.reductions:
                    reduce_held(writer, reduction)
            elif not statement.reductions or statement.reductions[0] not in writer.names:
                _loop(writer, statement, _sums_of_exponentials(statement, nest))

    vector = vector_length(nest)
    if walk.sums:
        width = max(held.values())
        schedule, candidates = "rows_with_column_sums", blocks.for_summed_rows(rows, longest, width, vector)
    elif across is not None:
        schedule, candidates = "columns", blocks.for_columns(rows, longest, vector)
    elif all(loop.variables in held for loop in nest.loops):
        schedule, candidates = "held_rows", blocks.for_held_rows(rows, longest, vector)
    else:
        schedule, candidates = "looped_rows", blocks.for_looped_rows(rows, longest, vector)
    plan.functions.append(writer.finish(schedule, walk.programs, candidates))
    walk.finish()


def _across_rows(nest: Nest) -> tuple[Var, ...] | None:
    """The outer variables in a better order, if neighbours in memory belong to neighbouring rows."""
    inner = {var for loop in nest.loops for var in loop.variables}
    looped = [access for access in main_accesses(nest) if access.position.free & inner]
    return None if with_fastest_last(inner, looped) else with_fastest_last(nest.outer, looped)


def _start(reduction: Expr, shape: str = "[1, 1]") -> str:
    return constant(identity(reduction.detail[0], reduction.dtype), reduction.dtype, shape)


def _masked(writer: Writer, reduction: Expr) -> str:
    """What a reduction combines, with its identity beyond the end of the row."""
    inside = writer.mask(reduction.detail[1])
    return f"tl.where({inside}, {writer.names[reduction.args[0]]}, {_start(reduction)})"


def reduce_held(writer: Writer, reduction: Expr) -> None:
    block = writer.let("terms", _masked(writer, reduction))
    writer.define(reduction, expressions.reduction(reduction.detail[0], reduction.dtype, block))


def _loop(writer: Writer, loop: Loop, online: dict[Expr, Expr], part: Var | None = None) -> None:
    plain = [reduction for reduction in loop.reductions if reduction not in online]
    lanes = {r: writer.let("lanes", _start(r, "[XBLOCK, RBLOCK]")) for r in plain}
    lanes |= {r: writer.let("lanes", _start(r, f"[XBLOCK, {_GROUPS}]")) for p in online.items() for r in p}
    writer.carries = {scan: writer.let("carry", _start(scan, "[XBLOCK, 1]")) for scan in loop.scans}
    with writer.loop(loop.length, "RBLOCK", part) as step:
        writer.count(loop.variables, 1, "RBLOCK", step)
        writer.statements(loop.body)
        for reduction in plain:
            block = writer.let("terms", _masked(writer, reduction))
            combined = operation(reduction.detail[0], reduction.dtype, lanes[reduction], block)
            writer.add(f"{lanes[reduction]} = {combined}")
        for maximum, total in online.items():
            block = writer.let("terms", _masked(writer, maximum))
            _rescale_and_add(writer, block, lanes[maximum], lanes[total], maximum)
    for reduction in plain:
        writer.define(
            reduction, expressions.reduction(reduction.detail[0], reduction.dtype, lanes[reduction])
        )
    for maximum, total in online.items():
        writer.define(maximum, expressions.reduction("maximum", maximum.dtype, lanes[maximum]))
        # A row of nothing but minus infinity gets NaN here, as in eager.
        rescaled = f"{lanes[total]} * libdevice.exp({lanes[maximum]} - {writer.names[maximum]})"
        writer.define(total, expressions.reduction("add", total.dtype, rescaled))


# ----- Online softmax: a maximum, and the sum of exponentials that it keeps in range, in one pass

# Each group of neighbours has a maximum of its own. It lies in one thread, which then waits for no other.
_GROUPS = "(RBLOCK + 7) // 8"


def _sums_of_exponentials(loop: Loop, nest: Nest) -> dict[Expr, Expr]:
    """For each `max(x)` of a loop, `sum(exp(x - max(x)))`, if a later loop does nothing but such sums."""
    for later in nest.loops[nest.loops.index(loop) + 1 :]:
        found = {
            maximum: total
            for maximum in loop.reductions
            for total in later.reductions
            if _is_sum_of_exponentials(total, maximum)
        }
        if (
            found
            and len(found) == len(later.reductions)
            and not any(isinstance(s, Store) for s in later.body)
        ):
            return found
    return {}


def _is_sum_of_exponentials(total: Expr, maximum: Expr) -> bool:
    (term,) = total.args
    return (
        (maximum.detail[0], total.detail[0], term.op) == ("maximum", "add", "exp")
        and maximum.detail[1] == total.detail[1]
        and term.args[0].op == "sub"
        and term.args[0].args == (maximum.args[0], maximum)
    )


def _rescale_and_add(writer: Writer, block: str, peak: str, lanes: str, maximum: Expr) -> None:
    groups = writer.let("groups", f"tl.broadcast_to({block}, XBLOCK, RBLOCK)")
    groups = writer.let("groups", f"tl.reshape({groups}, [XBLOCK, {_GROUPS}, RBLOCK // ({_GROUPS})])")
    higher = writer.let("higher", operation("maximum", maximum.dtype, peak, f"largest({groups}, 2)"))
    shift = writer.let("shift", f"tl.where({higher} == {_start(maximum)}, 0.0, {higher})")
    exp = "exp_for_sum" if maximum.dtype is torch.float32 else "libdevice.exp"
    writer.add(
        f"{lanes} = {lanes} * {exp}({peak} - {shift}) + tl.sum({exp}({groups} - {shift}[:, :, None]), 2)",
        f"{peak} = {higher}",
    )


# ----- Split reductions


def _plan_split_rows(plan: Plan, nest: Nest, part: Var, is_column_major: bool) -> None:
    """A function for each loop. It combines the parts of earlier reductions, and writes those of its own."""
    partials: dict[Expr, Partials] = {}
    rows, vector = blocks.typical(nest.rows), vector_length(nest)
    choose = blocks.for_columns if is_column_major else blocks.for_looped_rows
    for loop in (*nest.loops, None):
        before = nest.body if loop is None else nest.body[: nest.body.index(loop)]
        if loop is None and not any(isinstance(statement, Store) for statement in before):
            break
        writer = plan.writer()
        program = "tl.program_id(0)" if loop is None else writer.program_digit(part, "tl.program_id(0)")
        writer.count(nest.outer, 0, "XBLOCK", program)
        for statement in before:
            if isinstance(statement, Loop):
                for reduction in statement.reductions:
                    writer.define(reduction, partials[reduction].combined(writer, reduction.detail[0]))
            else:
                writer.statements([statement])
        programs = writer.block_count(nest.rows, "XBLOCK")
        if loop is None:
            candidates = blocks.for_partial_results(rows, fixed(part.extent))
            plan.functions.append(writer.finish("rows_from_parts", programs, candidates))
            break
        _loop(writer, loop, {}, part)
        for reduction in loop.reductions:
            partials[reduction] = Partials(plan, part, nest.outer, reduction.dtype)
            partials[reduction].store(writer, writer.names[reduction])
        candidates = choose(rows, blocks.typical(loop.length), vector)
        schedule = "split_columns" if is_column_major else "split_rows"
        plan.functions.append(writer.finish(schedule, f"{programs} * {part.extent}", candidates))
