"""One compiled version of a function, for the calls that pass its guards."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from sferic.executors.results import KernelIndexError
from sferic.executors.torch_executor import torch_executor
from sferic.ir.location import Location
from sferic.ir.private import torch_private
from sferic.ir.proxies import Storage, with_inner
from sferic.ir.runtime import operator_log, randomness
from sferic.ir.runtime.exits import Exit
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.runtime.snapshots import Snapshot, may_restart_at
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.pipeline import Compiled
from sferic.runtime.branches import Branches
from sferic.runtime.graphs import GraphedTrace
from sferic.runtime.observing import compile_observed
from sferic.runtime.training import Training
from sferic.tracing.function_modes import without_callers_modes
from sferic.tracing.session import Guards, Traced


class RunEagerly(Exception):
    """An operator raised and the run was taken back. Eager will raise it at the user's line, or handle it."""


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
            self.prologue = _without_handlers(self.prologue)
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
    def __init__(self, traced: Traced, compiled: Compiled) -> None:
        super().__init__(traced.guards)
        self.traces, final = compiled.traces, compiled.traces[-1]
        self.branches = Branches(final, traced.outcomes, traced.conditions)
        self.needs_autograd = traced.needs_autograd
        self.epilogue_trace = traced.epilogue
        self._has_effects = any(map(operator_log.has_logged_operators, final.bound_symbols))
        self.runs_users_code = self._has_effects or traced.reaches_handlers
        running = _logging(final, traced, compiled) if self._has_effects else final
        self._computation = compile_observed(running)
        self._compute = self._computation.function
        self._epilogue = None if traced.epilogue is None else traced.epilogue.compile().function
        self._input_count, self._tensor_count = len(final.args), len(traced.loaded)
        self._generators = randomness.generators_used(final.bound_symbols)
        self._saved_inputs, self._too_late = _inputs_to_save(running, traced.catches_operator_errors)
        self.training = None if compiled.training is None else Training(compiled.training, self._generators)
        self.graphed: list[GraphedTrace] = []  # the forward trace, and then the backward ones
        if compiled.cuda_graphs:
            self._compute = forward = GraphedTrace(final, lambda args: self._computation.function(*args))
            self.graphed = [forward, *(self.training.use_cuda_graphs() if self.training else ())]
        if traced.has_subclasses:
            self._compute = _without_handlers(self._compute)
        if self.guards.has_callers_modes:
            self.run = without_callers_modes()(self.run)  # type: ignore[method-assign]

    def run(self, loaded: tuple[Any, ...], log: operator_log.Log) -> Any:
        """`loaded` comes from the prologue. An exit and RunEagerly leave nothing but records in `log`."""
        snapshot = None
        if self._generators or self._saved_inputs:
            snapshot = Snapshot(self._generators, map(loaded.__getitem__, self._saved_inputs))
        call = None if self.training is None else self.training.begin(loaded[: self._tensor_count])
        try:
            if self._has_effects:
                with operator_log.attempting(log):
                    output = self._compute(*loaded[: self._input_count])
            else:
                output = self._compute(*loaded[: self._input_count])
        except Exit:
            _take_back(snapshot)
            raise
        except Exception as error:
            pass_on_if_from_signal(error)
            self._explain_or_take_back(error, snapshot)
            raise
        if call is not None:
            output = call.training.attach(call, output, log)
        return output if self._epilogue is None else self._epilogue(*output, *loaded[self._tensor_count :])

    def _explain_or_take_back(self, error: Exception, snapshot: Snapshot | None) -> None:
        culprit = self._computation.culprit(error.__traceback__)
        if culprit is None or culprit.sym.executor is None:
            return
        name, executor, location = culprit.sym.name, culprit.sym.executor, culprit.location
        is_programs_own = executor is torch_executor or type(error.__cause__) is KernelIndexError
        if is_programs_own and not self._is_too_late(culprit):
            _take_back(snapshot)
            raise RunEagerly(f"{location}: `{name}` raised {type(error).__name__}") from None
        error.add_note(f"Sferic was running `{name}` of the {executor.name} executor, for {location}")

    def _is_too_late(self, culprit: BoundSymbol) -> bool:
        """A linked run is no line of the final trace, but its members are."""
        return not self._too_late.isdisjoint([culprit, *culprit.subsymbols])


def _without_handlers(fn: Any) -> Any:
    """Even asking a subclass for its shape would call its `__torch_function__`."""

    def call(*args: Any) -> Any:
        with torch_private.no_subclass_function():
            return fn(*args)

    return call


def _unseen_by_modes(prologue: Any) -> Any:
    """The modes stay on torch's stack, where the guards look for them."""

    def call(*args: Any) -> Any:
        if not torch_private.is_torch_function_mode_enabled():
            return 0  # the first guard is about modes
        with torch_private.no_torch_function():
            return prologue(*args)

    return call


def _logging(trace: Trace, traced: Traced, compiled: Compiled) -> Trace:
    """The trace, with a log of the effects that come before any point from which the call may begin again."""
    count = max(
        (i for i, bound in enumerate(trace.bound_symbols) if Effect.EXITS in bound.effects), default=0
    )
    exposed: set[Any] = set()
    if compiled.training is not None and compiled.training.replay is not None:
        results = [p for p, role in zip(trace.output, trace.result_roles) if role == "result"]
        count, exposed = len(trace.bound_symbols), {getattr(p, "storage", None) for p in with_inner(results)}
    elif traced.catches_operator_errors:
        count = len(trace.bound_symbols)
    return trace.derive(operator_log.logging(trace.bound_symbols, count, exposed), trace.origin)


def _inputs_to_save(trace: Trace, catches_errors: bool) -> tuple[list[int], set[BoundSymbol]]:
    """The inputs that are written before a possible exit, and the lines from which there is no way back."""
    written: set[Storage] = set()
    to_save: set[Storage] = set()
    for bound in trace.bound_symbols:
        written.update(tensor.storage for tensor in bound.writes if tensor.storage.is_input)
        if may_restart_at(bound, catches_errors):
            to_save |= written

    def can_take_back(bound: BoundSymbol) -> bool:
        is_logged = catches_errors or Effect.OPAQUE not in bound.effects
        return is_logged and all(t.storage in to_save or not t.storage.is_input for t in bound.writes)

    positions = [i for i, proxy in enumerate(trace.args) if getattr(proxy, "storage", None) in to_save]
    return positions, set(itertools.dropwhile(can_take_back, trace.bound_symbols))


def _take_back(snapshot: Snapshot | None) -> None:
    if snapshot is not None:
        snapshot.restore()
