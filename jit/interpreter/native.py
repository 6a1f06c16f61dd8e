"""Facts about classes and functions written in C, found without running any Python of the user's."""

from __future__ import annotations

import types
from typing import Any

from sferic.ir import tree

_NATIVE_KINDS = frozenset(
    {
        types.WrapperDescriptorType,
        types.MethodDescriptorType,
        types.BuiltinFunctionType,
        types.ClassMethodDescriptorType,
    }
)
BOUND_NATIVE_KINDS = (types.BuiltinMethodType, types.MethodWrapperType)
_IMMUTABLE_TYPE = 1 << 8

mro, class_dict = tree.mro, tree.class_dict
class_flags = type.__dict__["__flags__"].__get__


def is_native(fn: Any) -> bool:
    return type(fn) in _NATIVE_KINDS


def is_builtin_class(cls: type) -> bool:
    """Whether the class is written in C and cannot be patched."""
    return bool(class_flags(cls) & _IMMUTABLE_TYPE)


def is_permanent(fn: Any) -> bool:
    """Whether it is written in C and lasts as long as its module, which a bound method does not."""
    kind = type(fn)
    if kind is types.BuiltinFunctionType:
        owner = fn.__self__
        return (
            owner is None
            or type(owner) is types.ModuleType
            or (fn.__name__ == "__new__" and is_permanent(owner))
        )
    return kind in _NATIVE_KINDS or (issubclass(kind, type) and is_builtin_class(fn))


def describe(fn: Any) -> str:
    name = getattr(fn, "__qualname__", None) or type(fn).__name__
    name = name.rpartition(".")[2] if name.startswith("pybind11_") else name
    module = getattr(fn, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else name


def unbind(method: Any) -> Any:
    """`list.append` for `[].append`. None for a function that is not bound to an instance."""
    owner = method.__self__
    if owner is None or (type(method) is types.BuiltinMethodType and isinstance(owner, types.ModuleType)):
        return None
    for cls in mro(type(owner)):
        descriptor = class_dict(cls).get(method.__name__)
        is_method = type(descriptor) in (types.WrapperDescriptorType, types.MethodDescriptorType)
        if is_method and descriptor.__get__(owner, type(owner)) == method:
            return descriptor
    return None


def unbind_from_class(method: Any) -> Any:
    """`dict.__dict__["fromkeys"]` for `defaultdict.fromkeys`. None for any but a class method."""
    owner = method.__self__
    if not isinstance(owner, type):
        return None
    for cls in mro(owner):
        descriptor = class_dict(cls).get(method.__name__)
        if type(descriptor) is types.ClassMethodDescriptorType and descriptor.__get__(None, owner) == method:
            return descriptor
    return None
