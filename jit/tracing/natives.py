"""Decide what a call to a function written in C may do while tracing.

Whatever it could see is guarded first: the arguments are exposed. A function that is not known to be
pure is never called.
"""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import itertools
import re
import sys
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import mirrors
from sferic.interpreter.frame import MISSING
from sferic.interpreter.operations import each
from sferic.ir.errors import Abort
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.tree import leaves
from sferic.tracing import kinds
from sferic.tracing.exposure import Exposure
from sferic.tracing.journal import refill
from sferic.tracing.lookasides.stdlib import generators, numpy_arrays
from sferic.tracing.provenance import Outside, contents

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _ids(*objects: Any) -> frozenset[int]:
    return frozenset(map(id, objects))


_PURE_MODULES = _words(
    "math cmath _operator operator _functools unicodedata _struct _string _abc _heapq _bisect"
)
_PURE_BUILTINS = _words(
    "abs all any ascii bin chr divmod format hash hex len max min oct ord pow repr round sorted sum"
)
_PURE = _ids(
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(bool, int, float, complex, str, bytes, range, set, frozenset, type, itertools.groupby),
    *(torch.Size, torch.device, torch.finfo, torch.iinfo),
)
# Pure but for their first argument, which must have been made during the call.
_CHANGING_FIRST_ARGUMENT = re.compile(r"_?heap|insort|_count_elements|_abc_register")
# These look at the elements of their arguments, and not into them.
_SHALLOW = _ids(
    *(iter, next, list, tuple, dict, zip, enumerate, reversed, map, filter),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, types.MappingProxyType),
)
# These only keep their arguments.
_KEEPING = _ids(
    *(object, slice, property, classmethod, staticmethod, functools.partial, types.MethodType),
    *(types.SimpleNamespace, types.CellType, types.GenericAlias),
)
_COMPARISON_KEY = type(functools.cmp_to_key(lambda a, b: 0))
_RESUMABLE = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)

_FORMATTING = _words("repr str ascii format format_map mod __mod__ __repr__ __str__ __format__")
_COMPARISONS = _words("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __hash__")
# Methods of objects, classes and functions that depend on nothing that can change.
_STATELESS = _FORMATTING | _COMPARISONS | _words("__init__ __get__ __subclasscheck__ __or__ __ror__ mro")

_OF_ENUMS = _STATELESS | {"__int__", "__index__", "name", ""}  # a property's getter has no name

# Methods of containers, by how far they look into the container and their other arguments.
_COMPARING = _COMPARISONS | _words("index count remove sort __contains__")
_KEYED = _words("__getitem__ get __contains__ __setitem__ __delitem__ pop setdefault")
_READING_A_DICT = set(map(id, (dict.__getitem__, dict.get, dict.__contains__, dict.__len__, dict.items)))
_PLAIN_READS = [(cls, *key) for cls in (dict, collections.OrderedDict) for key in ((), (str,))]
_INDEXED = _words("__getitem__ __setitem__ __delitem__ insert pop")
_APPENDING = _words("append appendleft add extend extendleft __iadd__")
_CHANGING = _words(
    "__setitem__ __delitem__ __init__ __imul__ __ior__ __iand__ __isub__ __ixor__ pop popleft popitem insert "
    "remove discard clear sort reverse rotate update move_to_end difference_update intersection_update "
    "symmetric_difference_update"
)

_TORCH_QUERY = re.compile(r"_?(get|is|are|has|cuda_get|cuda_is|accelerator_get)_?[a-zA-Z]")
_TORCH_OPERATOR_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft", "nested")}


def describe(fn: Any) -> str:
    fn = sys._getframe if fn is mirrors.mirror_with_callers else fn  # which stands in for it
    name = getattr(fn, "__qualname__", None) or type(fn).__name__
    name = name.rpartition(".")[2] if name.startswith("pybind11_") else name
    module = getattr(fn, "__module__", None)
    return f"{module}.{name}" if module and module != "builtins" else name


def is_torch_operator(fn: Any) -> bool:
    if type(fn) is types.BuiltinFunctionType:
        is_function = getattr(torch_private.VariableFunctions, fn.__name__, None) is fn
        return (is_function and fn.__self__ is not object) or fn.__module__ in _TORCH_OPERATOR_MODULES
    return getattr(fn, "__objclass__", None) is torch_private.TensorBase or isinstance(fn, _TENSOR_TYPE)


_TENSOR_TYPE = type(torch.FloatTensor)


def _is_pure(maker: Any, module: str) -> bool:
    if id(maker) in _PURE or kinds.is_numpy_scalar_class(maker):
        return True
    is_function = isinstance(maker, (type, types.BuiltinFunctionType))  # an instance has its class's module
    return is_function and module in _PURE_MODULES


def _is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


class Natives:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._provenance, self._journal = tracer, tracer.provenance, tracer.journal
        self._exposure = Exposure(tracer)
        self._journal.on_undo(tracer.halt)

    def expose(self, value: Any, formats: bool = False) -> None:
        """Guard all that C could learn from the value by comparing, converting or formatting it."""
        self._exposure.deeply(value, formats)

    def expose_key(self, key: Any) -> None:
        self.expose(key)
        for part in key if type(key) is tuple else (key,):
            self._provenance.distinguish(part)

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(fn) in _READING_A_DICT and tuple(map(type, args)) in _PLAIN_READS:
            return self._call_method(fn, fn.__name__, args, kwargs)  # most calls; these reach no Python
        if is_torch_operator(fn):
            if (fn is torch.Tensor.__getitem__ or fn is torch.Tensor.__setitem__) and len(args) > 1:
                args = (args[0], numpy_arrays.as_indices(self._tracer, args[1]), *args[2:])
                if any(map(kinds.is_array, leaves(args))):
                    raise Abort(Reason.ARRAY_IN_INDEXING)
            return self._tracer.call_torch(fn, args, kwargs)
        has_tensor = any(map(kinds.is_tensor, args))  # as `operator.mul` may
        with self._exposure.tripwire.around_call(globals()), self._tracer.function_modes.relaying(has_tensor):
            return self._call(fn, args, kwargs)

    def _call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner, name = getattr(fn, "__objclass__", None), getattr(fn, "__name__", "")
        if fn is next and len(args) == 1 and generators.is_outside_iterator(self._tracer, args[0]):
            return generators.advance(self._tracer, args[0])
        if args and generators.is_numpy_generator(args[0]) and getattr(type(args[0]), name, None) is fn:
            return generators.sample_from_numpy(self._tracer, fn, args, kwargs)
        if (
            name == "__len__"
            and args
            and kinds.is_array(args[0])
            and (shape := self._tracer.read_field(args[0], "shape"))
        ):
            return shape[0]  # needs no guard on the contents
        if numpy_arrays.is_numpy_function(fn):
            self.expose((args, kwargs))
            return self._tracer.ambient.tracker(numpy_arrays.Arrays).call(fn, args, kwargs)
        if issubclass(type(fn), weakref.ref):
            return fn(*args, **kwargs)  # one from outside has had its target guarded
        if owner is not None and args and type(fn) is not types.ClassMethodDescriptorType:
            return self._call_method(fn, name, args, kwargs)
        bound_to = getattr(fn, "__self__", None) if type(fn) is types.BuiltinFunctionType else None
        maker = bound_to if isinstance(bound_to, type) else fn  # `tuple` for `tuple.__new__`
        module = getattr(maker, "__module__", None) or ""
        is_hook = name in ("__class_getitem__", "__init_subclass__", "__subclasshook__", "__prepare__")
        if id(maker) in _KEEPING or is_hook or _is_exception_class(maker):
            return fn(*args, **kwargs)
        if type(fn) is _COMPARISON_KEY and self._provenance.find(fn) is None:
            return fn(*args, **kwargs)
        if fn is abc.ABCMeta.__subclasscheck__:  # `register` can change the answer
            is_outside = all(map(self._provenance.find, args))
            return fn(*args) or (is_outside and self._provenance.poll(fn, args, {}))
        if maker is itertools.chain and name == "from_iterable" and len(args) == 1:
            return fn(each(self._tracer, row) for row in each(self._tracer, args[0]))
        if id(maker) in _SHALLOW and name == "fromkeys" and args:
            args = (list(each(self._tracer, args[0])), *args[1:])
            for key in args[0]:
                self.expose_key(key)
        if _is_pure(maker, module) or (module, name) == ("_collections", "_count_elements"):
            return self._call_pure(fn, maker, name, args, kwargs)
        if id(maker) in _SHALLOW or (module == "itertools" and callable(fn)):
            self._exposure.shallowly((*args, *(v for k, v in kwargs.items() if k == "iterable")))
            return fn(*args, **kwargs)
        if module.startswith("torch") and _TORCH_QUERY.match(name) and all(map(kinds.is_value, args)):
            return self._provenance.poll(fn, args, kwargs)
        if args and distributed_private.is_description(type(args[0])) and all(map(kinds.is_value, args)):
            return fn(*args, **kwargs)  # a method of a placement
        if args and kinds.is_pybind_enum(args[0]) and kinds.is_pinned(fn) and name in _OF_ENUMS:
            return fn(*args, **kwargs)
        if not callable(fn):
            return fn()  # raises
        raise Abort(Reason.C_FUNCTION, describe(fn))

    def _call_pure(self, fn: Any, maker: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        if _CHANGING_FIRST_ARGUMENT.match(name) and (not args or self._provenance.find(args[0])):
            raise Abort(Reason.C_CHANGES_OBJECT, describe(fn))
        if maker is type and len(args) >= 3:
            self._refuse_class_hooks(*args[-2:])
            self._exposure.shallowly(args)
            return fn(*args, **kwargs)
        if name in ("add", "mul") and all(type(arg) in (list, tuple, int) for arg in args):
            self._exposure.shallowly(args)  # joining and repeating do not look into the elements
            return fn(*args, **kwargs)
        if fn is hash and args:
            self._exposure.address(args[0])
        self.expose((args, kwargs), formats=name in _FORMATTING)
        lazily = self._exposure.lazily
        return fn(*map(lazily, args), **{key: lazily(value) for key, value in kwargs.items()})

    def _refuse_class_hooks(self, bases: Any, namespace: Any) -> None:
        """Making a class runs these natively. The standard library's change only the new class."""
        hooks = [self._tracer.lookup(base, "__init_subclass__") for base in bases]
        hooks += [self._tracer.override(entry, "__set_name__") for entry in dict.values(namespace)]
        for hook in (getattr(hook, "__func__", hook) for hook in hooks):
            if type(hook) is types.FunctionType and hook.__module__ not in ("typing", "enum", "functools"):
                raise Abort(Reason.CLASS_HOOK, describe(hook))

    # ----- Methods

    def _call_method(self, fn: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        receiver, owner = args[0], fn.__objclass__
        outside = None if kinds.is_value(receiver) else self._provenance.find(receiver)
        is_container = issubclass(owner, (*kinds.CONTAINERS, tuple, frozenset))
        is_keyed = issubclass(owner, (dict, types.MappingProxyType)) and name in _KEYED and len(args) > 1
        if is_keyed or (issubclass(owner, (set, frozenset)) and name in ("add", "discard", "__contains__")):
            self.expose_key(args[1])
        elif name in _FORMATTING or name in _COMPARING or not is_container:
            if name != "__init__" and owner not in _RESUMABLE:
                self.expose((args, kwargs), formats=name in _FORMATTING)
                kwargs = {key: self._exposure.lazily(value) for key, value in kwargs.items()}
            if fn is object.__hash__:
                self._exposure.address(receiver)
        elif issubclass(owner, (set, frozenset)):
            self.expose(args[1:])
        elif name in _INDEXED:
            self.expose(args[1:2])
            self._exposure.shallowly(args[2:] if len(args) > 1 and type(args[1]) is slice else ())
        elif name not in ("append", "appendleft"):
            self._exposure.shallowly(args[1:])

        if outside is None or issubclass(owner, (tuple, frozenset, *kinds.SCALAR_BASES)):
            return fn(*args, **kwargs)
        if is_keyed:
            return self._call_keyed(outside, fn, name, args, kwargs)
        if is_container:
            return self._call_on_container(outside, fn, name, args, kwargs)
        if owner is type and name in ("__setattr__", "__delattr__"):
            return self._tracer.write_class_attribute(*args)
        if owner in (object, type, types.FunctionType) and name in _STATELESS:
            return fn(*args, **kwargs)
        raise Abort(Reason.C_METHOD, describe(fn))

    def _call_keyed(self, mapping: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        key = args[1]
        if name != "__setitem__":
            only_presence, is_read = name in ("__contains__", "__delitem__"), name in ("__getitem__", "get")
            found = self._provenance.read_key(mapping.value, key, only_presence, may_vary=is_read)
            if is_read and key in mapping.substitutes:
                return found
            changes = found is MISSING if name == "setdefault" else found is not MISSING and name in _CHANGING
            if not changes:
                return fn(*args, **kwargs)
        if name in ("__setitem__", "setdefault"):
            self._journal.before_setting(mapping, key)
        else:
            self._journal.before_change(mapping)
        result = fn(*args, **kwargs)
        mapping.overwrite(key)
        self._journal.record(fn, *args, **kwargs)
        return result

    def _call_on_container(
        self, container: Outside, fn: Any, name: str, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if name == "__len__":
            self._provenance.read_length(container)
        elif name in _APPENDING and len(args) == 2:
            # Needs no guard on the contents, so a growing log causes no recompilation.
            is_one_item = name in ("append", "appendleft", "add")
            args = (args[0], args[1] if is_one_item else list(args[1]))
            if fn.__objclass__ is list:
                self._journal.before_appending(container, [args[1]] if is_one_item else args[1])
            else:
                self._journal.before_change(container)
            self._journal.record(fn, *args)
        else:
            self._provenance.read_all(container)
        if name not in _CHANGING:
            return fn(*args, **kwargs)
        self._journal.before_change(container)
        try:
            return fn(*args, **kwargs)
        finally:
            self._journal.record(refill, container.value, contents(container.value))
