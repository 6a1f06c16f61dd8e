"""Python's attribute protocol, so that descriptors and hooks written in Python are interpreted."""

from __future__ import annotations

import threading
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import MISSING
from sferic.interpreter.native import is_native, mro
from sferic.ir.tree import slots

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

CELL_CONTENTS = types.CellType.__dict__["cell_contents"]
_SUPER_FIELDS = ("__self__", "__self_class__", "__thisclass__")
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def real_dict(value: Any) -> dict[str, Any] | None:
    reader = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = reader.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def set_field(value: Any, descriptor: Any, content: Any) -> None:
    """Content that is MISSING deletes."""
    if content is MISSING:
        descriptor.__delete__(value)
    else:
        descriptor.__set__(value, content)


def is_empty(value: Any, descriptor: Any) -> bool:
    """Whether a slot or a cell holds nothing."""
    try:
        descriptor.__get__(value)
    except (AttributeError, ValueError):
        return True
    return False


def filled_slots(value: Any) -> list[Any]:
    return [slot for slot in slots(type(value)).values() if not is_empty(value, slot)]


_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def bind(m: Machine, entry: Any, value: Any, cls: type) -> Any:
    """What a class's entry gives when read from `value`, or from the class if that is MISSING."""
    kind = m.type_of(entry)
    if kind is types.FunctionType:
        return entry if value is MISSING else types.MethodType(entry, value)
    if kind in _FIELDS and value is not MISSING:
        return m.read_field(value, entry.__name__, entry)
    getter = m.lookup(kind, "__get__")
    if getter is MISSING:
        return entry
    if kind in _C_METHODS and value is not MISSING and cls not in mro(type(value)):
        return types.MethodType(entry, value)  # a symbolic number, which only passes for one of this class
    if getter is property.__get__ and value is not MISSING and entry.fget is not None:
        return m.invoke(entry.fget, value)
    if not is_native(getter):
        return m.invoke(getter, entry, None if value is MISSING else value, cls)
    if value is None:  # to a descriptor, None means that there is no instance
        return getattr(None, entry.__name__) if hasattr(entry, "__name__") else getter(entry, None, cls)
    return getter(entry, None if value is MISSING else value, cls)


def _is_data_descriptor(m: Machine, entry: Any) -> bool:
    kind = m.type_of(entry)
    if entry is MISSING or kind is types.FunctionType or m.lookup(kind, "__get__") is MISSING:
        return False
    return m.lookup(kind, "__set__") is not MISSING or m.lookup(kind, "__delete__") is not MISSING


def _find_on_object(m: Machine, value: Any, name: str) -> Any:
    cls = m.type_of(value)
    entry = m.lookup(cls, name)
    if not _is_data_descriptor(m, entry):
        own = m.instance_dict(value)
        if own is not None and (found := m.read_key(own, name)) is not MISSING:
            return found
    if name == "__class__" and type(entry) in _FIELDS:
        return cls
    if name == "__dict__" and type(entry) in _FIELDS:
        return m.instance_dict(value)
    return entry if entry is MISSING else bind(m, entry, value, cls)


def _find_on_class(m: Machine, cls: Any, name: str) -> Any:
    meta_entry = m.lookup(type(cls), name)
    if not _is_data_descriptor(m, meta_entry) and (entry := m.lookup(cls, name)) is not MISSING:
        return bind(m, entry, MISSING, cls)
    return meta_entry if meta_entry is MISSING else bind(m, meta_entry, cls, type(cls))


def _find_on_module(m: Machine, module: Any, name: str) -> Any:
    found = _find_on_object(m, module, name)
    if found is MISSING and (hook := _find_on_object(m, module, "__getattr__")) is not MISSING:
        return m.invoke(hook, name)
    return found


def _find_on_super(m: Machine, proxy: Any, name: str) -> Any:
    value, cls, start = (vars(super)[field].__get__(proxy) for field in _SUPER_FIELDS)
    if cls is not None and name != "__class__":
        entry = m.lookup(cls, name, after=start)
        if entry is not MISSING:
            return bind(m, entry, MISSING if value is cls else value, cls)
    return _find_on_object(m, proxy, name)


def _find_on_method(m: Machine, method: Any, name: str) -> Any:
    found = MISSING if name == "__doc__" else _find_on_object(m, method, name)
    return find(m, method.__func__, name) if found is MISSING else found


_Finder = Callable[["Machine", Any, str], Any]
_FINDERS: dict[type, _Finder] = {
    type: _find_on_class,
    types.ModuleType: _find_on_module,
    super: _find_on_super,
    types.MethodType: _find_on_method,
}
# These forward to another object in ways of their own. Other classes written in C follow the usual rules.
_FORWARDING = {types.GenericAlias, types.UnionType, *weakref.ProxyTypes}


def find_with(getattribute: Any, m: Machine, value: Any, name: str) -> Any:
    """Do what a `__getattribute__` does, but give MISSING where it finds nothing."""
    if type(getattribute) is not types.WrapperDescriptorType or getattribute.__name__ != "__getattribute__":
        return m.call_special(getattribute, value, name)
    owner = getattribute.__objclass__
    if owner in _FORWARDING or owner.__name__ == "instancemethod":
        return m.call_native(getattribute, (value, name), {})
    base = next((cls for cls in (type, super) if issubclass(owner, cls)), owner)
    return _FINDERS.get(base, _find_on_object)(m, value, name)


def _find(m: Machine, value: Any, name: str) -> Any:
    cls = m.type_of(value)
    try:
        found = find_with(m.lookup(cls, "__getattribute__"), m, value, name)
    except AttributeError:
        if m.lookup(cls, "__getattr__") is MISSING:
            raise
        found = MISSING
    if found is MISSING and (hook := m.lookup(cls, "__getattr__")) is not MISSING:
        return m.call_special(hook, value, name)
    return found


def find(m: Machine, value: Any, name: str) -> Any:
    """`getattr(value, name, MISSING)`"""
    try:
        return _find(m, value, name)
    except AttributeError:
        return MISSING


def get(m: Machine, value: Any, name: str) -> Any:
    return found_or_raise(m, _find(m, value, name), value, name)


def found_or_raise(m: Machine, found: Any, value: Any, name: str) -> Any:
    if found is not MISSING:
        return found
    if isinstance(value, (type, types.ModuleType)):
        owner = f"{'type object' if isinstance(value, type) else 'module'} '{value.__name__}'"
    else:
        owner = f"'{m.type_of(value).__name__}' object"
    raise AttributeError(f"{owner} has no attribute '{name}'", name=name, obj=value)


def assign(m: Machine, value: Any, name: str, content: Any) -> None:
    """`setattr`, or `delattr` if the content is MISSING."""
    hook = m.lookup(m.type_of(value), "__delattr__" if content is MISSING else "__setattr__")
    # A class may borrow another method, as in `__setattr__ = dict.__setitem__`.
    if type(hook) is types.WrapperDescriptorType and hook.__name__ in ("__setattr__", "__delattr__"):
        assign_with(hook, m, value, name, content)
    else:
        m.call_special(hook, value, name, *_given(content))


def _given(content: Any) -> tuple[Any, ...]:
    return () if content is MISSING else (content,)


def assign_with(hook: Any, m: Machine, value: Any, name: str, content: Any = MISSING) -> None:
    """Do what a `__setattr__` or a `__delattr__` written in C does."""
    cls = m.type_of(value)
    entry = m.lookup(cls, name)
    setter = m.lookup(m.type_of(entry), "__delete__" if content is MISSING else "__set__")
    if type(entry) in _FIELDS:
        m.write_field(value, entry, content)
    elif isinstance(entry, property) and is_native(setter):
        if (accessor := entry.fdel if content is MISSING else entry.fset) is None:
            setter(entry, value, *_given(content))  # raises
        m.invoke(accessor, value, *_given(content))
    elif setter is not MISSING:
        m.invoke(setter, entry, value, *_given(content))
    elif type in mro(cls) or hook.__objclass__ in _FORWARDING or (own := m.instance_dict(value)) is None:
        m.call_native(hook, (value, name, *_given(content)), {})
    elif content is not MISSING:
        m.call_native(dict.__setitem__, (own, name, content), {})
    else:
        found_or_raise(m, m.read_key(own, name), value, name)
        m.call_native(dict.__delitem__, (own, name), {})
