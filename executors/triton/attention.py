"""The schedule of attention that is spelled out, and the choice of what it runs.

A program takes XBLOCK queries of one matrix, and walks over blocks of RBLOCK keys. For each query it keeps
the highest score so far, and the sums of the weights and of the weighted values relative to that score.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from sferic.executors.kernels.attention_problem import PRODUCT, Matrices, Problem, Score
from sferic.executors.kernels.attention_spelled import Spelled, Template, gather_attention
from sferic.executors.kernels.executor import KernelExecutor
from sferic.executors.kernels.form import Kernel, Nest, reachable
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.toolkit import composite
from sferic.executors.triton import blocks
from sferic.executors.triton.attention_masks import Masking
from sferic.executors.triton.expressions import TYPES
from sferic.executors.triton.function import Function
from sferic.executors.triton.launcher import TritonLauncher
from sferic.executors.triton.partials import Plan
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
    return fits and hint(problem.queries) >= _FEWEST_LANES


def prepare(trace: Trace, executor: KernelExecutor, is_slower: Callable[[BoundSymbol], bool]) -> Trace:
    """The same trace, in which attention that was spelled out is one line."""
    template = Template(
        executor,
        lambda tensor: executor.accepts(tensor) and tensor.dtype in _DTYPES,
        lambda bound, problem: is_worth_it(bound, problem) and not is_slower(bound),
        left_alone=("scaled_dot_product_attention",),
    )
    return trace.derive(gather_attention(trace.bound_symbols, template), trace.origin)


def claim(bound: BoundSymbol, executor: KernelExecutor) -> BoundSymbol | None:
    found = bound.sym.fn
    if not isinstance(found, Spelled) or found.finder is not executor or found.problem.score is None:
        return None
    score = found.problem.score
    nest = Nest((*score.leads, score.query, score.key), [*reachable([score.value])])
    plan = Plan(Kernel([*found.region.inputs], [bound.output], [nest]))  # type: ignore[list-item]
    plan.functions.append(_Schedule(plan.writer(), found.problem, score).function())
    launcher = TritonLauncher(plan.kernel, plan)
    return composite(
        launcher.symbol(f"{executor.name}_attention", executor),
        [*found.region.inputs, *launcher.numbers],
        {},
        bound.output,
        bound.subsymbols,
        mode=bound.mode,
        location=bound.location,
    )


class _Schedule:
    def __init__(self, writer: Writer, problem: Problem, score: Score) -> None:
        self._writer, self._problem, self._score = writer, problem, score
        self._masking = Masking(score)
        self._lanes, self._value_lanes = (
            max(_FEWEST_LANES, blocks.power_of_two(hint(n))) for n in (problem.width, problem.value_width)
        )
        # A variable lies along one axis, and the terms of the first product lie along both.
        self._query_term, self._key_term = Var(problem.width), Var(problem.width)
        self._value_term = Var(problem.value_width)

    def function(self) -> Function:
        writer, problem, score = self._writer, self._problem, self._score
        query_blocks = writer.block_count(problem.queries, "XBLOCK")
        matrix = f"tl.program_id(0) // {query_blocks}"  # so neighbours read the same keys
        for var in reversed(score.leads):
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
        with writer.loop(problem.keys, "RBLOCK", None) as step:
            self._take_keys(queries, step)
        # Where every key is hidden, only the safe softmax gives zeros. With no keys at all, both do.
        is_zero = "total == 0" if problem.is_safe else f"(total == 0) & ({writer.size(problem.keys)} == 0)"
        result = writer.let("result", f"mixed / tl.where({is_zero}, 1.0, total)")
        assert problem.out.tensor is not None
        writer.store(problem.out.tensor, self._index(problem.out, score.query, self._value_term), result)
        matrices = iterations(score.leads)
        candidates = blocks.for_attention(
            hint(matrices),
            blocks.typical(problem.queries),
            blocks.typical(problem.keys),
            max(self._lanes, self._value_lanes),
            problem.dtype.itemsize,
        )
        return writer.finish("attention", f"{query_blocks} * {writer.size(matrices)}", candidates)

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
