"""Record one iteration of a loop, and make it the body of a line that runs all of them.

The iteration runs on a symbolic index, and on placeholders for the tensors that it carries to the next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from sferic.ir.control import LOOP
from sferic.ir.layout import Layout
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.flatten_subclasses import needs_flattening
from sferic.ir.passes.scopes import close_calls, made_inside
from sferic.ir.proxies import NumberProxy, Proxy, Storage, TensorProxy
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.sizes import Size
from sferic.ir.symbols import RETURN, BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_REPEATABLE = Effect.RANDOM | Effect.RAISES


class Loop:
    """`key` names it from one attempt at a trace to the next. Its body runs `count` times, at least once."""

    def __init__(self, recorder: Recorder, key: Hashable, count: Size) -> None:
        self.recorder, self.key, self.count = recorder, key, count
        self.location, self.variable = recorder.host.location(), NumberProxy("index")
        recorder.numbers.keys[self.variable] = key
        self.index = recorder.numbers.solver.new_index(self.variable, count)

    def refuse(self, what: str) -> NoReturn:
        """Tracing begins again, and does not try to keep this loop."""
        self.recorder.failure = NeedsConcrete([self.key], f"a loop that {what}", self.location)
        raise self.recorder.failure

    def varies(self, layout: Layout) -> bool:
        return any(self.variable in part.spelling().variables for part in layout.symbolic_parts())


@dataclasses.dataclass(eq=False)
class Body:
    """The tables lead from an argument of the body to the tensor that the loop's line is given for it."""

    loop: Loop
    carried: dict[TensorProxy, TensorProxy] = dataclasses.field(default_factory=dict)
    scanned: dict[TensorProxy, TensorProxy] = dataclasses.field(default_factory=dict)  # a row for each index
    written: set[TensorProxy] = dataclasses.field(default_factory=set)  # carried, and changed in place
    lines: list[BoundSymbol] = dataclasses.field(default_factory=list)

    def carry(self, first: TensorProxy, is_written: bool = False) -> TensorProxy:
        layout = first.layout.packed() if is_written else first.layout
        nbytes = (layout.offset + layout.span) * layout.dtype.itemsize
        self.carried[placeholder := TensorProxy(layout, Storage(nbytes, is_input=True), first.hint)] = first
        if is_written:
            self.written.add(placeholder)
        return placeholder

    @contextmanager
    def recording(self) -> Iterator[None]:
        """No value is known in here, since it would be that of one iteration."""
        recorder = self.loop.recorder
        had_values, recorder.has_values = recorder.has_values, False
        try:
            with recorder.collecting(keep=False) as lines:
                yield
        finally:
            recorder.has_values = had_values
        self.lines += lines

    def made(self) -> set[Proxy]:
        return {proxy for line in self.lines for proxy in (*line.results, *made_inside(line))}

    def captured(self) -> list[Any]:
        """What the lines take from outside the loop."""
        own = {*self.made(), *self.carried, *self.scanned, self.loop.variable}
        used = (p for line in self.lines for op in (line, *line.operators()) for p in op.operands)
        return [proxy for proxy in dict.fromkeys(used) if proxy not in own]

    def captured_stand_ins(self) -> list[Any]:
        return self.loop.recorder.holders_of(self.captured())

    def check_effects(self) -> None:
        refuse = self.loop.refuse
        if any(map(needs_flattening, self.lines)):
            refuse("calls a tensor subclass or a custom function")
        for op in (op for line in self.lines for op in line.operators()):
            # `as_strided` counts from the start of the memory, which a row of a stack does not share.
            if op.effects & ~_REPEATABLE or leaves(op.kwargs, torch.Generator) or "as_strided" in op.sym.name:
                refuse(f"calls `{op.sym.name}`")
        written = {tensor.storage for line in self.lines for tensor in line.writes}
        shared = [*self.captured(), *(self.carried.keys() - self.written)]
        if not written.isdisjoint(tensor.storage for tensor in shared):
            refuse("writes to a tensor that it does not hold in a variable")
        shared = [*shared, *(first for own, first in self.carried.items() if own not in self.written)]
        for own in self.written:
            if self.carried[own].storage.may_alias({tensor.storage for tensor in shared}):
                refuse("writes to memory that it also reads in another way")
            shared.append(self.carried[own])

    def emit(
        self, name: str, indices: tuple[Size, ...], following: Sequence[Any], items: Sequence[Any] = ()
    ) -> tuple[list[StandIn], list[StandIn]]:
        """Add the loop's line. Gives what the last iteration carries on, and a stack of each of `items`.

        `indices` are the arguments of a range. `following` are the next values of what is carried.
        """
        loop, recorder = self.loop, self.loop.recorder
        final = RETURN.bind((tuple(following), tuple(items)))
        lines = live_bound_symbols(close_calls([*self.lines, final], (), recorder.split))
        captured = dataclasses.replace(self, lines=lines).captured()
        args = (loop.variable, *self.carried, *self.scanned, *captured)
        finals = tuple(TensorProxy(p.layout, hint=p.hint) for p in following)
        stacks = tuple(
            TensorProxy(Layout.contiguous((loop.count, *p.shape), p.dtype, p.device)) for p in items
        )
        apart = frozenset(tensor.storage for tensor in self.written)
        mode = recorder.current_mode()._replace(autocast=())
        body = Trace(
            name, args, lines, "The body of a loop", mode, recorder.names, apart=apart, is_repeated=True
        )
        operands = (tuple(self.carried.values()), tuple(self.scanned.values()), tuple(captured))
        copied = tuple(i for i, own in enumerate(self.carried) if own in self.written)
        line = LOOP.bind(
            body, indices, *operands, output=(finals, stacks), **{"copied": copied} if copied else {}
        )
        for part in lines:
            line.effects |= part.effects
        line.differentiable = any(part.differentiable for part in lines)
        recorder.emit(line)
        return [*map(stand_in_for, finals)], [*map(stand_in_for, stacks)]
