"""The launcher of one planned kernel."""

from __future__ import annotations

from collections.abc import Sequence

from sferic.executors.kernels.form import Kernel
from sferic.executors.toolkit import KernelIndexError, Launcher
from sferic.ir import TensorProxy
from sferic.ir.sizes import Size


class KernelLauncher(Launcher):
    """Allocates a kernel's outputs and runs the lines of `launch`, which may `fail` with one of `errors`."""

    # The executor sets these two. It holds its plans weakly, so each lives as long as one of its launchers.
    plan: object = None
    made: Sequence[TensorProxy] = ()  # what the kernel's prims make, in the region that it was planned for

    def __init__(self, kernel: Kernel, source: str, launch: Sequence[str]) -> None:
        super().__init__(kernel.inputs, kernel.device, source)
        self.kernel, self.errors, self.numbers = kernel, kernel.errors, kernel.numbers
        self.namespace |= {"fail": raise_for_index, "errors": self.errors}
        names = kernel.names
        self.note_writes(kernel.version_steps)
        for tensor in kernel.inputs:
            self.check(tensor, tensor in kernel.written)
        for tensor in kernel.outputs:
            self.allocate(tensor, names[tensor])
        self.add(*launch)
        self.define(", ".join(names[tensor] for tensor in kernel.outputs))

    def spell(self, number: Size) -> str:
        """The launcher and the kernel take the same numbers."""
        return self.kernel.spell(number)

    def exported_file(self, imports: str, setup: str) -> str:
        """`setup` defines what the lines of `launch` call."""
        return (
            f"{imports}import torch\n\n{setup}\n"
            f"device, empty = torch.device({str(self.device)!r}), torch.empty_strided\n"
            f"errors = [{', '.join(error.__name__ for error in self.errors)}]\n\n\n"
            f'def fail(error):\n    raise error("index out of range")\n\n\n{self.exported_definition()}'
        )


def raise_for_index(error: type[Exception], *line: object) -> None:
    """What launches several kernels at once names the `line` of the one that has found the index."""
    raise error("index out of range") from KernelIndexError(*line)
