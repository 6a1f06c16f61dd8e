"""The interpreter's main loop, and its calls.

Every look at the world outside a frame goes through one of a few methods of Machine. Here they simply
look; the tracer overrides them to guard what is read and to journal what is written.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

from sferic.interpreter import attributes, generators, mirrors, opcodes
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.lookasides.table import CALL, DECLINED, Lookasides, lookaside
from sferic.interpreter.native import class_dict, is_builtin_class, is_native, mro
from sferic.ir.errors import Abort

Kwargs = dict[str, Any]

_HOST_FRAMES_PER_FRAME = 14  # the most that one interpreted call takes, through operators and attributes
_limit_lock = threading.Lock()
_limits: list[int] = []


@contextmanager
def room_to_recurse() -> Iterator[int]:
    """Raise Python's recursion limit, so that interpreted code gets the depth that it would have natively."""
    with _limit_lock:
        limit = _limits[0] if _limits else sys.getrecursionlimit()
        _limits.append(limit)
        sys.setrecursionlimit(min(limit * _HOST_FRAMES_PER_FRAME, 2**30))
    try:
        yield limit
    finally:
        with _limit_lock:
            _limits.pop()
            if not _limits:
                sys.setrecursionlimit(limit)


class Machine:
    # Exceptions that the program's handlers must not see.
    uncatchable: tuple[type[BaseException], ...] = (Abort,)
    tables: tuple[Lookasides, ...] = (lookaside,)  # without any, it shares the language's and adds no rows

    def __init__(self, depth_limit: int) -> None:
        self.frame: Frame | None = None
        self.lookasides = Lookasides(*self.tables) if self.tables else lookaside
        self._depth, self.depth_limit = 0, depth_limit
        self.is_halted = False
        self.callers_exception = sys.exception()
        self.swallowed: BaseException | None = None  # uncatchable, and raised where CPython ignores errors

    def halt(self) -> None:
        """Generators that are still suspended never run again, not even their `finally` blocks."""
        self.is_halted = True

    def stop(self, error: BaseException) -> None:
        """Raise an uncatchable error before the next instruction."""
        self.swallowed = error

    # ----- The world outside

    def type_of(self, value: Any) -> type:
        return type(value)

    def class_entry(self, cls: type, name: str) -> Any:
        return class_dict(cls).get(name, MISSING)

    def instance_dict(self, value: Any) -> dict[str, Any] | None:
        return attributes.real_dict(value)

    def read_key(self, mapping: dict[Any, Any], key: Any) -> Any:
        return dict.get(mapping, key, MISSING)

    def read_field(self, value: Any, name: str, descriptor: Any = None) -> Any:
        """Read a slot, or an attribute that C computes."""
        if name in generators.VIEWS and (frame := generators.frame_of(value)) is not None:
            return generators.VIEWS[name](frame)
        return getattr(value, name) if descriptor is None else descriptor.__get__(value)

    def write_field(self, value: Any, descriptor: Any, content: Any) -> None:
        attributes.set_field(value, descriptor, content)

    def read_builtin(self, frame: Frame, name: str) -> Any:
        if frame.builtins is vars(builtins):
            return self.read_key(self.instance_dict(builtins) or {}, name)
        try:
            return self.invoke(operator.getitem, frame.builtins, name)
        except KeyError:
            return MISSING

    def read_cell(self, cell: CellType) -> Any:
        try:
            return self.read_field(cell, "cell_contents", attributes.CELL_CONTENTS)
        except ValueError:
            return MISSING

    def enter(self, fn: FunctionType) -> Frame:
        frame = Frame(self, fn.__code__, fn.__globals__, fn.__closure__)
        frame.builtins = fn.__builtins__  # type: ignore[attr-defined, unused-ignore]  # in newer stubs
        return frame

    def call_function(self, fn: FunctionType, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        frame = self.enter(fn)
        if not frame.bind_arguments(fn, args, kwargs):
            return fn(*args, **kwargs)  # raises CPython's own TypeError, before any of the body runs
        self.arguments_bound(frame)
        return generators.start(frame, fn) if generators.suspends(frame.code) else self.run(frame)[1]

    def call_native(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        return fn(*args, **kwargs)

    def import_module(self, name: str, globals_: Any, names: Any, level: int) -> Any:
        return __import__(name, globals_, None, names, level)

    def is_hidden_from_c(self, iterable: Any) -> bool:
        """Whether C must leave the iterating to the interpreter, even though no Python is behind it."""
        return False

    def compare_identity(self, a: Any, b: Any) -> bool:
        return a is b

    def arguments_bound(self, frame: Frame) -> None:
        pass

    def assigned(self, name: str, value: Any) -> None:
        pass

    def class_created(self, cls: Any) -> None:
        pass

    def at_loop_head(self, frame: Frame) -> None:
        pass

    def handlers_for(self, frame: Frame) -> Any:
        return opcodes.HANDLERS

    # ----- Built on those

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """Find a name in a class and its bases, or in those that come after one of them."""
        classes = mro(cls) or cls.__mro__  # some of CPython's classes are set up by the first look at them
        for base in classes if after is None else classes[classes.index(after) + 1 :]:
            if (entry := self.class_entry(base, name)) is not MISSING:
                return entry
        return MISSING

    def override(self, value: Any, name: str) -> Any:
        """The value's special method of that name if it is not written in C, else None."""
        cls = self.type_of(value)
        if is_builtin_class(cls):
            return None
        method = self.lookup(cls, name)
        return None if method is MISSING or method is None or is_native(method) else method

    def call_special(self, method: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        """Call something found in the value's class, as a method of the value."""
        return self.call(attributes.bind(self, method, value, self.type_of(value)), args, kwargs)

    def invoke(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(fn, args, kwargs)

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs, only_rules: bool = False) -> Any:
        """With `only_rules`, this one call passes by the lookasides for `fn` itself."""
        kind = type(fn)
        if kind is MethodType:
            return self.call(fn.__func__, (fn.__self__, *args), kwargs)
        if (result := self.lookasides.answer(CALL, self, fn, args, kwargs, only_rules)) is not DECLINED:
            return result
        if kind is FunctionType:
            return self.call_function(fn, args, kwargs)
        return self.call_object(fn, args, kwargs)

    def call_object(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if (method := self.override(fn, "__call__")) is not None:
            return self.call(attributes.bind(self, method, fn, type(fn)), args, kwargs)
        if isinstance(fn, type):
            return self.instantiate(fn, args, kwargs)
        if isinstance(fn, functools.partial):
            return self.call_partial(fn, args, kwargs)
        if type(fn) is staticmethod:
            return self.call(fn.__func__, args, kwargs)
        return self.call_native(fn, args, kwargs)

    def call_partial(self, fn: functools.partial[Any], args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        return self.call(fn.func, (*fn.args, *args), {**self.invoke(dict, fn.keywords), **kwargs})

    def instantiate(self, cls: type, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if is_builtin_class(cls):
            return self.call_native(cls, args, kwargs)
        value = self.call(attributes.get(self, cls, "__new__"), (cls, *args), kwargs)
        if cls in mro(self.type_of(value)):
            initialize = attributes.bind(self, self.lookup(self.type_of(value), "__init__"), value, cls)
            if (result := self.call(initialize, args, kwargs)) is not None:
                raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
        return value

    def handled_exception(self) -> BaseException | None:
        frame = self.frame
        while frame is not None and frame.handling is None:
            frame = frame.caller
        return None if frame is None else frame.handling

    # ----- The main loop

    def run(self, frame: Frame, error: BaseException | None = None) -> tuple[bool, Any]:
        """Run until the frame returns (True) or yields (False), first raising `error` in it if given."""
        if self._depth >= self.depth_limit:
            raise RecursionError("maximum recursion depth exceeded")
        frame.caller, self.frame = self.frame, frame
        self._depth += 1
        try:
            if error is not None:
                mirrors.settle_traceback(error, frame)
                if frame.handling is not None:
                    self._chain(error)
            while True:
                if error is not None and not self._unwind(frame, error):
                    frame.stack.clear()
                    frame.variables.clear()
                    if frame.caller is not None:
                        frame.caller.reraising = error  # its context is settled
                    raise error
                error = None  # or it would outlive the program's handler
                try:
                    outcome = self._run_instructions(frame)
                    if self.swallowed is not None:
                        raise self.swallowed
                    return outcome
                except self.uncatchable:
                    self.stopped_in(frame)
                    raise
                except BaseException as raised:
                    self.raised(error := raised)
                if error is not frame.reraising:
                    self._chain(error)
                mirrors.settle_traceback(error, None if frame.keeps_traceback else frame)
                frame.reraising, frame.keeps_traceback = None, False
        finally:
            self._depth -= 1
            self.frame, frame.caller, frame.reraising, error = frame.caller, None, None, None

    def raised(self, error: BaseException) -> None:
        """The program's handlers are about to see the exception."""

    def stopped_in(self, frame: Frame) -> None:
        """An uncatchable exception is passing through the frame."""

    def _run_instructions(self, frame: Frame) -> tuple[bool, Any]:
        instructions, handlers = frame.instructions, self.handlers_for(frame)
        while self.swallowed is None:
            instruction = instructions[frame.position]
            frame.position += 1
            if (outcome := handlers[instruction.name](frame, instruction)) is not None:
                return outcome
        raise self.swallowed

    def _unwind(self, frame: Frame, error: BaseException) -> bool:
        handler = frame.instruction.handler
        if handler is not None:
            del frame.stack[handler.depth :]
            frame.stack += [frame.position, error] if handler.wants_position else [error]
            frame.position = handler.target
        return handler is not None

    def _chain(self, error: BaseException) -> None:
        """CPython knows nothing of the exception that interpreted code is handling."""
        handled = self.handled_exception()
        if handled is None or handled is error or error.__context__ is not None:
            return
        link: Any = handled
        seen = set()
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            if link.__context__ is error:
                link.__context__ = None
            link = link.__context__
        error.__context__ = handled
