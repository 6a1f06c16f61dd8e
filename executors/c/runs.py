"""Launch a run of consecutive kernels with one native call.

Between small kernels, Python would take longer than they do. In a run, a view is only an address, and a
tensor that nothing else reads is a place in one buffer, which later tensors use again.
"""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.executors.c import fences
from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.launcher import CLauncher
from sferic.executors.c.steps import NativeStep, as_word, words_to_bytes
from sferic.executors.kernels.launcher import raise_for_index
from sferic.executors.toolkit import Launcher, Views, composite, torch_executor
from sferic.ir import BoundSymbol, Proxy, TensorProxy
from sferic.ir.sizes import Symbolic, hint, is_static, is_zero, simplified

# A run holds what it is given and what it gives until its end, so these bound the memory that it costs.
_LARGEST_TENSOR, _MOST_HELD_BYTES = 2**17, 2**18
_MOST_UNBOUNDED = 2  # tensors of symbolic size, unless the trace returns them anyway
_ALIGNMENT = 64


@dataclasses.dataclass
class _Run:
    members: dict[BoundSymbol, NativeStep] = dataclasses.field(default_factory=dict)
    made: set[Proxy] = dataclasses.field(default_factory=set)
    given: dict[Any, None] = dataclasses.field(default_factory=dict)
    held_bytes: int = 0
    unbounded: int = 0


class Linker:
    """`step_of` gives the step for a bound symbol that is a C kernel. `driver` is driver.h's function."""

    def __init__(
        self,
        bound_symbols: list[BoundSymbol],
        step_of: Callable[[BoundSymbol], NativeStep | None],
        driver: Any,
    ) -> None:
        self._bound_symbols, self._driver = bound_symbols, driver
        self._steps = {bound: step for bound in bound_symbols if (step := step_of(bound)) is not None}
        self._trusted = {result for bound in self._steps for result in bound.results}
        self._views = Views(filter(_is_only_an_address, bound_symbols))
        self._returned = {getattr(proxy, "storage", None) for proxy in bound_symbols[-1].operands}
        self._last_reader: dict[Proxy, int] = {}
        self._position = {bound: position for position, bound in enumerate(bound_symbols)}
        for bound, position in self._position.items():
            if bound not in self._views:
                self._last_reader.update(dict.fromkeys(map(self._views.base, bound.operands), position))
        self._linked: list[BoundSymbol] = []
        self._run = _Run()

    def link(self) -> list[BoundSymbol]:
        for bound in self._bound_symbols:
            if bound in self._steps:
                self._add(bound)
            elif bound not in self._views:
                self._close()
                for operand in bound.operands:
                    self._linked += self._views.demand(operand)
                self._linked.append(bound)
        return self._linked

    def _add(self, bound: BoundSymbol) -> None:
        bases = [*map(self._views.base, bound.operands)]
        touched: list[Any] = [*bases, *bound.results]
        tensors = [tensor for tensor in touched if not tensor.storage.is_input]
        bounded = [t for t in tensors if is_static(t.storage.nbytes) or t.storage not in self._returned]
        is_large = any(hint(tensor.storage.nbytes) > _LARGEST_TENSOR for tensor in bounded)
        is_full = self._run.held_bytes > _MOST_HELD_BYTES or self._run.unbounded >= _MOST_UNBOUNDED
        if is_large or is_full or any(member.mode != bound.mode for member in list(self._run.members)[-1:]):
            self._close()
        run = self._run
        run.members[bound] = self._steps[bound]
        for tensor in bounded:
            if tensor not in run.made and tensor not in run.given:
                run.held_bytes += hint(tensor.storage.nbytes) * (tensor not in bound.results)
                run.unbounded += not is_static(tensor.storage.nbytes)
        run.given.update((base, None) for base in bases if base not in run.made)
        run.made.update(bound.results)
        if is_large:
            self._close()

    def _close(self) -> None:
        run, self._run = self._run, _Run()
        if not run.members:
            return
        *_, last = members = list(run.members)
        reads_views = any(self._views.base(operand) is not operand for operand in last.operands)
        if len(members) == 1 and not reads_views and isinstance(last.sym.fn, CLauncher):
            self._linked.append(last)  # its own launcher is as quick
            return
        results = [result for member in members for result in member.results]
        outputs = [p for p in results if self._last_reader.get(p, 0) > self._position[last]]
        launcher = _RunLauncher(list(run.given), self._trusted, self._views.base)
        ends = collections.defaultdict(list)
        for result in (result for result in results if result not in outputs):
            ends[self._last_reader.get(result)].append(result)
        for member, step in run.members.items():
            launcher.launch(step, member.results, outputs)
            unread = [result for result in member.results if result in ends[None]]
            launcher.free([*ends[self._position[member]], *unread])
        launcher.finish(outputs, self._driver)
        executor: Any = last.sym.executor
        symbol = launcher.symbol(last.sym.name if len(members) == 1 else f"{executor.name}_run", executor)
        arguments = [*run.given, *launcher.numbers]
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        self._linked.append(
            composite(symbol, arguments, {}, output, members, mode=last.mode, location=last.location)
        )


def _is_only_an_address(bound: BoundSymbol) -> bool:
    """`as_strided` may reach memory that its operand does not cover, and an address has no lazy bits."""
    if bound.sym.executor is not torch_executor or not bound.is_view or bound.differentiable:
        return False
    is_lazy = any(t.layout.neg or t.layout.conj for t in bound.operands if isinstance(t, TensorProxy))
    return not is_lazy and all(op.sym.fn is not torch.ops.aten.as_strided.default for op in bound.operators())


class _RunLauncher(Launcher):
    """The Python function for one run, and the table for the driver. `trusted` inputs come from C kernels."""

    function_name = "launch"

    def __init__(self, inputs: list[Any], trusted: set[Proxy], base: Callable[[Any], Any]) -> None:
        super().__init__(inputs, torch.device("cpu"))
        self._base = base
        self._bases: dict[str, int] = {"0": 0}  # Python expressions, by their positions
        self._floats: set[str] = set()
        self._table: list[int] = []
        self._errors: list[Any] = []
        self._places: dict[TensorProxy, int] = {}  # in the buffer
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # by size
        self._buffer_size = 0
        for tensor in inputs:
            if tensor not in trusted:
                self.check(tensor)

    def launch(self, step: NativeStep, results: list[Any], outputs: list[Proxy]) -> None:
        for tensor in results:
            size = _size_in_buffer(tensor)
            if tensor in outputs or size is None:
                self.allocate(tensor, f"out{len(self.names)}")
            elif self._free[size]:
                self._places[tensor] = self._free[size].pop()
            else:
                self._places[tensor] = self._buffer_size
                self._buffer_size += size
            self._fence(tensor, is_alive=True)
        self._append(step)

    def _fence(self, tensor: TensorProxy, is_alive: bool) -> None:
        if tensor in self._places:
            for step in fences.fence(tensor, _size_in_buffer(tensor), is_alive):  # type: ignore[arg-type]
                self._append(step)

    def _append(self, step: NativeStep) -> None:
        address = ctypes.cast(step.native, ctypes.c_void_p).value
        self._table += [address, len(step.words)]  # type: ignore[list-item]
        for expression, constant in map(self._word, step.words):
            self._table += [self._bases.setdefault(expression, len(self._bases)), constant]
        self._errors.append(step.errors)

    def free(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            self._fence(tensor, is_alive=False)
            if tensor in self._places:
                self._free[_size_in_buffer(tensor)].append(self._places[tensor])  # type: ignore[index]

    def _word(self, word: Any) -> tuple[str, int]:
        word = simplified(word)
        if type(word) is Symbolic:
            if word.is_float:
                self._floats.add(self.spell(word))
            return self.spell(word), 0
        if not isinstance(word, TensorProxy):
            return "0", as_word(word)
        base = self._base(word)
        shift = simplified(
            word.layout.offset * word.dtype.itemsize - base.layout.offset * base.dtype.itemsize
        )
        start, place = ("buffer", self._places[base]) if base in self._places else (self.names[base], 0)
        if is_static(shift):
            return f"{start}.data_ptr()", place + shift
        return f"{start}.data_ptr() + {self.spell(shift)}", place

    def finish(self, outputs: list[Any], driver: Any) -> None:
        if self._places:
            self.add(f"buffer = empty(({self._buffer_size},), (1,), dtype=torch.uint8, device=device)")
        self.add(f"if error := driver(table, pack({', '.join(self._bases)}), threads()): fail(errors, error)")
        formats = "".join("d" if base in self._floats else "q" for base in self._bases)
        self.namespace |= {
            "driver": driver,
            "table": words_to_bytes([*self._table, 0]),
            "pack": struct.Struct(formats).pack,
            "threads": torch.get_num_threads,
            "fail": _fail,
            "errors": self._errors,
        }
        self.define(", ".join(map(self.names.__getitem__, outputs)))


def _size_in_buffer(tensor: TensorProxy) -> int | None:
    nbytes = simplified(tensor.layout.span * tensor.dtype.itemsize) if not is_zero(tensor.numel()) else 1
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT + fences.gap() if is_static(nbytes) else None


def _fail(errors: list[Any], code: int) -> None:
    if code < 0:
        raise MemoryError(NO_MEMORY)
    own = errors[code >> 8]
    raise_for_index(own[min(code & 255, len(own)) - 1])
