"""Lookasides for the standard library, which only tracing needs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import json
import logging
import operator
import os
import re
import string
import sys
import threading
import types
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import attributes, flow, operations
from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.iteration import callback
from sferic.interpreter.lookasides.table import ONE, Lookaside
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.interpreter.native import is_native
from sferic.ir.errors import Abort
from sferic.ir.printer import Constant
from sferic.ir.reasons import Reason
from sferic.tracing import kinds
from sferic.tracing.guard_list import KEY_ADDRESS

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

# ----- Functions without effects, which the prologue calls again


_QUERIES = (
    logging.Logger.isEnabledFor,
    logging.Logger.getEffectiveLevel,
    logging.getLogger,
    threading.get_ident,
    os.getpid,
    os.cpu_count,
    torch.get_num_threads,
    torch.accelerator.current_accelerator,
    torch.cuda.is_available,
    torch.cuda.device_count,
    torch.cuda.current_device,
    torch.cuda.get_device_capability,
    torch.cuda.is_bf16_supported,
    torch.cuda.is_current_stream_capturing,
)


@lookaside(*_QUERIES, with_original=True)
def poll(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    with m.recorder.paused():
        return m.provenance.poll(fn, args, kwargs)


@lookaside(sys.getrecursionlimit)
def _recursion_limit(m: Tracer) -> int:
    m.rely_on(sys.getrecursionlimit, m.depth_limit)  # the real one is raised while tracing
    return m.depth_limit


@lookaside(sys.exception)
def _exception(m: Tracer) -> Any:
    return m.provenance.poll(sys.exception, (), {}) if (error := m.handled_exception()) is None else error


@lookaside(id)
def _id(m: Tracer, value: Any) -> int:
    if m.frame is not None and m.frame.globals.get("__name__") in ("copy", "json.encoder"):
        m.provenance.distinguish(value)  # these only ask whether they have seen the object
        return id(value)
    if m.provenance.find(value) is not None and new_dict_keyed(m) is not None:
        return address_as_key(m, value)
    return m.exposure.address_of(value)


def address_as_key(m: Tracer, outside: Any) -> int:
    m.provenance.distinguish(outside)
    source, address = m.provenance.pin(outside).source, Constant(id(outside), "address")
    m.provenance.check(KEY_ADDRESS, source, address, label="id({0}) is unchanged")
    return id(outside)


def new_dict_keyed(m: Tracer, only_by_get: bool = False) -> dict[Any, Any] | None:
    """The dict that the call has made, if the result of this call to `id` goes straight into one as a key."""
    if (frame := m.frame) is None or (use := flow.use_of_address(frame.code, frame.position)) is None:
        return None
    if use.name.endswith("_SUBSCR"):
        tables = [] if only_by_get else frame.stack[-1:]
    else:
        methods = [f for f in frame.stack[-2:] if type(f) is types.BuiltinMethodType and f.__name__ == "get"]
        tables = [method.__self__ for method in methods if (use.name, use.arg) == ("CALL", 1)]
    return next((table for table in tables if type(table) is dict and m.provenance.find(table) is None), None)


@lookaside(os.fspath, arity=ONE)
def _path(m: Tracer, value: Any) -> Any:
    method = None if isinstance(value, (str, bytes)) else m.override(value, "__fspath__")
    return os.fspath(value if method is None else m.call_special(method, value))


@lookaside(dir, arity=range(2))
def _dir(m: Tracer, *value: Any) -> Any:
    if not value:
        return sorted(m.invoke(locals))
    return sorted(operations.each(m, m.call_special(m.lookup(m.type_of(*value), "__dir__"), *value)))


@lookaside(object.__dir__, type.__dir__, types.ModuleType.__dir__, arity=ONE, with_original=True)
def _attribute_names(fn: Any, m: Tracer, value: Any) -> Any:
    if m.provenance.find(value) is None and isinstance(value, type):
        return fn(value)
    if m.provenance.find(value) is None:
        return list({*_attribute_names(type.__dir__, m, m.type_of(value)), *(m.instance_dict(value) or ())})
    return m.invoke(list, poll(fn, m, value))


@lookaside(importlib.import_module, importlib.util.find_spec, with_original=True)
def _import(fn: Any, m: Tracer, *args: Any, **kwargs: Any) -> Any:
    with m.recorder.paused():
        found = fn(*args, **kwargs)
    if isinstance(found, types.ModuleType):
        m.depend_on_import(found)
        parent, _, name = found.__name__.rpartition(".")
        if m.frame and m.frame.code.co_name == "__getattr__" and parent in sys.modules:
            m.provenance.forget_absence(vars(sys.modules[parent]), name)  # a package that loads lazily
    return found if found is None else m.provenance.pin(found).value


@lookaside(
    re.compile,
    re.match,
    re.fullmatch,
    re.search,
    re.findall,
    re.finditer,
    re.split,
    re.escape,
    re.sub,
    re.subn,
    with_original=True,
)
def _on_values(fn: Any, m: Tracer, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs))
    return fn(*(callback(m, arg) for arg in args), **{key: callback(m, arg) for key, arg in kwargs.items()})


@lookaside(str.format, str.format_map, with_original=True)
def _format(fn: Any, m: Tracer, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    """C would follow a field such as `{0.name}` without the interpreter."""
    if fn is str.format_map and len(args) == 1 and not kwargs:
        return m.invoke(string.Formatter().vformat, template, (), args[0])
    if isinstance(template, str) and re.search(r"\{\w*[.\[]", template):
        return m.invoke(string.Formatter().vformat, template, args, kwargs)
    return m.call_native(fn, (template, *args), kwargs)


@lookaside(functools.singledispatch(len).dispatch.__code__)
def _dispatch(dispatch: Any, m: Tracer, cls: type) -> Any:
    if m.provenance.find(dispatch) is None:
        raise Abort(Reason.GENERIC_FUNCTION_MADE)
    return poll(dispatch, m, cls)


@lookaside(functools.cached_property.__get__, with_original=True)
def _cached_property(fn: Any, m: Tracer, entry: Any, value: Any, cls: Any = None) -> Any:
    """Python 3.11's takes a lock."""
    name = attributes.get(m, entry, "attrname")
    if value is None or name is None or (own := m.instance_dict(value)) is None:
        return m.call_function(fn, (entry, value, cls), {})
    if (found := m.read_key(own, name)) is MISSING:
        operations.set_item(m, own, name, found := m.invoke(attributes.get(m, entry, "func"), value))
    return found


@lookaside(inspect.signature, with_original=True)
def _signature(fn: Any, m: Tracer, target: Any, **options: Any) -> Any:
    """A fresh object, made natively once the function's code and defaults are guarded."""
    function = target.__func__ if type(target) is types.MethodType else target
    while type(function) is types.FunctionType:
        m.enter(function)
        m.exposure.deeply([m.read_field(function, name) for name in ("__defaults__", "__kwdefaults__")])
        if (function := attributes.find(m, function, "__wrapped__")) is MISSING:
            return fn(target, **options)
    return m.call_function(fn, (target,), options)


# ----- Pure functions that are written in C

_json_encoder: Any = json.encoder


# Which of these are written in C depends on the version.
_PATH_FUNCTIONS = [
    fn for name, fn in vars(os.path).items() if is_native(fn) and name.endswith(("normpath", "splitroot"))
]


@lookaside(*_PATH_FUNCTIONS, sys.intern, str.maketrans, bytes.maketrans, bytearray, with_original=True)
@lookaside(_json_encoder.encode_basestring, _json_encoder.encode_basestring_ascii, with_original=True)
def _pure(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs))
    return fn(*args, **kwargs)


# ----- JSON


@lookaside(json.JSONEncoder.iterencode, with_original=True)
def _encode(fn: Any, m: Tracer, encoder: Any, value: Any, _one_shot: bool = False) -> Any:
    """In one shot, it would use the encoder that is written in C."""
    return m.call_function(fn, (encoder, value), {})


@lookaside(json.loads, with_original=True)
def _decode(fn: Any, m: Tracer, text: Any, **options: Any) -> Any:
    return m.call_function(fn, (text,), options) if options or not kinds.is_value(text) else fn(text)


# ----- Callable objects written in C, by their class


def _parts(m: Tracer, caller: Any) -> tuple[Any, ...]:
    """What an object of the `operator` module was made from."""
    is_outside = m.provenance.find(caller) is not None
    return m.provenance.poll(type(caller).__reduce__, (caller,), {}) if is_outside else caller.__reduce__()


def _getter(fetch: Any) -> Lookaside:
    def call(getter: Any, m: Tracer, value: Any) -> Any:
        results = tuple(fetch(m, value, key) for key in _parts(m, getter)[1])
        return results[0] if len(results) == 1 else results

    return call


def _dotted(m: Tracer, value: Any, path: str) -> Any:
    return functools.reduce(functools.partial(attributes.get, m), path.split("."), value)


lookaside(of_class=operator.itemgetter)(_getter(operations.get_item))
lookaside(of_class=operator.attrgetter)(_getter(_dotted))


@lookaside(of_class=operator.methodcaller)
def _call_method(caller: Any, m: Tracer, value: Any) -> Any:
    maker, args = _parts(m, caller)
    if isinstance(maker, functools.partial):  # it has keywords
        return m.invoke(attributes.get(m, value, maker.args[0]), *args, **m.invoke(dict, maker.keywords))
    return m.invoke(attributes.get(m, value, args[0]), *args[1:])
