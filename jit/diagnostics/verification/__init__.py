"""`verify=True`: after each region that an executor ran, run it with torch as well, and compare."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sferic.diagnostics.verification.comparison import first_difference
from sferic.diagnostics.verification.scripts import write_script
from sferic.executors.api import Executor, Region
from sferic.executors.results import describe_work
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol, Effect, Symbol

_VERIFIER = Executor("verify")


class VerificationError(RuntimeError):
    """An executor's result is not torch's. `script` is the path of a script that reproduces that."""

    script: str | None = None


def compare_with_torch(region: Region, made: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """`made`, and then the comparison. Regions whose effects must not happen twice get none."""
    claimed = [bound for bound in made if bound.sym.executor is not None]
    storages = {tensor.storage for bound in region.bound_symbols for tensor in bound.writes}
    written = [p for p in region.inputs if isinstance(p, TensorProxy) and p.storage in storages]
    can_repeat = all(not bound.effects & ~Effect.RAISES for bound in region.bound_symbols)
    if not claimed or not can_repeat or len(written) != len(storages) or not (region.outputs or written):
        return list(made)
    last = region.bound_symbols[-1]
    place = {"mode": last.mode, "location": last.location}
    saving = {t: _copying(t, _VERIFIER).replace(**place) for t in written}
    symbol = Symbol("verify", _Comparison(_on_copies(region, written), claimed), executor=_VERIFIER)
    arguments = tuple(saving[p].output if p in saving else p for p in region.arguments)
    comparing = symbol.bind(arguments, (*region.outputs, *written)).replace(effects=Effect.RAISES, **place)
    return [*saving.values(), *made, comparing]


def copy_of(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _copying(tensor: TensorProxy, executor: Executor | None = None) -> BoundSymbol:
    copy = TensorProxy(tensor.layout._replace(offset=0), hint=tensor.hint)
    return Symbol("copy_of", copy_of, executor=executor).bind(tensor, output=copy)


def _on_copies(region: Region, written: list[TensorProxy]) -> Region:
    """The region, writing to copies of its inputs, which are further outputs."""
    substitution, copying = Substitution(), list(map(_copying, written))
    for tensor, line in zip(written, copying):
        substitution.replace(tensor, line.output)
    lines = (*copying, *map(substitution.apply, region.bound_symbols))
    return Region(lines, region.inputs, tuple(map(substitution, (*region.outputs, *written))))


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
        writers = (b for b in region.bound_symbols if any(t.storage is output.storage for t in b.writes))  # type: ignore[attr-defined]
        maker = [*(bound for bound in region.bound_symbols if output in bound.results), *writers][-1]
        work = describe_work(*(bound for bound in region.bound_symbols if bound.sym.fn is not copy_of))
        executor: Any = kernel.sym.executor
        message = (
            f"{kernel.sym.name} of the {executor.name} executor disagrees with torch on {work}.\n"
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
