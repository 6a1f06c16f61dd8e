"""Run a compiled recording: its forward trace, and through autograd its backward ones."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from sferic.executors.results import KernelIndexError
from sferic.executors.torch_executor import torch_executor
from sferic.ir.passes.nesting import all_lines
from sferic.ir.passes.old_values import saves_old_values, written_before_restart
from sferic.ir.private import torch_private
from sferic.ir.proxies import Storage, with_inner
from sferic.ir.recorded import Recorded
from sferic.ir.runtime import operator_log, randomness
from sferic.ir.runtime.exits import Exit
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.runtime.snapshots import Snapshot, current_snapshot
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.runtime.derivatives import Jit
from sferic.runtime.graphs import GraphedProgram
from sferic.runtime.observing import compile_observed
from sferic.runtime.prepared import CannotPrepare, Copies, Preparation
from sferic.runtime.stages import is_worth_staging
from sferic.runtime.training import Training, TrainingPlan


class RunEagerly(Exception):
    """An operator raised and the run was taken back. Eager will raise it at the user's line, or handle it."""


@dataclasses.dataclass
class Compiled:
    traces: list[Trace]  # every stage, from the first trace to the one to run
    training: TrainingPlan | None
    cuda_graphs: bool

    def final_lines(self) -> Iterator[BoundSymbol]:
        """Of both passes."""
        for stages in (self.traces, *(self.training.backward_traces if self.training else ())):
            yield from all_lines(stages[-1])


class Unit:
    """It checks nothing: the caller vouches that the inputs have the layouts that were recorded.

    An `epilogue` takes the computation's results, and then whatever `run` is given after the inputs.
    `copies` keeps what is prepared from frozen inputs. Without `jit`, a second derivative is not fused.
    """

    def __init__(
        self,
        recorded: Recorded,
        compiled: Compiled,
        epilogue: Callable[..., Any] | None = None,
        copies: Copies | None = None,
        jit: Jit | None = None,
    ) -> None:
        self.traces, final = compiled.traces, compiled.traces[-1]
        self.needs_autograd = recorded.needs_autograd
        self.has_effects = any(map(operator_log.has_logged_operators, final.bound_symbols))
        running = _logging(final, recorded, compiled) if self.has_effects else final
        forward = GraphedProgram(running) if compiled.cuda_graphs else None
        self._computation = forward or compile_observed(running)
        self._compute = self._computation.function
        self._epilogue = epilogue
        self._input_count, self._tensor_count = len(final.given_args), len(recorded.loaded)
        self._prepare = None if recorded.frozen is None else Preparation(final, recorded, copies or Copies())
        self._generators = randomness.generators_used(final.bound_symbols)
        plan, catches_errors = compiled.training, recorded.catches_operator_errors
        in_parts = {bound.args[0].storage for bound in final.bound_symbols if saves_old_values(bound)}
        saved = in_parts | written_before_restart(final.bound_symbols, catches_errors)
        saved |= plan.remembered if plan else set()
        self._copied_inputs = _positions(final, saved - in_parts)
        self._takes_snapshot, self._saves_parts = bool(self._generators or saved), bool(in_parts)
        self._too_late = _too_late_lines(running, saved, catches_errors)
        self._rewritten = set(plan.rewritten.values() if plan else ())
        self.training = None
        if plan is not None:
            staged = recorded.durable if is_worth_staging() and not compiled.cuda_graphs else ()
            self.training = Training(
                plan, self._generators, _positions(final, in_parts & plan.remembered), jit, staged
            )
        self.graphed: list[GraphedProgram] = []  # the forward trace, and then the backward ones
        if forward is not None:
            self.graphed = [forward, *(self.training.use_cuda_graphs() if self.training else ())]
        if recorded.has_subclasses:
            self._compute = without_handlers(self._compute)
            self._prepare = self._prepare and without_handlers(self._prepare)
        extras = (self._prepare, self._takes_snapshot, self.training, self.has_effects, epilogue)
        self.only_computes = not any(extras) and self._input_count == self._tensor_count

    def compute(self, loaded: tuple[Any, ...], log: operator_log.Log) -> Any:
        """The same as `run` for a unit that `only_computes`, where each test would show in a call's time."""
        try:
            return self._compute(*loaded)
        except Exit:
            raise
        except Exception as error:
            pass_on_if_from_signal(error)
            self._explain_or_take_back(error, None)
            raise

    def run(self, loaded: tuple[Any, ...], log: operator_log.Log) -> Any:
        """`loaded` has a value for each of `Recorded.loaded`. An exit and RunEagerly change only `log`."""
        given = loaded
        if self._rewritten:  # the call's graph will hold these, and the real ones will hold that graph
            loaded = tuple(x.detach() if i in self._rewritten else x for i, x in enumerate(loaded))
        inputs, snapshot = loaded[: self._input_count], None
        if self._prepare is not None:
            try:
                inputs += self._prepare(loaded)
            except CannotPrepare as error:
                raise RunEagerly(*error.args) from error.__cause__
        if self._takes_snapshot:
            snapshot = Snapshot(self._generators, map(loaded.__getitem__, self._copied_inputs))
        call = None if self.training is None else self.training.begin(loaded[: self._tensor_count], snapshot)
        token = current_snapshot.set(snapshot) if self._saves_parts else None
        try:
            if self.has_effects:
                with operator_log.attempting(log):
                    output = self._compute(*inputs)
            else:
                output = self._compute(*inputs)
        except Exit:
            _take_back(snapshot)
            raise
        except Exception as error:
            pass_on_if_from_signal(error)
            self._explain_or_take_back(error, snapshot)
            raise
        finally:
            if token is not None:
                current_snapshot.reset(token)
        if call is not None:
            output = call.training.attach(call, given, output, log)
        return output if self._epilogue is None else self._epilogue(*output, *loaded[self._tensor_count :])

    def _explain_or_take_back(self, error: Exception, snapshot: Snapshot | None) -> None:
        culprit = self._computation.culprit(error.__traceback__)
        if culprit is None or culprit.sym.executor is None:
            return
        name, executor, location = culprit.sym.name, culprit.sym.executor, culprit.location
        is_bad_index = type(cause := error.__cause__) is KernelIndexError
        # The later members of a linked run have not begun.
        line = next(iter(cause.args), culprit) if cause and is_bad_index else culprit
        if (executor is torch_executor or is_bad_index) and not self._is_too_late(line):
            _take_back(snapshot)
            raise RunEagerly(f"{location}: `{name}` raised {type(error).__name__}") from error
        error.add_note(f"Sferic was running `{name}` of the {executor.name} executor, for {location}")

    def _is_too_late(self, culprit: BoundSymbol) -> bool:
        """A linked run is no line of the final trace, but its members are."""
        return not self._too_late.isdisjoint([culprit, *culprit.subsymbols])


def without_handlers(fn: Any) -> Any:
    """Even asking a subclass for its shape would call its `__torch_function__`."""

    def call(*args: Any) -> Any:
        with torch_private.no_subclass_function():
            return fn(*args)

    return call


def _logging(trace: Trace, recorded: Recorded, compiled: Compiled) -> Trace:
    """The trace, with a log of the effects that come before any point from which the call may begin again."""
    count = max(
        (i for i, bound in enumerate(trace.bound_symbols) if Effect.EXITS in bound.effects), default=0
    )
    exposed: set[Any] = set()
    if compiled.training is not None and compiled.training.replay is not None:
        results = [p for p, role in zip(trace.output, trace.result_roles) if role == "result"]
        count, exposed = len(trace.bound_symbols), {getattr(p, "storage", None) for p in with_inner(results)}
    elif recorded.catches_operator_errors:
        count = len(trace.bound_symbols)
    return trace.derive(operator_log.logging(trace.bound_symbols, count, exposed), trace.origin)


def _positions(trace: Trace, storages: set[Storage]) -> list[int]:
    return [i for i, proxy in enumerate(trace.args) if getattr(proxy, "storage", None) in storages]


def _too_late_lines(trace: Trace, saved: set[Storage], catches_errors: bool) -> set[BoundSymbol]:
    """The lines from which there is no way back."""

    def can_take_back(bound: BoundSymbol) -> bool:
        is_logged = catches_errors or Effect.OPAQUE not in bound.effects
        return is_logged and all(t.storage in saved or not t.storage.is_input for t in bound.writes)

    return set(itertools.dropwhile(can_take_back, trace.bound_symbols))


def _take_back(snapshot: Snapshot | None) -> None:
    if snapshot is not None:
        snapshot.restore()
