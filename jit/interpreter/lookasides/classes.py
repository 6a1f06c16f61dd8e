"""Stand-ins for built-in functions that make classes, or ask what belongs to one."""

from __future__ import annotations

import abc
import builtins
import functools
import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import TWO, lookaside
from sferic.interpreter.native import is_native, mro
from sferic.interpreter.operations import truth

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


@lookaside(type)
def _type(m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return m.type_of(args[0])
    m.class_created(cls := m.call_native(type, args, kwargs))
    return cls


@lookaside(type.__new__)
def _new_class(m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    m.class_created(cls := m.call_native(type.__new__, args, kwargs))
    return cls


def _checks_class(native: Any, hook_name: str, m: Machine, value: Any, expected: Any) -> bool:
    if isinstance(expected, (tuple, types.UnionType)):
        options = expected if isinstance(expected, tuple) else expected.__args__
        return any(_checks_class(native, hook_name, m, value, option) for option in options)
    if native is isinstance and m.type_of(value) is expected:
        return True
    hook = m.lookup(type(expected), hook_name)
    if hook is MISSING or hook is type.__dict__[hook_name] or hook is getattr(abc.ABCMeta, hook_name):
        if not isinstance(expected, type):
            return native(value, expected)
        return (_is_of_class if native is isinstance else _derives)(m, value, expected)
    if is_native(hook) and not isinstance(expected, type):  # such as `list[int]`, which refuses
        return native(value, expected)
    return truth(m, m.call_special(hook, expected, value))


def _derives(m: Machine, cls: Any, base: type) -> bool:
    if isinstance(cls, type):
        m.lookup(cls, "__class__")  # a look at each of its bases, which can be replaced
    if isinstance(base, abc.ABCMeta):
        return m.call_native(abc.ABCMeta.__subclasscheck__, (base, cls), {})
    return type.__subclasscheck__(base, cls)


def _is_of_class(m: Machine, value: Any, expected: type) -> bool:
    if _derives(m, m.type_of(value), expected):
        return True
    is_disguised = m.lookup(type(value), "__class__") is not _CLASS or m.override(value, "__getattribute__")
    claimed = attributes.find(m, value, "__class__") if is_disguised else None
    return isinstance(claimed, type) and _derives(m, claimed, expected)


_CLASS = object.__dict__["__class__"]
lookaside(isinstance, arity=TWO)(functools.partial(_checks_class, isinstance, "__instancecheck__"))
lookaside(issubclass, arity=TWO)(functools.partial(_checks_class, issubclass, "__subclasscheck__"))
lookaside(type.__instancecheck__, arity=TWO)(lambda m, cls, value: cls in mro(m.type_of(value)))


@lookaside(abc.ABCMeta.__instancecheck__, arity=TWO)
def _abstract_instance_check(m: Machine, cls: Any, value: Any) -> bool:
    if m.class_entry(cls, "_is_protocol") is True:  # its hook looks for the `abc` module among its callers
        return abc.ABCMeta.__instancecheck__(cls, value)
    return _is_of_class(m, value, cls)


def _resolve_bases(m: Machine, bases: tuple[Any, ...]) -> tuple[Any, ...]:
    resolved: list[Any] = []
    for base in bases:
        hook = MISSING if isinstance(base, type) else attributes.find(m, base, "__mro_entries__")
        entries = (base,) if hook is MISSING else m.invoke(hook, bases)
        if not isinstance(entries, tuple):
            raise TypeError("__mro_entries__ must return a tuple")
        resolved += entries
    return bases if list(map(id, resolved)) == list(map(id, bases)) else tuple(resolved)


def _most_derived(metaclass: Any, bases: tuple[Any, ...]) -> Any:
    if not isinstance(metaclass, type):
        return metaclass
    for other in map(type, bases):
        if metaclass in mro(other):
            metaclass = other
        elif other not in mro(metaclass):
            raise TypeError(
                "metaclass conflict: the metaclass of a derived class must be a (non-strict) subclass "
                "of the metaclasses of all its bases"
            )
    return metaclass


@lookaside(builtins.__build_class__)
def _build_class(m: Machine, body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
    resolved = _resolve_bases(m, bases)
    metaclass = _most_derived(keywords.pop("metaclass", type(resolved[0]) if resolved else type), resolved)
    prepare = attributes.find(m, metaclass, "__prepare__")
    frame = m.enter(body)
    frame.namespace = {} if prepare is MISSING else m.call(prepare, (name, resolved), keywords)
    _, cell = m.run(frame)
    if resolved is not bases:
        operations.set_item(m, frame.namespace, "__orig_bases__", bases)
    cls = m.call(metaclass, (name, resolved, frame.namespace), keywords)
    if isinstance(cls, type) and type(cell) is types.CellType and (held := m.read_cell(cell)) is not cls:
        if held is not MISSING:
            raise TypeError(f"__class__ set to {held!r} defining {name!r} as {cls!r}")
        raise RuntimeError(
            f"__class__ not set defining {name!r} as {cls!r}. Was __classcell__ propagated to type.__new__?"
        )
    return cls
