"""The interpreter, with every look at the outside world guarded and every write to it journaled."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

import torch

from sferic.interpreter import attributes
from sferic.interpreter.attributes import filled_slots, is_empty, set_field
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.machine import Machine
from sferic.interpreter.native import class_dict, is_builtin_class
from sferic.ir.errors import Abort
from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbolic.traced import TracedFloat, TracedInt, concrete
from sferic.tracing.deferred import Deferred
from sferic.tracing.function_modes import FunctionModes
from sferic.tracing.journal import Journal
from sferic.tracing.provenance import Provenance
from sferic.tracing.sources import Source

_APPARENT_CLASSES = {TracedInt: int, TracedFloat: float}


def is_new_parameter(value: Any) -> bool:
    return type(value) is StandIn and issubclass(value.sferic_class, torch.nn.Parameter)


class GuardedMachine(Machine):
    recorder: Recorder
    function_modes: FunctionModes

    def __init__(self, depth_limit: int, provenance: Provenance) -> None:
        super().__init__(depth_limit)
        self.provenance, self.journal = provenance, Journal(provenance)
        self.provenance.pin(MISSING, "MISSING")
        self.class_writes = 0
        self._entered: set[int] = set()
        self._lookups: dict[tuple[type, str], Any] = {}

    # ----- Reads

    def type_of(self, value: Any) -> type:
        if type(value) is StandIn:
            return value.sferic_class
        if type(value) is Deferred:
            return value.cls
        return _APPARENT_CLASSES.get(type(value)) or type(value)

    def class_entry(self, cls: type, name: str) -> Any:
        if is_builtin_class(cls):
            return class_dict(cls).get(name, MISSING)
        may_vary = not name.startswith("__")  # the interpreter itself reads the others
        return self.provenance.read_key(self.provenance.class_dict(cls), name, may_vary=may_vary)

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        if after is not None:
            return super().lookup(cls, name, after)
        if (cls, name) not in self._lookups:
            self._lookups[cls, name] = super().lookup(cls, name)
        return self._lookups[cls, name]

    def forget_lookups(self) -> None:
        self._lookups.clear()

    def instance_dict(self, value: Any) -> dict[str, Any] | None:
        own = attributes.real_dict(value)
        if own is not None:
            self.provenance.instance_dict(value, own)
        return own

    def slot_values(self, value: Any) -> list[Any]:
        return [self.provenance.read_field(value, slot.__name__, slot) for slot in filled_slots(value)]

    def read_key(self, mapping: dict[Any, Any], key: Any) -> Any:
        return self.provenance.read_key(mapping, key, may_vary=True)

    def read_field(self, value: Any, name: str, descriptor: Any = None) -> Any:
        if getattr(descriptor, "__objclass__", None) is torch_private.TensorBase:
            if self.function_modes.stack:
                return self.function_modes.handle(descriptor.__get__, (torch.Tensor,), (value,))
            if name == "grad_fn" and is_new_parameter(value) and value.is_leaf:
                return None  # which a module asks before it registers one
            if name != "grad":
                return descriptor.__get__(value)
            with self.recorder.paused():
                return self.provenance.read_field(value, name, descriptor)
        if isinstance(value, type) and name == "__dict__":
            return self.provenance.class_dict(value)
        may_vary = name == "cell_contents" or type(descriptor) is types.MemberDescriptorType
        return self.provenance.read_field(concrete(value), name, descriptor, may_vary)

    def enter(self, fn: types.FunctionType) -> Frame:
        outside = self.provenance.find(fn)
        if outside is not None and id(fn) not in self._entered:
            self._entered.add(id(fn))
            self.provenance.read_field(fn, "__code__")
            namespace = self.provenance.pin(fn.__globals__, fn.__globals__.get("__name__", "globals"))
            namespace.is_namespace = True
            if type(outside.source) is Source:
                self.provenance.check("{}.__globals__ is {}", outside.source, namespace.source)
            for index, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or ())):
                label = name if name.isidentifier() else None
                source = Source("{}.__closure__[{}]", outside.source, index, label=label)
                source.path = () if name == "self" else (name,)
                self.provenance.adopt_unchecked(cell, source)
        return super().enter(fn)

    def import_module(self, name: str, globals_: Any, names: Any, level: int) -> Any:
        with self.recorder.paused():  # a module is loaded once, whoever asks first
            module = super().import_module(name, globals_, names, level)
        self.depend_on_import(module)
        return module

    def depend_on_import(self, module: Any) -> None:
        if sys.modules.get(name := getattr(module, "__name__", "")) is module:
            self.provenance.read_key(self.provenance.pin(sys.modules, "modules").value, name)

    def compare_identity(self, a: Any, b: Any) -> bool:
        if a is not b and Deferred in (type(a), type(b)) and self.type_of(a) is self.type_of(b):
            (a if type(a) is Deferred else b).refuse()
        if a is not b and type(a) is type(b):
            first, second = self.provenance.find(a), self.provenance.find(b)
            if first and second and Source in (type(first.source), type(second.source)):
                self.provenance.check("{} is not {}", first.source, second.source)
        return a is b

    # ----- Writes

    def write_field(self, value: Any, descriptor: Any, content: Any) -> None:
        if type(value) is Deferred:
            value.refuse()
        name = descriptor.__name__
        is_tensor_field = descriptor.__objclass__ is torch_private.TensorBase
        if is_tensor_field and self.function_modes.stack and content is not MISSING:
            return self.function_modes.handle(descriptor.__set__, (torch.Tensor,), (value, content))
        if name == "__class__" and type(value) is StandIn:
            raise Abort(Reason.TENSOR_ATTRIBUTE, name)
        outside = self.provenance.find(value)
        if outside is None or (is_tensor_field and name != "grad"):
            with self.recorder.paused() if is_tensor_field and name == "grad" else contextlib.nullcontext():
                super().write_field(value, descriptor, content)
            return
        if name in ("__class__", "__dict__", "__code__", "__bases__"):
            raise Abort(Reason.SPECIAL_ATTRIBUTE, name)
        with self.recorder.paused():
            before = MISSING if is_empty(value, descriptor) else descriptor.__get__(value)
            set_field(value, descriptor, content)
        outside.overwrite((Source, name))
        self.provenance.distinguish(value)
        self.journal.on_undo(set_field, value, descriptor, before)
        self.journal.record(set_field, value, descriptor, content)

    def write_class_attribute(self, cls: type, name: str, *content: Any) -> None:
        entries = self.provenance.class_dict(cls)
        write, before = type.__setattr__ if content else type.__delattr__, entries.get(name, MISSING)
        write(cls, name, *content)
        self.class_writes += 1
        self.provenance.pin(entries).overwrite(name)
        self.journal.record(write, cls, name, *content)
        restore = (
            (type.__delattr__, cls, name) if before is MISSING else (type.__setattr__, cls, name, before)
        )
        self.journal.on_undo(*restore)

    def class_created(self, cls: Any) -> None:
        self.provenance.add_fresh_class(cls)
