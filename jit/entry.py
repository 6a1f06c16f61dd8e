"""One compiled version of a function: a unit, and the guards that say which calls it is for."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from sferic.checking.native import native_prologue
from sferic.checking.walking import Walk
from sferic.diagnostics import internal_errors
from sferic.ir.errors import InternalErrorWarning
from sferic.ir.location import Location
from sferic.ir.passes.growth import lengthened_inputs, lookalikes
from sferic.ir.private import torch_private
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.runtime.branches import Branches
from sferic.runtime.derivatives import Jit
from sferic.runtime.prepared import Copies
from sferic.runtime.unit import Compiled, Unit
from sferic.tracing.carrying import admitting_unsettled
from sferic.tracing.function_modes import without_callers_modes
from sferic.tracing.prologue import Guards
from sferic.tracing.session import Traced
from sferic.tracing.sources import Source

WALKS_BEFORE_COMPILING = 1


class Miss(NamedTuple):
    """Why no trace fits a call, and the line that made the assumption which it breaks."""

    reason: str
    location: Location | None = None
    failed: FailedGuard | None = None

    def __str__(self) -> str:
        return self.reason


class FailedGuard(NamedTuple):
    version: Guarded
    subject: Source  # the expression whose value it tests

    def subject_for(self, *call: Any) -> Any:
        walk = Walk(self.version.guards)
        return self.version.unobserved(functools.partial(walk.value_of, self.subject))(*call)


class Guarded:
    """`prologue` takes a function and a call's arguments. It returns a tuple only if the guards hold."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._walks = 0

    def __getstate__(self) -> dict[str, Any]:
        """The quick prologue holds addresses in this process."""
        return {name: value for name, value in vars(self).copy().items() if name != "prologue"} | {
            "_walks": 0
        }

    def prologue(self, *call: Any) -> Any:
        """Making the quick one costs as much as a few walks. It then hides this method."""
        self._walks += 1
        if self._walks <= WALKS_BEFORE_COMPILING:
            return self.walk(*call)
        vars(self)["prologue"] = self.unobserved(self._native() or self.guards.prologue.compile().function)
        return self.prologue(*call)

    def _native(self) -> Callable[..., Any] | None:
        try:
            return native_prologue(self.guards)
        except Exception as error:  # which the caller would take for a guard that fails
            pass_on_if_from_signal(error)
            internal_errors.note([], description := internal_errors.describe("compiling guards", error))
            warnings.warn(f"Sferic had {description}. {internal_errors.PLEA}", InternalErrorWarning, 2)
            return None

    def walk(self, *call: Any) -> Any:
        """The prologue's answer, for a caller that asks once."""
        return self.unobserved(Walk(self.guards).run)(*call)

    def load(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        try:
            loaded = self.prologue(fn, args, kwargs)
        except Exception as error:
            pass_on_if_from_signal(error)
            return None  # something that it looks for is gone
        return loaded if type(loaded) is tuple else None

    def examine(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | tuple[Any, ...]:
        """What the prologue loads, or why it does not."""
        walk = Walk(self.guards)
        try:
            result = self.unobserved(walk.run)(fn, args, kwargs)
        except Exception as error:
            pass_on_if_from_signal(error)
            location = walk.current.location if walk.current else None
            return Miss(f"{walk.current or 'a guard'} raised {type(error).__name__}", location)
        if type(result) is not int:
            return result
        guard = self.guards.conditions[result]
        return Miss(f"it no longer holds that {guard}", guard.location, FailedGuard(self, guard.subject()))

    def failed_guard(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        result = self.examine(fn, args, kwargs)
        return result if isinstance(result, Miss) else None

    def unobserved(self, prologue: Callable[..., Any]) -> Callable[..., Any]:
        guards = self.guards
        prologue = _unseen_by_modes(prologue) if guards.has_callers_modes else prologue
        return _unseen_by_handlers(prologue, guards.had_handlers_on) if guards.reads_subclasses else prologue


class Entry(Guarded):
    """`run` takes what the prologue has loaded, and the call's log of operators."""

    def __init__(self, traced: Traced, compiled: Compiled, copies: Copies, jit: Jit) -> None:
        recorded, epilogue = traced.recorded, traced.epilogue
        growing = lengthened_inputs(compiled.traces[-1])
        places = [*map(recorded.loaded.index, growing)]
        super().__init__(admitting_unsettled(traced.guards, places) if growing else traced.guards)
        self.lookalikes = lookalikes(recorded.loaded, growing) if growing else None  # see `settle_before`
        self.branches = Branches(compiled.traces[-1], recorded.outcomes, recorded.conditions)
        self.epilogue_trace, self.repeated = epilogue, traced.repeated
        finish = None if epilogue is None else epilogue.compile().function
        self.unit = Unit(recorded, compiled, finish, copies, jit)
        self.runs_users_code = self.unit.has_effects or traced.reaches_handlers
        run = self.unit.compute if self.unit.only_computes else self.unit.run
        self.run = without_callers_modes()(run) if self.guards.has_callers_modes else run


def _unseen_by_handlers(prologue: Any, were_on: bool) -> Any:
    """Even asking a subclass for its shape would call its `__torch_function__`."""

    def call(*args: Any) -> Any:
        if torch_private.is_subclass_function_enabled() is not were_on:
            return 0
        with torch_private.no_subclass_function():
            return prologue(*args)

    return call


def _unseen_by_modes(prologue: Any) -> Any:
    """The modes stay on torch's stack, where the guards look for them."""

    def call(*args: Any) -> Any:
        if not torch_private.is_torch_function_mode_enabled():
            return 0  # the first guard is about modes
        with torch_private.no_torch_function():
            return prologue(*args)

    return call
