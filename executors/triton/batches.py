"""Launch one function on several sets of tensors at once, such as an optimizer's parameters of one shape.

All addresses are arguments, and each program picks its own. So no table has to be copied to the GPU, and a
CUDA graph captures the launch like any other.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from sferic.executors.kernels.batches import in_batches
from sferic.executors.toolkit import Launcher, composite
from sferic.executors.triton.function import CONSTANTS, Function, Variant
from sferic.executors.triton.launcher import TritonLauncher, arguments, tensors_of, version_steps_of
from sferic.ir import BoundSymbol, TensorProxy
from sferic.ir.sizes import Size, hint

_MOST_ADDRESSES = 96  # picking among them should cost a program less than its own work
_MOST_ELEMENTS = 2**22  # the work on more hides the time of its launch
_PROGRAM = "tl.program_id(0)"

# From a kernel's launcher and a function, to what runs the function, or None if that cannot be loaded.
Load = Callable[[TritonLauncher, Function], Any]


def batched(lines: Sequence[BoundSymbol], executor: Any, load: Load) -> list[BoundSymbol]:
    @functools.cache
    def loaded(launcher: TritonLauncher, count: int) -> Any:
        return load(launcher, repeated(launcher.functions[0], count))

    linked: list[BoundSymbol] = []
    for batch in in_batches(lines):
        launcher = batch[0].sym.fn
        most = _most_members(launcher) if batch[0].sym.executor is executor else 1
        for members in (batch[start : start + most] for start in range(0, len(batch), most)):
            run = loaded(launcher, len(members)) if len(members) > 1 else None
            linked += members if run is None else [_as_one_line(members, run)]
    return linked


def _most_members(launcher: Any) -> int:
    if not isinstance(launcher, TritonLauncher) or len(launcher.functions) != 1:
        return 1
    tensors = launcher.functions[0].tensors
    is_small = all(hint(tensor.numel()) <= _MOST_ELEMENTS for tensor in tensors)
    return max(1, _MOST_ADDRESSES // len(tensors)) if is_small else 1


def repeated(function: Function, count: int) -> Function:
    """It takes `count` sets of the function's tensors, and then its numbers."""
    names = function.tensors.values()
    tensors = {
        TensorProxy(t.layout): f"{name}_{i}" for i in range(count) for t, name in function.tensors.items()
    }
    constants = (f"{name}: tl.constexpr" for name in CONSTANTS)
    parameters = [*tensors.values(), *function.sizes, *function.values, *constants]
    opening = [
        f"def batched_{function.schedule}({', '.join(parameters)}):",
        f"member, own_program = {_PROGRAM} // ({function.programs}), {_PROGRAM} % ({function.programs})",
        *(f"{name} = {name}_0" for name in names),
    ]
    for i in range(1, count):
        opening += [f"if member == {i}:", *(f"    {name} = {name}_{i}" for name in names)]
    body = function.source.partition("\n")[2].replace(_PROGRAM, "own_program")
    is_wide, aligned = function.likely_variant
    return dataclasses.replace(
        function,
        schedule=f"batched_{function.schedule}",
        source="\n    ".join(opening) + "\n" + body,
        tensors=tensors,
        programs=f"{count} * ({function.programs})",
        likely_variant=Variant(is_wide, aligned[: len(names)] * count + aligned[len(names) :]),
        traffic=function.traffic * count,
        tuned_as=function.tuned_as and repeated(function.tuned_as, count),
    )


def _as_one_line(members: list[BoundSymbol], run: Any) -> BoundSymbol:
    last, launcher = members[-1], _BatchLauncher(members, run)
    symbol = launcher.symbol(f"{last.sym.name}_batch", last.sym.executor)  # type: ignore[arg-type]
    results = tuple(result for member in members for result in member.results)
    operands = [*launcher.inputs, *launcher.numbers]
    return composite(symbol, operands, {}, results, members, mode=last.mode, location=last.location)


class _BatchLauncher(Launcher):
    def __init__(self, members: list[Any], run: Any) -> None:
        single = members[0].sym.fn
        self._kernel, (function,) = single.kernel, single.functions
        super().__init__(dict.fromkeys(t for member in members for t in member.operands), single.device)
        self.numbers = self._kernel.numbers
        self.note_writes(tensor for member in members for tensor in version_steps_of(member))
        self.check_all(self.inputs, {tensor for member in members for tensor in member.writes})
        results = [result for member in members for result in member.results]
        for position, result in enumerate(results):
            self.allocate(result, f"out{position}")
        names = [self.names[own[tensor]] for own in map(tensors_of, members) for tensor in function.tensors]
        self.add(f"launch({arguments(self._kernel, function, names)})")
        self.namespace["launch"] = run
        self.define("".join(f"{self.names[result]}, " for result in results))

    def spell(self, number: Size) -> str:
        return self._kernel.spell(number)
