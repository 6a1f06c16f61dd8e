"""A call that has stopped between two instructions, and how it goes on from there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch

from sferic.interpreter import generators, mirrors, opcodes
from sferic.interpreter.bytecode import Instruction, decode
from sferic.interpreter.frame import NULL, Frame
from sferic.interpreter.lookasides.table import Lookasides
from sferic.interpreter.machine import Kwargs, Machine
from sferic.interpreter.opcodes import calls
from sferic.ir.location import Location

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Place(NamedTuple):
    """All of a frame but its values."""

    code: CodeType
    globals: dict[str, Any]
    builtins: Any
    position: int  # of the instruction to run next. A caller first gets the result of its call.
    keyword_names: tuple[str, ...]
    depth: int  # of the stack

    @classmethod
    def of(cls, frame: Frame) -> Place:
        return cls(
            frame.code, frame.globals, frame.builtins, frame.position, frame.keyword_names, len(frame.stack)
        )


class Site:
    """Where calls are suspended: a place in each frame, the outermost first.

    It is the rest of the program as a function. Calling it finishes a call without tracing.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = tuple(places)
        code, position = places[-1].code, places[-1].position
        self.location = Location(code.co_filename, decode(code).instructions[position].line)

    def __call__(self, suspended: Suspended) -> Any:
        return self._finish(suspended, None)

    def abandon(self, suspended: Suspended) -> None:
        """Leave the open `with` and `try` blocks, as an exception would."""
        with contextlib.suppress(_Abandoned):
            self._finish(suspended, _Abandoned())

    def _finish(self, suspended: Suspended, error: BaseException | None) -> Any:
        frames = self.frames(machine := _Finishing(), suspended.take_values())
        frames[-1].position += error is not None  # the next instruction is what raises
        return resume(machine, frames, error)

    def run_line(self, suspended: Suspended, site_at: Callable[[list[Place]], Site]) -> Any:
        """Run the rest of the line as it is. Gives the call suspended after that, or its result."""
        frames = self.frames(machine := _RunningLine(), suspended.take_values())
        machine.begin(frames)
        try:
            return resume(machine, frames.copy())
        except Suspending as stop:
            values = tuple(value for frame in stop.frames for value in (*frame.variables, *frame.stack))
            return Suspended(site_at([*map(Place.of, stop.frames)]), values)

    def frames(self, machine: Machine, values: Iterable[Any]) -> list[Frame]:
        frames, supply = [], iter(values)
        for place in self.places:
            frame = Frame(machine, place.code, place.globals, None)
            frame.builtins, frame.position = place.builtins, place.position
            frame.keyword_names = place.keyword_names
            frame.variables = list(itertools.islice(supply, len(frame.names)))
            frame.stack = list(itertools.islice(supply, place.depth))
            frames.append(frame)
        return frames


@dataclasses.dataclass(slots=True, eq=False)
class Suspended:
    """`values` has the variables and then the stack of each frame. It is None once frames have taken them."""

    site: Site
    values: Any

    def take_values(self) -> tuple[Any, ...]:
        values, self.values = self.values, None
        return values


class _Abandoned(BaseException):
    pass


class Suspending(BaseException):
    """Leaves the interpreter's frames as they are. `frames` has the outermost first."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames


class _Finishing(Machine):
    """It interprets only the frames that were suspended. What they call runs at its usual speed."""

    tables = ()

    def __init__(self) -> None:
        super().__init__(sys.getrecursionlimit())

    def call_function(self, fn: FunctionType, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        return self.call_native(fn, args, kwargs)

    def call_native(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        call = functools.partial(fn, *args, **kwargs) if callable(fn) else fn()
        if (handled := self.handled_exception()) is None:
            return self._call_from_frame(call)
        traceback = handled.__traceback__
        try:
            raise handled  # so that CPython shows it to the function
        except BaseException:
            handled.__traceback__ = traceback
            return self._call_from_frame(call)

    def _call_from_frame(self, call: functools.partial[Any]) -> Any:
        return call() if self.frame is None else mirrors.call_from(self.frame, call)


class _RunningLine(_Finishing):
    """Stops after one line, or before a call on it that may have work to compile."""

    uncatchable = (*Machine.uncatchable, Suspending)

    def begin(self, frames: list[Frame]) -> None:
        self._frames, self._line = frames, frames[-1].instructions[frames[-1].position].line
        self._has_begun = False

    def handlers_for(self, frame: Frame) -> Any:
        return self if frame in self._frames else opcodes.HANDLERS

    def __getitem__(self, name: str) -> Any:
        return self._step

    def _step(self, f: Frame, i: Instruction) -> Any:
        is_on_line = f is self._frames[-1] and i.line == self._line and not _calls_with_tensors(f, i)
        is_unwinding = any(issubclass(type(v), BaseException) for v in (self.handled_exception(), *f.stack))
        if self._has_begun and not (is_on_line or is_unwinding or f.shared_locals):
            f.position -= 1
            raise Suspending(self._frames[: self._frames.index(f) + 1])
        self._has_begun = True
        return opcodes.HANDLERS[i.name](f, i)


def _calls_with_tensors(f: Frame, i: Instruction) -> bool:
    """Whether the instruction passes a tensor, or unpacks any arguments, to a module or to Python code."""
    if i.name not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
        return False
    count = 3 + (i.arg & 1) if i.name == "CALL_FUNCTION_EX" else i.arg + 2 + (i.name == "CALL_KW")
    fn, *args = (value for value in f.stack[-count:] if value is not NULL)
    is_python = type(fn) in (FunctionType, MethodType) or issubclass(type(fn), torch.nn.Module)
    return is_python and (
        i.name == "CALL_FUNCTION_EX" or any(issubclass(type(a), torch.Tensor) for a in args)
    )


def remade_generator(site: Site, values: tuple[Any, ...], closure: tuple[Any, ...]) -> Any:
    """One that a piece has left unfinished. No trace can go on with it, so it runs as it is from here."""
    (frame,) = site.frames(_Finishing(), values)
    frame.closure = closure
    return generators.continuing(frame)


def resume(machine: Machine, frames: list[Frame], error: BaseException | None = None) -> Any:
    """Run each frame to its end, the innermost first, and give its result or its error to the next."""
    for caller, frame in itertools.pairwise(frames):
        frame.caller = caller
    while True:
        frame = frames.pop()
        machine.frame = frame.caller
        try:
            result, error = machine.run(frame, error)[1], None
        except BaseException as raised:
            if not frames or isinstance(raised, machine.uncatchable):
                machine.frame = None
                raise
            error = raised
            continue
        if not frames:
            return result
        frames[-1].stack.append(result)


# ----- Which calls can be suspended

_PASSING_ON: set[CodeType] = set()


def passes_result_on(fn: _Function) -> _Function:
    """Declare that `fn` has nothing left to do once the program's function that it calls has returned."""
    _PASSING_ON.add(fn.__code__)
    return fn


for _fn in (
    *(Machine.call, Machine.call_function, Machine.call_object, Machine.call_partial, Lookasides.answer),
    *(Machine.run, Machine._run_instructions, calls.call, calls.call_with_stars, calls._call, resume),
):
    passes_result_on(_fn)


def frames_are_whole(root: FrameType, skipped: int) -> bool:
    """Whether the interpreter's frames hold all that is left of the call which `root` has made.

    An operator, a generator or a lookaside keeps a part of it on Python's own stack. `skipped` is the number
    of Python's frames to pass over, starting with the caller's.
    """
    host: Any = sys._getframe(skipped + 1)
    while host is not root and host.f_code in _PASSING_ON:
        host = host.f_back
    return host is root
