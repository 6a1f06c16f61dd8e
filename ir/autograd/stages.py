"""Cut a final backward trace into stages, each of which ends by giving some of the gradients.

The cuts are made between kernels, after fusion, so they change nothing of what is computed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from sferic.ir.autograd.segments import Segment
from sferic.ir.dataflow import prerequisites
from sferic.ir.distributed.collectives import is_collective
from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.proxies import NumberProxy, Proxy, Storage, TensorProxy, with_inner
from sferic.ir.sizes import hint
from sferic.ir.symbols import DELETE, RETURN, BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

LEAST_BYTES = 2**20  # of a stage's gradients. DDP's first bucket has as many.
_MOST_STAGES = 32


def choose_stages(segment: Segment, parameters: Collection[Proxy]) -> list[list[int]]:
    """For each stage, the positions among the segment's inputs of those whose gradients it gives."""
    everything = list(range(len(segment.inputs)))
    # Ranks whose traces differ could put DDP's collectives at different places among the trace's own.
    has_collectives = any(is_collective(op.sym.fn) for b in segment.bound_symbols for op in b.operators())
    if segment.error or segment.untraced or segment.is_opaque or has_collectives:
        return [everything]
    sizes = {i: _bytes(segment.inputs[i]) for i in everything if segment.inputs[i] in parameters}
    enough = max(LEAST_BYTES, sum(sizes.values()) / _MOST_STAGES)
    stages: list[list[int]] = [[]]
    filled = 0
    for position in sorted(sizes, key=segment.turns.__getitem__):
        if filled >= enough:
            stages.append([])
            filled = 0
        stages[-1].append(position)
        filled += sizes[position]
    stages[-1] += [i for i in everything if i not in sizes]
    return [everything] if len(stages) == 1 else stages


def cut_into_stages(trace: Trace, inputs: Sequence[Proxy], stages: list[list[int]]) -> list[Trace]:
    """Each returns its gradients, and then the arguments of the next."""
    gradients = [[trace.output[i] for i in positions] for positions in stages]
    # Whoever gets a gradient may change it or its parameter, so all other work on those must be done.
    given_away = [
        _storages([*own, *(inputs[i] for i in positions)]) for own, positions in zip(gradients, stages)
    ]
    bodies = list(
        _bodies([b for b in trace.bound_symbols[:-1] if b.sym is not DELETE], gradients, given_away)
    )
    last_use = {
        proxy: stage
        for stage, (body, own) in enumerate(zip(bodies, gradients))
        for proxy in (*(p for bound in body for p in bound.operands), *leaves(own, Proxy))
    }
    traces, args = [], trace.args
    for stage, (body, own) in enumerate(zip(bodies, gradients)):
        known = (*args, *(result for bound in body for result in bound.results))
        kept = tuple(p for p in known if last_use.get(p, 0) > stage or type(p) is NumberProxy)
        kept = kept if stage + 1 < len(stages) else ()
        lines = [*body, RETURN.bind((*own, *kept))]
        traces.append(
            delete_after_last_use(dataclasses.replace(trace, args=args, bound_symbols=lines, result_roles=()))
        )
        args = kept
    return traces


def _bodies(
    lines: list[BoundSymbol], gradients: list[list[Proxy | None]], given_away: list[set[Storage]]
) -> Iterator[list[BoundSymbol]]:
    """A stage runs what its gradients need, wherever fusion has left that, and in the trace's order."""
    earlier, done = prerequisites(lines), set[BoundSymbol]()
    touched = {bound: _storages([*bound.operands, *bound.results]) for bound in lines}
    for own, storages in zip(gradients[:-1], given_away):
        wanted = set(own)
        due = [b for b in lines if not wanted.isdisjoint(b.results) or not storages.isdisjoint(touched[b])]
        while due:
            if (bound := due.pop()) not in done:
                done.add(bound)
                due += earlier[bound]
        yield [bound for bound in lines if bound in done]
        lines = [bound for bound in lines if bound not in done]
    yield lines


def _storages(values: Sequence[Proxy | None]) -> set[Storage]:
    return {p.storage for p in with_inner(filter(None, values)) if isinstance(p, TensorProxy)}


def _bytes(tensor: Proxy) -> int:
    return sum(hint(p.numel()) * p.dtype.itemsize for p in with_inner([tensor]) if isinstance(p, TensorProxy))
