"""Compute once what the program computes twice."""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.passes.rewriting import Substitution
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.ir.tree import signature


def remove_common_subexpressions(trace: Trace) -> Trace:
    written, returned = trace.written_storages(), trace.returned_storages()
    writes_input = any(storage.is_input for storage in written)

    def is_written(proxy: Any) -> bool:
        if not isinstance(proxy, TensorProxy):
            return False
        return proxy.storage in written or (writes_input and proxy.storage.is_input)

    def can_merge(bound: BoundSymbol) -> bool:
        # Results that the caller gets must stay distinct tensors, and a write makes equal calls differ.
        return (
            bool(bound.results)
            and not (bound.writes or bound.differentiable or bound.effects & ~Effect.RAISES)
            and all(isinstance(p, TensorProxy) and p.storage not in returned for p in bound.results)
            and not any(map(is_written, (*bound.operands, *bound.results)))
        )

    substitution, seen, kept = Substitution(), {}, []  # type: ignore[var-annotated]
    for original in trace.bound_symbols:
        bound = substitution.apply(original)
        if can_merge(original):
            key = (bound.sym, bound.mode, signature((bound.args, bound.kwargs), _identity))
            if (earlier := seen.setdefault(key, bound)) is not bound:
                for old, new in zip(original.results, earlier.results, strict=True):
                    substitution.replace(old, new)
                continue
        kept.append(bound)
    return trace.derive(kept, "Made by common subexpression removal")


def _identity(leaf: Any) -> Any:
    return (str, leaf) if isinstance(leaf, str) else leaf if isinstance(leaf, torch.device) else id(leaf)
