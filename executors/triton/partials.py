"""Results that several programs each compute a part of. They meet in scratch memory, in a fixed order."""

from __future__ import annotations

import dataclasses

import torch

from sferic.executors.kernels.form import Kernel
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.executors.triton import blocks, expressions
from sferic.executors.triton.function import Function
from sferic.executors.triton.writer import Writer
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import fixed


@dataclasses.dataclass
class Plan:
    """The functions that carry out a kernel, in order, and the scratch tensors between them."""

    kernel: Kernel
    functions: list[Function] = dataclasses.field(default_factory=list)
    scratch: dict[TensorProxy, str] = dataclasses.field(default_factory=dict)

    def writer(self) -> Writer:
        return Writer(self.kernel, self.scratch)


class Partials:
    """A value for each of the `parts`, and each iteration of the variables."""

    def __init__(self, plan: Plan, part: Var, variables: tuple[Var, ...], dtype: torch.dtype) -> None:
        self.part, self.variables, self._dtype = part, variables, compute_dtype(dtype)
        every = (part, *variables)
        self._tensor = TensorProxy(Layout.contiguous([iterations(every)], self._dtype, plan.kernel.device))
        self._index = Affine(0, tuple((var, iterations(every[i + 1 :])) for i, var in enumerate(every)))
        plan.scratch[self._tensor] = f"partials{len(plan.scratch)}"

    def store(self, writer: Writer, value: str) -> None:
        writer.store(self._tensor, self._index, value)

    def combined(self, writer: Writer, combine: str) -> str:
        return expressions.reduction(combine, self._dtype, self.loaded(writer))

    def loaded(self, writer: Writer, is_fresh: bool = False) -> str:
        """The variables must be on the rows of the block. The parts, a power of two, are its columns."""
        own_part = writer.binding(self.part)
        writer.count([self.part], 1, str(self.part.extent))
        parts = writer.let("parts", writer.load(self._tensor, self._index, is_fresh))
        writer.bind(self.part, *own_part)
        return parts


def add_up(plan: Plan, sums: list[tuple[Partials, TensorProxy, Affine]]) -> None:
    """A function for each set of variables, which adds the parts and stores each sum at its position."""
    for variables in dict.fromkeys(partials.variables for partials, _, _ in sums):
        writer, rows = plan.writer(), iterations(variables)
        writer.count(variables, 0, "XBLOCK", "tl.program_id(0)")
        for partials, tensor, position in sums:
            if partials.variables == variables:
                writer.store(tensor, position, writer.let("total", partials.combined(writer, "add")))
        candidates = blocks.for_partial_results(blocks.typical(rows), fixed(partials.part.extent))
        plan.functions.append(writer.finish("sums_of_parts", writer.block_count(rows, "XBLOCK"), candidates))
