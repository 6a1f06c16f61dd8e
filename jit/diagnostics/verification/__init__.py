"""`verify=True`: after each region that an executor ran, run it with torch as well, and compare."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from sferic.diagnostics.verification.comparison import first_difference
from sferic.diagnostics.verification.scripts import write_script
from sferic.executors.api import Executor, Region
from sferic.executors.results import describe_work
from sferic.ir.symbols import BoundSymbol, Effect, Symbol

_VERIFIER = Executor("verify")


class VerificationError(RuntimeError):
    """An executor's result is not torch's. `script` is the path of a script that reproduces that."""

    script: str | None = None


def compare_with_torch(region: Region, made: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """An operation to run after `made`. Regions whose effects must not happen twice get none."""
    claimed = [bound for bound in made if bound.sym.executor is not None]
    can_repeat = all(not b.writes and not b.effects & ~Effect.RAISES for b in region.bound_symbols)
    if not claimed or not can_repeat or not region.outputs:
        return []
    symbol = Symbol("verify", _Comparison(region, claimed), executor=_VERIFIER)
    last = region.bound_symbols[-1]
    bound = symbol.bind(region.arguments, region.outputs)
    return [bound.replace(effects=Effect.RAISES, mode=last.mode, location=last.location)]


class _Comparison:
    def __init__(self, region: Region, claimed: Sequence[BoundSymbol]) -> None:
        self._region, self._claimed = region, claimed

    @functools.cached_property
    def _reference(self) -> Any:
        return self._region.as_trace().compile().function

    def __call__(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        difference = first_difference(outputs, lambda: self._reference(*inputs))
        if difference is None:
            return
        region, output = self._region, self._region.outputs[difference.position]
        kernel = next((bound for bound in self._claimed if output in bound.results), self._claimed[-1])
        maker = next(bound for bound in region.bound_symbols if output in bound.results)
        executor: Any = kernel.sym.executor
        message = (
            f"{kernel.sym.name} of the {executor.name} executor disagrees with torch on "
            f"{describe_work(*region.bound_symbols)}.\n"
            f"In {output!r}, the result of {describe_work(maker)}, {difference.description}."
        )
        try:
            script = str(write_script(region, executor, inputs, outputs, message))
            ending = f"To reproduce it: python {script}"
        except Exception as failure:  # which must not hide the disagreement
            script, ending = None, f"No script could be written: {failure}"
        error = VerificationError(f"{message}\n{ending}")
        error.script = script
        raise error
