"""Decide what a call to a function written in C may do while tracing.

Whatever it could see is guarded first: the arguments are exposed. A function that is not known to be
pure is never called. The rules of the stage IN_C all stand here, since their order matters.
"""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import itertools
import operator
import re
import sys
import types
import weakref
from typing import TYPE_CHECKING, Any

from sferic.interpreter import mirrors
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, IN_C, ONE, tracing_lookaside
from sferic.interpreter.native import describe
from sferic.interpreter.operations import each
from sferic.ir.errors import Abort
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.reasons import Reason
from sferic.tracing import kinds, native_methods
from sferic.tracing.lookasides.stdlib import numpy_arrays
from sferic.tracing.native_methods import FORMATTING, words
from sferic.tracing.varying_items import twin_of

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

rule = functools.partial(tracing_lookaside, stage=IN_C)


def _ids(*objects: Any) -> frozenset[int]:
    return frozenset(map(id, objects))


_PURE_MODULES = words(
    "math cmath _operator operator _functools unicodedata _struct _string _abc _heapq _bisect"
)
_PURE_BUILTINS = words(
    "abs all any ascii bin chr divmod format hash hex len max min oct ord pow repr round sorted sum "
    "bool int float complex str bytes range set frozenset type"
)
_PURE = _ids(*(getattr(builtins, name) for name in _PURE_BUILTINS), itertools.groupby, *kinds.TORCH_VALUES)
# Pure but for their first argument, which must have been made during the call.
_CHANGING_FIRST_ARGUMENT = re.compile(r"_?heap|insort|_count_elements|_abc_register")
# These look at the elements of their arguments, and not into them.
_SHALLOW = _ids(iter, next, list, tuple, dict, zip, enumerate, reversed, map, filter)
_SHALLOW |= _ids(collections.OrderedDict, collections.defaultdict, collections.deque, types.MappingProxyType)
# These only keep their arguments.
_KEEPING = _ids(object, slice, property, classmethod, staticmethod, functools.partial)
_KEEPING |= _ids(types.MethodType, types.SimpleNamespace, types.CellType, types.GenericAlias)
_CLASS_HOOKS = ("__class_getitem__", "__init_subclass__", "__subclasshook__", "__prepare__")


def _name(fn: Any) -> str:
    return getattr(fn, "__name__", "")


def _maker(fn: Any) -> Any:
    """`tuple` for `tuple.__new__`, and most others as they are."""
    bound_to = fn.__self__ if type(fn) is types.BuiltinFunctionType else None
    return bound_to if isinstance(bound_to, type) else fn


def _module(fn: Any) -> str:
    return getattr(_maker(fn), "__module__", None) or ""


def _run(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


# ----- NumPy, weak references and methods

rule(when=numpy_arrays.is_numpy_function)(numpy_arrays.call_function)
rule(of_class=weakref.ref)(_run)  # one from outside has had its target guarded
rule(when=native_methods.is_method)(native_methods.call)


@tracing_lookaside(object.__init__, stage=BEFORE_C)
def _initialize_tensor(m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return None if args and kinds.is_tensor(args[0]) else DECLINED


# ----- Functions that do not look at their arguments


def _only_keeps(fn: Any) -> bool:
    maker = _maker(fn)
    is_exception = isinstance(maker, type) and issubclass(maker, BaseException)
    return id(maker) in _KEEPING or _name(fn) in _CLASS_HOOKS or is_exception


rule(when=_only_keeps)(_run)


@rule(of_class=type(functools.cmp_to_key(lambda a, b: 0)))
def _wrap_for_comparison(key: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return key(*args, **kwargs) if m.provenance.find(key) is None else DECLINED


@rule(abc.ABCMeta.__subclasscheck__, with_original=True)
def _is_abstract_subclass(fn: Any, m: Tracer, *classes: Any) -> Any:
    """`register` can change the answer."""
    is_outside = all(map(m.provenance.find, classes))
    return fn(*classes) or (is_outside and m.provenance.poll(fn, classes, {}))


# ----- Pure functions, which may look at all of their arguments


def _is_pure(fn: Any) -> bool:
    maker, module = _maker(fn), _module(fn)
    is_function = isinstance(maker, (type, types.BuiltinFunctionType))  # an instance has its class's module
    return (
        id(maker) in _PURE
        or kinds.is_numpy_scalar_class(maker)
        or (is_function and module in _PURE_MODULES)
        or (module, _name(fn)) == ("_collections", "_count_elements")
    )


@rule(when=lambda fn: _is_pure(fn) and _CHANGING_FIRST_ARGUMENT.match(_name(fn)))
def _change_first_argument(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not args or m.provenance.find(args[0]):
        raise Abort(Reason.C_CHANGES_OBJECT, describe(fn))
    return _pure(fn, m, *args, **kwargs)


@rule(when=lambda fn: _maker(fn) is type)
def _make_class(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """C runs the hooks of the bases and the attributes. The standard library's change only the new class."""
    if len(args) < 3:
        return DECLINED
    bases, namespace = args[-2:]
    hooks = [m.lookup(base, "__init_subclass__") for base in bases]
    hooks += [m.override(entry, "__set_name__") for entry in dict.values(namespace)]
    for hook in (getattr(hook, "__func__", hook) for hook in hooks):
        if type(hook) is types.FunctionType and hook.__module__ not in ("typing", "enum", "functools"):
            raise Abort(Reason.CLASS_HOOK, describe(hook))
    m.exposure.shallowly(args)
    return fn(*args, **kwargs)


@rule(operator.add, operator.mul, with_original=True)
def _join_or_repeat(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """That does not look into the elements."""
    if not all(type(operand) in (list, tuple, int) for operand in args):
        return DECLINED
    return _shallow(fn, m, *(twin_of(m, operand) for operand in args), **kwargs)


@rule(hash, arity=ONE)
def _hash(m: Tracer, value: Any) -> Any:
    m.exposure.address(value)
    result = _pure(hash, m, value)
    if type(value) not in (int, float) and (operand := m.provenance.operand(value)) is not MISSING:
        # It differs in a process that loads the trace.
        m.provenance.check("{}({}) == {}", hash, operand, result)
    return result


@rule(when=_is_pure)
def _pure(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs), formats=_name(fn) in FORMATTING)
    lazily = m.exposure.lazily
    return fn(*map(lazily, args), **{key: lazily(value) for key, value in kwargs.items()})


# ----- Functions that look at the elements of their arguments


@rule(when=lambda fn: _maker(fn) is itertools.chain and _name(fn) == "from_iterable", arity=ONE)
def _flatten(fn: Any, m: Tracer, rows: Any) -> Any:
    return fn(each(m, row) for row in each(m, rows))


@rule(when=lambda fn: id(_maker(fn)) in _SHALLOW and _name(fn) == "fromkeys")
def _from_keys(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return DECLINED
    keys = list(each(m, args[0]))
    for key in keys:
        m.exposure.key(key)
    return _shallow(fn, m, keys, *args[1:], **kwargs)


@rule(when=lambda fn: id(_maker(fn)) in _SHALLOW or (_module(fn) == "itertools" and callable(fn)))
def _shallow(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.shallowly((*args, *(value for name, value in kwargs.items() if name == "iterable")))
    return fn(*args, **kwargs)


# ----- Torch's functions that are not operators


@rule(when=lambda fn: _module(fn).startswith("torch") and torch_private.QUERY_NAME.match(_name(fn)))
def _read_setting(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = all(kinds.is_value(arg) or kinds.is_pybind_enum(arg) for arg in args)
    return m.provenance.poll(fn, args, kwargs) if is_plain else DECLINED


@rule(of_class=object)
def _method_of_placement(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    is_known = args and distributed_private.is_description(type(args[0])) and all(map(kinds.is_value, args))
    return fn(*args, **kwargs) if is_known else DECLINED


# ----- All else


@rule(of_class=object)
def _give_up(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not callable(fn):
        return fn()  # raises
    raise Abort(Reason.C_FUNCTION, describe(sys._getframe if fn is mirrors.mirror_with_callers else fn))
