"""Make the variables of a trace: for numbers that it reads from tensors, and for the tracer's inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import operators
from sferic.ir.errors import Abort
from sferic.ir.location import Location
from sferic.ir.proxies import NumberProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.counters import Counters
from sferic.ir.recording.doubles import Doubles
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import INT64_LIMITS, SIZE_LIMITS, Limits, Symbolic, current_value, fits, fixed
from sferic.ir.symbolic.conditions import working_on
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.scalars import limits_of
from sferic.ir.symbolic.traced import TracedInt, concrete, is_traced, traced
from sferic.ir.symbols import Effect
from sferic.ir.tree import map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder
    from sferic.ir.symbolic.solver import Solver

_MOST_LISTED = 1024  # numbers from one `tolist`
MOST_STACKED = 8
_SIMPLE_INDICES = (int, TracedInt, slice, type(None), type(Ellipsis), torch.Tensor)


def _dims_taken(index: Any) -> int:
    if isinstance(index, torch.Tensor):
        return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1
    return int(index is not None and index is not Ellipsis and type(index) is not bool)


def _as_bound(number: Any) -> Any:
    """Torch cuts a slice's bound down to 64 bits only if it is a plain integer."""
    is_huge = type(number) is TracedInt and not fits(current_value(from_torch(number)), INT64_LIMITS)
    return concrete(number) if is_huge else number


class NeedsConcrete(Abort):
    """Something failed on symbolic numbers. Tracing starts again, with these variables fixed."""

    def __init__(self, keys: Collection[Hashable], culprit: str, place: Location | None) -> None:
        super().__init__(Reason.NEEDS_CONCRETE, culprit, place and place.in_full())
        self.keys = keys


class TraceAgain(NeedsConcrete):
    """The next attempt can do better without fixing a number. `must_be_fixed` tells it of these notes."""

    def __init__(self, *notes: Hashable) -> None:
        super().__init__(notes, "a call", None)


class Numbers:
    def __init__(self, recorder: Recorder) -> None:
        self.keys: dict[NumberProxy, Hashable] = {}  # which name a variable from one attempt to the next
        self.known_values: dict[Any, Any] = {}  # by the names of variables, from a run that left a trace
        self.sizes: set[NumberProxy] = set()  # the variables that are sizes of tensors
        self.counters = Counters(recorder)
        self.doubles = Doubles()
        self._recorder = recorder
        self._names = map("u{}".format, itertools.count())
        self._measures = itertools.count()

    @functools.cached_property
    def solver(self) -> Solver:
        from sferic.ir.symbolic.solver import Solver  # sympy is slow to import

        solver = Solver(self._locate)
        solver.known_values = self.known_values
        return solver

    def _locate(self) -> Location | None:
        """The operation that makes an assumption: the one being recorded, or that a pass is working on."""
        location, name = self._recorder.host.location(), self._recorder.call_name
        if location is None and (bound := working_on.get()) is not None:
            location, name = bound.location, bound.sym.name
        return location.of_operator(name) if location and name else location

    def new(self, key: Hashable, variable: NumberProxy, value: Any, limits: Limits) -> Symbolic:
        self.keys[variable] = key
        if limits[1] == SIZE_LIMITS[1]:
            self.sizes.add(variable)
        return self.solver.new_variable(variable, value, limits)

    def value_of(self, variable: NumberProxy) -> Any:
        return self.solver.variables[variable].value

    def new_variable(self) -> NumberProxy:
        return NumberProxy(next(self._names), is_from_data=True)

    @contextlib.contextmanager
    def named_apart(self, prefix: str) -> Iterator[None]:
        """Later variables get the names that they would have without the block, since exits go by name."""
        outer, self._names = self._names, map(f"{prefix}{{}}".format, itertools.count())
        try:
            yield
        finally:
            self._names = outer

    def new_measure(self, name: str) -> NumberProxy:
        """Numbered apart, so that the others have the same names in a trace that measures nothing."""
        return NumberProxy(f"{name}{next(self._measures)}", is_from_data=True)

    def from_data(self, variable: NumberProxy, value: Any, limits: Limits) -> Any:
        number = self.new(variable.hint, variable, value, limits)
        return fixed(number) if self._recorder.host.must_be_fixed(variable.hint) else number

    def can_read(self, tensor: Any) -> bool:
        """A boolean is always a branch."""
        is_real = tensor.dtype is not torch.bool and not tensor.dtype.is_complex
        is_allowed = self._recorder.has_values and self._recorder.host.reads_symbolically
        return is_real and is_allowed and 0 < current_value(tensor.sferic_proxy.numel()) <= _MOST_LISTED

    def read(self, method: Any, tensor: Any) -> Any:
        """`item` or `tolist`, with a variable for each element."""

        def variables(shape: list[int]) -> Any:
            return [variables(shape[1:]) for _ in range(shape[0])] if shape else self.new_variable()

        proxy = tensor.sferic_proxy
        if method is torch.Tensor.item and (count := self.counters.value(proxy)) is not None:
            return count
        output = variables([] if method is torch.Tensor.item else list(map(fixed, proxy.shape)))
        read = operators.call_symbol(method).bind(proxy, output=output)
        self._recorder.emit(read.replace(effects=Effect.NUMBERS))
        limits = limits_of(proxy.dtype)

        def number(variable: NumberProxy) -> Any:
            value = self._recorder.real_value(variable)
            known = self.known_values.get(variable.hint, value)
            return traced(self.from_data(variable, known if type(known) is type(value) else value, limits))

        return map_leaves(number, output)

    def blame(self, numbers: Iterable[Symbolic], culprit: str) -> None:
        """Something has raised that was given these. If one can vary, that may be the reason."""
        self._blame({self.keys.get(v) for n in numbers for v in n.solver.variables_behind(n)}, culprit)

    def blame_since(self, count: int, culprit: str) -> None:
        """All variables but the first `count`."""
        self._blame(set(list(self.keys.values())[count:]), culprit)

    def _blame(self, keys: set[Hashable], culprit: str) -> None:
        if keys := {key for key in keys if key is not None and not self._recorder.host.must_be_fixed(key)}:
            place = self._recorder.host.location()
            self._recorder.failure = self._recorder.failure or NeedsConcrete(keys, culprit, place)
            raise self._recorder.failure

    def subscript(self, tensor: Any, key: Any) -> tuple[Any, Any]:
        """Another way to write `tensor[key]`, if torch would read a position in the key as a constant."""

        def is_integer(item: Any) -> bool:
            is_candidate = type(item) is StandIn and not item.dim() and item.dtype is not torch.uint8
            return is_candidate and not item.is_floating_point() and self.can_read(item)

        def convert(item: Any) -> Any:
            if type(item) is slice:
                return slice(*(_as_bound(convert(part)) for part in (item.start, item.stop, item.step)))
            return self.read(torch.Tensor.item, item) if is_integer(item) else item

        items = list(map(convert, key if type(key) is tuple else [key]))
        is_simple = all(isinstance(item, _SIMPLE_INDICES) for item in items)
        if not (is_simple and any(map(is_traced, items))):
            return tensor, tuple(items) if type(key) is tuple else items[0]
        dims = [_dims_taken(item) for item in items]
        if sum(dims) > tensor.dim() or sum(item is Ellipsis for item in items) > 1:
            return tensor, tuple(items)
        dims = [tensor.dim() - sum(dims) if item is Ellipsis else n for item, n in zip(items, dims)]
        for place in reversed([place for place, item in enumerate(items) if type(item) is TracedInt]):
            tensor = self._recorder.handle_function(
                torch.Tensor.select, (tensor, sum(dims[:place]), items.pop(place)), {}
            )
        return tensor, tuple(items)

    def as_tensor(self, data: Any, options: dict[str, Any]) -> torch.Tensor | None:
        """`torch.tensor` of a few numbers, which would read those that are symbolic."""
        items = data if type(data) in (list, tuple, torch.Size) else [data]
        is_flat = all(is_traced(item) or type(item) in (int, float) for item in items)
        if not (is_flat and any(map(is_traced, items)) and len(items) <= MOST_STACKED):
            return None
        if not options.keys() <= {"dtype", "device"}:
            return None
        has_float = any(isinstance(item, (float, torch.SymFloat)) for item in items)
        dtype = options.get("dtype") or (torch.get_default_dtype() if has_float else torch.int64)
        options = {**options, "dtype": dtype}
        parts = [self._recorder.handle_function(torch.full, ((), item), options) for item in items]
        return self._recorder.handle_function(torch.stack, (parts,), {}) if items is data else parts[0]
