"""The report as text."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from sferic.diagnostics.explanation import explanation, final_backward_traces
from sferic.diagnostics.report.recording import Recording
from sferic.ir.trace import Trace

_MOST_KERNELS = 10


def format_report(recording: Recording) -> str:
    lines = []
    for function, calls in recording.functions.items():
        lines += ["", function.name + (f" (eager calls: {calls.eager})" if calls.eager else "")]
        lines += [f"  {line}" for line in explanation(function)]
        entries = [entry for _, entry in calls.versions]
        lines += _times("forward", [entry.unit.traces[-1:] for entry in entries], recording)
        lines += _times("backward", list(map(final_backward_traces, entries)), recording)
    # A name or a message of the user's must not drive the terminal.
    printable = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return "\n".join(printable) or "Sferic: no jitted function was called."


def _times(direction: str, versions: list[list[Trace]], recording: Recording) -> Iterator[str]:
    """A run of a version may be one of each of several traces."""
    timings = [recording.timing(trace) for traces in versions for trace in traces]
    runs = sum(max((recording.timing(trace).runs for trace in traces), default=0) for traces in versions)
    seconds: dict[str, float] = collections.defaultdict(float)
    for timing in timings:
        for bound, median in timing.seconds().items():
            seconds[bound.sym.name] += median * timing.runs / runs
    if total := sum(seconds.values()):
        yield f"  Time in {direction}, over {runs} {'run' if runs == 1 else 'runs'}: {_duration(total)}"
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_KERNELS]:
            yield f"    {_duration(seconds[name]):>9} {seconds[name] / total:4.0%}  {name}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
