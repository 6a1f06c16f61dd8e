"""One compiled version of a function, for the calls that pass its guards."""

from __future__ import annotations

from typing import Any

import torch

from sferic.executors.kernels.executor import KernelIndexError
from sferic.executors.torch_executor import torch_executor
from sferic.ir import randomness
from sferic.ir.exits import GuardExit, outcome_key
from sferic.ir.symbols import Effect
from sferic.ir.trace import Trace
from sferic.tracing.session import Guards, Traced


class RunEagerly(Exception):
    """An operator raised and the run was taken back. Eager will raise it at the user's line, or handle it."""


class Guarded:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._program = guards.prologue.compile()
        self.prologue = self._program.function

    def failed_guard(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        try:
            result = self.prologue(fn, args, kwargs)
        except Exception as error:
            culprit = self._program.culprit(error.__traceback__)
            return f"{self.guards.source_of[culprit] if culprit else 'a guard'} raised {type(error).__name__}"
        return f"it no longer holds that {self.guards.conditions[result]}" if type(result) is int else None


class Entry(Guarded):
    def __init__(self, traced: Traced, traces: list[Trace]) -> None:
        super().__init__(traced.guards)
        self.traces = traces
        self.outcomes = traced.outcomes
        self.outcome_keys = [outcome_key(outcome) for outcome in traced.outcomes]
        self.epilogue_trace = traced.epilogue
        self._computation = traces[-1].compile()
        self._compute = self._computation.function
        self._epilogue = None if traced.epilogue is None else traced.epilogue.compile().function
        self._input_count = len(traces[-1].args)
        self._generators = randomness.generators_used(traces[-1].bound_symbols)
        self._saved_inputs, self._can_take_back = _inputs_to_save(traces[-1], traced.catches_operator_errors)

    def run(self, loaded: tuple[Any, ...]) -> Any:
        """`loaded` comes from the prologue. GuardExit and RunEagerly leave no trace of the attempt."""
        random_state = randomness.save(self._generators) if self._generators else ()
        saved = [(loaded[i], _copy(loaded[i])) for i in self._saved_inputs] if self._saved_inputs else ()
        try:
            if self._epilogue is None:
                return self._compute(*loaded)
            tensors = self._compute(*loaded[: self._input_count])
        except GuardExit:
            _take_back(saved, random_state)
            raise
        except Exception as error:
            culprit = self._computation.culprit(error.__traceback__)
            if culprit is None or culprit.sym.executor is None:
                raise
            is_programs_own = (
                culprit.sym.executor is torch_executor or type(error.__cause__) is KernelIndexError
            )
            if is_programs_own and self._can_take_back:
                _take_back(saved, random_state)
                raise RunEagerly(
                    f"{culprit.location}: `{culprit.sym.name}` raised {type(error).__name__}"
                ) from None
            where = (
                f"`{culprit.sym.name}` of the {culprit.sym.executor.name} executor, for {culprit.location}"
            )
            error.add_note(f"Sferic was running {where}")
            raise
        return self._epilogue(*tensors, *loaded[self._input_count :])


def _inputs_to_save(trace: Trace, catches_errors: bool) -> tuple[list[int], bool]:
    """The inputs that are written before a possible exit, and whether they are all that any run writes."""
    exits = Effect.EXITS | (Effect.RAISES | Effect.OPAQUE if catches_errors else Effect.NONE)
    written, to_save = set(), set()  # type: ignore[var-annotated]
    has_opaque_effect = False
    for bound in trace.bound_symbols:
        written.update(tensor.storage for tensor in bound.writes if tensor.storage.is_input)
        has_opaque_effect |= Effect.OPAQUE in bound.effects
        if bound.effects & exits:
            to_save |= written
    positions = [i for i, proxy in enumerate(trace.args) if getattr(proxy, "storage", None) in to_save]
    return positions, written == to_save and (catches_errors or not has_opaque_effect)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _take_back(saved: Any, random_state: Any) -> None:
    for tensor, before in saved:
        tensor.data.copy_(before)
    randomness.restore(random_state)
