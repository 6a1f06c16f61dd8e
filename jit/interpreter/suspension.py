"""A call that has stopped between two instructions, and how it goes on from there."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

from sferic.interpreter.bytecode import decode
from sferic.interpreter.frame import Frame
from sferic.interpreter.lookasides.table import Lookasides
from sferic.interpreter.machine import Kwargs, Machine, room_to_recurse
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
        with room_to_recurse() as depth_limit:
            frames = self.frames(machine := _Finishing(depth_limit), suspended.take_values())
            frames[-1].position += error is not None  # the next instruction is what raises
            return resume(machine, frames, error)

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


class _Finishing(Machine):
    """It interprets only the frames that were suspended. What they call runs at its usual speed."""

    def call_function(self, fn: FunctionType, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if self.handled_exception() is not None:  # which CPython would not show to the function
            return super().call_function(fn, args, kwargs)
        return fn(*args, **kwargs)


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
