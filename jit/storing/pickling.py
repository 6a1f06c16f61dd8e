"""Pickle a compiled entry as it stands, so that loading it prints, links and compiles nothing.

Sferic's own objects and generated functions go by value. What belongs to the user, to torch or to a library
goes by its slot in the survey, and so is found and checked before anything is unpickled.
"""

from __future__ import annotations

import ctypes
import functools
import io
import marshal
import pickle
import struct
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sferic.interpreter.native import class_dict, mro
from sferic.interpreter.suspension import Site
from sferic.ir import caching, generated
from sferic.ir.layout import Layout
from sferic.ir.printer import Constant
from sferic.ir.private import torch_private
from sferic.storing import shells
from sferic.storing.identities import follow, is_own, kind_of, route_to, unfindable
from sferic.storing.survey import Survey, is_literal

# The key covers these packages, so pickle may find what is in them by name.
_KEYED_PACKAGES = ("sferic", "sympy")
_NativeFunction: Any = ctypes.CFUNCTYPE(None).__base__


def dumps(content: Any, survey: Survey, given: list[Any]) -> bytes:
    """The process that loads it will have objects of its own in place of those `given`."""
    stream = io.BytesIO()
    _Pickler(stream, survey, given).dump_in_tiers(content)
    return stream.getvalue()


def loads(pickled: bytes, found: list[Any], given: list[Any]) -> Any:
    """`found` has what the survey's table has found, by slot."""
    return _Unpickler(io.BytesIO(pickled), found, given).load()


class _Slot(NamedTuple):
    """Stands for an object that pickle would copy without asking, such as a module's dict."""

    number: int


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, survey: Survey, given: list[Any]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._survey = survey
        self._given = {id(value): position for position, value in enumerate(given)}
        self._tier = 0
        self._waiting: list[list[Any]] = [[] for _ in range(shells.LAST_TIER + 1)]
        self._rules: dict[type, Callable[[Any], Any]] = {}

    def dump_in_tiers(self, content: Any) -> None:
        """The pickles share one memo, so that an object is the same in all of them."""
        self.dump(content)
        for self._tier in range(1, shells.LAST_TIER + 1):
            self.dump([(shell, _state(shell)) for shell in self._waiting[self._tier]])

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._given:
            return _given, (self._given[id(value)],)
        if (rule := self._rules.get(kind := type(value))) is None:
            rule = self._rules[kind] = self._rule_for(value)
        if rule != self._named and self._survey.knows(value):
            return self._found(value)
        return rule(value)

    def _rule_for(self, value: Any) -> Callable[[Any], Any]:
        rules: dict[type, Callable[[Any], Any]] = {
            _Slot: lambda slot: (_found, (slot.number,)),
            Constant: lambda constant: (Constant, (self._pinned(constant.value), constant.hint)),
            types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
            types.CellType: lambda cell: (_new_cell, (), (cell.cell_contents,), None, None, _fill_cell),
            types.MethodType: lambda method: (_method, (method.__func__, method.__self__)),
            types.MethodWrapperType: _as_usual,
            type(functools.cache(len)): _cached_function,
            functools.partial: _as_usual,
            struct.Struct: lambda packer: (struct.Struct, (packer.format,)),
            torch.Tensor: _constant_tensor,
            Site: self._found,
        }
        kind: type = type(value)
        if kind in rules:
            return rules[kind]
        if kind_of(value) is not None:
            return self._named
        if isinstance(value, ctypes.CDLL):
            return self._library
        if isinstance(value, _NativeFunction):  # which its library knows how to pickle
            return _as_usual
        if shells.tier_of(kind):
            return self._shell
        is_data = is_literal(value) or not (callable(value) or isinstance(value, torch.Tensor))
        if is_own(kind.__module__) and _cached_properties(kind):
            return _without_derived
        return _as_usual if is_data or _is_keyed(kind) else self._found

    def _found(self, value: Any) -> Any:
        return _found, (self._survey.slot(value),)

    def _pinned(self, value: Any) -> Any:
        return (
            value if is_literal(value) and not self._survey.knows(value) else _Slot(self._survey.slot(value))
        )

    def _named(self, value: Any) -> Any:
        """A class, a function or the like."""
        kind = type(value)
        if _is_keyed(kind) and not issubclass(kind, type):
            return NotImplemented  # a member of one of our enums
        if _is_keyed(value) and route_to(value) == (value.__module__, value.__qualname__):
            return NotImplemented
        if self._survey.knows(value):
            return self._found(value)
        if kind is types.FunctionType and (source := generated.source_of(value)) is not None:
            return generated.restore_function, (value.__code__, source, self._namespace(value.__globals__))
        if kind is types.FunctionType and is_own(module := value.__globals__.get("__name__")):
            fields = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            return _closure, (value.__code__, module, value.__closure__), (vars(value), fields)
        if kind is types.BuiltinFunctionType and route_to(value) is None:
            return NotImplemented  # a bound method
        return self._found(value)

    def _namespace(self, names: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._pinned(value) if self._survey.knows(value) else value
            for name, value in names.copy().items()
            if not name.startswith("__")
        }

    def _shell(self, value: Any) -> Any:
        cls = type(value)
        if (tier := shells.tier_of(cls)) <= self._tier:
            return _without_derived(value)
        self._waiting[tier].append(value)
        early = {name: getattr(value, name) for name in shells.EARLY_FIELDS.get(cls, ())}
        return _shell, (cls, early) if early else (cls,)

    def _library(self, library: Any) -> Any:
        """The survey opens it, so that a missing file is a miss, also if only a later tier needs it."""
        opener, arguments, state = library.__reduce__()
        return _found, (self._survey.call(opener, *arguments),), state


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, found: list[Any], given: list[Any]) -> None:
        super().__init__(stream)
        self._markers = {
            _found.__name__: found.__getitem__,
            _given.__name__: given.__getitem__,
            _shell.__name__: shells.Rest(self).new_shell,
        }

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._markers.get(name)) or super().find_class(module, name)


def _found(slot: int) -> Any:
    """A marker, like the next two. The unpickler has a function of its own for each."""


def _given(position: int) -> Any: ...


def _shell(cls: type, early: Any = None) -> Any: ...


def _is_keyed(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _KEYED_PACKAGES


def _as_usual(value: Any) -> Any:
    return NotImplemented


def _without_derived(value: Any) -> Any:
    return _blank, (type(value),), _state(value)


def _blank(cls: type) -> Any:
    return object.__new__(cls)


def _state(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    derived = _cached_properties(kind)
    return {name: field for name, field in value.__getstate__().copy().items() if name not in derived}


@functools.cache
def _cached_properties(cls: type) -> set[str]:
    entries = (entry for base in mro(cls) for entry in class_dict(base).items())
    return {
        name for name, entry in entries if type(entry) in (caching.cached_property, functools.cached_property)
    }


# ----- Functions


def _closure(code: types.CodeType, module: str, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, follow(module, "__dict__"), closure=cells)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def _method(function: Any, instance: Any) -> types.MethodType:
    return types.MethodType(function, instance)


def _cached_function(cached: Any) -> Any:
    if type(cached.__wrapped__) is not functools.partial:
        raise unfindable(cached)
    return functools.cache, (cached.__wrapped__,)


# ----- Tensors


def _constant_tensor(tensor: torch.Tensor) -> Any:
    """Such as the program makes with `torch.tensor`. Any tensor from outside is an input of the trace."""
    if tensor.requires_grad or tensor.layout is not torch.strided or not tensor.is_cpu:
        raise unfindable(tensor)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return _new_tensor, (memory.numpy().tobytes(), Layout.of(tensor))


def _new_tensor(content: bytes, layout: Layout) -> torch.Tensor:
    with torch.inference_mode(False), torch_private.no_torch_function():
        memory = torch.UntypedStorage.from_buffer(content, dtype=torch.uint8)
        return layout.over(torch.empty(0, dtype=layout.dtype, device="cpu").set_(memory))
