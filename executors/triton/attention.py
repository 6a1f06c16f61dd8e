"""The schedule of attention that is spelled out, and the choice of what it runs.

A program takes XBLOCK queries of one matrix, and walks over blocks of RBLOCK keys. For each query it keeps
the highest score so far, and the sums of the weights and of the weighted values relative to that score.
A few queries would leave most of a GPU idle, so several programs then share their keys, and a second launch
combines what those have kept.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Matrices, Problem, Score
from sferic.executors.kernels.attention_spelled import Spelled, Template, gather_attention
from sferic.executors.kernels.executor import KernelExecutor
from sferic.executors.kernels.form import Kernel, Nest, reachable
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.toolkit import composite
from sferic.executors.triton import blocks, few_queries
from sferic.executors.triton.attention_masks import Masking
from sferic.executors.triton.contests import Contests
from sferic.executors.triton.expressions import TYPES
from sferic.executors.triton.launcher import TritonLauncher
from sferic.executors.triton.partials import Partials, Plan
from sferic.executors.triton.writer import Writer
from sferic.ir import BoundSymbol, Trace
from sferic.ir.sizes import hint, is_static

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FEWEST_LANES = 16  # that tl.dot takes in each dimension
_MOST_HEAD_BYTES = 512  # a wider head does not fit in registers
_VANISHING = -128.0  # its exponential is zero in float32
_HIDDEN = 'float("-inf")'


def is_worth_it(bound: BoundSymbol, problem: Problem) -> bool:
    widest = _MOST_HEAD_BYTES // problem.dtype.itemsize
    fits = all(is_static(n) and hint(n) <= widest for n in (problem.width, problem.value_width))
    return fits and (hint(problem.queries) >= _FEWEST_LANES or _has_few_queries(problem))


def _has_few_queries(problem: Problem) -> bool:
    return is_static(problem.queries) and 0 < hint(problem.queries) < _FEWEST_LANES


def prepare(trace: Trace, executor: KernelExecutor, contests: Contests) -> Trace:
    """The same trace, in which attention that was spelled out is one line."""
    template = Template(
        executor,
        lambda tensor: executor.accepts(tensor) and tensor.dtype in _DTYPES,
        lambda bound, problem: is_worth_it(bound, problem) and not contests.has_lost(bound),
        left_alone=("scaled_dot_product_attention",),
    )
    return trace.derive(gather_attention(trace.bound_symbols, template), trace.origin)


def claim(bound: BoundSymbol, executor: KernelExecutor, contests: Contests) -> BoundSymbol | None:
    found = bound.sym.fn
    if isinstance(found, Spelled) and found.finder is executor:
        return _kernel(bound, executor, found.problem, found.region.inputs)
    if found is not torch.nn.functional.scaled_dot_product_attention or bound.effects:
        return None
    problem = few_queries.problem_of(bound)
    if problem is None or problem.dtype not in _DTYPES or not all(map(executor.accepts, bound.operands)):  # type: ignore[arg-type]
        return None
    # Torch has a fused kernel too, which only a measurement may displace.
    is_wanted = _has_few_queries(problem) and is_worth_it(bound, problem) and contests.may_win(bound)
    return _kernel(bound, executor, problem, [*dict.fromkeys(bound.operands)]) if is_wanted else None


def _kernel(
    bound: BoundSymbol, executor: KernelExecutor, problem: Problem, inputs: Sequence[Any]
) -> BoundSymbol:
    score = problem.score
    assert score is not None
    nest = Nest((*score.leads, score.query, score.key), [*reachable([score.value])])
    plan = Plan(Kernel([*inputs], [bound.output], [nest]))
    _Schedule(plan, problem, score).write()
    launcher = TritonLauncher(plan.kernel, plan)
    return composite(
        launcher.symbol(f"{executor.name}_attention", executor),
        [*inputs, *launcher.numbers],
        {},
        bound.output,
        bound.subsymbols,
        mode=bound.mode,
        location=bound.location,
    )


class _Schedule:
    def __init__(self, plan: Plan, problem: Problem, score: Score) -> None:
        self._plan, self._writer, self._problem, self._score = plan, plan.writer(), problem, score
        splits = blocks.splits_of_keys(hint(iterations(score.leads)), blocks.typical(problem.keys, 2048))
        self._part = Var(splits) if _has_few_queries(problem) and splits > 1 else None
        self._masking = Masking(score)
        self._lanes, self._value_lanes = (
            max(_FEWEST_LANES, blocks.power_of_two(hint(n))) for n in (problem.width, problem.value_width)
        )
        # A variable lies along one axis, and the terms of the first product lie along both.
        self._query_term, self._key_term = Var(problem.width), Var(problem.width)
        self._value_term = Var(problem.value_width)

    def write(self) -> None:
        writer, problem, score = self._writer, self._problem, self._score
        query_blocks = writer.block_count(problem.queries, "XBLOCK")
        matrix = f"tl.program_id(0) // {query_blocks}"  # so neighbours read the same keys
        spread = (*filter(None, [self._part]), *score.leads)
        for var in reversed(spread):
            matrix = writer.program_digit(var, writer.let("matrix", matrix))
        writer.count([score.query], 0, "XBLOCK", f"tl.program_id(0) % {query_blocks}")
        writer.count([self._query_term], 1, str(self._lanes))
        writer.count([self._key_term], 0, str(self._lanes))
        writer.count([self._value_term], 1, str(self._value_lanes))
        queries = self._tile("queries", problem.query, score.query, self._query_term)
        writer.statements(expr for expr in self._masking.without_product if score.key not in expr.free)
        writer.add(
            f"peak = tl.full([XBLOCK, 1], {_HIDDEN}, tl.float32)",
            "total = tl.zeros([XBLOCK, 1], tl.float32)",
            f"mixed = tl.zeros([XBLOCK, {self._value_lanes}], tl.float32)",
        )
        with writer.loop(problem.keys, "RBLOCK", self._part) as step:
            self._take_keys(queries, step)
        candidates = blocks.for_attention(
            hint(iterations(score.leads)),
            blocks.typical(problem.queries),
            blocks.typical(problem.keys),
            max(self._lanes, self._value_lanes),
            problem.dtype.itemsize,
        )
        kept = self._keep_for_later(self._part) if self._part else None
        if kept is None:
            self._store_result(writer, "mixed", "total")
        programs = f"{query_blocks} * {writer.size(iterations(spread))}"
        self._plan.functions.append(writer.finish("attention", programs, candidates))
        if kept is not None:
            self._combine(*kept)

    def _store_result(self, writer: Writer, mixed: str, total: str) -> None:
        """Where every key is hidden, only the safe softmax gives zeros. With no keys at all, both do."""
        problem, is_zero = self._problem, f"({total} == 0)"
        is_zero += "" if problem.is_safe else f" & ({writer.size(problem.keys)} == 0)"
        result = writer.let("result", f"{mixed} / tl.where({is_zero}, 1.0, {total})")
        assert problem.out.tensor is not None
        writer.store(
            problem.out.tensor, self._index(problem.out, self._score.query, self._value_term), result
        )

    def _keep_for_later(self, part: Var) -> list[Partials]:
        rows = (*self._score.leads, self._score.query)
        kept = {"peak": rows, "total": rows, "mixed": (*rows, self._value_term)}
        partials = [Partials(self._plan, part, variables, torch.float32) for variables in kept.values()]
        for name, own in zip(kept, partials):
            own.store(self._writer, name)
        return partials

    def _combine(self, peaks: Partials, totals: Partials, mixes: Partials) -> None:
        writer, count = self._plan.writer(), iterations(mixes.variables)
        writer.count(mixes.variables, 0, "XBLOCK", "tl.program_id(0)")
        own = peaks.loaded(writer)
        highest = writer.let("highest", f"tl.max({own}, 1)[:, None]")
        decay = writer.let("decay", f"exp_for_sum({own} - tl.where({highest} == {_HIDDEN}, 0.0, {highest}))")
        mixed, total = (
            writer.let("sum", f"tl.sum({each.loaded(writer)} * {decay}, 1)[:, None]")
            for each in (mixes, totals)
        )
        self._store_result(writer, mixed, total)
        candidates = blocks.for_partial_results(blocks.typical(count), hint(mixes.part.extent))
        self._plan.functions.append(
            writer.finish("parts_of_attention", writer.block_count(count, "XBLOCK"), candidates)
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
            scores = writer.let("scores", f"tl.broadcast_to({scores}, XBLOCK, RBLOCK)")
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
        leads = zip(reversed(self._score.leads), reversed(matrices.lead))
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
