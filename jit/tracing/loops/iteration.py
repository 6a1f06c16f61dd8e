"""Record the rest of a loop as one iteration, from what an earlier one has shown to change."""

from __future__ import annotations

import collections
import dataclasses
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from sferic.interpreter import flow
from sferic.interpreter.frame import Frame
from sferic.ir.autograd.loops import LoopGradients
from sferic.ir.mode import Mode
from sferic.ir.proxies import Storage
from sferic.ir.recording.loops import Body, Loop
from sferic.ir.recording.stand_in import is_ordinary, like_input, stand_in_for
from sferic.ir.sizes import surely
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import TracedInt, is_traced, traced
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred
from sferic.tracing.lookasides.pytorch.tensor_state import TensorStates
from sferic.tracing.lookasides.stdlib.context_variables import ContextVariables
from sferic.tracing.loops.collected import Collections
from sferic.tracing.loops.state import Member, Path, State

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_REFERENCES_OF_A_LOCAL = 2  # from the frame, and as the argument of `getrefcount`


class Unsettled(Exception):
    """Two iterations have changed different things. Later ones may be alike."""


class Sight(NamedTuple):
    """How things stand at the head of a loop."""

    state: State
    lengths: list[int]  # of the lists that it only appends to
    ambient: Any  # what no iteration may change
    guard_count: int


class Changes(NamedTuple):
    carried: list[Path]  # to tensors, which an iteration replaces
    written: list[Path]  # or changes in place
    steps: dict[Path, Any]  # by which integers go up


@dataclasses.dataclass(eq=False)
class _Place:
    """Among a frame's variables, or on its stack."""

    holder: list[Any]
    index: int

    def get(self) -> Any:
        return self.holder[self.index]

    def put(self, value: Any) -> None:
        self.holder[self.index] = value


class Iterations:
    """Of the loop whose FOR_ITER the frame is running."""

    def __init__(self, m: Tracer, frame: Frame) -> None:
        self._m, self._frame, self._head, self._depth = m, frame, frame.position - 1, len(frame.stack)
        uses = flow.uses_in_loop(frame.code, self._head)
        self._dead = [*map(frame.names.index, uses.dead)]
        self._places = [_Place(frame.variables, frame.names.index(name)) for name in uses.live]
        appended = [place for place, name in zip(self._places, uses.live) if name in uses.only_appended]
        below = [_Place(frame.stack, at) for at in range(self._depth - 1) if uses.builds]
        results = [place for place in below if type(place.get()) in (list, set, dict)]
        self._places += [*results, _Place(frame.stack, self._depth - 1)]
        self._lists = list(
            filter(self._is_own_list, appended + results[-1:] if below[-1:] == results[-1:] else appended)
        )

    def _is_own_list(self, place: _Place) -> bool:
        is_new = type(place.get()) is list and self._m.provenance.find(place.get()) is None
        return is_new and sys.getrefcount(place.get()) == _REFERENCES_OF_A_LOCAL

    def _roots(self) -> list[Member]:
        """An outside object leads to one of the call's only through a write that the journal has."""
        written = [call.args for call in self._m.journal.calls]
        in_context = [
            value for own in self._m.ambient.tracker(ContextVariables).values.values() for value in own
        ]
        roots: list[Member] = [
            (place, place.get(), place.put) for place in self._places if place not in self._lists
        ]
        return [*roots, ("outside", (*written, *in_context), None)]

    def look(self, new: dict[Path, Any] | None = None) -> Sight:
        recorder = self._m.recorder
        counts = len(self._m.journal.calls), len(recorder.outcomes), recorder.backward_pass_count
        changes = self._m.ambient.tracker(TensorStates).change_count
        lengths = [len(place.get()) for place in self._lists]
        return Sight(
            State(self._m, self._roots(), new),
            lengths,
            (counts, changes, Mode.current()),
            self._m.provenance.guard_count(),
        )

    def changes(self, before: Sight, after: Sight) -> Changes | None:
        """None if more than tensors and counters have changed."""
        first, second = before.state, after.state
        growth = {new - old for old, new in zip(before.lengths, after.lengths)}
        if first.outline != second.outline or before.ambient != after.ambient or not growth <= {0, 1}:
            return None
        found = Changes([], [], {})
        for (path, old), new in zip(first.leaves.items(), second.leaves.values()):
            if old is new:
                found.written.extend([path] if first.writes.get(path) != second.writes.get(path) else [])
            elif is_ordinary(new):
                found.carried.append(path)
            elif {type(old), type(new)} <= {int, TracedInt}:
                found.steps[path] = new - old
            elif type(new) in (int, TracedInt):  # most likely the loop's own variable
                found.steps[path] = getattr(self._frame.stack[self._depth - 1], "step", 1)
            elif type(old) is Deferred or not (
                kinds.is_value(old) and type(old) is type(new) and repr(old) == repr(new)
            ):
                return None
        return found

    def roll(self, loop: Loop, earlier: Sight, now: Sight, changes: Changes) -> None:
        """Leave the frame as it is after the last iteration. `changes` are from `earlier` to `now`."""
        m, values, body = self._m, now.state.leaves, Body(loop)
        groups = collections.defaultdict(list)  # the paths to one tensor share a placeholder
        for path in (*changes.carried, *changes.written):
            groups[id(values[path])].append(path)
        paths = list(groups.values())
        firsts = [values[group[0]] for group in paths]
        if not all(map(is_ordinary, firsts)):
            loop.refuse("writes to a tensor subclass")
        proxies = [body.carry(t.sferic_proxy, group[0] in changes.written) for t, group in zip(firsts, paths)]
        with m.recorder.paused():
            placeholders = [like_input(stand_in_for, proxy, first) for proxy, first in zip(proxies, firsts)]

        def state_with(tensors: list[Any], index: Any) -> dict[Path, Any]:
            counters = {path: values[path] + step * traced(index) for path, step in changes.steps.items()}
            return counters | {path: tensor for group, tensor in zip(paths, tensors) for path in group}

        for proxy, placeholder in zip(proxies, placeholders):
            m.recorder.evaluation.held_by(proxy, placeholder)
        gradients = LoopGradients(body, firsts, placeholders)
        start = self.look(state_with(placeholders, loop.index))
        with body.recording():
            self._run_once(loop)
        end = self.look()
        following: list[Any] = [end.state.leaves.get(group[0]) for group in paths]
        self._check_alike(changes, earlier, start, end, state_with(following, loop.index + 1))
        body.check_effects()
        _check_carried(body, placeholders, following)
        filled = [place for place, old, new in zip(self._lists, start.lengths, end.lengths) if new > old]
        items = [place.get().pop() for place in filled]
        _check_items(body, items)
        finals, stacks = gradients.emit(following, items)
        for position, proxy in enumerate(proxies):
            if proxy in body.written:
                finals[position] = firsts[position].copy_(finals[position])
        self.look(state_with(finals, loop.count))
        storages = [*(p.storage for p in (*body.captured(), *proxies)), *_storages(*following, *items)]
        for place, stack, item in zip(filled, stacks, items):
            is_shared = storages.count(item.sferic_proxy.storage) > 1 or item.sferic_proxy not in body.made()
            shared = {*_storages(*firsts, *finals, item)} if is_shared else set()
            place.put(m.ambient.tracker(Collections).add(loop, place.get(), stack, item, shared))
        for index in self._dead:  # which may hold values of the body
            self._frame.variables[index] = None

    def _run_once(self, loop: Loop) -> None:
        frame, handlers = self._frame, self._m.handlers_for(self._frame)
        frame.position, has_begun = self._head, False
        while frame.position != self._head or not has_begun:
            instruction, has_begun = frame.instructions[frame.position], True
            frame.position += 1
            if handlers[instruction.name](frame, instruction) is not None or len(frame.stack) < self._depth:
                loop.refuse("ends early, or yields")
        frame.position += 1

    def _check_alike(
        self, expected: Changes, earlier: Sight, start: Sight, end: Sight, wanted: dict[Path, Any]
    ) -> None:
        found = self.changes(start, end)
        if found is None or found[:2] != expected[:2] or not found.steps.keys() <= wanted.keys():
            raise Unsettled
        if not all(_is_same(end.state.leaves[path], value) for path, value in wanted.items()):
            raise Unsettled
        # Reading something new in each iteration, as `random.random()` does, shows only in the guards.
        read = self._m.provenance.read_between
        if not read(start.guard_count, end.guard_count) <= read(earlier.guard_count, start.guard_count):
            raise Unsettled
        # An object that gives way to another may be known elsewhere, unless the loop itself has made it.
        known = {id(value) for sight in (earlier, start) for value in sight.state.objects.values()}
        older = set(map(id, earlier.state.objects.values()))
        for old, new in zip(start.state.objects.values(), end.state.objects.values()):
            if old is not new and (id(old) in older or id(new) in known):
                raise Unsettled


def _storages(*tensors: Any) -> list[Storage]:
    return [tensor.sferic_proxy.storage for tensor in tensors]


def _is_same(first: Any, second: Any) -> bool:
    are_numbers = all(type(value) is int or is_traced(value) for value in (first, second))
    return surely(from_torch(first), "==", from_torch(second)) if are_numbers else first is second


def _check_carried(body: Body, placeholders: list[Any], following: list[Any]) -> None:
    """The loop's line gives tensors with memory of their own, so eager's must have that too."""
    loop, proxies = body.loop, [tensor.sferic_proxy for tensor in following]
    for before, after in zip(placeholders, following):
        is_alike = before.sferic_proxy.layout.is_same(after.sferic_proxy.layout)
        if not is_alike or (before.requires_grad != after.requires_grad):
            raise Unsettled
    outside = {tensor.storage for tensor in (*body.captured(), *body.carried)}
    passed_on = dict(zip(body.carried, proxies))
    sources = [proxy for proxy in proxies if proxy not in body.written]
    for _ in proxies:  # as `previous = current` does
        sources = [passed_on.get(proxy, proxy) for proxy in sources]
    is_own = all(proxy in body.made() and proxy.storage not in outside for proxy in sources)
    if not is_own or len({proxy.storage for proxy in proxies}) < len(proxies):
        loop.refuse("carries tensors that share their memory")
    if sources != [proxy for proxy in proxies if proxy not in body.written] and loop.count < len(proxies):
        loop.refuse("is too short")


def _check_items(body: Body, items: list[Any]) -> None:
    written = {tensor.storage for tensor in body.written}
    for item in items:
        if not is_ordinary(item) or item.sferic_proxy.storage in written:
            body.loop.refuse("appends something else than a tensor of its own")
        if body.loop.varies(item.sferic_proxy.layout._replace(offset=0)):
            body.loop.refuse("appends tensors of different sizes")
