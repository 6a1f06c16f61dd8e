"""Claim CPU operations, and launch the C kernels made from them."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.api import ExecutorUnavailableError
from sferic.executors.c import expressions, routines
from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.compiler import Compiler, CompilerError, find_compiler, header
from sferic.executors.c.emitter import emit
from sferic.executors.c.runs import Linker
from sferic.executors.c.steps import Step
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.kernels.executor import KernelExecutor, exported_launcher, make_launcher
from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.parallel import in_parallel
from sferic.executors.kernels.scheduler import Limits
from sferic.ir import Trace, prims
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import hint
from sferic.ir.symbols import BoundSymbol, Symbol

# Above this many elements, torch's vectorized libraries beat one call to libm for each element.
_MOST_LIBRARY_CALLS = 2**13

# Their own names, such as c_long, mean other sizes on other systems.
_CTYPES = {getattr(ctypes, name): name for name in ("c_void_p", "c_double", "c_int64", "c_int")}

# A broken compiler words each failure differently, and the user is warned once for each reason.
_first_failures: dict[Compiler, str] = {}


class CExecutor(KernelExecutor):
    limits = Limits(
        longest_kept_row=2**13, longest_tiled_row=2**15, longest_summed_row=2**14, sums_symbolic_rows=True
    )
    most_product_rows = 48
    joins_siblings = True

    def __init__(self) -> None:
        super().__init__("c")
        self._routines: weakref.WeakSet[BoundSymbol] = weakref.WeakSet()  # operators to be claimed whole
        self._driver: Any = None

    def accepts(self, tensor: TensorProxy) -> bool:
        return tensor.device.type == "cpu" and tensor.dtype in expressions.TYPES

    def can_print(self, prim: BoundSymbol) -> bool:
        result = prim.output
        if prim.sym.fn is prims.product:
            return prim.args[0].dtype is torch.float32  # another back end may have spelled it in a half type
        return hint(result.numel()) <= _MOST_LIBRARY_CALLS or not expressions.calls_library(
            prim.sym.name, result.dtype
        )

    def prepare(self, trace: Trace) -> Trace:
        trace = super().prepare(trace)
        operators = [op for bound in trace.bound_symbols for op in bound.operators()]
        with contextlib.suppress(CompilerError):  # which `finish` reports, if anything is claimed
            self._routines.update(routines.chosen_among(operators, find_compiler))
        return trace

    def claim(self, bound: BoundSymbol) -> BoundSymbol | None:
        if bound not in self._routines or (bound.subsymbols and self.can_fuse(bound)):
            return None
        name = "attention" if "attention" in bound.sym.name else bound.sym.name
        return bound.replace(sym=Symbol(f"c_{name}", routines.Routine(bound), executor=self), subsymbols=())

    def build(self, kernel: Kernel) -> Callable[..., Any]:
        pointers = "".join(f"{name}.data_ptr(), " for name in kernel.names.values())
        source = emit(kernel)  # which finds the numbers that the kernel takes
        kinds: list[type] = [ctypes.c_void_p] * len(kernel.names)
        kinds += [ctypes.c_double if number.is_float else ctypes.c_int64 for number in kernel.numbers]
        numbers = "".join(f"{name}, " for name in kernel.numbers.values())
        launch = [
            f"if error := native({pointers}{numbers}threads()):",
            f"    if error < 0: raise MemoryError({NO_MEMORY!r})",
            "    fail(errors[min(error, len(errors)) - 1])",
        ]
        launcher = make_launcher(kernel, launch, {"threads": torch.get_num_threads}, source)
        launcher.parameters, launcher.errors = kinds, kernel.errors
        return launcher

    def export(self, bound: BoundSymbol, name: str) -> dict[str, str]:
        launcher = bound.sym.fn
        if isinstance(launcher, routines.Routine):  # it was chosen for this processor
            return {f"{name}.py": f"import torch\n\nrun = torch.ops.{launcher.operator}\n"}
        kinds = ", ".join(f"ctypes.{_CTYPES[kind]}" for kind in (*launcher.parameters, ctypes.c_int))
        setup = f'library = load_c("prelude.h", "{name}.c")\n'
        setup += f"native = library.kernel\nnative.argtypes = [{kinds}]\nthreads = torch.get_num_threads"
        python = exported_launcher(launcher, "import ctypes\n\n", setup)
        return {f"{name}.py": python, f"{name}.c": f"{launcher.source}\n", "prelude.h": header("prelude.h")}

    def finish(self, claimed: Sequence[BoundSymbol]) -> None:
        """Compile the new kernels, each distinct one once, on all cores."""
        launchers = [bound.sym.fn for bound in claimed]
        if not launchers:
            return
        compiler = None
        try:
            compiler, folder = find_compiler(), cache_folder(self.name)
            sources = list(dict.fromkeys(launcher.source for launcher in launchers))
            may_link = len(launchers) > 1 or isinstance(launchers[0], routines.Routine)
            sources = sorted([*sources, *[header("driver.h")] * may_link], key=len, reverse=True)
            builds = in_parallel(lambda source: compiler.load(source, folder), sources)
            libraries = {source: build.result() for source, build in zip(sources, builds)}
        except CompilerError as error:
            reason = str(error) if compiler is None else _first_failures.setdefault(compiler, str(error))
            raise ExecutorUnavailableError(self, reason) from error
        for launcher in launchers:
            library = libraries[launcher.source]
            launcher.native_step = library.step
            if not isinstance(launcher, routines.Routine):
                library.kernel.argtypes = [*launcher.parameters, ctypes.c_int]
                launcher.__globals__["native"] = library.kernel
        if may_link:
            self._driver = libraries[header("driver.h")].step
            self._driver.restype = ctypes.c_int64

    def link(self, bound_symbols: list[BoundSymbol]) -> list[BoundSymbol]:
        return (
            bound_symbols if self._driver is None else Linker(bound_symbols, self._step, self._driver).link()
        )

    def _step(self, bound: BoundSymbol) -> Step | None:
        launcher = bound.sym.fn
        if bound.sym.executor is not self or getattr(launcher, "native_step", None) is None:
            return None
        if isinstance(launcher, routines.Routine):
            return launcher.step(bound)
        count = len(launcher.kernel.inputs)
        return Step(
            launcher.native_step, [*bound.args[:count], *bound.results, *bound.args[count:]], launcher.errors
        )
