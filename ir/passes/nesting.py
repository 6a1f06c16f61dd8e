"""Traces as operands of other traces' lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from sferic.ir.control import CALL
from sferic.ir.errors import InvalidTraceError
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import RETURN, BoundSymbol, Effect, TraceBase, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import map_leaves


def outline(trace: Trace, lines: Sequence[BoundSymbol], name: str = "body") -> Trace:
    """The trace with a run of its lines moved into a nested trace, and one line that calls that.

    A nested trace is closed. Each tensor and each number variable that it needs is one of its arguments.
    """
    body = trace.bound_symbols
    start = body.index(lines[0]) if lines and lines[0] in body else 0
    if not lines or list(lines) != body[start : start + len(lines)] or lines[-1].sym is RETURN:
        raise InvalidTraceError("outline takes lines that follow each other in the trace, without its return")
    if impure := [line for line in lines if line.writes or line.effects & ~Effect.RAISES]:
        raise InvalidTraceError(f"`{impure[0]}` cannot be nested, since it writes or has another effect")
    before, after = body[:start], body[start + len(lines) :]
    made, used_later = _results(lines), {proxy for line in after for proxy in line.operands}
    needed = dict.fromkeys((*(proxy for line in lines for proxy in line.operands), *variables_of(lines)))
    args = tuple(proxy for proxy in needed if proxy not in made)
    results = tuple(proxy for proxy in made if proxy in used_later)
    nested = Trace(name, args, [*lines, RETURN.bind(results)], "Outlined", trace.mode, trace.names)
    call = CALL.bind(nested, *args, output=results).replace(
        effects=Effect.RAISES if any(line.effects for line in lines) else Effect.NONE,
        differentiable=any(line.differentiable for line in lines),
        mode=trace.mode,
        location=lines[0].location,
    )
    return trace.derive([*before, call, *after], trace.origin)


def all_lines(trace: TraceBase) -> Iterator[BoundSymbol]:
    """Those of the traces that it calls too."""
    for bound in trace.bound_symbols:
        yield bound
        for body in bound.nested_traces if bound.sym.has_bodies else ():
            yield from all_lines(body)


def _results(lines: Iterable[BoundSymbol]) -> dict[Proxy, None]:
    return {proxy: None for line in lines for proxy in line.results}


def with_bodies(bound: BoundSymbol, transform: Callable[[Trace], Trace]) -> BoundSymbol:
    """The line itself, if the pass changes none of the traces that it calls."""
    if not bound.sym.has_bodies:
        return bound
    changed = bound.replace(args=map_leaves(transform, bound.args, Trace))
    return bound if changed.nested_traces == bound.nested_traces else changed


def map_nested(trace: Trace, transform: Callable[[Trace], Trace]) -> Trace:
    """Apply a pass to the traces that this one calls.

    It leaves a trace that is handed to a function of the user's, which may call it on any layouts.
    """

    def transformed(bound: BoundSymbol) -> BoundSymbol:
        return bound if bound.differentiable else with_bodies(bound, transform)

    return trace.derive(map(transformed, trace.bound_symbols), trace.origin)
