"""One compiled version of a function: a unit, and the guards that say which calls it is for."""

from __future__ import annotations

from typing import Any, NamedTuple

from sferic.ir.location import Location
from sferic.ir.private import torch_private
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.runtime.branches import Branches
from sferic.runtime.prepared import Copies
from sferic.runtime.unit import Compiled, Unit, without_handlers
from sferic.tracing.function_modes import without_callers_modes
from sferic.tracing.session import Guards, Traced


class Miss(NamedTuple):
    """Why no trace fits a call, and the line that made the assumption which it breaks."""

    reason: str
    location: Location | None = None

    def __str__(self) -> str:
        return self.reason


class Guarded:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._program = guards.prologue.compile()
        self.prologue = self._program.function
        if guards.reads_subclasses:
            self.prologue = without_handlers(self.prologue)
        if guards.has_callers_modes:
            self.prologue = _unseen_by_modes(self.prologue)

    def load(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        try:
            loaded = self.prologue(fn, args, kwargs)
        except Exception as error:
            pass_on_if_from_signal(error)
            return None  # something that it looks for is gone
        return loaded if type(loaded) is tuple else None

    def failed_guard(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        try:
            result = self.prologue(fn, args, kwargs)
        except Exception as error:
            pass_on_if_from_signal(error)
            culprit = self._program.culprit(error.__traceback__)
            source = self.guards.source_of[culprit] if culprit else None
            location = source.location if source else None
            return Miss(f"{source or 'a guard'} raised {type(error).__name__}", location)
        if type(result) is not int:
            return None
        guard = self.guards.conditions[result]
        return Miss(f"it no longer holds that {guard}", guard.location)


class Entry(Guarded):
    """`run` takes what the prologue has loaded, and the call's log of operators."""

    def __init__(self, traced: Traced, compiled: Compiled, copies: Copies) -> None:
        super().__init__(traced.guards)
        recorded, epilogue = traced.recorded, traced.epilogue
        self.branches = Branches(compiled.traces[-1], recorded.outcomes, recorded.conditions)
        self.epilogue_trace = epilogue
        finish = None if epilogue is None else epilogue.compile().function
        self.unit = Unit(recorded, compiled, finish, copies)
        self.runs_users_code = self.unit.has_effects or traced.reaches_handlers
        self.run = without_callers_modes()(self.unit.run) if self.guards.has_callers_modes else self.unit.run


def _unseen_by_modes(prologue: Any) -> Any:
    """The modes stay on torch's stack, where the guards look for them."""

    def call(*args: Any) -> Any:
        if not torch_private.is_torch_function_mode_enabled():
            return 0  # the first guard is about modes
        with torch_private.no_torch_function():
            return prologue(*args)

    return call
