"""The launcher of a Triton kernel, which allocates scratch memory and runs its functions in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.launcher import KernelLauncher
from sferic.executors.kernels.text import KernelText
from sferic.executors.triton.function import MOST_NARROW_EXTENT, Function
from sferic.executors.triton.partials import Plan
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import hint, is_static


class TritonLauncher(KernelLauncher):
    """It can be called once each of its functions has been loaded."""

    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.functions, self.scratch = plan.functions, plan.scratch
        self.variables = {function: f"run{i}" for i, function in enumerate(plan.functions)}
        launch = [
            f"{name} = empty({kernel.spell_tuple(tensor.shape)}, (1,), dtype={tensor.dtype}, device=device)"
            for tensor, name in plan.scratch.items()
        ]
        for function, name in self.variables.items():
            launch.append(f"{name}({arguments(kernel, function, function.tensors.values())})")
        super().__init__(kernel, KernelText.joined(function.source for function in plan.functions), launch)

    def unloaded(self) -> list[Function]:
        return [function for function, name in self.variables.items() if name not in self.namespace]

    def load(self, function: Function, run: Callable[..., None]) -> None:
        self.namespace[self.variables[function]] = run


def tensors_of(line: BoundSymbol) -> dict[TensorProxy, Any]:
    """The tensors of a kernel's line, by those that the kernel was planned for."""
    return dict(zip(line.sym.fn.kernel.names, [*line.operands, *line.results]))


def version_steps_of(line: BoundSymbol) -> list[TensorProxy]:
    return [*map(tensors_of(line).__getitem__, line.sym.fn.kernel.version_steps)]


def arguments(kernel: Kernel, function: Function, tensors: Iterable[str]) -> str:
    """Whether offsets need 64 bits, the tensors' addresses, and the numbers."""
    if any(is_static(extent) and hint(extent) > MOST_NARROW_EXTENT for extent in function.extents):
        is_wide = "True"
    else:
        varying = dict.fromkeys(kernel.spell(extent) for extent in function.extents if not is_static(extent))
        is_wide = " or ".join(f"{extent} > {MOST_NARROW_EXTENT}" for extent in varying) or "False"
    addresses = (f"{name}.data_ptr()" for name in tensors)
    numbers = map(kernel.spell, (*function.sizes.values(), *function.values.values()))
    return ", ".join([is_wide, *addresses, *numbers])
