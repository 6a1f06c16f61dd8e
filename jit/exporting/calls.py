"""The calls that an export is traced on: the user's examples, and some that go without saying."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from sferic.exporting import arguments, holders
from sferic.exporting.folder import ExportError
from sferic.ir.sizes import Symbolic, SymbolicShape, current_value
from sferic.tracing.variation import PastCalls, mark_dynamic, marked_dims


class Dimension(NamedTuple):
    """One of the tensor at a place, or with None the integer that is there."""

    place: str
    dim: int | None

    def spelled(self, names: Mapping[str, str]) -> str:
        return names[self.place] + ("" if self.dim is None else f".shape[{self.dim}]")


Sizes = dict[Dimension, int]


class Forced(NamedTuple):
    """What a trace is told of the data, to take it along a path that the example's own data does not take."""

    outcomes: tuple[Any, ...]  # of its first guards on tensors' values
    numbers: dict[str, Any]  # that it reads from tensors, by their variables' names


class ExampleCall(NamedTuple):
    """`state` has the places of the tensors and numbers that a call replaces by others of other sizes.

    Places are spelled here as guards spell them, such as `kwargs['cache'].keys`.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: frozenset[str] = frozenset()
    forced: Forced | None = None

    @classmethod
    def of(cls, example: Any, kwargs: Mapping[str, Any]) -> ExampleCall:
        if isinstance(example, Mapping):
            return cls((), dict(**example, **kwargs))
        if not isinstance(example, tuple | list | torch.Tensor):
            raise TypeError(
                f"an example must be a tuple of arguments, such as (x,), got {type(example).__name__}"
            )
        return cls((example,) if isinstance(example, torch.Tensor) else tuple(example), dict(kwargs))

    def _roots(self) -> dict[str, Any]:
        positional = {f"args[{i}]": arg for i, arg in enumerate(self.args)}
        return positional | {f"kwargs[{name!r}]": arg for name, arg in self.kwargs.items()}

    def places(self) -> dict[str, Any]:
        return holders.places(self._roots())

    def map(self, leaf: Callable[[str, Any], Any]) -> ExampleCall:
        """A call with holders of its own."""
        values, count = list(holders.copied(self._roots(), leaf).values()), len(self.args)
        return ExampleCall(tuple(values[:count]), dict(zip(self.kwargs, values[count:])), self.state)

    def map_tensors(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> ExampleCall:
        return self.map(lambda _, value: fn(value) if isinstance(value, torch.Tensor) else value)

    def copies(self, all_dynamic: bool) -> Iterator[ExampleCall]:
        """With dense tensors that share no memory, with each other or with the model.

        Attention is called with one tensor three times, or with three, so repeats give one copy of each kind.
        """

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if small := [dim for dim in marked_dims(tensor) if tensor.shape[dim] < 2]:
                raise ExportError(
                    f"dimension {small[0]} of a tensor of shape {list(tensor.shape)} is marked as dynamic, "
                    "and needs a size of at least 2 in the example"
                )
            return _copy(tensor, range(tensor.ndim) if all_dynamic else marked_dims(tensor))

        tensors = [value for value in self.places().values() if isinstance(value, torch.Tensor)]
        if len(set(map(id, tensors))) < len(tensors):
            yield self.map_tensors(functools.cache(copy))
        yield self.map_tensors(copy)

    def first_places(self) -> dict[str, str]:
        """For each place, the first that has the same tensor, or else itself."""
        firsts: dict[int, str] = {}
        places = self.places().items()
        return {at: firsts.setdefault(id(x), at) if isinstance(x, torch.Tensor) else at for at, x in places}

    def sizes(self) -> Sizes:
        """Those of the distinct tensors, and the integers of the state."""
        places, sizes = self.places(), Sizes()
        for place in dict.fromkeys(self.first_places().values()):
            if isinstance(value := places[place], torch.Tensor):
                sizes |= {Dimension(place, dim): size for dim, size in enumerate(value.shape)}
            elif place in self.state and type(value) is int:
                sizes[Dimension(place, None)] = value
        return sizes

    def resized(self, sizes: Sizes) -> ExampleCall:
        """A tensor that grows repeats its elements, so that indices stay valid."""
        first_places, places = self.first_places(), self.places()

        @functools.cache
        def tensor_at(place: str) -> torch.Tensor:
            old = new = places[place]
            shape = [sizes[Dimension(place, dim)] for dim in range(old.ndim)]
            for dim in (dim for dim in range(old.ndim) if shape[dim] != old.shape[dim]):
                new = new.index_select(dim, torch.arange(shape[dim], device=old.device) % old.shape[dim])
            return _copy(new, marked_dims(old), arguments.memory_order(old))

        def leaf(place: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return tensor_at(first_places[place])
            return sizes.get(Dimension(place, None), value)

        return self.map(leaf)

    def past(self, allows_symbolic: bool) -> PastCalls:
        """Marks and the state are dynamic, and nothing else. Equal sizes of the state are one variable."""
        past = PastCalls(dynamic=False, is_enabled=allows_symbolic, has_own_python=False)
        for place, value in self.places().items():
            if place in self.state and isinstance(value, torch.Tensor):
                past.expect_sizes(place, value.ndim, marked_dims(value))
            elif place in self.state:
                past.expect_number(place, value)
        return past

    # ----- Following a call that changes its arguments

    def successor(self, before: dict[str, Any], shapes: Mapping[int, Any]) -> ExampleCall:
        """The next call on the same holders, for use during a rehearsal. What has changed is dynamic in it.

        `before` has the places as they were. `shapes` has those of the new tensors, by their ids.
        """
        state, copies = set(self.state), dict[int, torch.Tensor]()

        def leaf(place: str, value: Any) -> Any:
            old: Any = before.get(place)
            if type(value) is SymbolicShape:
                return torch.Size(map(current_value, value))
            if type(value) is Symbolic or (type(value) is type(old) in (int, float) and value != old):
                state.add(place)
                return current_value(value)
            if not isinstance(value, torch.Tensor) or value is old:
                return value
            dims = {dim for dim, size in enumerate(shapes.get(id(value), ())) if type(size) is Symbolic}
            if isinstance(old, torch.Tensor) and old.ndim == value.ndim:
                dims.update(dim for dim in range(old.ndim) if old.shape[dim] != value.shape[dim])
            state.update([place] if (dims := dims | marked_dims(value)) else ())
            if id(value) not in copies:
                copies[id(value)] = _copy(value, dims).zero_() if id(value) in shapes else _copy(value, dims)
            return copies[id(value)]

        return self.map(leaf)._replace(state=frozenset(state))

    def outline(self) -> str:
        """Equal for calls that differ only in what is dynamic."""
        roots, places = self._roots(), self.places()
        numbers = [place for place in self.state if type(places.get(place)) in (int, float)]
        specs = arguments.describe_all(roots, numbers)
        for spec, tensor in zip(
            arguments.tensor_specs(specs.values()), arguments.distinct_tensors(roots).values()
        ):
            spec["shape"] = [None if dim in marked_dims(tensor) else n for dim, n in enumerate(tensor.shape)]
        return repr((specs, sorted(self.state)))

    def as_dynamic_as(self, other: ExampleCall) -> ExampleCall:
        """With the other's state and marks, as far as it has those places."""
        theirs, copies = other.places(), dict[int, torch.Tensor]()

        def leaf(place: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not isinstance(
                match := theirs.get(place), torch.Tensor
            ):
                return value
            dims = marked_dims(value) | (marked_dims(match) if match.ndim == value.ndim else set())
            return copies.setdefault(id(value), _copy(value, dims))

        return self.map(leaf)._replace(state=other.state)


def _copy(tensor: torch.Tensor, dynamic_dims: Any, order: Any = None) -> torch.Tensor:
    strides = arguments.strides_for(tensor.shape, order or arguments.memory_order(tensor))
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if dims := [dim for dim in dynamic_dims if tensor.shape[dim] > 1]:
        mark_dynamic(copy, dims)
    return copy
