"""Sort Python objects by how a trace may depend on them."""

from __future__ import annotations

import collections
import enum
import functools
import re
import types
from typing import Any

import torch

from sferic.interpreter.native import class_dict, mro
from sferic.ir.adapters.registry import adapter_of_size
from sferic.ir.private.distributed_private import PROCESS_GROUPS, is_description
from sferic.ir.private.torch_private import (
    BORROWING_MODULE,
    CONVERT_RESULTS,
    FUNCTION_MODULES,
    OPERATOR_MODULES,
    OpOverload,
    OpOverloadPacket,
    TensorBase,
    VariableFunctions,
)
from sferic.tracing.deferred import Deferred

TORCH_VALUES = (torch.Size, torch.device, torch.finfo, torch.iinfo)
# Immutable, and guarded by equality.
VALUES = frozenset({int, float, complex, str, bytes, range, re.Pattern, *TORCH_VALUES})
UNBOUND_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)
# Immutable, and guarded by identity.
SINGLETONS = frozenset({bool, type(None), type(...), type(NotImplemented), types.CodeType, *UNBOUND_METHODS})
SINGLETONS |= {torch.dtype, torch.layout, torch.memory_format, torch.qscheme}
SINGLETONS |= {types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.UnionType}
# An instance of a subclass of one of these is a value that has attributes too.
SCALAR_BASES = (int, float, complex, str, bytes)
# Written in C, yet compared and printed by what their `__dict__` holds.
COMPARED_BY_ATTRIBUTES = frozenset({types.SimpleNamespace})
# Mutable containers. An instance of a subclass counts as the first of these among its bases.
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, types.MappingProxyType)
_DICTS: tuple[Any, ...] = {}, collections.OrderedDict()
DICT_VIEWS = {type(view) for d in _DICTS for view in (d.keys(), d.values(), d.items())}

# Immutable wrappers, whose parts the interpreter reads without asking.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.deque: ("maxlen",),
}

_METHOD_KINDS = (*UNBOUND_METHODS, types.MethodWrapperType)
_OPERATOR_CLASSES = (OpOverload, OpOverloadPacket)
TORCH_OPERATOR_KINDS = (types.BuiltinFunctionType, *_METHOD_KINDS, *_OPERATOR_CLASSES)
# These hold a program of the user's, or make up the default of a hook that a subclass overrides.
_INTERPRETED_ANYWAY = {
    "__torch_function__",
    CONVERT_RESULTS,
    "<genexpr>",
    "triplet_margin_with_distance_loss",
}


def is_value(value: Any) -> bool:
    """Code that asks is about to use the value, so code that hands a placeholder on has to look first."""
    kind = type(value)
    if kind is Deferred:
        value.refuse()
    if kind is torch.Size:
        return all(type(size) is int for size in value)
    return (
        kind in VALUES
        or kind in SINGLETONS
        or is_numpy_scalar(value)
        or is_description(kind)
        or is_numpy_dtype(kind)
        or (kind is torch.SymInt and adapter_of_size([value]) is not None)
    )


def is_numpy_scalar(value: Any) -> bool:
    return is_numpy_scalar_class(type(value))


def is_numpy_scalar_class(kind: Any) -> bool:
    is_numpys = isinstance(kind, type) and kind.__module__ == "numpy"
    return is_numpys and any(cls.__name__ in ("number", "bool") for cls in mro(kind))


def is_numpy_dtype(kind: type) -> bool:
    return type(kind).__name__ == "_DTypeMeta"


def is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"


def is_pybind_enum(value: Any) -> bool:
    return type(type(value)).__name__ == "pybind11_type" and "__entries" in class_dict(type(value))


def container_base(value: Any) -> Any:
    return next((cls for cls in mro(type(value)) if cls in CONTAINERS), None)


def contents(container: Any) -> list[Any]:
    """The elements of a container or the items of a mapping, without running a subclass's methods."""
    base = container_base(container)
    if base is collections.OrderedDict:
        return [(key, dict.__getitem__(container, key)) for key in base.__iter__(container)]
    return list(base.items(container) if hasattr(base, "items") else base.__iter__(container))


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def is_torch_operator(fn: Any) -> bool:
    """Whether it is one of torch's functions on tensors that are not written in Python."""
    kind = type(fn)
    if kind is types.BuiltinFunctionType:
        is_function = getattr(VariableFunctions, fn.__name__, None) is fn
        return (is_function and fn.__self__ is not object) or fn.__module__ in OPERATOR_MODULES
    return fn.__objclass__ is TensorBase if kind in _METHOD_KINDS else issubclass(kind, _OPERATOR_CLASSES)


def is_torch_python_function(fn: Any) -> bool:
    """Such a function hands itself to `__torch_function__`, and is recorded as one call."""
    if type(fn) is not types.FunctionType or fn.__name__ in _INTERPRETED_ANYWAY:
        return False
    module = fn.__globals__.get("__name__")
    return (fn.__module__ if module == BORROWING_MODULE else module) in FUNCTION_MODULES


def is_pinned(value: Any) -> bool:
    """Whether the object is part of the program rather than of its data, and so is guarded by identity."""
    kind = type(value)
    if kind is types.FunctionType:
        return "<" not in value.__code__.co_qualname or is_torch_python_function(value)
    if kind is types.BuiltinFunctionType:
        return (
            value.__self__ is None
            or isinstance(value.__self__, (type, types.ModuleType))
            or (type(value.__self__).__name__.startswith(("PyCapsule", "pybind11")))
        )
    return is_pybind_enum(value) or issubclass(
        kind,
        (
            type,
            types.ModuleType,
            enum.Enum,
            OpOverload,
            OpOverloadPacket,
            torch.Generator,
            torch.ScriptObject,
            *PROCESS_GROUPS,
        ),
    )
