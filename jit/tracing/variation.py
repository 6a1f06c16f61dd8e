"""Decide which sizes and numbers among a call's inputs are symbolic, and guard them as such."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.adapters.registry import adapter_of
from sferic.ir.adapters.seen_gradients import SeenGradients
from sferic.ir.control import SIZE, STRIDE, bind_reader
from sferic.ir.layout import Layout, stride_order
from sferic.ir.proxies import NumberProxy, Proxy
from sferic.ir.sizes import NO_LIMITS, SIZE_LIMITS, Shape, Size, Symbolic, ints, is_static
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.symbolic.traced import traced
from sferic.ir.symbols import BoundSymbol, Symbol
from sferic.tracing.deferred import Deferred
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_MARKS = "_sferic_dynamic_dims"
_ARGUMENTS = ("args", "kwargs")
_BITS_OF_A_HASH, _FEWEST_ONES_AND_ZEROS = range(48, 65), 8
_HASHES = "hashes"  # one key for all, so that a list of seeds has the call traced again only once
_UNNAMED = "number"


def mark_dynamic(tensor: torch.Tensor, dim: int | Sequence[int]) -> None:
    """Have jitted functions that take this tensor treat its size along `dim` as symbolic from the start."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, got {type(tensor).__name__}")
    dims = list(dim) if isinstance(dim, (list, tuple, range)) else [dim]
    for given in dims:
        if type(given) is not int:
            raise TypeError(f"mark_dynamic takes a dimension or a list of them, got {given!r}")
        if not -tensor.ndim <= given < tensor.ndim:
            raise IndexError(f"mark_dynamic got dimension {given}, and the tensor has {tensor.ndim}")
    vars(tensor)[_MARKS] = marked_dims(tensor) | {given % tensor.ndim for given in dims}  # type: ignore[operator]


def marked_dims(tensor: torch.Tensor) -> frozenset[int]:
    return vars(tensor).get(_MARKS, frozenset())


@dataclasses.dataclass
class PastCalls:
    """What one function's earlier traces saw. Without `is_enabled`, nothing at all is symbolic."""

    dynamic: bool | None = False
    is_enabled: bool = False
    has_own_python: bool = True  # a prologue and an epilogue, which an export does not have
    values: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    varying: set[Hashable] = dataclasses.field(default_factory=set)
    gradients: SeenGradients = dataclasses.field(default_factory=SeenGradients)

    def expect_number(self, place: str, value: float) -> None:
        """Have the number be symbolic from the start. `place` is its source, as that prints."""
        self.varying.add((place, type(value).__name__))

    def expect_sizes(self, place: str, rank: int, dims: Iterable[int]) -> None:
        """Take these sizes to have changed together with all equal ones along the same dimension."""
        self.values |= {(place, rank, SIZE.name, dim): ("expected", dim) for dim in dims}


@dataclasses.dataclass
class FixedVariables:
    """The variables that have to stand for one value in this compilation, and why."""

    keys: set[Hashable] = dataclasses.field(default_factory=set)
    covers_all: bool = False
    reasons: list[str] = dataclasses.field(default_factory=list)

    def __contains__(self, key: Hashable) -> bool:
        return self.covers_all or key in self.keys


class Variation:
    def __init__(self, tracer: Tracer, past: PastCalls, fixed: FixedVariables) -> None:
        self.inputs: dict[Any, Source] = {}  # the numbers that the trace takes as arguments
        self._tracer, self._past, self._fixed = tracer, past, fixed
        self._seen: dict[Hashable, Any] = {}
        self._varying: set[Hashable] = set()
        self._sources: dict[NumberProxy, Source] = {}
        self._readers: list[tuple[Symbol, int, int, NumberProxy]] = []  # each with the id of its tensor
        self._shared: dict[tuple[Any, int], Symbolic] = {}
        self._serial_numbers = itertools.count()

    def seen_gradients(self) -> SeenGradients:
        seen, label = self._past.gradients, "gradients have the placements that were expected"
        self._tracer.provenance.check("{}() == {}", seen.count, seen.count(), label=label)
        return seen

    def remember(self) -> None:
        self._past.values |= self._seen
        self._past.varying |= self._varying

    def _varies(self, key: Hashable, value: Any, is_asked_for: bool = False) -> bool:
        past, self._seen[key] = self._past, value
        has_changed = repr(past.values.get(key, value)) != repr(value) and past.dynamic is not False
        if has_changed or is_asked_for:
            self._varying.add(key)
        return (key in self._varying or key in past.varying) and key not in self._fixed

    def has_changed(self, key: Hashable, value: Any, source: Source | None = None) -> bool:
        """With `dynamic=True`, what a `source` finds among the arguments has."""
        is_argument = source is not None and self._past.dynamic is True and source.parameter in _ARGUMENTS
        return self._past.is_enabled and self._varies(key, value, is_argument)

    def keep_symbolic(self, place: str, value: float) -> None:
        """For a number that the next piece of the call will read."""
        self._varying.add((place, type(value).__name__))

    def is_known_to_vary(self, key: Hashable) -> bool:
        """Under `dynamic=True` a size is symbolic even if it never changes, like a number of channels."""
        if self._past.dynamic is not True or key not in self._seen:
            return True
        return self._past.values.get(key, self._seen[key]) != self._seen[key]

    def _is_dynamic_argument(self, source: Source) -> bool:
        """A number that is an argument, or in a tuple that is. One deeper down is usually a setting."""
        while source.template == "{}[{}]" and type(source.operands[0]) is Source and source.label is None:
            source = source.operands[0]
        return self._past.dynamic is True and source.template in _ARGUMENTS

    # ----- Numbers and strings

    def substitute(self, value: Any, source: Source) -> Any:
        """What the program gets for a number or a string from outside, or None if it is to be a constant."""
        if type(value) is int and (placeholder := self._hash(value, source)) is not None:
            return placeholder
        return self.number(value, source) if type(value) in (int, float) else self._text(value, source)

    def _hash(self, value: int, source: Source) -> Deferred | None:
        """A number that looks like one differs in the next process, which a mere copy need not notice."""
        ones, bits = value.bit_count(), value.bit_length()
        is_random = bits in _BITS_OF_A_HASH and min(ones, bits - ones) >= _FEWEST_ONES_AND_ZEROS
        may_defer = is_random and self._past.has_own_python and self._past.dynamic is not False
        if not may_defer or self._tracer.is_inspected(_HASHES):
            return None
        self._tracer.provenance.check_type(source, int)
        return Deferred(self._tracer, _HASHES, value, source=source)

    def _text(self, value: str | bytes, source: Source) -> Deferred | None:
        """Past calls count even if they could not be traced, or each new string would be tried again."""
        past, key = self._past, (str(source), type(value).__name__)
        if past.values.setdefault(key, value) != value and past.dynamic is not False:
            past.varying.add(key)
        if key not in past.varying or self._tracer.is_inspected(key):
            return None
        self._tracer.provenance.check_type(source, type(value))
        return Deferred(self._tracer, key, value, source=source)

    def number(self, value: float, source: Source) -> Any:
        if not self._past.is_enabled:
            return None
        key = (str(source), type(value).__name__)
        if not self._varies(key, value, self._is_dynamic_argument(source)):
            return None
        return self.new_input(key, value, source)

    def new_input(self, key: Hashable, value: float, source: Source) -> Any:
        """The prologue passes `source` to the trace on every call."""
        self._tracer.provenance.check("type({}) is {}", source, type(value))
        variable = NumberProxy("_".join(source.path[-2:]) or _UNNAMED)
        self.inputs[variable] = self._sources[variable] = source
        self._tracer.roles[variable] = f"input {'.'.join(source.path) or source}"
        return traced(self._tracer.recorder.numbers.new(key, variable, value, NO_LIMITS))

    def name_after(self, number: Any, parameter: str) -> None:
        """An argument that was passed by position has no name until it is bound."""
        for variable in number.node.content.spelling().variables:
            if variable.hint == _UNNAMED and not variable.name:
                variable.hint = parameter

    # ----- Sizes

    def layout(self, tensor: torch.Tensor, source: Source, holders: Sequence[torch.Tensor] = ()) -> Layout:
        """An input's layout. Sizes 0 and 1 are always constants, since torch treats them apart.

        `holders` are the subclasses that the tensor is inside.
        """
        layout, marks = Layout.of(tensor), marked_dims(tensor) | self._inherited_marks(tensor, holders)
        if not all(adapter_of(type(t)).takes_symbolic_sizes for t in (tensor, *holders)):
            return layout
        if not self._past.is_enabled or (isinstance(tensor, torch.nn.Parameter) and not marks):
            return layout
        name = str(source), len(layout.shape)
        if 0 in marks and holders and adapter_of(type(holders[-1])).carries_a_number(holders[-1], tensor):
            if (key := (*name, SIZE.name, 0)) in self._fixed:
                return layout
            return layout._replace(
                shape=(self._new_size(key, SIZE, tensor, source, 0, len(tensor), least=0), 0)
            )
        is_argument = self._past.dynamic is True and source.parameter in _ARGUMENTS
        before = [self._past.values.get((*name, SIZE.name, dim)) for dim in range(len(layout.shape))]
        shape = list(layout.shape)
        for dim, size in enumerate(ints(layout.shape)):
            if self._varies(key := (*name, SIZE.name, dim), size, is_argument or dim in marks) and size > 1:
                # Sizes that have changed together, as those of a cache's layers do, are one variable.
                variable = self._shared.get((before[dim], size))
                if variable is None:
                    variable = self._new_size(key, SIZE, tensor, source, dim, size, least=2)
                if before[dim] is not None:
                    self._shared[before[dim], size] = variable
                shape[dim] = variable
        return layout._replace(shape=tuple(shape), strides=self._strides(tensor, source, shape, before))

    def note_sizes(self, shape: Sequence[int], source: Source) -> None:
        """Of a tensor that may be an input of a later trace."""
        self._seen |= {(str(source), len(shape), SIZE.name, dim): size for dim, size in enumerate(shape)}

    def _strides(self, tensor: torch.Tensor, source: Source, shape: list[Size], before: list[Any]) -> Shape:
        """In terms of `shape`, where they follow from it. `before` has the sizes of the last trace."""
        layout, name = Layout.of(tensor), (str(source), len(shape))
        strides, has_resized = list(layout.strides), False
        reach: Size = 1
        reaches: dict[int, Size] = {1: 1}
        for dim in stride_order(layout.shape, layout.strides):
            size, stride = int(layout.shape[dim]), int(layout.strides[dim])
            key = (*name, STRIDE.name, dim)
            # A slice of a buffer keeps its stride while it grows, also when it comes to fill the buffer.
            is_kept = has_resized and self._past.values.get(key) == stride
            varies = self._varies(
                key, stride, stride not in reaches and not is_static(reach) and not has_resized
            )
            if stride in reaches and not is_kept:
                strides[dim] = reaches[stride]
            elif varies and not is_kept and stride >= (max(reaches) if shape[dim] != 1 else 1):
                strides[dim] = self._new_size(key, STRIDE, tensor, source, dim, stride, least=1)
                assert size == 1 or strides[dim] >= reach  # guards the order of dimensions
            if stride and size > 1:
                reaches[stride * size] = reach = strides[dim] * shape[dim]
            has_resized |= before[dim] not in (None, size)
        return tuple(strides)

    def _inherited_marks(self, tensor: torch.Tensor, holders: Sequence[torch.Tensor]) -> set[int]:
        if holders:
            holder, by_nature = holders[-1], self._past.dynamic is not False
            dims = adapter_of(type(holder)).varying_dims(holder, tensor, marked_dims(holder), by_nature)
            if dims is not None:
                return dims
        return {dim for holder in holders if holder.ndim == tensor.ndim for dim in marked_dims(holder)}

    def _new_size(
        self, key: Hashable, reader: Symbol, tensor: Any, source: Source, dim: int, value: int, least: int
    ) -> Symbolic:
        variable = NumberProxy(f"s{next(self._serial_numbers)}")
        provenance = self._tracer.provenance
        if not self._readers or self._readers[-1][1] != id(tensor):
            provenance.check("{}.ndim == {}", source, key[1])  # type: ignore[index]
        template = "{}.shape[{}]" if reader is SIZE else "{}.stride({})"
        self._sources[variable] = found = Source(template, source, dim)
        found.path = (variable.hint,)  # type: ignore[assignment]
        provenance.check("{} >= {}", found, least)
        self._readers.append((reader, id(tensor), dim, variable))
        return self._tracer.recorder.numbers.new(key, variable, value, (least, SIZE_LIMITS[1]))

    def _source_of(self, variable: NumberProxy) -> Source | None:
        """Also for a variable that names a formula of others. None if only the trace knows it."""
        if variable not in self._sources and not variable.is_from_data:
            for condition in self._tracer.recorder.numbers.solver.conditions:
                if condition.defines is variable:
                    template, variables = condition.spelling
                    self._sources[variable] = Source(template, *map(self._source_of, variables))
        return self._sources.get(variable)

    def as_operand(self, sizes: Sequence[Size]) -> Any:
        """How a guard can spell a tuple of sizes."""
        if all(type(size) is not Symbolic for size in sizes):
            return tuple(sizes)
        spellings = [size.spelling() if type(size) is Symbolic else (str(size), ()) for size in sizes]
        template = f"({', '.join(template for template, _ in spellings)}{',' * (len(sizes) == 1)})"
        return Source(template, *(self._source_of(v) for _, variables in spellings for v in variables))

    def in_prologue(self, number: Any) -> Any:
        """How a guard can spell a number, or None if that comes from data."""
        if type(number) is not Symbolic:
            return number
        template, variables = number.spelling()
        sources = list(map(self._source_of, variables))
        return None if None in sources else Source(f"({template})", *sources)

    def definitions(self, proxies: dict[int, Proxy], needed: Iterable[NumberProxy]) -> list[BoundSymbol]:
        """The lines with which a trace reads sizes from its arguments, given by the ids of the real ones."""
        needed = set(needed)
        return [bind_reader(r, proxies[tensor], dim, v) for r, tensor, dim, v in self._readers if v in needed]

    def guard_for(self, condition: Condition) -> Source:
        template, variables = condition.spelling
        place = str(condition.location or "").replace("{", "{{").replace("}", "}}")
        label = f"{template}, as {place} assumed" if place else None
        operands = map(self._source_of, variables)
        return Source(template, *operands, label=label, location=condition.location)
