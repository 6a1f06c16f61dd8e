"""Estimate how much memory a trace needs."""

from __future__ import annotations

import itertools

from sferic.ir.proxies import Storage, TensorProxy, with_inner
from sferic.ir.sizes import current_value
from sferic.ir.symbols import DELETE, BoundSymbol
from sferic.ir.trace import Trace


def peak_memory(trace: Trace) -> int:
    """The most bytes that the trace's tensors take at once, if each is freed after its last use.

    Inputs and parameters are left out, because the caller holds them anyway. Activations that a backward
    trace is given count. So does nothing that a library allocates for the length of one call.
    Symbolic sizes count with the values that they had in the call that was traced.
    """
    if not isinstance(trace, Trace):
        raise TypeError(
            f"peak_memory takes a trace, such as last_traces(f)[-1], and got {type(trace).__name__}"
        )
    return max(_held(trace))


def memory_curve(trace: Trace) -> dict[BoundSymbol, int]:
    """The bytes that `peak_memory` counts while each operation runs."""
    return dict(zip((b for b in trace.bound_symbols if b.sym is not DELETE), _held(trace)[1:]))


def _held(trace: Trace) -> list[int]:
    """At the start, and then at each operation."""
    steps = [trace.args, *((*b.operands, *b.results) for b in trace.bound_symbols if b.sym is not DELETE)]
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for position, proxies in enumerate(steps):
        for proxy in with_inner(proxies):
            if isinstance(proxy, TensorProxy) and not proxy.storage.is_input:
                first.setdefault(proxy.storage, position)
                last[proxy.storage] = position
    changes = [0] * (len(steps) + 1)
    for storage in first:
        changes[first[storage]] += current_value(storage.nbytes)
        changes[last[storage] + 1] -= current_value(storage.nbytes)
    return list(itertools.accumulate(changes[:-1]))
