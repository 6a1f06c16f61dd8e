"""Put into words what a jitted function did, and why."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sferic.entry import Entry
from sferic.executors.api import Executor, FusionExecutor
from sferic.function import JittedFunction
from sferic.ir.passes.nesting import all_lines
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import DELETE, BoundSymbol, Effect
from sferic.ir.trace import Trace

_MOST_PLACES = 3
_REACHES_OTHERS = "a custom backward uses a tensor that needs gradients and is no input of the call"
_INSTALLED = re.compile(r"\S*[/\\](?:site|dist)-packages[/\\]")  # the start of a library's path


def explanation(function: JittedFunction) -> list[str]:
    counts = function.stats
    lines = [f"{counts.compiles} compiled, {counts.hits} cache hits, {len(counts.fallbacks)} fallbacks"]
    stages: collections.Counter[str] = collections.Counter()
    for number, compilation in enumerate(function.compilations, 1):
        origin = ", loaded from disk" if compilation.entry in function.store.loaded else ""
        seconds = sum(compilation.seconds.values())
        lines.append(f"Compilation {number} ({seconds:.2f} s{origin}): {compilation.reason}")
        lines += [f"  {remark}" for remark in function.store.remarks_on(compilation.entry)]
        lines += [f"  Fixed, though it varies: {reason}" for reason in compilation.fixed_because]
        if repeated := compilation.entry.repeated:
            calls = ", ".join(f"{count} x {name}" for name, count in repeated.items())
            lines.append(f"  Repeated without interpreting: {calls}")
        stages.update(compilation.seconds)
    if stages:
        lines.append(f"Compile time: {_shares(stages)}")
    lines += [f"Ran eagerly: {r}. {function.fallbacks.hints.get(r, '')}".rstrip() for r in counts.fallbacks]
    lines += [f"A bug in Sferic, worth reporting: {bug}" for bug in counts.internal_errors]
    if function.agreement is not None and (peaks := function.agreement.worst_peaks):
        estimates = ", ".join(f"{peak:,} with rank {rank}'s" for rank, peak in peaks.items())
        lines.append(
            f"The ranks agreed on rank {function.agreement.winner}'s plan of what to save. "
            f"The worst rank's peak, in bytes: {estimates}"
        )
    return list(map(shortened, [*lines, *_accounts(function)]))


def _accounts(function: JittedFunction) -> list[str]:
    """Who runs what in each trace. Traces that do the same are described once."""
    executors, lines = function.options.executors, []
    runs = {} if function.last is None else function.pieces.runs_up_to(function.last)
    first_with: dict[tuple[str, ...], int] = {}
    for number, compilation in enumerate(function.compilations, 1):
        entry = compilation.entry
        account = (
            *_account_of(entry.unit.traces[-1:], executors, "ran", ""),
            *remarks(entry),
            *_account_of(final_backward_traces(entry), executors, "runs in backward", " in backward"),
            *_derivatives_of(entry),
            *(line for graphed in entry.unit.graphed for line in graphed.describe()),
        )
        if len(function.compilations) > 1:
            cause = f", forced by {compilation.location.in_full()}" if compilation.location else ""
            start = f", which goes on at {compilation.site.location}" if compilation.site else ""
            lines += ["", f"Trace {number}{start}{_when_run(runs, entry)}{cause}"]
        first = first_with.setdefault(account, number)
        lines += account if first == number or entry.unit.graphed else [f"It runs the same as trace {first}."]
    return lines


def _when_run(runs: dict[Entry, int], entry: Entry) -> str:
    if entry not in runs:
        return ""
    if len(runs) == 1:
        return ", which ran last"
    return f", which ran {'once' if runs[entry] == 1 else f'{runs[entry]} times'} in the last call"


def _derivatives_of(entry: Entry) -> Iterator[str]:
    """Their lines are those of generated code, so no places are given."""
    for order, derivative in entry.unit.training.derivatives() if entry.unit.training else ():
        if (jitted := derivative.jitted) is None:
            continue
        reasons = [*jitted.stats.fallbacks, *[_REACHES_OTHERS] * derivative.reaches_others]
        yield from (f"Torch's autograd runs a derivative of order {order} unfused: {r}" for r in reasons[:1])
        if jitted.last is not None and not derivative.reaches_others:
            yield from _counts(jitted.last.unit.traces[-1:], f"ran for a derivative of order {order}")
            yield from _counts(final_backward_traces(jitted.last), f"runs for one of order {order + 1}")


def shortened(text: str) -> str:
    return _INSTALLED.sub("", text)


def final_backward_traces(entry: Entry) -> list[Trace]:
    training = entry.unit.training
    return [] if training is None else [traces[-1] for traces in training.plan.backward_traces]


def remarks(entry: Entry) -> list[str]:
    """On gradients that no backward trace computes."""
    lines = []
    if tracked := sum(bound.differentiable for bound in entry.unit.traces[-1].bound_symbols):
        lines.append(f"{tracked} operations stay with torch's autograd, unfused: {entry.unit.needs_autograd}")
    if (training := entry.unit.training) is not None:
        reasons = filter(None, (segment.untraced for segment in training.plan.segments))
        lines += [f"Backward runs the call again under torch's autograd: {reason}" for reason in reasons]
    return lines


def _shares(stages: Mapping[str, float]) -> str:
    by_time = sorted(stages.items(), key=lambda item: -item[1])
    return ", ".join(f"{seconds:.3f} s {stage}" for stage, seconds in by_time if seconds >= 0.0005)


def _counts(traces: list[Trace], verb: str) -> list[str]:
    shares: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for bound in (bound for trace in traces for bound in all_lines(trace)):
        if bound.sym.executor is not None:
            shares[bound.sym.executor.name][bound.sym.name] += 1
    lines = []
    for executor, operations in shares.items():
        lines.append(f"The {executor} executor {verb}:")
        lines += [f"  {count:4} x {name}" for name, count in operations.most_common()]
    return lines


def _account_of(traces: list[Trace], executors: Sequence[Executor], verb: str, where: str) -> list[str]:
    lines = _counts(traces, verb)
    lines += _grouped(f"Left to torch{where}:", (r for trace in traces for r in refusals(trace, executors)))
    return lines + _grouped(
        f"Kernels that are not fused with the next{where}:", (r for trace in traces for r in seams(trace))
    )


def _grouped(heading: str, reasons: Iterable[tuple[BoundSymbol, str]]) -> list[str]:
    groups = collections.defaultdict(list)
    for bound, reason in reasons:
        groups[bound.sym.name, reason].append(bound.location)
    lines = [heading] if groups else []
    for (name, reason), locations in groups.items():
        places = [str(location) for location in dict.fromkeys(locations) if location]
        if len(places) > _MOST_PLACES:
            places[_MOST_PLACES:] = ["..."]
        lines += [
            f"  {len(locations):4} x {name}{' at ' if places else ''}{', '.join(places)}",
            f"{'':9}{reason}",
        ]
    return lines


def refusals(trace: Trace, executors: Sequence[Executor]) -> Iterator[tuple[BoundSymbol, str]]:
    """Each operation that the last executor got although there were others, with the reason."""
    *choosy, last_resort = executors
    read = {proxy for bound in trace.bound_symbols if bound.sym is not DELETE for proxy in bound.operands}
    for bound in trace.bound_symbols:
        is_work = bound.writes or any(hasattr(proxy, "layout") for proxy in bound.results)
        if bound.sym.has_bodies and not bound.differentiable:
            yield from (refusal for body in bound.nested_traces for refusal in refusals(body, executors))
        elif choosy and bound.sym.executor is last_resort and is_work and not bound.is_view:
            yield bound, _why_refused(bound, choosy, read, trace)


def _why_refused(bound: BoundSymbol, executors: Sequence[Executor], read: set[Proxy], trace: Trace) -> str:
    if bound.differentiable:
        return "torch's autograd must see it run"
    if not bound.writes and read.isdisjoint(bound.results) and bound.effects == Effect.RAISES:
        return "its result is unused, and it runs only because it may raise"
    reasons = []
    may_overlap = any(t.storage.is_input and t.storage not in trace.apart for t in bound.writes)
    for executor in executors:
        if bound.writes and isinstance(executor, FusionExecutor) and not executor.fuses_writes:
            reasons.append(f"{executor.name}: it fuses nothing that writes to a tensor")
        elif isinstance(executor, FusionExecutor) and may_overlap:
            reasons.append("it writes to an input that may share memory with another")
        elif reason := executor.why_not(bound):
            reasons.append(f"{executor.name}: {reason}")
    return "; ".join(dict.fromkeys(reasons)) or "no other executor takes it"


def seams(trace: Trace) -> Iterator[tuple[BoundSymbol, str]]:
    """Each kernel whose result another kernel reads from memory, with the reason that it ends there."""
    producer: dict[Proxy, BoundSymbol] = {}
    found: dict[BoundSymbol, str] = {}
    for bound in trace.bound_symbols:
        if bound.is_view and bound.operands[0] in producer:
            producer.update(dict.fromkeys(bound.results, producer[bound.operands[0]]))
        elif bound.note is not None and isinstance(bound.sym.executor, FusionExecutor):
            found |= {producer[p]: str(producer[p].note) for p in bound.operands if p in producer}
            producer.update(dict.fromkeys(bound.results, bound))
    yield from found.items()
