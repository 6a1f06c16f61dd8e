"""The calls that an export is traced on: the user's examples, and some that go without saying."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from sferic.exporting import arguments
from sferic.exporting.folder import ExportError
from sferic.ir.tree import leaves, map_leaves
from sferic.tracing.variation import mark_dynamic, marked_dims

Place = tuple[int, int]  # the id of a tensor, and one of its dimensions

_MOST_SIZES_COMBINED = 3


class ExampleCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any, kwargs: Mapping[str, Any]) -> ExampleCall:
        if isinstance(example, Mapping):
            return cls((), dict(**example, **kwargs))
        if not isinstance(example, tuple | list | torch.Tensor):
            raise TypeError(
                f"an example must be a tuple of arguments, such as (x,), got {type(example).__name__}"
            )
        return cls((example,) if isinstance(example, torch.Tensor) else tuple(example), dict(kwargs))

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

        tensors = leaves(self, torch.Tensor)
        if len(set(map(id, tensors))) < len(tensors):
            yield map_leaves(functools.cache(copy), self, torch.Tensor)
        yield map_leaves(copy, self, torch.Tensor)

    def with_ones(self, sizes: list[set[Place]]) -> Iterator[ExampleCall]:
        """A symbolic size is at least 2, since torch treats 1 apart. `sizes` says where each one occurs."""
        counts = range(1, len(sizes) + 1) if len(sizes) <= _MOST_SIZES_COMBINED else [1]
        for chosen in (subset for count in counts for subset in itertools.combinations(sizes, count)):
            yield map_leaves(
                functools.cache(functools.partial(_narrowed, set().union(*chosen))), self, torch.Tensor
            )


def _narrowed(places: set[Place], tensor: torch.Tensor) -> torch.Tensor:
    key = tuple(slice(1 if (id(tensor), dim) in places else None) for dim in range(tensor.ndim))
    return _copy(tensor[key], marked_dims(tensor))


def _copy(tensor: torch.Tensor, dynamic_dims: Any) -> torch.Tensor:
    strides = arguments.strides_for(tensor.shape, arguments.memory_order(tensor))
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if dims := [dim for dim in dynamic_dims if tensor.shape[dim] > 1]:
        mark_dynamic(copy, dims)
    return copy
