"""The schedule of attention.

A program takes a block of queries, and walks over blocks of RBLOCK keys. For each query it keeps the highest
score so far, and the sums of the weights and of the weighted values relative to that score. Where several
programs share the keys, each leaves these in memory and draws a ticket. The last one combines them, in the
order of the parts, so no program waits and the sums are the same in each run.
"""

from __future__ import annotations

import contextlib

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Matrices
from sferic.executors.kernels.form import reachable
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.triton import blocks
from sferic.executors.triton.attention_holes import Holes
from sferic.executors.triton.attention_masks import Masking
from sferic.executors.triton.attention_prologue import computed_queries, store_new_rows
from sferic.executors.triton.attention_spread import Spread, lanes_for
from sferic.executors.triton.expressions import TYPES
from sferic.executors.triton.partials import Partials, Plan
from sferic.ir import TensorProxy
from sferic.ir.sizes import hint, is_zero

_VANISHING = -128.0  # its exponential is zero in float32
_HIDDEN = 'float("-inf")'


def plan_attention(plan: Plan, holes: Holes, tickets: TensorProxy | None) -> None:
    """If the keys are shared, `tickets` has a zero for each matrix, before the launch and after it."""
    _Schedule(plan, holes, tickets).write()


class _Schedule:
    def __init__(self, plan: Plan, holes: Holes, tickets: TensorProxy | None) -> None:
        problem = self._problem = holes.problem
        assert problem.score is not None
        self._plan, self._writer, self._holes, self._tickets = plan, plan.writer(), holes, tickets
        self._score, self._spread, self._masking = problem.score, Spread(problem), Masking(problem.score)
        self._part = Var(self._spread.parts) if self._spread.parts > 1 else None
        self._lanes, self._value_lanes = lanes_for(problem.width), lanes_for(problem.value_width)
        # A variable lies along one axis, and the terms of the first product lie along both.
        self._query_term, self._key_term = Var(problem.width), Var(problem.width)
        self._value_term = Var(problem.value_width)

    def write(self) -> None:
        writer, problem, spread, height = self._writer, self._problem, self._spread, self._spread.height
        query_blocks = writer.block_count(iterations(spread.rows), height)
        matrix = f"tl.program_id(0) // {query_blocks}"  # so neighbours read the same keys
        across = (*filter(None, [self._part]), *spread.leads)
        for var in reversed(across):
            matrix = writer.program_digit(var, writer.let("matrix", matrix))
        writer.count(spread.rows, 0, height, f"tl.program_id(0) % {query_blocks}")
        writer.count([self._query_term], 1, str(self._lanes))
        writer.count([self._key_term], 0, str(self._lanes))
        writer.count([self._value_term], 1, str(self._value_lanes))
        queries = self._queries()
        store_new_rows(writer, self._holes.writes, self._part)
        writer.statements(expr for expr in self._masking.without_product if self._score.key not in expr.free)
        writer.add(
            f"peak = tl.full([{height}, 1], {_HIDDEN}, tl.float32)",
            f"total = tl.zeros([{height}, 1], tl.float32)",
            f"mixed = tl.zeros([{height}, {self._value_lanes}], tl.float32)",
        )
        with writer.loop(problem.keys, "RBLOCK", self._part) as step:
            self._take_keys(queries, step)
        if self._part is None:
            self._store_result("mixed", "total")
        else:
            self._combine_if_last(self._part)
        candidates = blocks.for_attention(
            hint(iterations(self._score.leads)),
            blocks.typical(problem.queries),
            blocks.typical(problem.keys),
            max(self._lanes, self._value_lanes),
            problem.dtype.itemsize,
        )
        programs = f"{query_blocks} * {writer.size(iterations(across))}"
        self._plan.functions.append(writer.finish("attention", programs, candidates))

    def _queries(self) -> str:
        if not self._holes.queries:
            return self._tile("queries", self._problem.query, self._score.query, self._query_term)
        zeros = f"tl.zeros([{self._spread.height}, {self._lanes}], tl.float32)"
        computed = computed_queries(self._writer, self._holes.queries, self._query_term, zeros)
        return self._writer.let("queries", self._narrowed(computed))

    def _store_result(self, mixed: str, total: str) -> None:
        """Where every key is hidden, only the safe softmax gives zeros. With no keys at all, both do."""
        writer, problem, is_empty = self._writer, self._problem, f"({total} == 0)"
        is_empty += "" if problem.is_safe else f" & ({writer.size(problem.keys)} == 0)"
        result = writer.let("result", f"{mixed} / tl.where({is_empty}, 1.0, {total})")
        assert problem.out.tensor is not None
        writer.store(
            problem.out.tensor, self._index(problem.out, self._score.query, self._value_term), result
        )

    def _combine_if_last(self, part: Var) -> None:
        writer, spread = self._writer, self._spread
        rows = (*spread.leads, *spread.rows)
        kept = {"peak": rows, "total": rows, "mixed": (*rows, self._value_term)}
        partials = [Partials(self._plan, part, variables, torch.float32) for variables in kept.values()]
        for name, own in zip(kept, partials):
            own.store(writer, name)
        assert self._tickets is not None
        counter = f"{writer.pointer(self._tickets)} + tl.program_id(0) % {writer.size(spread.matrices)}"
        writer.add("tl.debug_barrier()")  # one thread draws the ticket, and releases the stores of all
        ticket = writer.let("ticket", f'tl.atomic_add({counter}, 1, sem="acq_rel", scope="gpu")')
        with writer.scope(f"if {ticket} == {spread.parts - 1}:"):
            writer.add(f'tl.atomic_xchg({counter}, 0, sem="relaxed")')
            self._combine(*partials)

    def _combine(self, peaks: Partials, totals: Partials, mixes: Partials) -> None:
        writer, results = self._writer, (*self._spread.rows, self._value_term)
        count = hint(iterations(results))
        height = str(blocks.combined_at_once(count, self._spread.parts))
        with writer.scope(f"for step in range({writer.block_count(count, height)}):"):
            writer.count(results, 0, height, "step")
            own, mixed, total = (each.loaded(writer, is_fresh=True) for each in (peaks, mixes, totals))
            highest = writer.let("highest", f"tl.max({own}, 1)[:, None]")
            base = writer.let("base", f"tl.where({highest} == {_HIDDEN}, 0.0, {highest})")
            decay = writer.let("decay", f"exp_for_sum({own} - {base})")
            self._store_result(
                *(writer.let("sum", f"tl.sum({x} * {decay}, 1)[:, None]") for x in (mixed, total))
            )

    def _take_keys(self, queries: str, step: str) -> None:
        writer, score, masking = self._writer, self._score, self._masking
        writer.count([score.key], 1, "RBLOCK", step)
        with contextlib.ExitStack() as branches:
            if masking.is_hidden is not None:
                writer.statements(reachable([*masking.checks, masking.is_hidden]))
                branches.enter_context(self._unless_all(writer.names[masking.is_hidden]))
            keys = self._tile("keys", self._problem.key, score.key, self._key_term)
            product = writer.let("product", self._dot(queries, keys))
            exprs = reachable([score.value])
            writer.names |= {expr: product for expr in exprs if expr.op == PRODUCT}
            writer.statements(exprs)
            scores = f"tl.where({writer.mask([score.key])}, {writer.names[score.value]}, {_HIDDEN})"
            scores = writer.let("scores", f"tl.broadcast_to({scores}, {self._spread.height}, RBLOCK)")
            if masking.may_hide_more:
                is_weightless = f"({scores} == {_HIDDEN}) | ({scores} - peak < {_VANISHING})"
                branches.enter_context(self._unless_all(is_weightless))
            self._mix(scores, step)

    def _mix(self, scores: str, step: str) -> None:
        writer, problem, key = self._writer, self._problem, Var(self._problem.keys)
        highest = writer.let("highest", f"tl.maximum(peak, tl.max({scores}, 1)[:, None])")
        base = writer.let("base", f"tl.where({highest} == {_HIDDEN}, 0.0, {highest})")
        weights = writer.let("weights", f"exp_for_sum({scores} - {base})")
        decay = writer.let("decay", f"exp_for_sum(peak - {base})")
        writer.count([key], 0, "RBLOCK", step)
        values = self._tile("values", problem.value, key, self._value_term)
        writer.add(
            f"mixed = {self._dot(self._narrowed(weights), values, f'mixed * {decay}')}",
            f"total = total * {decay} + tl.sum({weights}, 1)[:, None]",
            f"peak = {highest}",
        )

    def _unless_all(self, is_hidden: str) -> contextlib.AbstractContextManager[None]:
        """A branch for the blocks in which some query sees some key."""
        inside = self._writer.mask([self._score.query, self._score.key])
        seen = self._writer.let("seen", f"tl.where({is_hidden}, 0, ({inside}).to(tl.int32))")
        return self._writer.scope(f"if tl.max(tl.max({seen}, 1), 0) != 0:")

    def _index(self, matrices: Matrices, row: Var, column: Var) -> Affine:
        """Rows and columns keep their terms even if there is one of them, so that idle lanes are masked."""
        steps = self._spread.steps(matrices)
        leads = ((var, steps[var]) for var in self._score.leads if not is_zero(steps[var]))
        return Affine(matrices.offset, (*leads, (row, matrices.row), (column, matrices.column)))

    def _tile(self, stem: str, matrices: Matrices, row: Var, column: Var) -> str:
        assert matrices.tensor is not None
        loaded = self._writer.load(matrices.tensor, self._index(matrices, row, column))
        return self._writer.let(stem, self._narrowed(loaded))

    def _narrowed(self, block: str) -> str:
        return f"{block}.to({TYPES[self._problem.dtype][0]})"

    def _dot(self, *operands: str) -> str:
        precision = ', input_precision="ieee"' if self._problem.dtype is torch.float32 else ""
        return f"tl.dot({', '.join(operands)}{precision})"
