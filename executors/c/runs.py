"""Launch a run of consecutive kernels with one native call.

Between kernels, Python would keep all other threads waiting. In a run, a view is only an address, and a
tensor that nothing else reads is a place in one buffer, which later tensors use again.
"""

from __future__ import annotations

import collections
import itertools
import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.executors.c import fences
from sferic.executors.c.arrays import NO_MEMORY
from sferic.executors.c.footprints import Footprints
from sferic.executors.c.launcher import CLauncher
from sferic.executors.c.libraries import Address
from sferic.executors.c.sharing import WORK_PER_THREAD, work_of
from sferic.executors.c.steps import NativeStep, Words, as_word
from sferic.executors.c.tensor_memory import FEWEST, MOST_DIMS, Addresses
from sferic.executors.kernels.batches import in_batches
from sferic.executors.kernels.launcher import raise_for_index
from sferic.executors.toolkit import Launcher, Views, composite, shares_version, torch_executor
from sferic.ir import BoundSymbol, Proxy, TensorProxy
from sferic.ir.sizes import Symbolic, hint, is_static, is_zero, simplified

_ALIGNMENT = 64


class Linker:
    """`step_of` gives the step for a bound symbol that is a C kernel. `driver` is driver.h's function."""

    def __init__(
        self,
        bound_symbols: list[BoundSymbol],
        step_of: Callable[[BoundSymbol], NativeStep | None],
        driver: Any,
    ) -> None:
        batches = list(in_batches(bound_symbols))
        bound_symbols = [bound for batch in batches for bound in batch]
        self._bound_symbols, self._driver = bound_symbols, driver
        # Calls with results stay apart, since one may take over another's place in the buffer.
        self._batch = {bound: bound if bound.results else batch[0] for batch in batches for bound in batch}
        self._steps = {bound: step for bound in bound_symbols if (step := step_of(bound)) is not None}
        vouching = [*self._steps, *(bound for bound in bound_symbols if bound.sym.has_exact_layouts)]
        self._trusted = {result for bound in vouching for result in bound.results}
        self._views = Views(filter(_is_only_an_address, bound_symbols))
        self._footprints = Footprints(bound_symbols)
        self._last_reader: dict[Proxy, int] = {}
        self._position = {bound: position for position, bound in enumerate(bound_symbols)}
        for bound, position in self._position.items():
            if bound not in self._views:
                self._last_reader.update(dict.fromkeys(map(self._views.base, bound.operands), position))
        self._linked: list[BoundSymbol] = []

    def link(self) -> list[BoundSymbol]:
        waiting: list[BoundSymbol] = []
        for bound in self._bound_symbols:
            if bound in self._views:
                continue
            if waiting and (bound not in self._steps or bound.mode != waiting[-1].mode):
                self._add_runs(waiting)
                waiting = []
            if bound in self._steps:
                waiting.append(bound)
                continue
            for operand in bound.operands:
                self._linked += self._views.demand(operand)
            self._linked.append(bound)
        return self._linked

    def _add_runs(self, kernels: list[BoundSymbol]) -> None:
        while kernels:
            count = self._footprints.longest_run([*map(self._position.__getitem__, kernels)])
            self._add_run(kernels[:count])
            kernels = kernels[count:]

    def _add_run(self, members: list[BoundSymbol]) -> None:
        last = members[-1]
        reads_views = any(self._views.base(operand) is not operand for operand in last.operands)
        if len(members) == 1 and not reads_views and isinstance(last.sym.fn, CLauncher):
            self._linked.append(last)  # its own launcher is as quick
            return
        results = [result for member in members for result in member.results]
        outputs = [p for p in results if self._last_reader.get(p, 0) > self._position[last]]
        bases = dict.fromkeys(self._views.base(operand) for member in members for operand in member.operands)
        made = set(results)
        given = [base for base in bases if base not in made]
        written = {self._views.base(tensor) for member in members for tensor in member.writes}
        stepping = (tensor for member in members for tensor in self._steps[member].version_steps)
        stepped = [self._views.base(t) for t in stepping if shares_version(self._views.chain(t))]
        launcher = _RunLauncher(given, self._views.base)
        launcher.note_writes(tensor for tensor in stepped if tensor not in made)
        launcher.check_all([tensor for tensor in given if tensor not in self._trusted], written)
        ends = collections.defaultdict(list)
        for result in (result for result in results if result not in outputs):
            ends[self._last_reader.get(result)].append(result)
        for _, group in itertools.groupby(members, self._batch.__getitem__):
            batch = list(group)
            launcher.prepare(batch[0].results, outputs)
            launcher.append([self._steps[member] for member in batch], batch[-1], *_threads_for(batch))
            unread = [result for result in batch[0].results if result in ends[None]]
            launcher.free([*(tensor for member in batch for tensor in ends[self._position[member]]), *unread])
        launcher.finish(outputs, self._driver)
        executor: Any = last.sym.executor
        symbol = launcher.symbol(last.sym.name if len(members) == 1 else f"{executor.name}_run", executor)
        arguments = [*given, *launcher.numbers]
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        self._linked.append(
            composite(symbol, arguments, {}, output, members, mode=last.mode, location=last.location)
        )


def _threads_for(batch: list[BoundSymbol]) -> tuple[int, int]:
    """How many threads one call can keep busy, and how many the calls can if each runs on one."""
    kernel = batch[0].sym.fn.kernel if len(batch) > 1 else None
    if kernel is None or kernel.product or not is_static(work := sum(map(work_of, kernel.nests))):
        return 1, 1
    return max(1, hint(work) // WORK_PER_THREAD), min(len(batch), len(batch) * hint(work) // WORK_PER_THREAD)


def _is_only_an_address(bound: BoundSymbol) -> bool:
    """`as_strided` may reach memory that its operand does not cover, and an address has no lazy bits."""
    if bound.sym.executor is not torch_executor or not bound.is_view or bound.differentiable:
        return False
    is_lazy = any(t.layout.neg or t.layout.conj for t in bound.operands if isinstance(t, TensorProxy))
    return not is_lazy and all(op.sym.fn is not torch.ops.aten.as_strided.default for op in bound.operators())


class _RunLauncher(Launcher):
    """The Python function for one run, and the table for the driver."""

    function_name = "launch"

    def __init__(self, inputs: list[Any], base: Callable[[Any], Any]) -> None:
        super().__init__(inputs, torch.device("cpu"))
        self._base = base
        self._bases: dict[str, int] = {"0": 0}  # Python expressions, by their positions
        self._floats: set[str] = set()
        self._table: list[int] = []
        self._errors: list[Any] = []
        self._places: dict[TensorProxy, int] = {}  # in the buffer
        self._taken: dict[int, int] = {}  # from the starts of the places in use to their ends
        self._buffer_size = 0
        self._gathered = 0  # how many of the bases come from `Addresses`

    def check_all(self, tensors: Sequence[TensorProxy], written: Collection[TensorProxy]) -> None:
        callers = dict.fromkeys(t for t in tensors if t.storage.is_input and t.ndim <= MOST_DIMS)
        callers = callers if len(callers) >= FEWEST else {}
        self._check_all_but(callers, tensors, written)
        if names := [self.names[tensor] for tensor in callers]:
            self.namespace["addresses_of"] = Addresses(list(callers), written)
            self.add(f"addresses, ({', '.join(names)}) = addresses_of({', '.join(names)})")
            self._bases = {f"{name}.data_ptr()": position for position, name in enumerate(names)}
            self._gathered = len(names)

    def prepare(self, results: list[Any], outputs: list[Proxy]) -> None:
        for tensor in results:
            size = _size_in_buffer(tensor)
            if tensor in outputs or size is None:
                self.allocate(tensor, f"out{len(self.names)}")
            else:
                self._places[tensor] = self._take(size)
            self._fence(tensor, is_alive=True)

    def _take(self, size: int) -> int:
        """The first gap that is large enough."""
        place = 0
        for start, end in sorted(self._taken.items()):
            if place + size <= start:
                break
            place = end
        self._taken[place] = place + size
        self._buffer_size = max(self._buffer_size, place + size)
        return place

    def _fence(self, tensor: TensorProxy, is_alive: bool) -> None:
        if tensor in self._places:
            for step in fences.fence(tensor, _size_in_buffer(tensor), is_alive):  # type: ignore[arg-type]
                self.append([step])

    def append(
        self,
        calls: list[NativeStep],
        line: BoundSymbol | None = None,
        threads_of_one: int = 1,
        threads_of_all: int = 1,
    ) -> None:
        """A `Batch` of driver.h. An error in it is laid to `line`."""
        step = calls[0]
        self._table += [Address(step.native), len(calls), len(step.words), threads_of_one, threads_of_all]
        for expression, constant in (self._word(word) for call in calls for word in call.words):
            self._table += [self._bases.setdefault(expression, len(self._bases)), constant]
        self._errors.append((step.errors, line))

    def free(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            self._fence(tensor, is_alive=False)
            if tensor in self._places:
                del self._taken[self._places[tensor]]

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
            self._add_empty("buffer", f"({self._buffer_size},), (1,)", torch.uint8)
        others = list(self._bases)[self._gathered :]
        bases = f"{'addresses + ' if self._gathered else ''}pack({', '.join(others)})"
        self.add(f"if error := driver(table, {bases}, threads()): fail(errors, error)")
        formats = "".join("d" if base in self._floats else "q" for base in others)
        self.namespace |= {
            "driver": driver,
            "table": Words([*self._table, 0]),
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
    own, line = errors[code >> 8]
    raise_for_index(own[min(code & 255, len(own)) - 1], line)
