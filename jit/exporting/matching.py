"""Hold the arguments of a call against an example's. The description is read once, and not on each call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from sferic.exporting import holders
from sferic.exporting.arguments import Spec
from sferic.exporting.runtime import Mismatch
from sferic.exporting.weights import dtype_named

Found = dict[str, Any]  # the tensors, numbers, lists, dicts and objects in a call, by their places
Match = Callable[[Any, Found], None]  # adds a value and what is in it, or raises Mismatch


class Matcher:
    """`tensors` has the description of each distinct tensor, and `mutable` the places of holders."""

    def __init__(self, arguments: dict[str, Spec]) -> None:
        self.tensors: dict[str, Spec] = {}
        self.mutable: list[str] = []
        self._arguments = {name: self._for(spec, name) for name, spec in arguments.items()}

    def match(self, named: dict[str, Any]) -> Found:
        if named.keys() != self._arguments.keys():
            wanted, given = ", ".join(self._arguments), ", ".join(named)
            raise Mismatch(f"the arguments must be ({wanted}), and are ({given})", TypeError)
        found: Found = {}
        for name, match in self._arguments.items():
            match(named[name], found)
        return found

    def _for(self, spec: Spec, place: str) -> Match:
        kind = spec["kind"]
        if kind == "tensor":
            self.tensors[place] = spec
        if kind in _LEAVES:
            return _LEAVES[kind](spec, place)
        if kind in holders.MUTABLE:
            self.mutable.append(place)
        keys = spec.get("keys") or range(len(spec["items"]))
        steps = [f".{name}" for name in spec["names"]] if kind == "object" else [f"[{key}]" for key in keys]
        matches = [self._for(item, place + step) for item, step in zip(spec["items"], steps)]
        items_of = _attributes_of if kind == "object" else _items_of

        def match(value: Any, found: Found) -> None:
            found[place] = value
            for match_item, item in zip(matches, items_of(spec, place, value)):
                match_item(item, found)

        return match


def _refuse_type(place: str, wanted: str, value: Any) -> NoReturn:
    raise Mismatch(f"{place} must be {wanted}, and is of type {type(value).__name__}", TypeError)


def _items_of(spec: Spec, place: str, value: Any) -> Iterable[Any]:
    kind = spec["kind"]
    if holders.kind_of(value) != kind:
        _refuse_type(place, f"a {kind}", value)
    if kind == "dict" and [repr(key) for key in value] != spec["keys"]:
        raise Mismatch(f"{place} must have the keys [{', '.join(spec['keys'])}], and has {list(value)}")
    if len(value) != len(spec["items"]):
        raise Mismatch(f"{place} must have {len(spec['items'])} items, and has {len(value)}")
    return value.values() if kind == "dict" else value


def _attributes_of(spec: Spec, place: str, value: Any) -> Iterable[Any]:
    if (name := holders.class_name(value)) != spec["class"]:
        raise Mismatch(f"{place} must be of the class {spec['class']}, and is of {name}", TypeError)
    attributes = holders.attributes(value)
    if list(attributes) != spec["names"]:
        raise Mismatch(f"{place} must have the attributes {spec['names']}, and has {list(attributes)}")
    return attributes.values()


def _same(spec: Spec, place: str) -> Match:
    def match(value: Any, found: Found) -> None:
        if value is not (first := found[spec["as"]]):
            noun = "tensor" if isinstance(first, torch.Tensor) else "object"
            raise Mismatch(f"{place} must be the same {noun} as {spec['as']}")

    return match


def _constant(spec: Spec, place: str) -> Match:
    def match(value: Any, found: Found) -> None:
        if type(value) not in holders.CONSTANTS or repr(value) != spec["repr"]:
            raise Mismatch(f"{place} must be {spec['repr']}, as in the example, and is {value!r:.80}")

    return match


def _code(spec: Spec, place: str) -> Match:
    def match(value: Any, found: Found) -> None:
        if holders.code_name(value) != spec["name"]:
            raise Mismatch(f"{place} must be {spec['name']}, as in the example, and is {value!r:.80}")

    return match


def _number(spec: Spec, place: str) -> Match:
    cls = {"int": int, "float": float}[spec["type"]]

    def match(value: Any, found: Found) -> None:
        if type(value) is not cls:
            _refuse_type(place, f"of type {spec['type']}", value)
        found[place] = value

    return match


def _tensor(spec: Spec, place: str) -> Match:
    dtype, device, shape = dtype_named(spec["dtype"]), torch.device(spec["device"]), spec["shape"]
    fixed = [dim for dim, size in enumerate(shape) if size is not None]
    fixed_sizes: Any = operator.itemgetter(*fixed) if fixed else len
    rank, sizes = len(shape), fixed_sizes(shape)

    def match(value: Any, found: Found) -> None:
        if holders.kind_of(value) != "tensor":
            _refuse_type(place, "a plain dense tensor", value)
        if value.dtype is not dtype:
            raise Mismatch(f"{place} must have dtype {dtype}, and has {value.dtype}")
        if value.device != device:
            raise Mismatch(f"{place} must be on the device {device}, and is on {value.device}")
        if value.ndim != rank or fixed_sizes(value.shape) != sizes:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise Mismatch(f"{place} must have shape [{wanted}], and has {list(value.shape)}")
        found[place] = value

    return match


_LEAVES = {"same": _same, "constant": _constant, "code": _code, "number": _number, "tensor": _tensor}
