"""Look at what a jitted function did."""

from __future__ import annotations

import dataclasses
import types
from typing import Any

from sferic.diagnostics.explanation import explanation
from sferic.entry import Entry
from sferic.function import JittedFunction, Stats
from sferic.ir.trace import Trace
from sferic.module import JittedModule


def _functions(jitted: Any) -> list[JittedFunction]:
    """Its own first. A module also has those of the submodules that its methods have called."""
    target = jitted.__func__ if isinstance(jitted, types.MethodType) else jitted
    if isinstance(target, JittedModule):
        return [target.sferic_function, *target.sferic_submodules.functions.values()]
    if not isinstance(target, JittedFunction):
        raise TypeError(f"expected something made by sferic.jit, got {type(jitted).__name__}")
    return [target]


def _last(jitted: Any) -> list[Entry]:
    """Several if the call ran in pieces. The one that ran most often comes last."""
    function = _functions(jitted)[0]
    if function.last is None and isinstance(jitted, JittedModule):
        function = jitted.sferic_submodules.last or function
    if function.last is None:
        fallbacks = function.stats.fallbacks
        why = f"it ran eagerly: {fallbacks[-1]}" if fallbacks else "no call to it has finished tracing"
        raise ValueError(f"the jitted function has no trace, because {why}")
    runs = function.pieces.runs_up_to(function.last)
    return sorted(runs, key=lambda entry: (runs[entry], len(entry.unit.traces[0].bound_symbols)))


def last_traces(jitted: Any) -> list[Trace]:
    """The computation of the last compiled call after each pass: first as interpreted, last as executed.

    The pieces of a call with a loop follow each other, and the one that ran most often comes last.
    """
    return [trace for entry in _last(jitted) for trace in entry.unit.traces]


def last_prologue_traces(jitted: Any) -> list[Trace]:
    """The guards of the last compiled call. Many print as a summary, and `format()` gives them all."""
    return [entry.guards.prologue for entry in _last(jitted)]


def last_backward_traces(jitted: Any) -> list[Trace]:
    """The backward pass of the last compiled call after each pass. Empty if that call needed no gradients.

    A call with several results, or under autocast, may have several backward traces. They follow each other
    in the list, and the one that has the most work comes last.
    """
    plans = [entry.unit.training.plan for entry in _last(jitted) if entry.unit.training]
    groups = [traces for plan in plans for traces in plan.backward_traces]
    groups.sort(key=lambda traces: len(traces[0].bound_symbols))
    return [trace for traces in groups for trace in traces]


def last_epilogue_traces(jitted: Any) -> list[Trace]:
    """The Python effects of the last compiled call. Empty if the computation's result is all there is."""
    return [entry.epilogue_trace for entry in _last(jitted) if entry.epilogue_trace is not None]


def stats(jitted: Any) -> Stats:
    """The counts so far. Later calls do not change the object that this returns."""
    own, *others = (dataclasses.asdict(function.stats) for function in _functions(jitted))
    return Stats(**{name: sum((other[name] for other in others), count) for name, count in own.items()})


class Explanation(str):
    def __repr__(self) -> str:
        return str(self)


def explain(jitted: Any) -> Explanation:
    """Why each compilation and fallback happened, and who runs what in each trace, and why."""
    own, *others = _functions(jitted)
    lines = explanation(own)
    for function in others:
        lines += ["", f"{function.name}, called by one of the module's methods:", *explanation(function)]
    return Explanation("\n".join(lines))
