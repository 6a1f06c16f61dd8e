"""Describe the arguments of an example, for the manifest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from sferic.exporting import holders
from sferic.exporting.folder import ExportError

Spec = dict[str, Any]


def name_arguments(name: str, parameters: list[str], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """So that an argument may go by position in one call and by keyword in another."""
    named = {parameters[i] if i < len(parameters) else f"args[{i}]": arg for i, arg in enumerate(args)}
    if repeated := named.keys() & kwargs.keys():
        raise TypeError(f"{name} got two values for {repeated.pop()}")
    return named | kwargs


def describe_all(named: dict[str, Any], numbers: Collection[str] = ()) -> dict[str, Spec]:
    """`numbers` has the places of those that may differ from call to call."""
    first_places: dict[int, str] = {}

    def describe(value: Any, place: str) -> Spec:
        kind = holders.kind_of(value)
        if kind == "other":
            raise ExportError(
                f"{place} is a {type(value).__name__}. An export takes plain dense tensors, numbers and "
                "strings, in tuples, lists, dicts and the attributes of objects."
            )
        if place in numbers:
            return {"kind": "number", "type": type(value).__name__}
        if kind == "constant":
            return {"kind": kind, "repr": repr(value)}
        if kind == "code":
            return {"kind": kind, "name": holders.code_name(value)}
        if kind in ("tensor", "object") and first_places.setdefault(id(value), place) != place:
            return {"kind": "same", "as": first_places[id(value)]}
        if kind == "tensor":
            layout = {"shape": list(value.shape), "order": memory_order(value)}
            return {"kind": kind, "dtype": str(value.dtype), "device": str(value.device), **layout}
        contents = holders.contents(value)
        spec: Spec = {"kind": kind}
        if kind == "dict":
            spec["keys"] = [repr(key) for key in contents]
        if kind == "object":
            spec |= {"class": holders.class_name(value), "names": list(contents)}
        return spec | {"items": [describe(x, holders.place_in(value, place, k)) for k, x in contents.items()]}

    return {name: describe(value, name) for name, value in named.items()}


def distinct_tensors(named: dict[str, Any]) -> dict[str, torch.Tensor]:
    """By their first places."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for place, value in holders.places(named).items():
        if isinstance(value, torch.Tensor):
            first.setdefault(id(value), (place, value))
    return dict(first.values())


def tensor_specs(specs: Iterable[Spec]) -> Iterator[Spec]:
    """In the order of the tensors' first places."""
    for spec in specs:
        yield from [spec] if spec["kind"] == "tensor" else tensor_specs(spec.get("items", ()))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost. With gaps or overlaps, it is the usual order."""
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    return order if not tensor.is_contiguous() and tensor.permute(order).is_contiguous() else sorted(order)


def strides_for(shape: Any, order: Any) -> tuple[int, ...]:
    strides, step = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)
