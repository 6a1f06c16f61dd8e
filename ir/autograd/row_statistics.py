"""Spell out a log-softmax, so that the backward pass can save its two numbers per row and skip a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from sferic.ir.patterns.driver import OperatorPattern, Rule, apply_rules
from sferic.ir.private import torch_private
from sferic.ir.recording.rewrite import rewrite
from sferic.ir.sizes import are_same, hint
from sferic.ir.symbols import BoundSymbol

_LOG_SOFTMAX = torch_private.LOG_SOFTMAX
_SHORTEST_ROW = 64

Test = Callable[[BoundSymbol], bool]


def with_row_statistics(
    bound_symbols: Sequence[BoundSymbol], is_fused: Test, is_replaced: Test
) -> list[BoundSymbol]:
    """Unfused, the steps would each be a pass over memory. So only what an executor fuses is spelled out."""

    def spelled_out(op: BoundSymbol) -> list[BoundSymbol] | None:
        return rewrite(op, _log_softmax) if is_wanted(op) and is_fused(op) else None

    def is_wanted(bound: BoundSymbol) -> bool:
        return any(map(_has_long_rows, bound.operators())) and not is_replaced(bound)

    return apply_rules(bound_symbols, [Rule(OperatorPattern(_LOG_SOFTMAX), spelled_out)], enters=is_wanted)


def _has_long_rows(op: BoundSymbol) -> bool:
    if op.sym.fn is not _LOG_SOFTMAX or (op.mode and op.mode.is_saved):
        return False
    x, dim, _ = op.args
    return x.ndim > 0 and hint(x.shape[dim]) >= _SHORTEST_ROW and are_same(x.strides, op.output.strides)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)
