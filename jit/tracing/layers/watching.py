"""Write the script of a call while it is interpreted.

The tracer has to ask `Provenance` for all that it learns of an outside object, or that would go unguarded.
It cannot tell such an object from any other without asking either. So a call that gets the same answers to
the same questions does the same. What is neither a question nor a call of torch's spoils the script.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.suspension import passes_result_on
from sferic.ir.location import Location
from sferic.ir.private import torch_private
from sferic.tracing import kinds
from sferic.tracing.layers.patterns import (
    Descriptions,
    Found,
    Listed,
    Pattern,
    Same,
    Unrepeatable,
    flat_contents,
)
from sferic.tracing.layers.python_calls import PythonCalls
from sferic.tracing.layers.script import (
    Origin,
    Question,
    Script,
    Situation,
    Step,
    tensor_facts,
)
from sferic.tracing.layers.torch_calls import TorchCalls
from sferic.tracing.provenance import Outside
from sferic.tracing.varying_items import Twins, twin_of

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _contents(m: Tracer, container: Any) -> list[Any]:
    if (outside := m.provenance.find(container)) is not None:
        m.provenance.read_all(outside)
    return flat_contents(container)


def _has_key(m: Tracer, mapping: Any, key: Any) -> bool:
    return m.provenance.read_key(mapping, key, only_presence=True) is not MISSING


def _has_twin(m: Tracer, container: Any) -> bool:
    return twin_of(m, container) is not container


def _insides(m: Tracer, fn: types.FunctionType) -> list[Any]:
    frame = m.enter(fn)
    return [frame.code, frame.globals, *frame.closure]


def _length(m: Tracer, container: Any) -> int:
    m.provenance.read_length(m.provenance.pin(container))
    return kinds.container_base(container).__len__(container)


class Watch:
    """It puts its own methods in front of the tracer's for the length of one call, so others pay nothing."""

    def __init__(self, m: Tracer, siblings: dict[type, Any]) -> None:
        """`siblings` has the module of each class that was called before the one that is running."""
        self._m = m
        self.described = Descriptions(m.provenance)
        self.torch_calls = TorchCalls(m, self)
        self._python_calls = PythonCalls(m, self, siblings)
        self.steps: list[Step] = []
        self.flaw: str | None = None  # why there is no script
        self._is_listening = True  # which it is not inside a question
        self._locations: dict[Any, Location] = {}
        self._asked: set[Any] = set()
        self._containers: dict[int, tuple[Any, list[Any]]] = {}  # that C has been let at, with what they held
        self.situation = Situation.of(m)
        self._asking = functools.cache(lambda question: functools.partial(question, m))
        self._hooks = [
            (owner, name, self._hook(handler, getattr(owner, name)))
            for owner, names, handler in self._table()
            for name in names.split()
        ]

    def _table(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        m, provenance = self._m, self._m.provenance
        return [
            (provenance, "read_key", self._read_key),
            (provenance, "read_field", self._read_field),
            (provenance, "read_length", self._read_length),
            (provenance, "read_all", lambda read, outside: self._look_into(outside.value)),
            (provenance, "find", self._find),
            (provenance, "poll", self._poll),
            (m.ambient.tracker(Twins), "of", self._twin_of),
            (m, "instance_dict", self._ask_about),
            (m, "class_entry", self._class_entry),
            (m, "enter", self._enter),
            (m, "compare_identity", self._compare_identity),
            (m, "write_field", self._write_field),
            (m, "call", self._python_calls.call),
            (m.recorder, "handle_function", self.torch_calls.call),
            (m.recorder, "emit", self.torch_calls.emit),
            (m.recorder, "paused", self.torch_calls.only_inside),
            (m.recorder.tensors, "stand_in", self._stand_in),
            # These guard what all layers share.
            (m, "import_module rely_on", self.unheard),
            (provenance, "class_dict", self.unheard),
            # These have effects, or keep what they learn to themselves.
            (provenance, "check", self.spoil),
            (m.journal, "record on_undo", self.spoil),
            (m.ambient, "tracker", lambda get, cls: get(cls) if cls is Twins else self.spoil(get, cls)),
            (m.exposure, "address_of", self.spoil),
        ]

    @passes_result_on
    def run(self, interpret: Any, module: Any, args: Any, kwargs: Any) -> tuple[Any, Script | None]:
        m = self._m
        with self.describing():
            arguments = Listed([*map(self.described.found, (module, *args, *kwargs.values()))])
        m.forget_lookups()  # whose answers would go unheard
        m.exposure.forget_rehearsals()
        with self._hooked():
            result = interpret(module, args, kwargs)
        with self.describing():
            self.end_stretch()
            self._python_calls.finish()
            returned = self.described.used(result)
            self.torch_calls.finish(self.steps)
        if self.flaw is not None:
            return result, None
        origin, shared = Origin.of(m, module), self.described.shared
        return result, Script(self.situation, origin, [*kwargs], arguments, shared, self.steps, returned)

    def location(self) -> Location | None:
        """The same object for the same place, so that a repetition moves each only once."""
        found = self._m.location()
        return found and self._locations.setdefault((found, found.module, found.inside), found)

    # ----- Listening

    def _hook(self, handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        @passes_result_on
        def hook(*args: Any, **kwargs: Any) -> Any:
            if self._is_listening and self.flaw is None:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        return hook

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        for owner, name, hook in self._hooks:
            setattr(owner, name, hook)
        try:
            yield
        finally:
            for owner, name, _ in self._hooks:
                delattr(owner, name)

    @passes_result_on
    def unheard(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_listening, self._is_listening = self._is_listening, False
        try:
            return fn(*args, **kwargs)
        except BaseException:  # which the program may catch
            self.flaw = self.flaw or "something raises"
            raise
        finally:
            self._is_listening = was_listening

    @contextlib.contextmanager
    def describing(self) -> Iterator[None]:
        was_listening, self._is_listening = self._is_listening, False
        try:
            yield
        except Unrepeatable as error:
            self.flaw = self.flaw or str(error)
        finally:
            self._is_listening = was_listening

    def spoil(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.flaw = f"it needs {fn.__qualname__}"
        return fn(*args, **kwargs)

    # ----- Questions

    def ask(
        self, ask: Any, *args: Any, describe: Any = None, is_read: bool = False, is_once: bool = True
    ) -> Any:
        """A question that `is_read` only looks into the first of `args`."""
        answer = self.unheard(ask, *args)
        key = ask, *(arg if type(arg) in (str, bool) else id(arg) for arg in args)
        if key not in self._asked or not is_once:
            with self.describing():
                patterns = Listed([*map(self.described.used, args)])
                found = describe(answer) if describe else self.described.answer(answer, patterns)
                is_stable = is_read and self._m.provenance.find(args[0]) is not None
                self.steps.append(Question(self.location(), ask, patterns, found, is_stable))
                if is_once:
                    self._asked.add(key)
        return answer

    def is_own(self, value: Any) -> bool:
        """Whether the call has made it and kept it to itself, so that there is nothing to learn."""
        if (pattern := self.described.get(value)) is not None:
            return pattern in self.torch_calls.kept
        return self.unheard(self._m.provenance.find, value) is None

    def _ask_about(self, ask: Any, subject: Any, *args: Any) -> Any:
        if self.is_own(subject):
            return self.unheard(ask, subject, *args)
        return self.ask(ask, subject, *args, is_read=True)

    def _read_key(
        self, read: Any, mapping: Any, key: Any, only_presence: Any = False, may_vary: Any = False
    ) -> Any:
        args = mapping, key, only_presence, may_vary
        if self.is_own(mapping):
            return read(*args)
        if only_presence:  # the value is not adopted, so nothing may be asked of it
            self.ask(self._asking(_has_key), mapping, key, is_read=True)
            return self.unheard(read, *args)
        return self._python_calls.read_key(read, *args)

    def _read_field(
        self, read: Any, value: Any, name: str, descriptor: Any = None, may_vary: Any = False
    ) -> Any:
        if kinds.is_tensor(value) and getattr(descriptor, "__objclass__", None) is torch_private.TensorBase:
            return self.spoil(read, value, name, descriptor, may_vary)
        return self._ask_about(read, value, name, descriptor, may_vary)

    def _read_length(self, read: Any, outside: Outside) -> None:
        self.ask(self._asking(_length), outside.value, is_read=True)

    def _class_entry(self, read: Any, cls: type, name: str) -> Any:
        """Classes stay as they are, but what else they hold may be found in other ways too."""
        entry = self.unheard(read, cls, name)
        if not self.is_own(cls):
            with self.describing():
                self.described.share(entry)
        return entry

    def _enter(self, enter: Any, fn: types.FunctionType) -> Frame:
        """Each layer may have a closure of its own, as a hook often is."""
        frame, described = self.unheard(enter, fn), self.described
        if type(described.get(fn)) is Found:
            self.ask(self._asking(_insides), fn, describe=self._describe_function)
        elif not self.is_own(fn):
            with self.describing():
                for part in (fn.__globals__, *frame.closure):
                    described.share(part)
        return frame

    def _describe_function(self, insides: list[Any]) -> Pattern:
        code, namespace, *cells = insides
        if self._m.provenance.find(namespace) is None:
            raise Unrepeatable("it calls a function whose globals are new")
        return Listed([Same(code), self.described.share(namespace), *map(self.described.found, cells)])

    def _poll(self, poll: Any, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs:
            return self.spoil(poll, fn, args, kwargs)
        return self.ask(lambda *args: poll(fn, args, {}), *args)

    def _compare_identity(self, compare: Any, a: Any, b: Any) -> bool:
        if a is b or type(a) is not type(b) or self.is_own(a) or self.is_own(b):
            return self.unheard(compare, a, b)
        return self.ask(compare, a, b)

    def _find(self, find: Any, value: Any) -> Any:
        """For a container from earlier in the trace, this is all that comes before a read or a write."""
        outside = find(value)
        if outside is None and self.described.get(value) is not None and kinds.container_base(value):
            self._look_into(value)
        return outside

    def _look_into(self, container: Any) -> None:
        if id(container) not in self._containers:
            is_late = getattr(self.described.get(container), "is_late", False)
            items = self.ask(
                self._asking(_contents),
                container,
                is_read=True,
                describe=lambda items: Listed([self.described.found(item, is_late) for item in items]),
            )
            self._containers[id(container)] = container, items

    def _twin_of(self, make: Any, outside: Outside) -> Any:
        if self.ask(self._asking(_has_twin), outside.value, is_read=True):
            self.flaw = "it walks a container whose items vary"
        return self.unheard(make, outside)

    def _write_field(self, write: Any, value: Any, descriptor: Any, content: Any) -> None:
        if self.described.get(value) is not None:
            self.flaw = "it sets an attribute"
        write(value, descriptor, content)

    def _stand_in(self, stand_in: Any, tensor: torch.Tensor) -> Any:
        if (pattern := self.described.get(tensor)) is not None and not self.is_own(tensor):
            self.ask(
                self._asking(tensor_facts),
                tensor,
                describe=functools.partial(self.torch_calls.facts, pattern),
            )
        return self.torch_calls.only_inside(stand_in, tensor)

    # ----- Stretches, which inner calls divide

    def end_stretch(self) -> None:
        for container, items in self._containers.values():
            now = flat_contents(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                raise Unrepeatable("it changes a container")
        if Situation.of(self._m) != self.situation:
            raise Unrepeatable("it changes a setting")
        self.torch_calls.end_stretch()

    def begin_stretch(self) -> None:
        """Any answer may have changed, also that about a container with an iterator under way."""
        self.torch_calls.begin_stretch()
        self._asked.clear()
        containers, self._containers = self._containers, {}
        for container, _ in containers.values():
            self._look_into(container)
