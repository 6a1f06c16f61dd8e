"""Build the trace that repeats a call's Python effects, and rebuilds its result around the new tensors."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.interpreter.attributes import CELL_CONTENTS, filled_slots, is_empty, real_dict, set_field
from sferic.interpreter.native import BOUND_NATIVE_KINDS, class_dict, is_builtin_class, mro
from sferic.interpreter.suspension import Suspended
from sferic.ir.distributed import collectives
from sferic.ir.errors import Abort
from sferic.ir.names import Names
from sferic.ir.printer import Constant
from sferic.ir.private import dynamo_private
from sferic.ir.proxies import Proxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.recording.tensors import Tensors, is_wrapper
from sferic.ir.subclasses import is_plain_class
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import RETURN, BoundSymbol, Effect, Symbol
from sferic.ir.trace import Trace
from sferic.ir.tree import rebuild_tuple
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred, UnknownKey
from sferic.tracing.journal import Call, refill
from sferic.tracing.kinds import contents
from sferic.tracing.lookasides.stdlib import weak_references
from sferic.tracing.lookasides.stdlib.numpy_arrays import Arrays
from sferic.tracing.provenance import Provenance
from sferic.tracing.sources import Source, template_symbol

_REBUILDABLE_BASES = (object, types.SimpleNamespace, collections.defaultdict, *kinds.CONTAINERS[:-2])
_ANNOTATIONS = "__annotate__" if hasattr(types.FunctionType, "__annotate__") else "__annotations__"
_FUNCTION_FIELDS = ("__kwdefaults__", "__qualname__", "__module__", "__doc__", _ANNOTATIONS)
_EXCEPTION_FIELDS = ("__context__", "__cause__", "name", "path")


def is_plain_result(value: Any, provenance: Provenance, seen: set[int]) -> bool:
    """Whether a return statement can spell it: tensors and constants, in fresh lists, tuples and dicts."""
    if type(value) is Deferred:
        return False
    if kinds.is_tensor(value):
        if type(value) is StandIn:
            return value.sferic_class is torch.Tensor and not value.__dict__
        return is_wrapper(value) or is_plain_class(type(value))  # the trace has a plain tensor for any other
    if kinds.is_value(value) or is_traced(value) or type(value) is torch.Size:
        return True
    if type(value) not in (tuple, list, dict) or id(value) in seen:
        return False
    if type(value) is not tuple:
        seen.add(id(value))
        if provenance.find(value) is not None or (
            type(value) is dict and not all(map(kinds.is_value, value))
        ):
            return False
    return all(
        is_plain_result(item, provenance, seen) for item in (value.values() if type(value) is dict else value)
    )


class EpilogueBuilder:
    """The epilogue takes `tensors` and `numbers` from the computation, then `sources` from the prologue."""

    def __init__(
        self,
        provenance: Provenance,
        tensors: Tensors,
        arrays: Arrays,
        recipe_for_generator: Callable[[Any], Any],
    ) -> None:
        self._arrays, self._recipe_for_generator = arrays, recipe_for_generator
        self.tensors: dict[Proxy, torch.Tensor] = {}
        self.numbers: dict[Proxy, Any] = {}
        self.deferred: list[Deferred] = []
        self._traced = tensors
        self.sources: dict[Source, Proxy] = {}
        self._provenance = provenance
        self._bound_symbols: list[BoundSymbol] = []
        self._rebuilt: dict[int, tuple[Any, Any]] = {}

    def add_effect(self, call: Call, placeholder: Any = None) -> None:
        """`placeholder` is what the program was given in place of the call's result."""
        result = self._call(call.fn, *call.args, _has_result=placeholder is not None, **call.kwargs)
        self._bound_symbols[-1].effects = Effect.OPAQUE  # the rest only builds values
        if placeholder is not None:
            self._remember(placeholder, result)

    def build(self, output: Any, names: Names) -> Trace:
        """`output` comes from `value`."""
        final = RETURN.bind(output)
        origin = "Made by the interpreter: repeats the call's Python effects, and builds its result"
        args = (*self.tensors, *self.numbers, *self.sources.values())
        return Trace("epilogue", args, [*self._bound_symbols, final], origin, None, names)

    def rebuilds(self, value: Any) -> bool:
        return id(value) in self._rebuilt

    def _call(self, fn: Any, /, *args: Any, _has_result: bool = True, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(self.value, args)), {key: self.value(arg) for key, arg in kwargs.items()}
        output = Proxy() if _has_result else None
        self._bound_symbols.append(BoundSymbol(Symbol(fn.__qualname__, fn), args, kwargs, output))
        return output

    def _remember(self, value: Any, rebuilt: Any) -> Any:
        self._rebuilt[id(value)] = value, rebuilt
        return rebuilt

    def value(self, value: Any) -> Any:
        """What stands for a value in the epilogue."""
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)][1]
        if type(value) is Deferred:
            self.deferred.append(value if value.source or value.recipe else value.refuse())
            return self._remember(value, self.value(value.source) or self._call(*value.recipe))
        if type(value) is UnknownKey:
            return self.value(value.key)
        if kinds.is_value(value) or isinstance(value, Proxy):
            return value
        if type(value) is Source:
            return self.sources.setdefault(value, Proxy("_".join(value.path[-2:]) or None))
        if is_traced(value):
            self.numbers[self._remember(value, Proxy("number"))] = from_torch(value)
            return self.value(value)
        if type(value) is tuple:
            return tuple(map(self.value, value))
        if outside := self._provenance.find(value) or self._provenance.originals.get(id(value)):
            return self.value(outside.source) if type(outside.source) is Source else outside.source
        if kinds.is_tensor(value) and (real := self._traced.visible(value)) is not value:
            return self.value(real)
        if kinds.is_tensor(value) and self._traced.is_made_here(value):
            self.tensors[self._remember(value, self._traced.proxy(value))] = value
            if type(value) is StandIn:
                self._restore_attributes(value, slots=[])
                if value.sferic_class is not torch.Tensor:
                    self._call(setattr, value, "__class__", value.sferic_class, _has_result=False)
            return self.value(value)
        if isinstance(value, torch.Generator) and (made := self._traced.generator(value)) is not value:
            self.numbers[self._remember(value, Proxy("generator"))] = made
            return self.value(value)
        if kinds.is_pinned(value) and not isinstance(value, (type, types.FunctionType)):
            return Constant(value, type(value).__name__)
        return self._rebuild(value)

    def _rebuild(self, value: Any) -> Any:
        cls = type(value)
        if collectives.is_work(value):
            raise Abort(Reason.WORK_OUTLIVES)
        if dynamo_private.is_compiled_module(cls):
            raise Abort(Reason.OUTLIVES, "a module under `torch.compile`")
        if cls is types.GeneratorType and (recipe := self._recipe_for_generator(value)) is not None:
            return self._remember(value, self._call(*recipe))
        if cls in _IMMUTABLE:
            return self._remember(value, self._call(cls, *_IMMUTABLE[cls](value)))
        if cls in BOUND_NATIVE_KINDS and (descriptor := _descriptor_behind(value)) is not None:
            return self._remember(value, self._call(bind_method, descriptor, value.__self__))
        if cls is functools.partial:
            return self._remember(value, self._call(cls, value.func, *value.args, **value.keywords))
        if cls is types.CellType:
            self._remember(value, self._call(cls))
            if not is_empty(value, CELL_CONTENTS):
                self._call(set_field, value, CELL_CONTENTS, value.cell_contents, _has_result=False)
            return self.value(value)
        base = next(base for base in mro(cls) if is_builtin_class(base))
        if cls is types.FunctionType:
            parts = value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
            self._remember(value, self._call(cls, *parts))
            self._restore_fields(value, _FUNCTION_FIELDS, blank=cls(*parts))
        elif isinstance(value, tuple):
            self._remember(value, self._call(rebuild_tuple, cls, tuple(tuple.__iter__(value))))
        elif isinstance(value, BaseException):
            self._rebuild_exception(value, base)
        elif base is weakref.ref:
            self._remember(value, self._call(weak_references.remade, *weak_references.parts(value)))
        elif kinds.is_array(value):
            self._arrays.claim(value)
            self._remember(value, self._call(cls.copy, self._provenance.pin(value.copy("K")).value, "K"))
        elif cls is collections.deque:
            self._remember(value, self._call(cls, list(value), value.maxlen))
        elif base in _REBUILDABLE_BASES and not isinstance(value, (type, torch.Tensor)):
            self._rebuild_mutable(value, base)
        else:
            what = f"the class {value.__name__}" if isinstance(value, type) else f"a {cls.__name__}"
            raise Abort(Reason.OUTLIVES, what)
        self._restore_attributes(value, filled_slots(value))
        return self.value(value)

    def _rebuild_exception(self, error: BaseException, base: Any) -> None:
        args = base.__reduce__(error)[1]
        self._remember(error, self._call(base.__new__, type(error), *args))
        self._call(base.__init__, error, *args, _has_result=False)
        fields = [name for name in _EXCEPTION_FIELDS if hasattr(base, name)]
        self._restore_fields(error, fields, blank=base.__new__(base, *args))

    def _restore_fields(self, value: Any, names: Iterable[str], blank: Any) -> None:
        """Set those in which the value differs from one that has just been made."""
        for name in names:
            content = getattr(value, name)
            if content is not getattr(blank, name) and (content != {} or name != _ANNOTATIONS):
                self._call(setattr, value, name, content, _has_result=False)

    def _rebuild_mutable(self, value: Any, base: Any) -> None:
        """Made empty first and filled afterwards, since it may contain itself."""
        cls = type(value)
        if cls in (list, dict):
            empty = template_symbol("new", "[]" if cls is list else "{{}}").bind(output=Proxy())
            self._bound_symbols.append(empty)
            self._remember(value, empty.output)
        else:
            self._remember(value, self._call(base.__new__, cls))
        if isinstance(value, collections.defaultdict):
            self._call(setattr, value, "default_factory", value.default_factory, _has_result=False)
        if kinds.container_base(value) and (items := contents(value)):
            fill = {list: list.extend, dict: dict.update}.get(base, refill)
            self._call(fill, value, tuple(items), _has_result=False)

    def _restore_attributes(self, value: Any, slots: list[Any]) -> None:
        if own := real_dict(value):
            self._call(set_attributes, value, tuple(own.items()), _has_result=False)
        for slot in slots:
            self._call(set_field, value, slot, slot.__get__(value), _has_result=False)


def bind_method(descriptor: Any, owner: Any) -> Any:
    is_of_class = type(descriptor) is types.ClassMethodDescriptorType
    return descriptor.__get__(None, owner) if is_of_class else descriptor.__get__(owner)


def _descriptor_behind(method: Any) -> Any:
    """For a bound method that is written in C."""
    owner = method.__self__
    classes = (*mro(type(owner)), *(mro(owner) if isinstance(owner, type) else ()))
    for entry in (class_dict(cls).get(method.__name__) for cls in classes):
        with contextlib.suppress(TypeError):  # it is for instances, and the owner is a class
            if type(entry) in kinds.UNBOUND_METHODS and bind_method(entry, owner) == method:
                return entry
    return None


def set_attributes(value: Any, items: Any) -> None:
    object.__getattribute__(value, "__dict__").update(items)


_IMMUTABLE: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    slice: lambda value: (value.start, value.stop, value.step),
    Suspended: lambda value: (value.site, value.values),
    frozenset: lambda value: (tuple(value),),
    types.MethodType: lambda value: (value.__func__, value.__self__),
}
