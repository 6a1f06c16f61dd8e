"""Stand-ins for built-in functions that call back into Python."""

from __future__ import annotations

import collections
import functools
import math
import operator
import threading
import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import DECLINED, ONE, THREE, TWO, lookaside
from sferic.interpreter.native import BOUND_NATIVE_KINDS, is_permanent, unbind, unbind_from_class
from sferic.interpreter.operations import BINARY, binary, truth

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

_fn: Any


@lookaside(of_class=BOUND_NATIVE_KINDS, when=lambda fn: not is_permanent(fn))
def _bound_method(fn: Any, m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    """Rows know a method by what its class holds: `list.append`, and not `[].append`."""
    if (method := unbind(fn)) is None and not m.lookasides.has_row_for(method := unbind_from_class(fn)):
        return DECLINED
    return m.call(method, (fn.__self__, *args), kwargs)


# ----- Special methods

lookaside(len, arity=ONE)(operations.length)
lookaside(bool, operator.truth, arity=ONE)(truth)
lookaside(operator.not_, arity=ONE)(lambda m, value: not truth(m, value))
lookaside(str, arity=ONE)(lambda m, value: operations.to_text(m, str, value))
lookaside(repr, arity=ONE)(lambda m, value: operations.to_text(m, repr, value))
lookaside(format, arity=range(1, 3))(operations.format_value)
lookaside(operator.getitem, arity=TWO)(operations.get_item)
lookaside(operator.setitem, arity=THREE)(operations.set_item)
lookaside(operator.delitem, arity=TWO)(operations.delete_item)
lookaside(operator.contains, arity=TWO)(operations.contains)
lookaside(operator.is_, arity=TWO)(lambda m, a, b: m.compare_identity(a, b))
lookaside(operator.is_not, arity=TWO)(lambda m, a, b: not m.compare_identity(a, b))
lookaside(operator.iconcat, arity=TWO)(lambda m, a, b: binary(m, BINARY["+="], a, b))
lookaside(callable, arity=ONE)(lambda m, value: m.lookup(m.type_of(value), "__call__") is not MISSING)

_CALLABLES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    staticmethod,
)
for _fn in (operator.call, *(cls.__call__ for cls in _CALLABLES)):
    lookaside(_fn)(lambda m, fn, /, *args, **kwargs: m.call(fn, args, kwargs))
lookaside(functools.partial.__call__)(lambda m, fn, /, *args, **kwargs: m.call_partial(fn, args, kwargs))

for _op in BINARY.values():
    lookaside(_op.native, arity=TWO)(lambda m, a, b, op=_op: binary(m, op, a, b))


def _calls_special_method(fn: Any, name: str, arity: range = ONE) -> None:
    lookaside(fn, arity=arity)(lambda m, *args: operations.unary(m, fn, name, *args))


def _converts(fn: Any, m: Machine, value: Any) -> Any:
    name = f"__{fn.__name__}__"
    if (method := m.override(value, name)) is None or (fn is operator.index and isinstance(value, int)):
        return m.call_native(fn, (value,), {})
    result = m.call_special(method, value)
    if type(result) is fn:
        return result
    return fn(type(type(value).__name__, (), {name: lambda self: result})())  # CPython checks and narrows it


for _fn in (hash, int, float, complex, operator.index):
    lookaside(_fn, arity=ONE)(functools.partial(_converts, _fn))
for _fn in (abs, operator.neg, operator.pos, operator.invert):
    _calls_special_method(_fn, f"__{_fn.__name__}__")
for _fn in (math.floor, math.ceil, math.trunc):
    _calls_special_method(_fn, f"__{_fn.__name__}__")
_calls_special_method(round, "__round__", range(1, 3))


@lookaside(next, arity=range(1, 3))
def _next(m: Machine, iterator: Any, default: Any = MISSING) -> Any:
    try:
        return operations.advance(m, iterator)
    except StopIteration:
        if default is MISSING:
            raise
        return default


@lookaside(reversed, arity=ONE)
def _reversed(m: Machine, value: Any) -> Any:
    if m.lookup(m.type_of(value), "__reversed__") is MISSING and m.override(value, "__getitem__"):
        return (operations.get_item(m, value, i) for i in reversed(range(operations.length(m, value))))
    return operations.unary(m, reversed, "__reversed__", value)


@lookaside(object.__ne__, arity=TWO)
def _not_equal(m: Machine, a: Any, b: Any) -> Any:
    equal = m.call_special(m.lookup(m.type_of(a), "__eq__"), a, b)
    return equal if equal is NotImplemented else not truth(m, equal)


@lookaside(dict.__getitem__, arity=TWO)
def _dict_item(m: Machine, mapping: Any, key: Any) -> Any:
    hook = m.lookup(type(mapping), "__missing__")
    if hook is not MISSING and not m.call_native(dict.__contains__, (mapping, key), {}):
        return m.call_special(hook, mapping, key)
    return m.call_native(dict.__getitem__, (mapping, key), {})


@lookaside(collections.defaultdict.__missing__, arity=TWO)
def _default_item(m: Machine, mapping: Any, key: Any) -> Any:
    if (factory := attributes.get(m, mapping, "default_factory")) is None:
        raise KeyError(key)
    operations.set_item(m, mapping, key, value := m.invoke(factory))
    return value


# ----- Attributes


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not '{type(name).__name__}'")
    return name


@lookaside(getattr, arity=range(2, 4))
def _getattr(m: Machine, value: Any, name: str, default: Any = MISSING) -> Any:
    if default is MISSING:
        return attributes.get(m, value, _name(name))
    found = attributes.find(m, value, _name(name))
    return default if found is MISSING else found


lookaside(hasattr, arity=TWO)(lambda m, value, name: attributes.find(m, value, _name(name)) is not MISSING)
lookaside(setattr, arity=THREE)(
    lambda m, value, name, content: attributes.assign(m, value, _name(name), content)
)
lookaside(delattr, arity=TWO)(lambda m, value, name: attributes.assign(m, value, _name(name), MISSING))
lookaside(type.__call__)(lambda m, cls, /, *args, **kwargs: m.instantiate(cls, args, kwargs))
lookaside(property.__get__, arity=range(2, 4))(
    lambda m, entry, value, cls=None: (
        entry if value is None else attributes.bind(m, entry, value, type(value))
    )
)


def _set_property(m: Machine, entry: Any, value: Any, content: Any) -> None:
    (entry.__set__ if entry.fset is None else functools.partial(m.invoke, entry.fset))(value, content)


lookaside(property.__set__, arity=THREE)(_set_property)
for _field in (types.GetSetDescriptorType, types.MemberDescriptorType):
    lookaside(_field.__get__, arity=range(2, 4))(
        lambda m, entry, value, cls=None: (
            entry if value is None else m.read_field(value, entry.__name__, entry)
        )
    )
    lookaside(_field.__set__, arity=THREE)(
        lambda m, entry, value, content: m.write_field(value, entry, content)
    )
    lookaside(_field.__delete__, arity=TWO)(lambda m, entry, value: m.write_field(value, entry, MISSING))


def _getattribute(slot: Any, m: Machine, value: Any, name: str) -> Any:
    return attributes.found_or_raise(m, attributes.find_with(slot, m, value, _name(name)), value, name)


_WITH_ATTRIBUTES = (object, type, types.ModuleType, types.SimpleNamespace, threading.local, BaseException)
for _cls in (*_WITH_ATTRIBUTES, dict, list, tuple):
    lookaside(_cls.__getattribute__, arity=TWO)(functools.partial(_getattribute, _cls.__getattribute__))
    lookaside(_cls.__setattr__, arity=THREE)(functools.partial(attributes.assign_with, _cls.__setattr__))
    lookaside(_cls.__delattr__, arity=TWO)(functools.partial(attributes.assign_with, _cls.__delattr__))
