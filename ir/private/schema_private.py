"""The private names of torch behind `torch.ops`, and the objects that describe its operators."""

from __future__ import annotations

from typing import Any

from sferic.ir.private.binding import watched

_Argument, _AliasInfo = watched("torch._C.Argument"), watched("torch._C._AliasInfo")
_Type = watched("torch._C.Type")

# Written in C++, with no way to change an instance.
IMMUTABLE_CLASSES = (
    watched("torch._C.FunctionSchema"),
    _Argument,
    _AliasInfo,
    _Type,
    watched("torch._C.DispatchKeySet"),
)

# Each of these makes an attribute when it is first asked for, and keeps it.
LAZY_LOOKUPS = tuple(
    watched(f"torch._ops.{name}.__getattr__") for name in ("_Ops", "_OpNamespace", "OpOverloadPacket")
)

decompose = watched("torch._ops.OpOverload.decompose")


def spelling(value: Any) -> str:
    """Equal for two instances of `IMMUTABLE_CLASSES` that give the same answers."""
    if isinstance(value, _Argument):
        fields = value.name, value.real_type, value.N, value.default_value, value.kwarg_only
        return repr((*fields, value.has_default_value(), spelling(value.alias_info)))
    if isinstance(value, _AliasInfo):
        return repr((value.is_write, sorted(value.before_set), sorted(value.after_set)))
    return repr(value)


def is_made_from_nothing(fn: Any) -> bool:
    """Whether it is a function such as `TensorType.get`, which gives a type of TorchScript's."""
    name = getattr(fn, "__name__", "")
    if not name.startswith(("get", "of")):
        return False
    return any(getattr(cls, name, None) is fn for cls in _Type.__subclasses__())
