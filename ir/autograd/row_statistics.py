"""Spell out a log-softmax, so that the backward pass can save its two numbers per row and skip a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from sferic.ir.recording.rewrite import rewrite
from sferic.ir.sizes import are_same, hint
from sferic.ir.symbols import BoundSymbol, Level

_SHORTEST_ROW = 64

Test = Callable[[BoundSymbol], bool]


def with_row_statistics(
    bound_symbols: Iterable[BoundSymbol], is_fused: Test, is_replaced: Test
) -> list[BoundSymbol]:
    """Unfused, the steps would each be a pass over memory. So only what an executor fuses is spelled out."""
    result = []
    for bound in bound_symbols:
        if not any(map(_has_long_rows, bound.operators())) or is_replaced(bound):
            result.append(bound)
        elif bound.sym.level is Level.CALL:
            parts = with_row_statistics(bound.subsymbols, is_fused, is_replaced)
            result.append(bound.replace(subsymbols=tuple(parts)))
        else:
            result += rewrite(bound, _log_softmax) if is_fused(bound) else [bound]
    return result


def _has_long_rows(op: BoundSymbol) -> bool:
    if op.sym.fn is not torch.ops.aten._log_softmax.default:
        return False
    x, dim, _ = op.args
    return x.ndim > 0 and hint(x.shape[dim]) >= _SHORTEST_ROW and are_same(x.strides, op.output.strides)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)
