"""Recognize in another process an object that guards know by its identity.

Guards check all that can change about such an object, and take the rest for granted. That rest is its
fingerprint, and its parts: other objects, which have to be recognized in their turn.
"""

from __future__ import annotations

import enum
import functools
import gc
import importlib
import inspect
import itertools
import marshal
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sferic.interpreter.native import class_dict, class_flags, describe, is_builtin_class, mro
from sferic.interpreter.suspension import Site
from sferic.ir.private.torch_private import OpOverload, OpOverloadPacket
from sferic.storing.stamps import digest, file_stamp, package_stamp
from sferic.tracing import kinds

Route = tuple[str, str]  # a module, and the dotted names that lead from it to an object
Part = tuple[str, Any]  # a template that gives the part from the whole, and what it gave in this process

_UNSHARED_MARSHAL = 2  # later versions write what is shared or interned, which differs between processes
_TORCHS_NAMESPACES = ("aten", "prim", "prims", "mkldnn", "quantized")


class NotStorable(Exception):
    """Its message says why, to the user."""


class Kind(NamedTuple):
    fingerprint: Callable[[Any], Any]
    parts: Callable[[Any], list[Part]] = lambda value: []


def _class_fingerprint(cls: Any) -> Any:
    module, name, size = (
        type.__dict__[key].__get__(cls) for key in ("__module__", "__qualname__", "__basicsize__")
    )
    file = None if is_builtin_class(cls) else _module_stamp(module)
    fields = class_dict(cls).get("_fields") if tuple in mro(cls) else None  # no guard reads their order
    return (
        str(module),
        name,
        size,
        class_flags(cls) & inspect.TPFLAGS_IS_ABSTRACT,
        len(mro(cls)),
        fields,
        file,
    )


def _class_parts(cls: type) -> list[Part]:
    bases = [(f"type.__dict__['__mro__'].__get__({{}})[{i}]", base) for i, base in enumerate(mro(cls))]
    return bases[1:]


def _site_parts(site: Site) -> list[Part]:
    fields = itertools.product(range(len(site.places)), ("code", "globals", "builtins"))
    return [(f"{{}}.places[{i}].{name}", getattr(site.places[i], name)) for i, name in fields]


def _module_stamp(name: Any) -> Any:
    return file_stamp(vars(sys.modules[name]).get("__file__")) if sys.modules.get(name) else None


def _native_fingerprint(fn: Any) -> Any:
    module = getattr(fn, "__module__", None)
    return module, fn.__qualname__, _module_stamp(module)


def _operator_fingerprint(op: Any) -> Any:
    """The trace holds what an operator's Python has said of sizes, or has spelled it with."""
    namespace = str(op).partition(".")[0]
    if namespace in _TORCHS_NAMESPACES:
        return str(op)
    folders = tuple(getattr(sys.modules.get(namespace), "__path__", ()))
    if not folders or not all("-packages" in folder for folder in folders):
        raise NotStorable(f"it calls {op}, and no guard would notice a change to that operator's code")
    return str(op), _installed_stamp(folders)


_installed_stamp = functools.cache(package_stamp)

_DESCRIPTORS = (*kinds.UNBOUND_METHODS, types.GetSetDescriptorType, types.MemberDescriptorType)
_NAMESPACE = Kind(lambda names: (names.get("__name__"), file_stamp(names.get("__file__"))))
_KINDS: dict[Any, Kind] = {
    type: Kind(_class_fingerprint, _class_parts),
    types.CodeType: Kind(lambda code: digest(marshal.dumps(code, _UNSHARED_MARSHAL))),
    types.FunctionType: Kind(
        lambda fn: fn.__qualname__,
        lambda fn: [("{}.__code__", fn.__code__), ("{}.__globals__", fn.__globals__)],
    ),
    types.ModuleType: Kind(lambda module: None, lambda module: [("vars({})", vars(module))]),
    types.BuiltinFunctionType: Kind(_native_fingerprint),
    Site: Kind(lambda site: [(p.position, p.keyword_names, p.depth) for p in site.places], _site_parts),
    OpOverload: Kind(_operator_fingerprint),
    OpOverloadPacket: Kind(_operator_fingerprint),
    enum.Enum: Kind(lambda member: (member._name_, repr(member._value_))),
    torch.Generator: Kind(lambda generator: (generator.device, generator is torch.default_generator)),
    **dict.fromkeys(
        _DESCRIPTORS, Kind(lambda d: d.__name__, lambda d: [("{}.__objclass__", d.__objclass__)])
    ),
    **dict.fromkeys(
        (types.GenericAlias, types.UnionType),
        Kind(repr, lambda alias: [(f"{{}}.__args__[{i}]", arg) for i, arg in enumerate(alias.__args__)]),
    ),
}


def kind_of(value: Any) -> Kind | None:
    if type(value) is dict:
        return _NAMESPACE
    found = next((_KINDS[cls] for cls in mro(type(value)) if cls in _KINDS), None)
    return Kind(repr) if found is None and kinds.is_pybind_enum(value) else found


def fingerprint(value: Any) -> Any:
    return None if (kind := kind_of(value)) is None else (kind.fingerprint(value),)


def class_behind(attributes: types.MappingProxyType[str, Any]) -> int:
    """The same for all views of one class's attributes."""
    return id(gc.get_referents(attributes)[0])


# ----- Objects to which no guard leads are found by their names


def follow(module: str, path: str) -> Any:
    start = sys.modules.get(module) or importlib.import_module(module)
    return functools.reduce(getattr, filter(None, path.split(".")), start)


def route_to(value: Any) -> Route | None:
    for module, path in _guesses(value):
        if module in sys.modules and isinstance(path, str):
            try:
                if follow(module, path) is value:
                    return module, path
            except AttributeError:
                continue
    return None


def _guesses(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        yield value.__name__, ""
        yield "torch", value.__name__.removeprefix("torch.")
    elif kind is dict:
        yield ("sys", "modules") if value is sys.modules else (value.get("__name__"), "__dict__")
    elif issubclass(kind, (OpOverload, OpOverloadPacket)):
        yield "torch", f"ops.{value}"
    elif issubclass(kind, enum.Enum) or kinds.is_pybind_enum(value):
        yield kind.__module__, f"{kind.__qualname__}.{value.name}"
    elif kind is torch.Generator:
        yield "torch", "default_generator"
    else:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        yield module, getattr(value, "__qualname__", None)
        yield module, f"{getattr(value, '__qualname__', None)}.__func__"  # of a class method
        yield module, name
        yield from (("torch", f"{home}.{name}") for home in ("_VF", "Tensor", "nn.functional", "_C"))
        yield from (("types", alias) for alias in types.__all__)


def own_objects() -> dict[int, Route]:
    """What Sferic's modules hold, such as symbols and executors, which its code tells apart with `is`."""
    modules = [(name, module) for name, module in sys.modules.copy().items() if is_own(name)]
    return {
        id(value): (name, key)
        for name, module in modules
        for key, value in vars(module).copy().items()
        if not key.startswith("__") and kind_of(value) is None and not kinds.is_value(value)
    }


def is_own(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "sferic"


def unfindable(value: Any) -> NotStorable:
    what = describe(value) if kind_of(value) else f"an object of the class {type(value).__name__}"
    return NotStorable(f"it holds on to {what}, which another process could not find")
