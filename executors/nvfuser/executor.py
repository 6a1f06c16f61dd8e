"""Claim operations for nvFuser, and run the fusions made from them."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.api import ExecutorUnavailableError, FusionExecutor, Region
from sferic.executors.kernels.executor import may_reach_outside
from sferic.executors.nvfuser.launcher import FusionLauncher, device_of
from sferic.executors.nvfuser.script import (
    DISABLED_OPTIONS,
    TYPES,
    Script,
    Untranslatable,
    View,
    can_translate,
)
from sferic.executors.nvfuser.splitting import split
from sferic.executors.nvfuser.updates import can_update_in_place
from sferic.executors.toolkit import conform, define_function, forwarded, prims_of
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Symbolic, current_value, is_zero
from sferic.ir.symbols import BoundSymbol, Level, composite

Run = Callable[[list[Any]], list[torch.Tensor]]

_MOST_NAMES = 4
_REFUSALS = (RuntimeError, ValueError, TypeError)
_HOW_TO_INSTALL = (
    "Its wheels need Linux, Python 3.12 and the torch that they were built for: run "
    "`pip install torch==2.10.0 && pip install --pre --no-deps nvfuser-cu128-torch210`"
)


def define(definition: str) -> Any:
    """The FusionDefinition that a script's `define` function describes."""
    library = importlib.import_module("nvfuser_direct")
    describe = define_function(definition, "nvfuser", {"DataType": library.DataType})
    with library.FusionDefinition() as fd:
        try:
            describe(fd)
            return fd
        except Exception as error:
            failure = error  # nvFuser would print one that leaves the block
    raise failure


class NvFuserExecutor(FusionExecutor):
    device_type = "cuda"
    is_capturable = True
    takes_symbolic_sizes = fuses_writes = True

    def __init__(self) -> None:
        super().__init__("nvfuser")
        # A definition owns its compiled kernels. None stands for one that nvFuser has refused.
        self._runs: dict[tuple[str, torch.device], Run | None] = {}

    def check_available(self) -> None:
        try:
            importlib.import_module("nvfuser_direct")
        except (ImportError, OSError) as error:
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == "nvfuser_direct"
            problem = (
                "is not installed"
                if is_missing
                else f"does not load with torch {torch.__version__} ({error})"
            )
            raise ExecutorUnavailableError(self, f"nvFuser {problem}. {_HOW_TO_INSTALL}") from error

    def why_not(self, bound: BoundSymbol) -> str | None:
        tensors = [t for t in (*bound.operands, *bound.results) if isinstance(t, TensorProxy)]
        if not any(tensor.device.type == self.device_type for tensor in tensors):
            return None
        if unknown := [tensor.dtype for tensor in tensors if tensor.dtype not in TYPES]:
            return f"nvFuser is not given tensors of {unknown[0]}"
        refused = [op for op in bound.operators() if not op.is_view and not self.can_fuse(op)]
        return f"`{refused[0].sym.name}` has no translation" if refused else "nvFuser refused its region"

    def can_fuse(self, bound: BoundSymbol) -> bool:
        tensors = [*bound.operands, *bound.results]
        if not tensors or not all(map(self._accepts, tensors)) or may_reach_outside(bound):
            return False
        if bound.sym.level is Level.CALL and not (
            bound.is_view and all(p.is_view for p in bound.operators())
        ):
            return False
        parts = prims_of(bound)
        return bool(parts) and all(self._accepts(part.output) and can_translate(part) for part in parts)

    def _accepts(self, tensor: Any) -> bool:
        return (
            isinstance(tensor, TensorProxy)
            and tensor.device.type == self.device_type
            and tensor.dtype in TYPES
            and not is_zero(tensor.numel())
            and not tensor.layout.neg
        )

    def fuse(self, region: Region) -> Sequence[BoundSymbol] | None:
        parts = [region] if any(bound.writes for bound in region.bound_symbols) else split(region)
        fusions = [fusion for fusion in map(self._fusion, parts) if fusion is not None]
        return fusions if len(fusions) == len(parts) else None

    def _fusion(self, region: Region) -> BoundSymbol | None:
        outputs: Any = region.outputs
        parts = [prim for own in forwarded(region.bound_symbols).values() for prim in own]
        has_writes = any(part.writes for part in parts)
        if has_writes and not can_update_in_place(parts, outputs):
            return None
        try:
            script = Script(parts, outputs)
        except Untranslatable:
            return None
        if has_writes and script.may_alias:  # a copy of an input would be made after the write
            return None
        key = (script.definition, device_of(region))
        if key not in self._runs:
            self._runs[key] = self._try(script, region)
        if (run := self._runs[key]) is None:
            return None
        launcher, last = FusionLauncher(script, region, _Refusable(run, region)), region.bound_symbols[-1]
        symbol = launcher.symbol(_name_of(region), self)
        args = [*region.inputs, *launcher.numbers]
        return composite(
            symbol, args, {}, outputs, region.bound_symbols, mode=last.mode, location=last.location
        )

    def _hand_on(self, bound: BoundSymbol, jit: Callable[[Callable[..., Any]], Any]) -> None:
        bound.sym.fn.successor.jit = jit

    def export(self, bound: BoundSymbol, name: str) -> dict[str, str]:
        return {f"{name}.py": bound.sym.fn.exported_file()}

    def load(self, definition: str, device: torch.device) -> Run:
        execute = define(definition).execute
        return functools.partial(execute, device=device, _disable_options=DISABLED_OPTIONS)

    def _try(self, script: Script, region: Region) -> Run | None:
        """nvFuser schedules and compiles at the first run, so only a run shows whether it can."""
        outputs: Any = region.outputs
        try:
            run = self.load(script.definition, device_of(region))
            results = run([_example(x) for x in script.inputs])
            for result, output in zip(results, outputs, strict=True):
                conform(result, output.layout.evaluated(current_value), "nvFuser")
        except torch.OutOfMemoryError:
            raise
        except _REFUSALS as error:
            _warn_of_refusal(region, error, "the next executor runs it")
            return None
        return run


class _Refusable:
    """Gives None for sizes that nvFuser refuses. It schedules and compiles before it launches anything."""

    def __init__(self, run: Run, region: Region) -> None:
        self._run, self._region = run, region
        self._refused: set[Any] = set()

    def __call__(self, inputs: list[Any]) -> list[torch.Tensor] | None:
        if self._refused and _geometry(inputs) in self._refused:
            return None
        try:
            return self._run(inputs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except _REFUSALS as error:
            if not self._refused:
                _warn_of_refusal(self._region, error, "the next executor runs it at such sizes")
            self._refused.add(_geometry(inputs))
            return None


def _geometry(inputs: list[Any]) -> Any:
    return tuple((x.shape, x.stride()) if torch.is_tensor(x) else x for x in inputs if type(x) is not float)


def _warn_of_refusal(region: Region, error: Exception, remedy: str) -> None:
    warnings.warn(
        f"Sferic: nvFuser refused `{_name_of(region)}` for {region.bound_symbols[-1].location}, "
        f"and {remedy} instead: {str(error).partition('Exception raised from')[0]}",
        stacklevel=1,
    )


def _example(x: View | Symbolic) -> Any:
    if not isinstance(x, View):
        return current_value(x)
    layout = x.layout.evaluated(current_value)._replace(offset=0)
    return layout.over(torch.zeros(int(layout.span), dtype=layout.dtype, device=layout.device))


def _name_of(region: Region) -> str:
    words = (
        bound.sym.name.strip("_").removeprefix("native_")
        for bound in region.bound_symbols
        if not bound.is_view
    )
    names = list(dict.fromkeys(words))
    return "_".join(
        ["nvfuser", *(names if len(names) <= _MOST_NAMES else [*names[: _MOST_NAMES - 1], "etc", names[-1]])]
    )
