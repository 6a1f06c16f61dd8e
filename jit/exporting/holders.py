"""See into the tuples, lists, dicts and objects that hold a call's arguments."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from sferic.exporting.runtime import CLASS_NAME, Code, Record, code, qualified_name
from sferic.interpreter.attributes import is_empty
from sferic.interpreter.native import is_builtin_class
from sferic.ir.sizes import Symbolic
from sferic.ir.subclasses import is_plain_class
from sferic.ir.tree import mro, rebuild_tuple, slots

CONSTANTS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
MUTABLE = ("list", "dict", "object")


def kind_of(value: Any) -> str:
    """A `kind` of the format, or "other" for what an export cannot take."""
    cls: Any = type(value)
    if isinstance(value, torch.Tensor):
        is_plain = is_plain_class(cls) and value.layout is torch.strided
        return "tensor" if is_plain and not value.is_nested and not value.is_quantized else "other"
    if cls in CONSTANTS:
        return "constant"
    if cls in (tuple, list) or (cls is dict and all(type(key) in CONSTANTS for key in value)):
        return cls.__name__
    if isinstance(value, tuple):
        return "tuple" if hasattr(value, "_fields") else "other"
    if code_name(value):
        return "code"
    return "object" if _is_only_attributes(cls) else "other"


@functools.lru_cache
def _is_only_attributes(cls: type) -> bool:
    """Whether the attributes of an instance are all there is to it. A module's would be weights."""
    base = next(filter(is_builtin_class, mro(cls)))
    is_plain = base is types.SimpleNamespace or (base is object and cls is not object)
    if not is_plain or issubclass(cls, enum.Enum | torch.nn.Module | Symbolic) or hasattr(cls, "__del__"):
        return False
    try:
        _blank(cls)
    except TypeError:  # an extension's class, with state of its own
        return False
    return True


def _blank(cls: type) -> Any:
    return next(filter(is_builtin_class, mro(cls))).__new__(cls)


def code_name(value: Any) -> str | None:
    """That of a class or a function which can be found by its name."""
    if type(value) is Code:
        return value.name
    is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return name if is_code and code(name := qualified_name(value)) is value else None


def class_name(value: Any) -> str:
    return vars(value)[CLASS_NAME] if type(value) is Record else qualified_name(type(value))


slots_of: Callable[[type], dict[str, Any]] = functools.lru_cache(slots)


def attributes(value: Any) -> dict[str, Any]:
    members = slots_of(type(value))
    found = {name: slot.__get__(value) for name, slot in members.items() if not is_empty(value, slot)}
    found.update(getattr(value, "__dict__", ()))
    if type(value) is Record:
        del found[CLASS_NAME]
    return found


def contents(value: Any) -> dict[Any, Any]:
    """By index, key or name. It is empty for what holds nothing."""
    kind = kind_of(value)
    if kind in ("tuple", "list"):
        return dict(enumerate(value))
    return dict(value) if kind == "dict" else attributes(value) if kind == "object" else {}


def place_in(holder: Any, place: str, key: Any) -> str:
    return f"{place}[{key!r}]" if isinstance(holder, tuple | list | dict) else f"{place}.{key}"


def places(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The roots and all that is in them, by places such as `cache.layers[0]`. An object is entered once."""
    entered: set[int] = set()

    def walk(place: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield place, value
        if id(value) not in entered:
            entered.update([id(value)] if kind_of(value) == "object" else ())
            for key, item in contents(value).items():
                yield from walk(place_in(value, place, key), item)

    return dict(pair for root in roots.items() for pair in walk(*root))


def copied(roots: Mapping[str, Any], leaf: Callable[[str, Any], Any]) -> dict[str, Any]:
    """With new holders, and with `leaf` applied to the place and value of all else."""
    objects: dict[int, Any] = {}

    def copy(place: str, value: Any) -> Any:
        kind = kind_of(value)
        if kind not in ("tuple", *MUTABLE):
            return leaf(place, value)
        if id(value) in objects:
            return objects[id(value)]
        if kind == "object":
            objects[id(value)] = blank = _blank(type(value))
        items = {key: copy(place_in(value, place, key), item) for key, item in contents(value).items()}
        if kind == "tuple":
            return rebuild_tuple(type(value), items.values())
        if kind != "object":
            return items if kind == "dict" else list(items.values())
        for name, item in items.items():
            if name in slots_of(type(value)):
                object.__setattr__(blank, name, item)
            else:
                vars(blank)[name] = item
        return blank

    return {place: copy(place, value) for place, value in roots.items()}
