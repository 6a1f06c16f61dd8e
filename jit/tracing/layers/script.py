"""What one call of a layer asked and did, in steps that another call can go through."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.interpreter.frame import Frame
from sferic.ir.location import Location
from sferic.ir.mode import Mode
from sferic.ir.passes.copying import Copier
from sferic.ir.private import modes_private, torch_private
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing import places
from sferic.tracing.layers.patterns import Bindings, Computed, Listed, Pattern

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class Situation(NamedTuple):
    """All that a call depends on without asking."""

    mode: Mode  # in which all checkpoints count as one
    settings: Any
    class_writes: int
    is_plain: bool  # nothing comes between the call and torch, or between it and a container

    @classmethod
    def of(cls, m: Tracer) -> Situation:
        mode = m.recorder.current_mode()
        is_plain = not (
            m.function_modes.stack or m.levels or m.recorder.functorch.is_used or m.unknown_stores
        )
        return cls(
            mode._replace(checkpoint=min(mode.checkpoint, 1)), m.ambient.changes(), m.class_writes, is_plain
        )


def tensor_facts(m: Tracer, tensor: torch.Tensor) -> tuple[Any, bool]:
    tensors = m.recorder.tensors
    # A subclass is flattened as it is inside a call, where the recorder's mode is off.
    with modes_private.no_function_modes() if is_wrapper(tensor) else contextlib.nullcontext():
        stand_in = tensors.stand_in(tensor)
    with torch_private.no_torch_function():
        requires_grad = stand_in.requires_grad
    return tensors.proxy(stand_in), requires_grad


class Origin(NamedTuple):
    """The name of a module, and the line that calls it."""

    name: str
    caller: Location | None

    @classmethod
    def of(cls, m: Tracer, module: torch.nn.Module) -> Origin:
        return cls(places.module_name(module, m.provenance), m.location())

    def moved_from(self, other: Origin, location: Location | None) -> Location | None:
        """What a location in the other call is in this one. One in a library has the caller's line."""
        if location is None:
            return None
        line, module = self.caller if location == other.caller and self.caller else location, location.module
        if module is not None and f"{module}.".startswith(f"{other.name}."):
            module = self.name + module[len(other.name) :]
        elif other.caller is not None and module == other.caller.module:
            module = self.caller and self.caller.module
        return Location(*line, module, location.inside, location.operator)


class Repetition(Bindings):
    """One call that goes through a script."""

    def __init__(self, m: Tracer, script: Script, module: torch.nn.Module) -> None:
        super().__init__(m.provenance, script.shared)
        self.m, self.script = m, script
        self.step: Step | None = None  # that is running
        self._origin = Origin.of(m, module)
        self._locations: dict[int, Location | None] = {}
        self.copier = Copier(self._relocated)

    def _relocated(self, location: Location | None) -> Location | None:
        if id(location) not in self._locations:
            self._locations[id(location)] = self._origin.moved_from(self.script.origin, location)
        return self._locations[id(location)]

    def location(self) -> Location | None:
        return None if self.step is None else self._relocated(self.step.location)

    def passes(self, steps: Iterable[Step]) -> bool:
        for step in steps:
            self.step = step
            if not step.run(self):
                return False
        return True

    def has_seen_writes(self) -> bool:
        """Whether the trace has changed an outside object that this call has come upon."""
        return not self.taken.isdisjoint(self.m.journal.written)


class Facts(Pattern):
    """For what `tensor_facts` gives."""

    def __init__(self, proxy: Any, requires_grad: bool, hint: str | None = None) -> None:
        """`hint` is how the layer names the result of an inner call."""
        self.proxy, self.requires_grad, self._hint = proxy, requires_grad, hint

    def matches(self, value: Any, bindings: Any) -> bool:
        proxy, requires_grad = value
        proxy.hint = proxy.hint or self._hint
        return requires_grad == self.requires_grad and bindings.copier.pair(self.proxy, proxy)


@dataclasses.dataclass(eq=False)
class Question:
    """Asking adds the guards, just as it did for the interpreter."""

    location: Location | None
    ask: Callable[..., Any]
    args: Listed
    answer: Pattern
    is_stable: bool  # only a write in the journal changes the answer

    def run(self, call: Repetition) -> bool:
        return self.answer.matches(self.ask(*self.args.build(call)), call)


@dataclasses.dataclass(eq=False)
class TorchCall:
    """Its lines are copied, unless torch has to see it: for autograd, autocast, a view or a write."""

    location: Location | None
    fn: Any
    arguments: Any  # a tree with patterns in place of tensors
    results: list[Computed | None]  # for each tensor that it returns. None for one of its arguments.
    afterwards: list[tuple[Pattern, Facts]]  # of all its tensors
    lines: list[BoundSymbol]
    operators: list[BoundSymbol]
    has_views: bool
    is_copied: bool

    def run(self, call: Repetition) -> bool:
        return self._copy(call) if self.is_copied else self._call(call)

    def _copy(self, call: Repetition) -> bool:
        recorder, copier = call.m.recorder, call.copier
        recorder.repeat(map(copier.line, self.lines), map(copier.line, self.operators))
        for result in self.results:
            if result is not None and result.is_needed:
                (proxy := copier.proxy(result.proxy)).hint = result.hint
                recorder.evaluation.held_by(proxy, call.bind(result, stand_in_for(proxy)))
        return True

    def _call(self, call: Repetition) -> bool:
        args, kwargs = map_leaves(lambda pattern: pattern.build(call), self.arguments, Pattern)
        tensors = leaves(self.fn(*args, **kwargs), torch.Tensor)
        for result, tensor in zip(self.results, tensors, strict=True):
            if result is not None:
                call.m.recorder.proxy(call.bind(result, tensor)).hint = result.hint
        return all(facts.matches(tensor_facts(call.m, p.build(call)), call) for p, facts in self.afterwards)


class Caller(NamedTuple):
    """A frame, as far as the code that it calls can tell."""

    code: Any
    globals: dict[str, Any]
    position: int
    stack: list[Any]  # only its methods, some of which end `with` blocks
    module: Pattern | None  # whose method it is

    def frame(self, call: Repetition) -> Frame:
        frame = Frame(call.m, self.code, self.globals, None)
        frame.position, frame.stack, frame.caller = self.position, self.stack, call.m.frame
        if self.module is not None:
            frame.variables[0] = self.module.build(call)
        return frame


@dataclasses.dataclass(eq=False)
class InnerCall:
    """A call that is passed something of the layer's own, such as its index, and is interpreted each time."""

    location: Location | None
    callers: list[Caller]  # the outermost first
    variables: list[Listed]  # the context variables that they have set, each with its value
    callee_and_args: Listed
    kwargs: dict[str, Pattern]
    result: Pattern
    rechecks: list[Question] = dataclasses.field(
        default_factory=list
    )  # stable ones, which were asked up front

    def run(self, call: Repetition) -> bool:
        m, outer = call.m, call.m.frame
        fn, *args = self.callee_and_args.build(call)
        kwargs = {name: pattern.build(call) for name, pattern in self.kwargs.items()}
        settings = [pair.build(call) for pair in self.variables]
        tokens = [(variable, m.invoke(ContextVar.set, variable, value)) for variable, value in settings]
        try:
            for caller in self.callers:
                m.frame = caller.frame(call)
            m.layers.current = None
            result = m.call(fn, tuple(args), kwargs)
        finally:
            m.frame, m.layers.current = outer, call
        for variable, token in reversed(tokens):
            m.invoke(ContextVar.reset, variable, token)
        if Situation.of(m) != call.script.situation or not self.result.matches(result, call):
            return False
        return not call.has_seen_writes() or call.passes(self.rechecks)


Step = Question | TorchCall | InnerCall


@dataclasses.dataclass(eq=False)
class Script:
    """Its questions change nothing, so most are asked up front. Only if they all hold is the rest run."""

    situation: Situation
    origin: Origin  # of the call that was watched
    keywords: list[str]
    arguments: Listed  # the module, and all its arguments
    shared: list[Any]
    steps: dataclasses.InitVar[list[Step]]
    result: Pattern

    def __post_init__(self, steps: list[Step]) -> None:
        self._about_shared: list[Question] = []
        self._up_front: list[Question] = []
        self._rest: list[Step] = []
        inner_call = None
        for step in steps:
            if type(step) is not Question or step.args.is_late or step.answer.is_late:
                self._rest.append(step)
                inner_call = step if type(step) is InnerCall else inner_call
                continue
            is_shared = step.is_stable and step.args.is_fixed and step.answer.is_fixed
            (self._about_shared if is_shared else self._up_front).append(step)
            if inner_call is not None:  # which may change the answer
                (inner_call.rechecks if step.is_stable else self._rest).append(step)

    def fits(self, call: Repetition, arguments: list[Any]) -> bool:
        questions = [*self._about_shared, *self._up_front] if call.has_seen_writes() else self._up_front
        return self.arguments.matches(arguments, call) and call.passes(questions)

    def finish(self, call: Repetition) -> bool:
        """False if the call has turned out to differ, when some of it has been recorded already."""
        is_alike = call.passes(self._rest)
        call.m.recorder.evaluation.release(call.copier.made)
        return is_alike
