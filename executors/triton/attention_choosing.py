"""Choose the attention that the template runs. `attention_lines.py` makes its kernels once all is claimed."""

from __future__ import annotations

import torch

from sferic.executors.kernels.attention_problem import Problem
from sferic.executors.kernels.attention_spelled import Spelled, Template, gather_attention, gather_calls
from sferic.executors.kernels.executor import KernelExecutor
from sferic.executors.triton import few_queries
from sferic.executors.triton.attention_spread import FEWEST_LANES, has_few_queries
from sferic.executors.triton.contests import Contests
from sferic.ir import BoundSymbol, Symbol, Trace
from sferic.ir.sizes import hint, is_static

_MOST_HEAD_BYTES = 512  # a wider head does not fit in registers


def is_worth_it(problem: Problem) -> bool:
    widest = _MOST_HEAD_BYTES // problem.dtype.itemsize
    fits = all(is_static(n) and hint(n) <= widest for n in (problem.width, problem.value_width))
    return fits and (hint(problem.queries) >= FEWEST_LANES or has_few_queries(problem))


def prepare(trace: Trace, executor: KernelExecutor, contests: Contests) -> Trace:
    """The same trace, in which attention is one line if it was spelled out, or reads a cache that is written.

    The second saves the launches of the writes, so it needs no measurement in its favour.
    """
    template = Template(
        executor,
        lambda tensor: executor.accepts(tensor) and tensor.dtype in few_queries.DTYPES,
        lambda bound, problem: is_worth_it(problem) and not contests.has_lost(bound),
        left_alone=("scaled_dot_product_attention",),
    )
    lines, written = gather_attention(trace.bound_symbols, template), trace.written_storages()

    def with_written_cache(call: BoundSymbol, moves: list[BoundSymbol]) -> Problem | None:
        problem = few_queries.problem_of(call, moves, executor)
        return problem if problem and problem.key.tensor.storage in written else None  # type: ignore[union-attr]

    if written:
        lines = gather_calls(lines, template, few_queries.keys_and_values, with_written_cache)
    return trace.derive(lines, trace.origin)


def claim(bound: BoundSymbol, executor: KernelExecutor, contests: Contests) -> BoundSymbol | None:
    """A line that has the problem in place of a function."""
    found, problem = bound.sym.fn, None
    if isinstance(found, Spelled) and found.finder is executor:
        problem = found.problem
    elif found is torch.nn.functional.scaled_dot_product_attention and contests.may_win(bound):
        # Torch has a fused kernel too, which only a measurement may displace.
        problem = few_queries.problem_of(bound, [], executor)
    if problem is None or not is_worth_it(problem):
        return None
    return bound.replace(sym=Symbol(f"{executor.name}_attention", problem, executor=executor))
