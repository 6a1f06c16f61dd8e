"""Transforms that change a trace and keep its meaning, so that eager is still the reference."""

import itertools

import torch.nn.functional as F

from sferic import ir
from sferic.ir.symbols import RETURN, Effect


def _can_be_nested(line):
    return line.sym is not RETURN and not line.writes and not line.effects & ~Effect.RAISES


def outlined(trace):
    """Every run of lines without effects becomes nested traces of up to three lines."""
    runs = [list(run) for is_pure, run in itertools.groupby(trace.bound_symbols, _can_be_nested) if is_pure]
    for run in runs:
        for start in range(0, len(run), 3):
            trace = ir.outline(trace, run[start : start + 3])
    return trace


def copied(trace):
    """Every line that only computes is a new one, so all of their gradients are taken again."""
    body = [line.replace() if line.is_pure else line for line in trace.bound_symbols]
    return trace.derive(body, trace.origin)


def patterns():
    return [
        ir.PatternRewrite(lambda x: x * 2, lambda x: x + x),
        ir.PatternRewrite(lambda x: x.tanh(), lambda x: -(-x).tanh()),
        ir.PatternRewrite(lambda a, b: F.silu(a) * b, lambda a, b: -(F.silu(a) * -b)),
        ir.PatternRewrite(lambda x, dim: x - x.amax(dim, True), lambda x, dim: x + (-x).amin(dim, True)),
        ir.PatternRewrite(lambda x, w: F.linear(x, w), lambda x, w: -F.linear(-x, w)),
        ir.PatternRewrite(lambda x, dim: x.flip(dim), lambda x, dim: -(-x).flip(dim)),
    ]


TRANSFORMS = {"none": list, "outlined": lambda: [outlined], "copied": lambda: [copied], "patterns": patterns}
