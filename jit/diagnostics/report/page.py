"""The report as one HTML page that needs nothing else.

The page is a fixed program and a block of JSON. The program puts strings into the document only as text,
and the page's policy forbids every other script and all loading.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import linecache
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sferic.diagnostics import explanation
from sferic.diagnostics.explanation import shortened
from sferic.diagnostics.report.recording import Calls, Recording
from sferic.entry import Entry
from sferic.executors.api import Executor
from sferic.function import JittedFunction
from sferic.ir.location import Location
from sferic.ir.passes.memory import memory_curve
from sferic.ir.printer import Printer
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import DELETE, RETURN, BoundSymbol, Level
from sferic.ir.trace import Trace

_MOST_VERSIONS = 8  # of one function, with their traces. The others are only listed.


def format_page(recording: Recording, title: str) -> str:
    data = json.dumps(_Contents(recording).build(title), separators=(",", ":")).replace("<", "\\u003c")
    page, style, script = (
        Path(__file__).with_name(f"page.{suffix}").read_text(encoding="utf-8")
        for suffix in ("html", "css", "js")
    )
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return string.Template(page).substitute(policy=policy, style=style, script=script, data=data)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _tree(bound: BoundSymbol, with_prims: bool = False) -> Iterator[BoundSymbol]:
    yield bound
    if with_prims or bound.sym.level is Level.CALL:
        for part in bound.parts:
            yield from _tree(part, with_prims)


def _joined(traces: Sequence[Trace], results: Any) -> Trace:
    """Not to be run, since two of the traces may each make the same value."""
    args = tuple(dict.fromkeys(arg for trace in traces for arg in trace.args))
    body = [bound for trace in traces for bound in trace.bound_symbols[:-1]]
    ending = RETURN.bind(results)
    return dataclasses.replace(traces[0], args=args, bound_symbols=[*body, ending])


class _Contents:
    """Lines are linked by the `places` in the source that they come from, and by the `values` they make."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._files: dict[str, int] = {}
        self._values: dict[Proxy, int] = {}
        self._written_as: dict[Proxy, BoundSymbol] = {}  # the earliest line that each value is inside
        self._lines: dict[str, int] = {}  # as JSON. Most are the same from one pass to the next.
        self._listings: dict[tuple[str, ...], int] = {}  # the layers of a model share their kernels

    def build(self, title: str) -> dict[str, Any]:
        functions = [self._function(*item) for item in self._recording.functions.items()]
        files = [
            {"name": name, "lines": [line.rstrip("\n") for line in linecache.getlines(name)]}
            for name in self._files
        ]
        shared = {"lines": list(map(json.loads, self._lines)), "listings": list(self._listings)}
        return {"title": title, "functions": functions, "files": files, **shared}

    def _place(self, location: Location | None) -> list[str]:
        if location is None:
            return []
        return [f"{self._files.setdefault(location.filename, len(self._files))}:{location.line}"]

    def _links(self, bound: BoundSymbol) -> dict[str, Any]:
        parts = list(_tree(bound))
        work = [part for part in parts if not part.is_view] or parts
        return {
            "places": list(dict.fromkeys(place for part in work for place in self._place(part.location))),
            "values": [self._values.setdefault(p, len(self._values)) for part in parts for p in part.results],
        }

    def _function(self, function: JittedFunction, calls: Calls) -> dict[str, Any]:
        runs = {entry: self._recording.timing(entry.unit.traces[-1]).runs for _, entry in calls.versions}
        shown = sorted(runs, key=runs.__getitem__, reverse=True)[:_MOST_VERSIONS]
        versions = [
            {
                "reason": compilation.reason,
                "stages": compilation.seconds,
                "runs": runs[entry],
                "remarks": [
                    *(f"Fixed: {why}" for why in compilation.fixed_because),
                    *explanation.remarks(entry),
                ],
                "programs": self._programs(entry, function.options.executors) if entry in shown else [],
            }
            for compilation, entry in calls.versions
        ]
        fallbacks = [
            {"text": text, "places": self._place(at)} for text, at in function.fallbacks.places.items()
        ]
        counts = {"hits": function.stats.hits, "eager": calls.eager}
        return {"name": function.name, "versions": versions, "fallbacks": fallbacks, **counts}

    def _programs(self, entry: Entry, executors: Sequence[Executor]) -> list[dict[str, Any]]:
        programs = [self._program("Forward", [entry.unit.traces], entry.unit.traces[-1].output, executors)]
        if entry.unit.training is not None and entry.unit.training.plan.backward_traces:
            plan = entry.unit.training.plan
            gradients = [
                gradient
                for segment, traces in zip(plan.segments, plan.backward_traces)
                for source, gradient in zip(segment.inputs, traces[-1].output)
                if source in entry.unit.training.sources  # the others pass from one segment to the next
            ]
            programs.append(self._program("Backward", plan.backward_traces, gradients, executors))
        for name, trace in (("Guards", entry.guards.prologue), ("Effects", entry.epilogue_trace)):
            if trace is not None:
                programs.append({"name": name, "passes": [self._pass([trace], {})], "operations": []})
        return programs

    def _pass(self, traces: Sequence[Trace], numbers: dict[BoundSymbol, int]) -> dict[str, Any]:
        lines = []
        for trace in traces:
            for text, bound in [*Printer(trace.names).function(trace)[1:], ("", None)]:
                line: dict[str, Any] = {"text": text}
                if bound is not None and bound.sym is not DELETE and not text.endswith(":"):
                    line |= {key: value for key, value in self._links(bound).items() if value}
                    line |= {"operation": numbers[bound]} if bound in numbers else {}
                lines.append(self._lines.setdefault(json.dumps(line), len(self._lines)))
        return {"origin": traces[0].origin, "lines": lines[:-1]}

    def _program(
        self, name: str, segments: list[list[Trace]], results: Any, executors: Sequence[Executor]
    ) -> dict[str, Any]:
        """Each of the segments, which run one after the other, is given after each pass."""
        *earlier, finals = zip(*segments)
        for line in (b for traces in earlier[-2::-1] for t in traces for b in t.bound_symbols):  # unclaimed
            self._written_as |= {p: line for part in _tree(line, with_prims=True) for p in part.results}
        whole = _joined(finals, results)
        memory, reasons = memory_curve(whole), dict(explanation.refusals(whole, executors))
        reasons.update(explanation.seams(whole))
        seconds = {b: time for trace in finals for b, time in self._recording.timing(trace).seconds().items()}
        work = [bound for bound in whole.bound_symbols[:-1] if bound.sym is not DELETE]
        operations = [
            self._operation(bound, whole)
            | {
                "seconds": seconds.get(bound),
                "bytes": memory[bound],
                "reason": shortened(reasons.get(bound, "")),
            }
            for bound in work
        ]
        numbers = {bound: number for number, bound in enumerate(work)}
        passes = [*(self._pass(traces, {}) for traces in earlier), self._pass(finals, numbers)]
        return {"name": name, "passes": passes, "operations": operations}

    def _call_behind(self, part: BoundSymbol) -> BoundSymbol:
        return next((self._written_as[p] for p in part.results if p in self._written_as), part)

    def _part(self, part: BoundSymbol) -> dict[str, Any]:
        links, call = self._links(part), self._call_behind(part)
        return {**links, "name": call.sym.name, "values": links["values"] + self._links(call)["values"]}

    def _operation(self, bound: BoundSymbol, trace: Trace) -> dict[str, Any]:
        executor: Any = bound.sym.executor
        listing = executor.listing(bound) if executor else []
        is_generated = bool(listing)
        if not is_generated:
            printer = Printer(trace.names)
            listing = [(printer.statement(part), part) for part in bound.subsymbols or [bound]]
        parts = {part: number for number, part in enumerate(dict.fromkeys(p for _, p in listing if p))}
        return {
            "name": bound.sym.name,
            "executor": executor.name if executor else "",
            "generated": is_generated,
            "listing": self._listings.setdefault(tuple(text for text, _ in listing), len(self._listings)),
            "parts": [self._part(part) if is_generated else self._links(part) for part in parts],
            "partOfLine": [parts[part] if part else -1 for _, part in listing],
            "outputs": [
                {
                    "text": repr(proxy),
                    "name": self._call_behind(source).sym.name,
                    "places": self._place(source.location),
                }
                for proxy in bound.results
                for source in [bound.source_of(proxy)]
            ],
            **self._links(bound),
        }
