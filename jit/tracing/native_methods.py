"""Methods written in C, by how far they look into their object and what they change in it."""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.native import describe
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.tracing import kinds
from sferic.tracing.journal import refill
from sferic.tracing.kinds import contents
from sferic.tracing.provenance import Outside
from sferic.tracing.unknown_keys import before_use
from sferic.tracing.varying_items import twin_of

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FORMATTING = words("repr str ascii format format_map mod __mod__ __repr__ __str__ __format__")
_COMPARISONS = words("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __hash__")
# Methods of objects, classes and functions that depend on nothing that can change.
STATELESS = FORMATTING | _COMPARISONS | words("__init__ __get__ __subclasscheck__ __or__ __ror__ mro")

# Methods of containers, by how far they look into the container and their other arguments.
_COMPARING = _COMPARISONS | words("index count remove sort __contains__")
_KEYED = words("__getitem__ get __contains__ __setitem__ __delitem__ pop setdefault")
_INDEXED = words("__getitem__ __setitem__ __delitem__ insert pop")
_WALKING = words("__getitem__ __iter__ __reversed__ copy keys values items")
_APPENDING = words("append appendleft add extend extendleft __iadd__")
_CHANGING = words(
    "__setitem__ __delitem__ __init__ __imul__ __ior__ __iand__ __isub__ __ixor__ pop popleft popitem insert "
    "remove discard clear sort reverse rotate update move_to_end difference_update intersection_update "
    "symmetric_difference_update"
)

_READING_A_DICT = (dict.__getitem__, dict.get, dict.__contains__, dict.__len__, dict.items)
_PLAIN_READS = [(cls, *key) for cls in (dict, collections.OrderedDict) for key in ((), (str,))]
_RESUMABLE = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)


@lookaside(*_READING_A_DICT, stage=BEFORE_C, with_original=True)
def _read_plain_dict(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Most calls are these. They reach no Python, and so need no tripwire."""
    return call(fn, m, *args, **kwargs) if tuple(map(type, args)) in _PLAIN_READS else DECLINED


def is_method(fn: Any) -> bool:
    return getattr(fn, "__objclass__", None) is not None and type(fn) is not types.ClassMethodDescriptorType


def call(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return DECLINED
    receiver, owner, name = args[0], fn.__objclass__, getattr(fn, "__name__", "")
    if owner is type and name in ("__setattr__", "__delattr__"):
        m.forget_lookups()
    before_use(m, receiver)
    outside = None if kinds.is_value(receiver) else m.provenance.find(receiver)
    is_container = issubclass(owner, (*kinds.CONTAINERS, tuple, frozenset))
    is_keyed = issubclass(owner, (dict, types.MappingProxyType)) and name in _KEYED and len(args) > 1
    if is_keyed or (issubclass(owner, (set, frozenset)) and name in ("add", "discard", "__contains__")):
        m.exposure.key(args[1])
    elif fn is type.__setattr__:  # which only keeps the content
        m.exposure.deeply(args[:2])
    elif owner in kinds.DICT_VIEWS and name in ("__iter__", "__reversed__", "__len__"):
        m.exposure.shallowly(args)
    elif name in FORMATTING or name in _COMPARING or not is_container:
        kwargs = _expose_whole(m, fn, name, args, kwargs)
    else:
        _expose_operands(m, owner, name, args[1:])

    if outside is None or issubclass(owner, (tuple, frozenset, *kinds.SCALAR_BASES)):
        return fn(*args, **kwargs)
    if is_container:
        return (_call_keyed if is_keyed else _call_on_container)(m, outside, fn, name, args, kwargs)
    if owner is type and name in ("__setattr__", "__delattr__"):
        return m.write_class_attribute(*args)
    if owner in (object, type, types.FunctionType) and name in STATELESS:
        return fn(*args, **kwargs)
    raise Abort(Reason.C_METHOD, describe(fn))


def _expose_whole(m: Tracer, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Gives the keywords with which to call."""
    if name == "__init__" or fn.__objclass__ in _RESUMABLE:
        return kwargs
    m.exposure.deeply((args, kwargs), formats=name in FORMATTING)
    if fn is object.__hash__:
        m.exposure.address(args[0])
    return {key: m.exposure.lazily(value) for key, value in kwargs.items()}


def _expose_operands(m: Tracer, container: type, name: str, operands: tuple[Any, ...]) -> None:
    if issubclass(container, (set, frozenset)):
        m.exposure.deeply(operands)
    elif name in _INDEXED:
        m.exposure.deeply(operands[:1])
        if operands and type(operands[0]) is slice:
            m.exposure.shallowly(operands[1:])
    elif name not in ("append", "appendleft"):
        m.exposure.shallowly(operands)


def _call_keyed(m: Tracer, mapping: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    key = args[1]
    if name != "__setitem__":
        only_presence, is_read = name in ("__contains__", "__delitem__"), name in ("__getitem__", "get")
        found = m.provenance.read_key(mapping.value, key, only_presence, may_vary=is_read or name == "pop")
        if is_read and key in mapping.substitutes:
            return found
        changes = found is MISSING if name == "setdefault" else found is not MISSING and name in _CHANGING
        if not changes:
            return fn(*args, **kwargs)
    if name in ("__setitem__", "setdefault"):
        m.journal.before_setting(mapping, key)
    else:
        m.journal.before_change(mapping)
    result = fn(*args, **kwargs)
    result = mapping.substitutes.get(key, result) if name == "pop" else result
    mapping.overwrite(key)
    m.journal.record(fn, *args, **kwargs)
    return result


def _call_on_container(
    m: Tracer, container: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any
) -> Any:
    if name == "__len__":
        m.provenance.read_length(container)
    elif (
        fn is set.__contains__ and container.original is None and m.provenance.operand(args[1]) is not MISSING
    ):
        return m.provenance.poll(fn, args, {})  # the other members and their order may change
    elif name in _WALKING and (twin := twin_of(m, container.value)) is not container.value:
        return fn(twin, *args[1:], **kwargs)
    elif name in _APPENDING and len(args) == 2:
        # Needs no guard on the contents, so a growing log causes no recompilation.
        is_one_item = name in ("append", "appendleft", "add")
        args = (args[0], args[1] if is_one_item else list(args[1]))
        if fn.__objclass__ is list:
            m.journal.before_appending(container, [args[1]] if is_one_item else args[1])
        else:
            m.journal.before_change(container)
        m.journal.record(fn, *args)
    else:
        m.provenance.read_all(container)
    if name not in _CHANGING:
        return fn(*args, **kwargs)
    m.journal.before_change(container)
    try:
        return fn(*args, **kwargs)
    finally:
        m.journal.record(refill, container.value, contents(container.value))
