"""Generators and coroutines: real ones, each of which drives an interpreted frame."""

from __future__ import annotations

import inspect
import types
from collections.abc import AsyncGenerator, Generator
from typing import Any, NamedTuple

from sferic.interpreter.frame import Frame
from sferic.interpreter.mirrors import mirror

_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Thrown(NamedTuple):
    """Sent to the SEND instruction of a `yield from`, to pass an exception on to the delegate."""

    error: BaseException


class AsyncYield(NamedTuple):
    """Marks a value that an asynchronous generator yields, as opposed to one that an `await` passes up."""

    value: Any


def suspends(code: types.CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDING)


def start(frame: Frame, fn: types.FunctionType) -> Any:
    flags = frame.code.co_flags
    driver: Any = next(driver for flag, driver in _DRIVERS if flags & flag)(frame)
    driver.__name__, driver.__qualname__ = fn.__name__, fn.__qualname__
    return driver


def _is_delegating(frame: Frame) -> bool:
    return frame.position > 1 and frame.instructions[frame.position - 2].name == "SEND"


def _resume(frame: Frame, sent: Any, error: BaseException | None) -> tuple[bool, Any]:
    machine, is_closing = frame.machine, isinstance(error, GeneratorExit)
    if machine.is_halted:
        return True, None
    if frame.position:
        if error is not None and _is_delegating(frame):
            frame.position -= 2
            sent, error = Thrown(error), None
        frame.stack.append(sent)
    try:
        return machine.run(frame, error)
    except machine.uncatchable as stop:
        if not is_closing:
            raise
        machine.swallowed = stop  # the generator may be closing because it was dropped
        return True, None


def continuing(frame: Frame) -> Generator[Any, Any, Any]:
    """A generator for a frame that may have yielded already."""
    driver = _generator(frame, has_yielded=bool(frame.position))
    if frame.position:
        next(driver)
    return driver


def _generator(frame: Frame, has_yielded: bool = False) -> Generator[Any, Any, Any]:
    sent = error = None
    while True:
        has_returned, value = (False, None) if has_yielded else _resume(frame, sent, error)
        has_yielded = False
        if has_returned:
            return value
        try:
            sent = error = None  # the frame may have let go of them
            sent = yield value
        except BaseException as thrown:
            sent, error = None, thrown


@types.coroutine
def _awaitable_generator(frame: Frame) -> Generator[Any, Any, Any]:
    return (yield from _generator(frame))


async def _coroutine(frame: Frame) -> Any:
    sent = error = None
    while True:
        has_returned, value = _resume(frame, sent, error)
        if has_returned:
            return value
        try:
            sent, error = await _pass_up(value), None
        except BaseException as thrown:
            sent, error = None, thrown


@types.coroutine
def _pass_up(value: Any) -> Generator[Any, Any, Any]:
    return (yield value)


async def _async_generator(frame: Frame) -> AsyncGenerator[Any, Any]:
    sent = error = None
    while True:
        has_returned, value = _resume(frame, sent, error)
        if has_returned:
            return
        try:
            sent, error = (yield value.value) if type(value) is AsyncYield else await _pass_up(value), None
        except BaseException as thrown:
            sent, error = None, thrown


_DRIVERS: tuple[tuple[int, Any], ...] = (
    (inspect.CO_ASYNC_GENERATOR, _async_generator),
    (inspect.CO_COROUTINE, _coroutine),
    (inspect.CO_ITERABLE_COROUTINE, _awaitable_generator),
    (inspect.CO_GENERATOR, _generator),
)

_DRIVERS_CODE = [driver.__code__ for _, driver in _DRIVERS]
_FRAME_FIELDS = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}


def frame_of(value: Any) -> Frame | None:
    """The interpreted frame that the value drives, if it is a driver that has not finished."""
    host = getattr(value, _FRAME_FIELDS[type(value)]) if type(value) in _FRAME_FIELDS else None
    return host.f_locals["frame"] if host is not None and host.f_code in _DRIVERS_CODE else None


# A driver's attributes, as the program's own generator would have them.
VIEWS: dict[str, Any] = {
    **dict.fromkeys(_FRAME_FIELDS.values(), mirror),
    **dict.fromkeys(("gi_code", "cr_code", "ag_code"), lambda frame: frame.code),
    **dict.fromkeys(
        ("gi_yieldfrom", "cr_await", "ag_await"),
        lambda frame: frame.stack[-1] if _is_delegating(frame) else None,
    ),
}
