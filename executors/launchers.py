"""The Python between a trace and generated code: it checks the inputs, allocates the results and launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.executors.api import Executor
from sferic.executors.results import AllBacked, backed, restride
from sferic.executors.writes import note_writes
from sferic.ir.generated import define_function
from sferic.ir.printer import Printer
from sferic.ir.private.memory_private import empty_on_cpu
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, Symbolic, is_static, simplified
from sferic.ir.symbols import BoundSymbol, Symbol

_FEWEST_CHECKED_TOGETHER = 8


class Launcher:
    """A function of the inputs and then the numbers, written line by line and then made by `define`.

    `source` is the generated code that it launches. Its lines can use the `names` of tensors, and whatever
    is in `namespace` by the time of a call. `numbers` has the symbolic numbers that they have spelled.
    """

    function_name = "run"  # which an export's loader looks for
    function: Callable[..., Any]

    def __init__(self, inputs: Iterable[TensorProxy], device: torch.device, source: str = "") -> None:
        self.inputs, self.device, self.source = list(inputs), device, source
        self.names = {tensor: f"in{i}" for i, tensor in enumerate(self.inputs)}
        self.numbers: dict[Symbolic, str] = {}
        self.namespace: dict[str, Any] = {
            "torch": torch,
            "device": device,
            "empty": torch.empty_strided,
            "empty_on_cpu": empty_on_cpu,
            "backed": backed,
            "restride": functools.partial(restride, device=device),
            "note_writes": note_writes,
        }
        self._lines: list[str] = []
        self._closing: list[str] = []
        self._in_export: dict[str, str] = {}  # what an export has in place of a line, if anything

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"namespace": {k: v for k, v in self.namespace.items() if k != "__builtins__"}}

    def spell(self, number: Size) -> str:
        """A symbolic number becomes a parameter."""
        number = simplified(number)
        if type(number) is not Symbolic:
            return str(number)
        return self.numbers.setdefault(number, f"n{len(self.numbers)}")

    def spell_tuple(self, sizes: Iterable[Size]) -> str:
        return f"({''.join(f'{self.spell(size)}, ' for size in sizes)})"

    def add(self, *lines: str) -> None:
        self._lines += lines

    def check(self, tensor: TensorProxy, is_written: bool = False) -> None:
        """Hold an input to its layout. Native code must get the address of no tensor that may differ."""
        name = self.names[tensor]
        if is_written:
            self._copy_back(tensor)
        if not tensor.storage.is_input:
            self.add(f"{name} = {self.restrided(name, tensor)}")
            return
        extent = tensor.layout.span * tensor.dtype.itemsize
        arguments = f"{name}, {self.spell(extent)}" if is_static(extent) else name
        self.add(line := f"{name} = backed({arguments})")
        self._in_export[line] = ""

    def check_all(self, tensors: Sequence[TensorProxy], written: Collection[TensorProxy]) -> None:
        """Many of the caller's tensors, such as a model's weights, are quicker to check together."""
        together = {t: t.layout.evaluated() for t in tensors if t.storage.is_input and t.layout.is_static}
        together = together if len(together) >= _FEWEST_CHECKED_TOGETHER else {}
        self._check_all_but(together, tensors, written)
        if names := ", ".join(map(self.names.__getitem__, together)):
            self.namespace["all_backed"] = AllBacked(together.values())
            self.add(line := f"{names} = all_backed({names})")
            self._in_export[line] = ""

    def _check_all_but(
        self,
        together: Collection[TensorProxy],
        tensors: Sequence[TensorProxy],
        written: Collection[TensorProxy],
    ) -> None:
        """The check of those in `together` comes next, and may give the kernel copies too."""
        for tensor in tensors:
            if tensor not in together:
                self.check(tensor, tensor in written)
            elif tensor in written:
                self._copy_back(tensor)

    def _copy_back(self, written: TensorProxy) -> None:
        """If a check gives the kernel a copy, that goes back."""
        name = self.names[written]
        self.add(f"{name}_given = {name}")
        self._closing.append(f"if {name} is not {name}_given: {name}_given.data.copy_({name})")

    def note_writes(self, tensors: Iterable[TensorProxy]) -> None:
        """Move each tensor's version counter, as often as it is given."""
        if names := [self.names[tensor] for tensor in tensors]:
            self.add(f"note_writes({', '.join(names)})")

    def restrided(self, value: str, tensor: TensorProxy) -> str:
        """An expression that holds a value, which no guard vouches for, to the tensor's layout."""
        return f"restride({value}, {self._outline(tensor)}, {tensor.dtype})"

    def allocate(self, tensor: TensorProxy, name: str) -> None:
        self.names[tensor] = name
        self._add_empty(name, self._outline(tensor), tensor.dtype)

    def _add_empty(self, name: str, outline: str, dtype: torch.dtype) -> None:
        line = portable = f"{name} = empty({outline}, dtype={dtype}, device=device)"
        if self.device == torch.device("cpu"):
            self._in_export[line := f"{name} = empty_on_cpu({outline}, {dtype})"] = portable
        self.add(line)

    def _outline(self, tensor: TensorProxy) -> str:
        return f"{self.spell_tuple(tensor.shape)}, {self.spell_tuple(tensor.strides)}"

    def define(self, result: str) -> None:
        """End the function by returning an expression."""
        self.add(*self._closing, f"return {result or '()'}")
        self.function = define_function(self._definition(self._lines), "launcher", self.namespace)

    def exported_definition(self) -> str:
        """The function's text for an export, whose loader checks the caller's tensors itself."""
        return self._definition(filter(None, map(self._in_export.get, self._lines, self._lines)))

    def _definition(self, lines: Iterable[str]) -> str:
        parameters = [*map(self.names.__getitem__, self.inputs), *self.numbers.values()]
        return "\n    ".join([f"def {self.function_name}({', '.join(parameters)}):", *lines]) + "\n"

    def symbol(self, name: str, executor: Executor) -> Symbol:
        """Its `fn` is this launcher, and yet a trace calls the function itself, which saves a frame."""
        return Symbol(name, self, syntax=_print_call, executor=executor)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def called_by_trace(symbol: Symbol) -> Any:
    """What a compiled trace has among its globals for the symbol."""
    is_direct = symbol.syntax is _print_call and isinstance(symbol.fn, Launcher)
    return symbol.fn.function if is_direct else symbol.fn


def _print_call(printer: Printer, bound: BoundSymbol) -> str:
    name = printer.constant(called_by_trace(bound.sym), bound.sym.name)
    return f"{name}({printer.arguments(bound.args, bound.kwargs)})"
