"""The names that an export's Python is given. They are part of the format, and keep their meaning."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import types
from typing import Any

CLASS_NAME = "_class_name"  # the attribute in which a Record has it


class Mismatch(Exception):
    """The call is not one that this example stands for. The user sees an `error` if no example does."""

    def __init__(self, reason: str, error: type[Exception] = ValueError) -> None:
        super().__init__(reason)
        self.error = error


class Record(dict[Any, Any]):
    """Stands for a returned object whose class was left behind, such as a ModelOutput or a dataclass."""

    def __init__(self, class_name: str, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
        super().__init__(items)
        self.__dict__.update({**attributes, CLASS_NAME: class_name})

    # The methods of dict are called by their class, since an attribute may be named `keys` or `values`.

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{_short_name(self)} has no attribute {name!r} in the export")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice) and all(type(name) is str for name in self):
            return self.to_tuple()[key]
        raise KeyError(key)

    def __bool__(self) -> bool:
        return True

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))

    def __repr__(self) -> str:
        fields = dict.items(self) or [item for item in vars(self).items() if not item[0].startswith("_")]
        return f"{_short_name(self)}({', '.join(f'{name}={value!r}' for name, value in fields)})"


def _short_name(record: Record) -> str:
    return vars(record).get(CLASS_NAME, "").rpartition(":")[2].rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Code:
    """Stands for a class or a function that this process has not imported."""

    name: str


def qualified_name(value: Any) -> str:
    is_builtin = type(value) is types.BuiltinFunctionType  # torch's have the name of a hidden class in theirs
    return f"{value.__module__}:{value.__name__ if is_builtin else value.__qualname__}"


def code(name: str) -> Any:
    """The class or function with this qualified name. Nothing is imported for it."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return Code(name) if found is None else found


def instance(class_name: str) -> Any:
    """An object without attributes, or a Record if this process does not have its class."""
    if not isinstance(cls := code(class_name), type):
        return Record(class_name, {}, {})
    return (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)


@functools.cache
def named_tuple(class_name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(class_name, fields, rename=True)
