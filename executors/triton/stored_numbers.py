"""Have kernels load numbers from memory, since a CUDA graph keeps the arguments that a launch had.

One small launch takes the numbers as its arguments and stores their bits. It is queued like any other, so the
host waits for nothing, and no earlier replay can see the new values.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.kernels.form import Exprs, Kernel
from sferic.executors.kernels.index import Affine, Var
from sferic.executors.triton.function import CONSTANTS, Blocks, Function, Variant
from sferic.executors.triton.launcher import TritonLauncher
from sferic.executors.triton.partials import Plan
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Symbolic, identity
from sferic.ir.symbols import BoundSymbol

_MOST_NUMBERS = 256  # the arguments of a launch must fit in 4 KB

Slots = dict[Any, int]  # by the identity of a number


def with_stored_numbers(
    lines: Sequence[Any], is_wanted: Callable[[Symbolic], bool]
) -> tuple[BoundSymbol, dict[BoundSymbol, BoundSymbol]] | None:
    """The line that stores the wanted numbers, and for each line that took one, a line that loads it."""

    def numbers_of(line: Any) -> dict[Any, Symbolic]:
        return {identity(n): n for f in line.sym.fn.functions for n in f.values.values() if is_wanted(n)}

    taking = {line: own for line in lines if (own := numbers_of(line))}
    if not taking:
        return None
    first = next(iter(taking))
    numbers = list({key: n for own in taking.values() for key, n in own.items()}.values())[:_MOST_NUMBERS]
    slots = {identity(number): slot for slot, number in enumerate(numbers)}
    memory = TensorProxy(Layout.contiguous([len(numbers)], torch.int64, first.sym.fn.device), hint="numbers")
    loading = functools.cache(lambda launcher: _loading_launcher(launcher, memory, slots))

    def rebound(line: Any) -> BoundSymbol:
        launcher = loading(line.sym.fn)
        symbol = launcher.symbol(line.sym.name, line.sym.executor)
        return line.replace(sym=symbol, args=(*line.operands, memory, *launcher.numbers))

    storing = _storing_launcher(numbers, memory)
    store = storing.symbol("triton_numbers", first.sym.executor).bind(*storing.numbers, output=memory)
    return store.replace(location=first.location), {line: rebound(line) for line in taking}


def _storing_launcher(numbers: Sequence[Symbolic], memory: TensorProxy) -> TritonLauncher:
    plan, exprs = Plan(Kernel([], [memory], [])), Exprs()
    writer = plan.writer()
    writer.count([Var(1)], 0, "XBLOCK")
    for slot, number in enumerate(numbers):
        value = exprs.make("const", torch.float64 if number.is_float else torch.int64, detail=number)
        writer.statements([value])
        writer.store(memory, Affine(slot), f"{writer.names[value]}.to(tl.int64, bitcast=True)")
    plan.functions.append(writer.finish("numbers", "1", [Blocks(1, 1, warps=1)]))
    return TritonLauncher(plan.kernel, plan)


def _loading_launcher(launcher: TritonLauncher, memory: TensorProxy, slots: Slots) -> TritonLauncher:
    kernel = dataclasses.replace(launcher.kernel, inputs=[*launcher.kernel.inputs, memory], numbers={})
    functions = [_loading(function, memory, kernel.names[memory], slots) for function in launcher.functions]
    return TritonLauncher(kernel, Plan(kernel, functions, launcher.scratch))


def _loading(function: Function, memory: TensorProxy, pointer: str, slots: Slots) -> Function:
    """The same body, which finds each number under its name and with its type."""
    loads, values, tensors = [], {}, {memory: pointer, **function.tensors}
    for name, number in function.values.items():
        if (slot := slots.get(identity(number))) is None:
            values[name] = number
        else:
            reading = ".to(tl.float64, bitcast=True)" if number.is_float else ""
            loads.append(f"{name} = tl.load({pointer} + {slot}){reading}")
    parameters = [*tensors.values(), *function.sizes, *values, *(f"{c}: tl.constexpr" for c in CONSTANTS)]
    opening = "\n    ".join([f"def {function.schedule}({', '.join(parameters)}):", *loads])
    is_wide, aligned = function.likely_variant
    return dataclasses.replace(
        function,
        source=opening + "\n" + function.source.partition("\n")[2],
        tensors=tensors,
        values=values,
        likely_variant=Variant(is_wide, (True, *aligned)),
        traffic=((memory, 1),) * len(loads) + function.traffic,
        tuned_as=function,
    )
