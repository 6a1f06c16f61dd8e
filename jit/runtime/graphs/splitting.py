"""Cut a trace at the lines that no graph can hold. Each run of the others becomes a trace of its own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.proxies import Proxy, Storage, TensorProxy, with_inner
from sferic.ir.symbols import DELETE, RETURN, BoundSymbol, Symbol, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves
from sferic.runtime.graphs.results import PASSED_ON, shown_results
from sferic.runtime.graphs.safety import launch_count

FEWEST_LAUNCHES = 3  # of a part. A replay and the copies around it are as many.


def split(trace: Trace, left_out: Collection[BoundSymbol], runner_of: Callable[[Trace], Any]) -> Trace:
    """The trace with one line for each part, which calls what `runner_of` has made of that part."""
    *lines, ending = (bound for bound in trace.bound_symbols if bound.sym is not DELETE)
    runs = [list(run) for _, run in itertools.groupby(lines, left_out.__contains__)]
    needs = [_needed_by(run) for run in (*runs, [ending])]
    last_use = {proxy: position for position, needed in enumerate(needs) for proxy in needed}
    shown, defined, body = _shown_storages(trace), set(trace.args), []
    for position, run in enumerate(runs):
        made = [proxy for bound in run for proxy in bound.results]
        if run[0] in left_out or launch_count(run) < FEWEST_LAUNCHES:
            body += run
        else:
            args = tuple(proxy for proxy in needs[position] if proxy in defined)
            results = tuple(proxy for proxy in made if last_use.get(proxy, 0) > position)
            roles = tuple("result" if getattr(p, "storage", None) in shown else PASSED_ON for p in results)
            own = [*run, RETURN.bind(results)]
            part = dataclasses.replace(
                trace, args=args, bound_symbols=own, result_roles=roles, preparation=None
            )
            call = Symbol("graph", runner_of(delete_after_last_use(part))).bind(*args, output=results)
            body.append(call.replace(mode=trace.mode, location=run[0].location))
        defined.update(made)
    return delete_after_last_use(trace.derive([*body, ending], trace.origin))


def _needed_by(lines: Sequence[BoundSymbol]) -> dict[Proxy, None]:
    return dict.fromkeys((*(proxy for bound in lines for proxy in bound.operands), *variables_of(lines)))


def _shown_storages(trace: Trace) -> set[Storage]:
    """The memory that the caller gets to keep."""
    shown = shown_results(trace.output, trace.result_roles)
    return {p.storage for p in with_inner(leaves(shown, Proxy)) if isinstance(p, TensorProxy)}
