"""Spell what a call returns, without the classes that it was made of."""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sferic.exporting import holders
from sferic.exporting.folder import ExportError
from sferic.ir.sizes import SymbolicShape

_CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    torch.nn.Module,
)
_LEAVES = (torch.Tensor, torch.Size, SymbolicShape, *_CODE)


def spell(
    value: Any,
    place: str,
    leaf: Callable[[Any, str], str],
    variable: Callable[[Any], str | None],
    within: tuple[Any, ...] = (),
) -> str:
    """An expression for the value. `leaf` spells a tensor or a constant, given its place for errors.

    `variable` gives the name of an object that the program has at hand.
    """
    if known := variable(value):
        return known
    if any(value is outer for outer in within):
        raise ExportError(f"{place} cannot be exported, since it contains itself")

    def part(item: Any, step: str) -> str:
        if step.startswith(".") and (name := holders.code_name(item)):
            return f"code({name!r})"
        return spell(item, place + step, leaf, variable, (*within, value))

    def mapping(pairs: Mapping[Any, Any], step: str = "[{!r}]") -> str:
        entries = (f"{part(key, '.keys()')}: {part(item, step.format(key))}" for key, item in pairs.items())
        return f"{{{', '.join(entries)}}}"

    cls = type(value)
    if isinstance(value, _LEAVES):
        return leaf(value, place)
    if isinstance(value, enum.Enum):
        return part(value.value, ".value")
    if isinstance(value, tuple | list):
        items = ", ".join(part(item, f"[{i}]") for i, item in enumerate(value))
        if fields := getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None):
            return f"named_tuple({cls.__name__!r}, {tuple(fields)!r})({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return mapping(value)
    if isinstance(value, Mapping) or hasattr(value, "__dict__") or _has_fields(value):
        entries = dict(value.items()) if isinstance(value, Mapping) else {}
        # A Record finds its items as attributes too, but for the names of its methods.
        own = {
            k: x for k, x in _attributes(value).items() if entries.get(k, cls) is not x or hasattr(dict, k)
        }
        return f"Record({holders.class_name(value)!r}, {mapping(entries)}, {mapping(own, '.{}')})"
    return leaf(value, place)


def _has_fields(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or holders.kind_of(value) == "object"


def _attributes(value: Any) -> dict[str, Any]:
    """Those that hold data, or code that has a name."""
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    found = {
        name: getattr(value, name) for name in [*holders.attributes(value), *fields] if hasattr(value, name)
    }
    return {name: x for name, x in found.items() if not isinstance(x, _CODE) or holders.code_name(x)}
