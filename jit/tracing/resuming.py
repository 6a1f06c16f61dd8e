"""Carry frames from the trace that suspends a call to the one that resumes it.

A trace guards only the variables that it reads, and its epilogue hands the others on as they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sferic.interpreter import flow, iterators
from sferic.interpreter.frame import NULL, Frame
from sferic.interpreter.suspension import Site, Suspended
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import current_value
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import is_traced
from sferic.tracing.deferred import is_unknown
from sferic.tracing.sources import Source
from sferic.tracing.unread import Variables

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def resumed_frames(m: Tracer, site: Site, suspended: Suspended, source: Source) -> list[Frame]:
    """The outermost first. `source` finds `suspended`."""
    m.provenance.pin(NULL, "NULL")
    frames, values, start = site.frames(m, suspended.values), Source("{}.values", source), 0
    for frame in frames:
        m.provenance.pin(frame.globals, frame.globals.get("__name__", "globals")).is_namespace = True
        names = _names(frame)
        sources = [_source(values, index, frame, name) for index, name in enumerate(names, start)]
        count, start = len(frame.names), start + len(names)
        frame.variables = variables = Variables(m, frame.variables)
        variables.sources.update(enumerate(sources[:count]))
        frame.stack = list(map(m.provenance.adopt_varying, frame.stack, sources[count:]))
    return frames


def _names(frame: Frame) -> list[str]:
    return [*frame.names, *(f"pending{depth}" for depth in range(len(frame.stack)))]


def _place(frame: Frame, name: str) -> str:
    return f"{frame.code.co_name}.{name}"


def _source(values: Source, index: int, frame: Frame, name: str) -> Source:
    label = _place(frame, name).replace("{", "{{").replace("}", "}}")
    return Source("{}[{}]", values, index, label=label, key=None if name == "self" else name)


def suspended_values(m: Tracer, frames: Sequence[Frame]) -> tuple[Any, ...]:
    """What the epilogue is to build. A variable that was never read appears as its source."""
    m.provenance.pin(NULL, "NULL")
    converted: dict[int, tuple[Any, Any]] = {}

    def convert(value: Any) -> Any:
        """An iterator that anything else holds as well is met there as it is, and cannot be rebuilt."""
        if id(value) not in converted and m.provenance.find(value) is None:
            converted[id(value)] = value, iterators.equivalent(value, convert) or value
        return converted.get(id(value), (value,))[-1]

    values: list[Any] = []
    for frame in frames:
        looping = {at for head, at in frame.iterators.items() if _is_in_loop(frame, head)}
        stack = (convert(value) if at in looping else value for at, value in enumerate(frame.stack))
        values += (own := [*_variables(m, frame), *stack])
        for name, value in zip(_names(frame), own):
            if is_traced(value):
                m.variation.keep_symbolic(_place(frame, name), current_value(from_torch(value)))
    return tuple(values)


def _is_in_loop(frame: Frame, head: int) -> bool:
    return head <= frame.position < frame.instructions[head].value


def _variables(m: Tracer, frame: Frame) -> Iterator[Any]:
    """A tensor, a number or a text that nothing will read need not be computed."""
    variables = frame.variables if type(frame.variables) is Variables else Variables(m, frame.variables)
    for index, value in enumerate(list.__iter__(variables)):
        is_tensor = type(value) is StandIn and not weakref.getweakrefcount(value)
        is_computed = is_tensor or is_unknown(value)
        if is_computed and not _may_read(frame, frame.names[index]):
            yield None
        else:
            yield variables.sources.get(index) or variables[index]


def _may_read(frame: Frame, name: str) -> bool:
    """The instruction before counts too: it may be a call that has yet to return, and may raise."""
    return any(flow.may_read(frame.code, max(0, frame.position - back), name) for back in (0, 1))
