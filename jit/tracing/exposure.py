"""Guard what code written in C could learn from a value, since it reads without asking the interpreter."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.iteration import Callback
from sferic.interpreter.native import class_dict, is_builtin_class, mro
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.ir.symbolic.traced import concrete, is_traced
from sferic.tracing import kinds
from sferic.tracing.deferred import Deferred
from sferic.tracing.kinds import contents
from sferic.tracing.lookasides.stdlib.numpy_arrays import Arrays
from sferic.tracing.tripwire import Tripwire
from sferic.tracing.unknown_keys import before_use

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

# Special methods that C may call on a value, with the number of operands that they take.
_FORMAT_HOOKS = {"__repr__": 0, "__str__": 0, "__format__": 0}
_VALUE_HOOKS = {
    "__eq__": 1,
    "__lt__": 1,
    "__gt__": 1,
    "__hash__": 0,
    "__index__": 0,
    "__float__": 0,
    "__int__": 0,
}
_ARITHMETIC = ("__add__", "__sub__", "__mul__", "__or__")
_GUARDED_BASES = {
    object,
    types.FunctionType,
    *kinds.PARTS,
    *kinds.SCALAR_BASES,
    *kinds.COMPARED_BY_ATTRIBUTES,
}


def _unguardable(value: Any) -> Abort:
    return Abort(Reason.UNGUARDABLE, type(value).__name__)


class Exposure:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._provenance = tracer, tracer.provenance
        self.tripwire = Tripwire(tracer.lookasides.modules_in_c)
        self.addressed: list[Any] = []  # objects made during the call whose addresses the program has seen
        self._rehearsed: dict[tuple[int, str], Any] = {}

    def shallowly(self, values: Any) -> None:
        """For C that looks at the elements of these values, and not into them."""
        for value in values:
            if type(value) is Deferred:
                value.refuse()
            before_use(self._tracer, value)
            if not kinds.is_tensor(value) and not kinds.is_pinned(value) and not is_traced(value):
                self.tripwire.watch(type(value))
            outside = self._provenance.find(value)
            if kinds.is_array(value):
                self._tracer.ambient.tracker(Arrays).readable(value)
            elif outside is not None and kinds.container_base(value):
                self._provenance.read_all(outside)
            elif outside is not None and not isinstance(value, (tuple, frozenset, torch.Tensor)):
                self._refuse_hidden_state(value)

    def _refuse_hidden_state(self, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, (type, *kinds.SCALAR_BASES)):
            return
        for name in ("__iter__", "__getitem__", "__float__", "__index__"):
            if hasattr(self._tracer.lookup(cls, name), "__objclass__"):
                raise _unguardable(value)

    def deeply(self, value: Any, formats: bool = False, seen: dict[int, Any] | None = None) -> None:
        """For C that compares, converts or formats the value."""
        if kinds.is_value(value) or is_traced(value):  # whose own methods add the guards
            return
        seen = {} if seen is None else seen
        if id(value) in seen:
            return
        seen[id(value)] = value
        self.shallowly([value])
        if isinstance(value, (tuple, frozenset)):
            immutable: Any = tuple if isinstance(value, tuple) else frozenset
            parts = list(immutable.__iter__(value))
        elif base := kinds.container_base(value):
            is_mapping = hasattr(base, "items")
            parts = [part for item in contents(value) for part in (item if is_mapping else [item])]
        elif type(value) in kinds.DICT_VIEWS:
            parts = list(value)
        else:
            parts = self._state_of(value, formats)
        for part in parts:
            self.deeply(part, formats, seen)

    def key(self, key: Any) -> None:
        """For C that hashes the value, and compares it with other keys."""
        self.deeply(key)
        for part in key if type(key) is tuple else (key,):
            self._provenance.distinguish(part)

    def lazily(self, value: Any) -> Any:
        """An iterator's items and a callback's results cannot be exposed before they exist."""
        if type(value) is Callback:
            return lambda *args: self._exposed(value(*args))
        is_iterator = is_builtin_class(type(value)) and isinstance(value, Iterator)
        return map(self._exposed, value) if is_iterator else value

    def _exposed(self, value: Any) -> Any:
        self.deeply(value)
        return value

    def address(self, value: Any) -> None:
        """The default `repr` and `hash` show where an object is."""
        if type(value) is tuple:
            for part in value:
                self.address(part)
        elif not kinds.is_value(value) and not kinds.is_pinned(value):
            self.address_of(value)

    def address_of(self, value: Any) -> int:
        if self._provenance.find(value) is not None:
            return self._provenance.poll(id, (value,), {})
        if type(value) is Deferred:
            value.refuse()
        self.addressed.append(value)
        return id(value)

    def _state_of(self, value: Any, formats: bool) -> list[Any]:
        if kinds.is_tensor(value) or kinds.is_array(value):
            return []
        if isinstance(value, weakref.ref):
            return [weakref.ref.__call__(value)]
        self._provenance.distinguish(value)
        if type(value) is slice:
            return [value.start, value.stop, value.step]
        if isinstance(value, BaseException):
            return [self._tracer.read_field(value, "args")]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords] if formats else []
        if type(value) is types.MethodType:
            return [value.__func__, value.__self__]
        if kinds.is_pinned(value):
            return []
        hooks = _FORMAT_HOOKS if formats else _VALUE_HOOKS
        self._refuse_native_state(value, (*hooks, *_ARITHMETIC))
        overridden = [name for name in hooks if self._tracer.override(value, name)]
        if formats and "__repr__" not in overridden:
            self.address(value)
        for name in overridden:
            self._rehearse(value, name, ("",) if name == "__format__" else (value,) * hooks[name])
        if overridden or type(value) in kinds.COMPARED_BY_ATTRIBUTES:
            return [self._tracer.instance_dict(value), *self._tracer.slot_values(value)]
        return []

    def _refuse_native_state(self, value: Any, methods: tuple[str, ...]) -> None:
        """A `datetime`, say, is compared and printed by fields that no guard reads."""
        if self._provenance.find(value) is None:
            return
        for base in filter(is_builtin_class, mro(type(value))):
            if base not in _GUARDED_BASES and any(name in class_dict(base) for name in methods):
                raise _unguardable(value)

    def forget_rehearsals(self) -> None:
        self._rehearsed.clear()

    def _rehearse(self, value: Any, name: str, operands: tuple[Any, ...]) -> None:
        """C will run this method natively. Interpreting it first guards its reads and finds its effects."""
        if (id(value), name) in self._rehearsed:
            return
        self._rehearsed[id(value), name] = value
        tracer = self._tracer
        effects = len(tracer.journal.calls)
        method = tracer.override(value, name)
        if type(method) is types.FunctionType:
            self.tripwire.allowed.add(method.__code__)
        if name == "__repr__":  # a decorator that guards against recursion has effects that cancel out
            method = getattr(method, "__wrapped__", method)
        with contextlib.suppress(Exception):  # the real call raises it, if it happens at all
            concrete(tracer.call_special(method, value, *operands))
        if len(tracer.journal.calls) > effects:
            raise Abort(Reason.METHOD_WITH_EFFECTS, type(value).__name__, name)
