"""Claim operations for Triton, and launch the kernels made from them."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.api import ExecutorUnavailableError, Region
from sferic.executors.kernels.executor import KernelExecutor
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.launcher import raise_for_index
from sferic.executors.kernels.scheduler import Limits
from sferic.executors.toolkit import ClaimAgain, open_dequantized_products, prims_of
from sferic.executors.triton import attention_choosing, batches, epilogues
from sferic.executors.triton.attention_lines import with_attention_kernels
from sferic.executors.triton.blocks import LONGEST_HELD_ROW
from sferic.executors.triton.contests import Contests
from sferic.executors.triton.emitter import emit
from sferic.executors.triton.expressions import ATOMICS, FROM_BYTES, TYPES
from sferic.executors.triton.function import Function
from sferic.executors.triton.launcher import TritonLauncher
from sferic.executors.triton.shared_launches import members_of, share_launches
from sferic.executors.triton.stored_numbers import with_stored_numbers
from sferic.ir import prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Symbolic, can_rely_on
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _has_atomic_form(combine: str | None, dtype: torch.dtype) -> bool:
    """Like eager's, these stores meet in any order. Triton's atomic maximum would lose a NaN."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    if combine is None:
        return dtype not in FROM_BYTES
    return combine in ATOMICS and dtype.itemsize >= 4 and (combine == "add" or not dtype.is_floating_point)


def _interpreted(launcher: TritonLauncher, function: Function) -> Callable[..., None]:
    from sferic.executors.triton.interpreting import InterpretedFunction  # which needs NumPy

    return InterpretedFunction(function, launcher.errors, raise_for_index)


class TritonExecutor(KernelExecutor):
    """With `on_cpu`, it also takes CPU tensors, and runs their kernels in Triton's slow interpreter."""

    # Nothing is kept for a later loop: a schedule that holds a row in registers computes each value once.
    limits = Limits(
        longest_kept_row=0,
        longest_tiled_row=sys.maxsize,
        longest_summed_row=LONGEST_HELD_ROW,
        most_summed_product_rows=1,
        casts_on_store=True,
    )
    most_product_rows = 64
    joins_siblings = is_capturable = True

    def __init__(self, on_cpu: bool) -> None:
        super().__init__("triton")
        self._on_cpu, self._contests = on_cpu, Contests()
        self._verdicts = epilogues.Verdicts(self)

    def check_available(self) -> None:
        if self._on_cpu and not _is_installed():
            raise ExecutorUnavailableError(self, "Triton is not installed; run `pip install triton numpy`")

    def accepts(self, tensor: TensorProxy) -> bool:
        is_wanted = tensor.device.type == "cuda" or (self._on_cpu and tensor.device.type == "cpu")
        return is_wanted and tensor.dtype in TYPES and _is_installed()

    def prepare(self, trace: Trace) -> Trace:
        trace = open_dequantized_products(trace, self.accepts, in_own_dtype=True, also_single_rows=True)
        trace = attention_choosing.prepare(trace, self, self._contests)
        return epilogues.open_for_epilogues(trace, self)

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        return attention_choosing.claim(bound, self, self._contests)

    def can_print(self, prim: BoundSymbol) -> bool:
        if prim.sym.fn is prims.matmul:
            return epilogues.can_multiply(*prim.args)
        if isinstance(prim.sym.fn, prims.Contraction) and prim.sym.fn is not prims.product:
            return False  # the libraries are faster on convolutions
        if prim.sym.fn is prims.product and self._contests.has_lost(prim):
            return False
        if prim.sym.fn is prims.product and prim.args[0].dtype is torch.float32:
            return can_rely_on(prim.output.shape[0], "<=", 16)  # without tensor cores
        if prim.sym.fn is prims.scatter:
            return _has_atomic_form(prim.args[4], prim.output.dtype)
        return prim.sym.fn is not prims.prod

    def fuse(self, region: Region) -> Sequence[BoundSymbol] | None:
        kernels = super().fuse(region)
        return None if any(map(self._verdicts.rule_out, kernels or ())) else kernels

    def why_not(self, bound: BoundSymbol) -> str | None:
        if any(self.leads_region(op) and self.can_fuse(op) for op in bound.operators()):
            return "torch's product is faster, or nothing after it can be its epilogue"
        return super().why_not(bound)

    def rounds_alike(self, bound: BoundSymbol) -> bool:
        """These two have quick forms, in a kernel that writes only half types."""
        return not any(prim.sym.fn in (prims.exp, prims.div) for prim in prims_of(bound))

    def gpu_of(self, kernel: Kernel) -> int | None:
        """The index of the GPU that runs a kernel, or None for the interpreter."""
        device = kernel.device
        return device.index if device.type == "cuda" else None

    def build(self, kernel: Kernel) -> TritonLauncher:
        return TritonLauncher(kernel, emit(kernel))

    def _arrange(self, lines: list[BoundSymbol]) -> list[BoundSymbol]:
        return share_launches(with_attention_kernels(lines, self), self)

    def finish(self, claimed: Sequence[BoundSymbol]) -> None:
        self._load_new(claimed)
        if self._verdicts.hold_contests(claimed, self._load_new):
            raise ClaimAgain
        lines = (line for bound in claimed for line in members_of(bound) if line.sym.fn.device.type != "meta")
        gpus = {line: self.gpu_of(line.sym.fn.kernel) for line in lines}
        timed = {line: gpu for line, gpu in gpus.items() if gpu is not None and self._contests.may_win(line)}
        # Torch's side of a contest has the kernels that attention has taken over.
        rivals = [part for line in timed for part in line.subsymbols if part.sym.executor is self]
        self._load_new([*timed, *rivals])
        if self._contests.hold(timed.items()):
            raise ClaimAgain

    def _load_new(self, claimed: Sequence[BoundSymbol]) -> None:
        for_gpu = collections.defaultdict(list)
        for launcher in dict.fromkeys(bound.sym.fn for bound in claimed):
            for function in launcher.unloaded():
                for_gpu[self.gpu_of(launcher.kernel)].append((launcher, function))
        for launcher, function in for_gpu.pop(None, ()):
            launcher.load(function, _interpreted(launcher, function))
        for gpu, waiting in for_gpu.items():
            runs = self.load([function for _, function in waiting], gpu)
            for (launcher, function), run in zip(waiting, runs):
                launcher.load(function, run)

    def _with_stored_numbers(
        self, claimed: Sequence[BoundSymbol], is_wanted: Callable[[Symbolic], bool]
    ) -> tuple[BoundSymbol, dict[BoundSymbol, BoundSymbol]] | None:
        with contextlib.suppress(ExecutorUnavailableError):  # the kernels can still take them as arguments
            if found := with_stored_numbers(claimed, is_wanted):
                self._load_new([found[0], *found[1].values()])
                return found
        return None

    def link(self, bound_symbols: list[BoundSymbol]) -> list[BoundSymbol]:
        def load(launcher: TritonLauncher, function: Function) -> Any:
            if (gpu := self.gpu_of(launcher.kernel)) is None:
                return _interpreted(launcher, function)
            with contextlib.suppress(ExecutorUnavailableError):  # each kernel still has its own launch
                return self.load([function], gpu)[0]

        return batches.batched(bound_symbols, self, load)

    def export(self, bound: BoundSymbol, name: str) -> dict[str, str]:
        from sferic.executors.triton import exporting

        return exporting.export(bound.sym.fn, name, self.gpu_of(bound.sym.fn.kernel))

    def load(self, functions: Sequence[Function], gpu: Any) -> Sequence[Callable[..., None]]:
        stage = "its driver, which needs a C compiler and Python's headers, did not start"
        try:
            from sferic.executors.triton import launching

            loaded = [launching.GpuFunction(function, gpu) for function in functions]
            stage = "a kernel could not be compiled and loaded"
            launching.prepare(loaded)
        except Exception as error:
            raise ExecutorUnavailableError(self, f"{stage} ({type(error).__name__}: {error})") from error
        return loaded
