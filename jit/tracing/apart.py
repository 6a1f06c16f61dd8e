"""Let kernels write to inputs, under a guard that those share no memory with other inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from sferic.ir.private import torch_private
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.runtime.overlap import LieApart, overlapping
from sferic.ir.symbols import BoundSymbol
from sferic.tracing.counts import Counts

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def guard_apart(tracer: Tracer, lines: Sequence[BoundSymbol]) -> frozenset[Storage]:
    """An input that overlaps another in this call gets no guard, and torch writes to it, in order."""
    operators = (op for line in lines for op in (line, *line.operators()))
    written = {tensor.storage for op in operators for tensor in op.writes if tensor.storage.is_input}
    if not any(getattr(executor, "fuses_writes", False) for executor in tracer.executors):
        written.clear()
    counts = tracer.ambient.tracker(Counts)
    written.update(counter.storage for counter in counts.numbers)  # which need the same guard
    if not written:
        return frozenset()
    reals = {p: real for p, real in tracer.recorder.tensors.inputs.items() if type(p) is TensorProxy}
    with tracer.recorder.paused(), torch_private.no_torch_function():
        shared = overlapping(list(reals.values()))
    counts.require_apart({proxy for i, proxy in enumerate(reals) if i in shared})
    apart = {p: real for i, (p, real) in enumerate(reals.items()) if p.storage in written and i not in shared}
    if apart and len(reals) > 1:
        guard = LieApart(len(apart), all(proxy.layout.is_static for proxy in reals))
        tensors: list[torch.Tensor] = list((apart | reals).values())
        tracer.provenance.check(
            f"{{}}({', '.join(['{}'] * len(tensors))})",
            guard,
            *map(tracer.source_of, tensors),
            label="the written inputs share no memory with other inputs",
        )
    return frozenset(proxy.storage for proxy in apart)
