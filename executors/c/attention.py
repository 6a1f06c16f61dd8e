"""Choose the attention that the C templates run, and claim it."""

from __future__ import annotations

import contextlib

import torch

from sferic.executors.api import Executor, FusionExecutor
from sferic.executors.c.attention_launcher import AttentionLauncher
from sferic.executors.c.compiler import CompilerError, find_compiler
from sferic.executors.kernels.attention_problem import BACKWARD, DTYPES, FORWARD, Problem, problem_of
from sferic.executors.kernels.attention_spelled import Spelled, Template, gather_attention
from sferic.executors.toolkit import composite
from sferic.ir import BoundSymbol, Level, Trace
from sferic.ir.sizes import hint

_FEWEST_SPELLED_QUERIES = 8  # fewer would leave most lanes of a block empty


def is_worth_it(bound: BoundSymbol, problem: Problem) -> bool:
    """The one choice between a template and torch. `bound.sym.fn` is torch's way, and takes `bound.args`."""
    if problem.score is not None and hint(problem.queries) < _FEWEST_SPELLED_QUERIES:
        return False
    with contextlib.suppress(CompilerError):  # which `finish` reports, if anything else is claimed
        macros = find_compiler().identity
        has_matrix_unit = problem.dtype is torch.bfloat16 and "__AMX_BF16__" in macros  # which torch uses
        return problem.takes_single_queries or ("__AVX2__" in macros and not has_matrix_unit)
    return False


def prepare(trace: Trace, executor: FusionExecutor) -> Trace:
    """The same trace, in which attention that was spelled out is one line."""
    template = Template(executor, lambda t: t.device.type == "cpu" and t.dtype in DTYPES, is_worth_it)
    return trace.derive(gather_attention(trace.bound_symbols, template), trace.origin)


def claim(bound: BoundSymbol, executor: Executor) -> BoundSymbol | None:
    if isinstance(bound.sym.fn, Spelled) and bound.sym.fn.finder is executor:
        problem, inputs, parts = bound.sym.fn.problem, bound.sym.fn.region.inputs, bound.subsymbols
    elif bound.sym.level is Level.ATEN and bound.sym.fn in (FORWARD, BACKWARD):
        found = problem_of(bound)
        if found is None or not is_worth_it(bound, found):
            return None
        problem, inputs, parts = found, tuple(dict.fromkeys(bound.operands)), (bound,)
    else:
        return None
    launcher = AttentionLauncher(problem, inputs, bound.results)
    symbol = launcher.symbol(f"{executor.name}_attention{'_backward' * bool(problem.gradients)}", executor)
    arguments = [*inputs, *launcher.numbers]
    return composite(symbol, arguments, {}, bound.output, parts, mode=bound.mode, location=bound.location)
