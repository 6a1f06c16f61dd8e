"""Decide what a call to a function written in C may do while tracing.

C reads containers without asking the interpreter, so whatever it could see is guarded first: the
arguments are exposed. A function that is not known to be pure is never called.
"""

from __future__ import annotations

import builtins
import collections
import functools
import re
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.frame import MISSING
from sferic.interpreter.native import is_builtin_class
from sferic.ir import torch_private
from sferic.ir.errors import Abort
from sferic.tracing import kinds
from sferic.tracing.journal import refill
from sferic.tracing.provenance import Outside, contents

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_PURE_MODULES = {
    "math",
    "cmath",
    "_operator",
    "operator",
    "itertools",
    "_functools",
    "unicodedata",
    "_struct",
    "_abc",
}
_PURE_BUILTINS = (
    "abs all any ascii bin chr divmod format hash hex len max min oct ord pow repr round sorted sum"
)
_PURE = {
    *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
    *(bool, int, float, complex, str, bytes, range, set, frozenset, type, torch.Size, torch.device),
    *(torch.finfo, torch.iinfo),
}
# These look at the elements of their arguments, and not into them.
_SHALLOW = {
    *(iter, next, list, tuple, dict, zip, enumerate, reversed, map, filter),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, types.MappingProxyType),
}
# These only keep their arguments.
_KEEPING = {
    *(object, slice, property, classmethod, staticmethod, functools.partial, types.MethodType),
    *(types.SimpleNamespace, types.CellType, types.GenericAlias),
}
_FORMATTING = {
    "repr",
    "str",
    "ascii",
    "format",
    "format_map",
    "mod",
    "__mod__",
    "__repr__",
    "__str__",
    "__format__",
}
_FORMAT_HOOKS = ("__repr__", "__str__", "__format__")
_VALUE_HOOKS = ("__eq__", "__hash__", "__lt__", "__gt__", "__index__", "__float__", "__int__")

# Methods of containers, by how far they look into the container and their other arguments.
_COMPARING = {
    "__eq__",
    "__ne__",
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__hash__",
    "index",
    "count",
    "remove",
    "sort",
}
_KEYED = {"__getitem__", "get", "__contains__", "__setitem__", "__delitem__", "pop", "setdefault"}
_APPENDING = {"append", "appendleft", "add", "extend", "extendleft", "__iadd__"}
_CHANGING = {
    *("__setitem__", "__delitem__", "__init__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
    *(
        "pop",
        "popleft",
        "popitem",
        "insert",
        "remove",
        "discard",
        "clear",
        "sort",
        "reverse",
        "rotate",
        "update",
    ),
    *("move_to_end", "difference_update", "intersection_update", "symmetric_difference_update"),
}

_TORCH_QUERY = re.compile(r"_?(get|is|are|has|cuda_get|cuda_is|accelerator_get)_?[a-zA-Z]")
_TORCH_OPERATOR_MODULES = {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"}


def describe(fn: Any) -> str:
    name = getattr(fn, "__qualname__", None) or type(fn).__name__
    module = getattr(fn, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else name


def is_torch_operator(fn: Any) -> bool:
    if type(fn) is types.BuiltinFunctionType:
        is_function = getattr(torch_private.VariableFunctions, fn.__name__, None) is fn
        return is_function or fn.__module__ in _TORCH_OPERATOR_MODULES
    return getattr(fn, "__objclass__", None) is torch_private.TensorBase or isinstance(fn, _TENSOR_TYPE)


_TENSOR_TYPE = type(torch.FloatTensor)


class Natives:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._provenance, self._journal = tracer, tracer.provenance, tracer.journal

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner, name = getattr(fn, "__objclass__", None), getattr(fn, "__name__", "")
        if is_torch_operator(fn):
            return self._tracer.call_torch(fn, args, kwargs)
        if owner is not None and args and type(fn) is not types.ClassMethodDescriptorType:
            return self._call_method(fn, name, args, kwargs)
        bound_to = getattr(fn, "__self__", None) if type(fn) is types.BuiltinFunctionType else None
        maker = bound_to if isinstance(bound_to, type) else fn  # `tuple` for `tuple.__new__`
        module = getattr(maker, "__module__", None) or ""
        if maker in _KEEPING or name == "__class_getitem__" or _is_exception_class(maker):
            return fn(*args, **kwargs)
        if maker in _SHALLOW or module == "itertools":
            self._expose_shallowly(args)
            return fn(*args, **kwargs)
        if maker in _PURE or module in _PURE_MODULES or type(fn).__name__ == "ufunc":
            self.expose((args, kwargs), formats=name in _FORMATTING)
            return fn(*map(self._exposing, args), **kwargs)
        if module.startswith("torch") and _TORCH_QUERY.match(name) and all(map(kinds.is_value, args)):
            return self._provenance.poll(fn, args, kwargs)
        if not callable(fn):
            return fn()  # raises
        raise Abort(f"{describe(fn)} is written in C, and may have effects or differ from call to call")

    # ----- Exposing

    def _expose_shallowly(self, values: Any) -> None:
        for value in values:
            outside = self._provenance.find(value)
            if outside is not None and kinds.container_base(value):
                self._provenance.read_all(outside)
            elif outside is not None and not isinstance(value, (tuple, frozenset, torch.Tensor)):
                self._refuse_hidden_state(value)

    def _refuse_hidden_state(self, value: Any) -> None:
        cls = type(value)
        hooks = (
            self._tracer.lookup(cls, name) for name in ("__iter__", "__getitem__", "__float__", "__index__")
        )
        if not isinstance(value, (type, str, int, float)) and any(
            hasattr(hook, "__objclass__") for hook in hooks
        ):
            raise Abort(f"a {cls.__name__} from outside the call has state that cannot be guarded")

    def expose(self, value: Any, formats: bool = False, seen: dict[int, Any] | None = None) -> None:
        """Guard all that C could learn from the value by comparing, converting or formatting it."""
        if kinds.is_value(value):
            return
        seen = {} if seen is None else seen
        if id(value) in seen:
            return
        seen[id(value)] = value
        self._expose_shallowly([value])
        if isinstance(value, (tuple, frozenset)):
            parts: Any = list((tuple if isinstance(value, tuple) else frozenset).__iter__(value))
        elif kinds.container_base(value):
            parts = [
                part for item in contents(value) for part in (item if isinstance(value, dict) else [item])
            ]
        elif type(value) in _VIEWS:
            parts = list(value)
        else:
            parts = self._state_of(value, formats)
        for part in parts:
            self.expose(part, formats, seen)

    def _state_of(self, value: Any, formats: bool) -> list[Any]:
        if kinds.is_tensor(value):
            return []
        self._provenance.distinguish(value)
        if type(value) is slice:
            return [value.start, value.stop, value.step]
        if is_builtin_class(type(value)) or kinds.is_pinned(value):
            return []
        # C will run these methods natively, and they can be expected to read the object's own attributes.
        if any(self._tracer.override(value, name) for name in (_FORMAT_HOOKS if formats else _VALUE_HOOKS)):
            return [self._tracer.instance_dict(value), *self._tracer.slot_values(value)]
        return []

    def _exposing(self, value: Any) -> Any:
        """An iterator's items cannot be exposed before they exist."""
        is_iterator = is_builtin_class(type(value)) and isinstance(value, Iterator)
        return (self.expose(item) or item for item in value) if is_iterator else value  # type: ignore[func-returns-value]

    def expose_key(self, key: Any) -> None:
        self.expose(key)
        for part in key if type(key) is tuple else (key,):
            self._provenance.distinguish(part)

    # ----- Methods

    def _call_method(self, fn: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        receiver, owner = args[0], fn.__objclass__
        outside = None if kinds.is_value(receiver) else self._provenance.find(receiver)
        is_container = issubclass(owner, (*kinds.CONTAINERS, tuple, frozenset))
        is_keyed = issubclass(owner, (dict, types.MappingProxyType)) and name in _KEYED and len(args) > 1
        if is_keyed or (issubclass(owner, (set, frozenset)) and name in ("add", "discard", "__contains__")):
            self.expose_key(args[1])
        elif name in _FORMATTING or name in _COMPARING or name == "__contains__" or not is_container:
            if name != "__init__" and owner not in _RESUMABLE:
                self.expose((args, kwargs), formats=name in _FORMATTING)
        elif issubclass(owner, (set, frozenset)):
            self.expose(args[1:])
        elif name not in ("append", "appendleft", "insert"):
            self._expose_shallowly(args[1:] if name != "__setitem__" or type(args[1]) is slice else args[1:2])

        if outside is None or issubclass(owner, (tuple, frozenset, str, int, float)):
            return fn(*args, **kwargs)
        if is_container:
            return (self._call_keyed if is_keyed else self._call_on_container)(
                outside, fn, name, args, kwargs
            )
        if owner is type and name in ("__setattr__", "__delattr__"):
            return self._tracer.write_class_attribute(*args)
        if owner in (object, type, types.FunctionType) and name not in (
            "__setattr__",
            "__delattr__",
            "__reduce_ex__",
        ):
            return fn(*args, **kwargs)
        raise Abort(f"{describe(fn)} is called on an object from outside the call")

    def _call_keyed(self, mapping: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        key = args[1]
        if name != "__setitem__":
            found = self._provenance.read_key(mapping.value, key, name in ("__contains__", "__delitem__"))
            changes = found is MISSING if name == "setdefault" else found is not MISSING and name in _CHANGING
            if not changes:
                return fn(*args, **kwargs)
        self._journal.before_change(mapping)
        result = fn(*args, **kwargs)
        mapping.known.add(key)
        self._journal.record(fn, *args, **kwargs)
        return result

    def _call_on_container(
        self, container: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if name == "__len__":
            self._provenance.read_length(container)
        elif name in _APPENDING and len(args) == 2:
            # Needs no guard on the contents, so a growing log causes no recompilation.
            args = (args[0], args[1] if name in ("append", "appendleft", "add") else list(args[1]))
            self._journal.before_change(container)
            self._journal.record(fn, *args)
        else:
            self._provenance.read_all(container)
        if name not in _CHANGING:
            return fn(*args, **kwargs)
        self._journal.before_change(container)
        try:
            return fn(*args, **kwargs)
        finally:
            self._journal.record(refill, container.value, contents(container.value))


_VIEWS = {type(view) for d in ({}, collections.OrderedDict()) for view in (d.keys(), d.values(), d.items())}  # type: ignore[var-annotated]
_RESUMABLE = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)


def _is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)
