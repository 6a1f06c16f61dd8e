"""Claim CPU operations, and launch the C kernels made from them."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from sferic.executors.api import ExecutorUnavailableError
from sferic.executors.c import attention, choosing, exported_runs, expressions, foresight, sanitizer
from sferic.executors.c.attention_launcher import AttentionLauncher
from sferic.executors.c.compiler import Compiler, CompilerError, find_compiler, header
from sferic.executors.c.emitter import emit
from sferic.executors.c.lanes import SCALAR
from sferic.executors.c.launcher import CLauncher
from sferic.executors.c.runs import Linker
from sferic.executors.c.steps import NativeStep
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.kernels.choices import may_measure
from sferic.executors.kernels.costs import Prices
from sferic.executors.kernels.executor import KernelExecutor
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.parallel import in_parallel
from sferic.executors.kernels.scheduler import Limits
from sferic.executors.toolkit import ClaimAgain, open_products, open_quantized_products, with_packed_codes
from sferic.ir import Trace, prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import can_rely_on
from sferic.ir.symbols import BoundSymbol

# More calls to libm, one for each element, take longer than to leave the kernel for torch's vectorized ones.
_MOST_LIBRARY_CALLS = 2**9

# A broken compiler words each failure differently, and the user is warned once for each reason.
_first_failures: dict[Compiler, str] = {}


class CExecutor(KernelExecutor):
    limits = Limits(
        longest_kept_row=2**13,
        longest_tiled_row=2**15,
        longest_summed_row=2**14,
        sums_symbolic_rows=True,
        prices=Prices(launch=2**18, byte=4, scalar=SCALAR),
    )
    most_product_rows = 48
    joins_siblings = True

    def __init__(self) -> None:
        super().__init__("c")
        self._driver: Any = None

    def accepts(self, tensor: TensorProxy) -> bool:
        return tensor.device.type == "cpu" and tensor.dtype in expressions.TYPES

    def can_print(self, prim: BoundSymbol) -> bool:
        result = prim.output
        if prim.sym.fn is prims.product:
            return prim.args[0].dtype is torch.float32  # another back end may have spelled it in a half type
        calls = result.numel() if expressions.calls_library(prim.sym.name, result.dtype) else 0
        return can_rely_on(calls, "<=", _MOST_LIBRARY_CALLS)

    def stamp(self) -> object:
        """What a stored trace's kernels are for. The compiler's macros name the processor's features."""
        with contextlib.suppress(CompilerError):
            return find_compiler(), may_measure()
        return None

    def foresee(self, op: BoundSymbol) -> None:
        foresight.foresee(op)

    def prepare(self, trace: Trace) -> Trace:
        # An earlier back end has spelled these, in order to take them.
        taken = {op for bound in trace.bound_symbols for op in bound.operators() if op.subsymbols}

        def choose(candidates: list[Any]) -> list[Any]:
            free = [each for each in candidates if each.operator not in taken and self._needs_template(each)]
            with contextlib.suppress(CompilerError):  # which `finish` reports, if anything is claimed
                return choosing.chosen_among(free, find_compiler, trace.is_repeated)
            return []

        trace = open_quantized_products(trace, _multiplies_bytes)
        trace = with_packed_codes(super().prepare(trace), self.most_product_rows)
        return open_products(attention.prepare(trace, self), choose)

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        return attention.claim(bound, self)

    def _needs_template(self, candidate: Any) -> bool:
        op = candidate.operator
        return all(map(self.accepts, op.operands)) and not (op.subsymbols and self.can_fuse(op))

    def build(self, kernel: Kernel) -> CLauncher:
        return CLauncher(kernel, emit(kernel))

    def export(self, bound: BoundSymbol, name: str) -> dict[str, str]:
        return bound.sym.fn.export(name)

    @property
    def export_run(self) -> Any:
        """Gives the files of a line that `link` has made. An export cannot hold the sanitizer's steps."""
        return None if sanitizer.is_on() else exported_runs.export_run

    def finish(self, claimed: Sequence[BoundSymbol]) -> None:
        """Compile the new kernels, each distinct one once, on all cores."""
        launchers: list[CLauncher | AttentionLauncher] = [bound.sym.fn for bound in claimed]
        if not launchers:
            return
        compiler = None
        try:
            compiler, folder = find_compiler(), cache_folder(self.name)
            sources = list(dict.fromkeys(source for launcher in launchers for source in launcher.sources))
            templates = (getattr(launcher, "template", None) for launcher in launchers)
            trials = choosing.trials_for(filter(None, templates), compiler)
            sources += [trial.source for trial in trials if trial.source not in sources]
            may_link = len(launchers) > 1
            if may_link:
                sources.append(header("driver.h"))
            sources.sort(key=len, reverse=True)
            builds = in_parallel(lambda source: compiler.load(source, folder), sources)
            libraries = {source: build.result() for source, build in zip(sources, builds)}
        except CompilerError as error:
            reason = str(error) if compiler is None else _first_failures.setdefault(compiler, str(error))
            raise ExecutorUnavailableError(self, reason) from error
        verdicts = [choosing.is_confirmed(trial, libraries[trial.source], compiler) for trial in trials]
        if not all(verdicts):
            raise ClaimAgain
        for launcher in launchers:
            launcher.load(libraries)
        if may_link:
            self._driver = libraries[header("driver.h")].step
            self._driver.restype = ctypes.c_int64

    def link(self, bound_symbols: list[BoundSymbol]) -> list[BoundSymbol]:
        if self._driver is None:
            return bound_symbols
        return Linker(bound_symbols, self._step, self._driver).link()

    def _step(self, bound: BoundSymbol) -> NativeStep | None:
        launcher = bound.sym.fn
        is_ours = bound.sym.executor is self and isinstance(launcher, CLauncher | AttentionLauncher)
        return launcher.step(bound) if is_ours and launcher.native_step is not None else None


def _multiplies_bytes() -> bool:
    with contextlib.suppress(CompilerError):  # which `finish` reports, if anything is claimed
        return choosing.multiplies_bytes(find_compiler())
    return False
