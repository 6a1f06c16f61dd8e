"""Opcodes for jumps, loops, returning, yielding and awaiting."""

from __future__ import annotations

import inspect
import types
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.bytecode import LOOP_EPILOGUE_LENGTH, NOT_AWAITABLE, SEND_KEEPS_DELEGATE, Instruction
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.generators import AsyncYield, Thrown
from sferic.interpreter.opcodes.table import opcode, replaces
from sferic.interpreter.operations import truth

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


@opcode("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def jump(f: Frame, i: Instruction) -> None:
    f.position = i.value


def _jumps_if(condition: str, test: Any) -> None:
    @opcode(*(f"POP_JUMP_{direction}IF_{condition}" for direction in ("", "FORWARD_", "BACKWARD_")))
    def pop_and_jump(f: Frame, i: Instruction) -> None:
        if test(f.machine, f.stack.pop()):
            f.position = i.value


_jumps_if("TRUE", truth)
_jumps_if("FALSE", lambda m, value: not truth(m, value))
_jumps_if("NONE", lambda m, value: value is None)
_jumps_if("NOT_NONE", lambda m, value: value is not None)


@opcode("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def jump_or_pop(f: Frame, i: Instruction) -> None:
    if truth(f.machine, f.stack[-1]) == (i.name == "JUMP_IF_TRUE_OR_POP"):
        f.position = i.value
    else:
        f.stack.pop()


replaces(1, "GET_ITER")(lambda m, i, value: operations.iterate(m, value))


@opcode("FOR_ITER")
def for_iter(f: Frame, i: Instruction) -> None:
    f.iterators[f.position - 1] = len(f.stack) - 1
    f.machine.at_loop_head(f)
    try:
        f.stack.append(operations.advance(f.machine, f.stack[-1]))
    except StopIteration:
        f.stack.pop()
        f.position = i.value + LOOP_EPILOGUE_LENGTH


opcode("RETURN_VALUE")(lambda f, i: _finish(f, f.stack.pop()))
opcode("RETURN_CONST")(lambda f, i: _finish(f, i.value))
opcode("YIELD_VALUE")(lambda f, i: (False, f.stack.pop()))
opcode("RETURN_GENERATOR")(lambda f, i: f.stack.append(None))  # the frame's driver exists already
replaces(1, "ASYNC_GEN_WRAP")(lambda m, i, value: AsyncYield(value))
replaces(2, "END_SEND")(lambda m, i, delegate, value: value)


def _finish(f: Frame, value: Any) -> tuple[bool, Any]:
    f.variables.clear()  # a suspended generator among them closes now, as it does natively
    return True, value


@replaces(1, "GET_YIELD_FROM_ITER")
def get_yield_from_iter(m: Machine, i: Instruction, value: Any) -> Any:
    if not isinstance(value, types.CoroutineType):
        return value if isinstance(value, types.GeneratorType) else operations.iterate(m, value)
    assert m.frame is not None
    if not m.frame.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE):
        raise TypeError("cannot 'yield from' a coroutine object in a non-coroutine generator")
    return value


@opcode("SEND")
def send(f: Frame, i: Instruction) -> None:
    value = f.stack.pop()
    try:
        f.stack.append(_forward(f.machine, f.stack[-1], value))
    except StopIteration as stop:
        if not SEND_KEEPS_DELEGATE:
            f.stack.pop()
        f.stack.append(stop.value)
        f.position = i.value


def _forward(m: Machine, delegate: Any, value: Any) -> Any:
    if type(value) is not Thrown:
        if value is None and m.lookup(type(delegate), "__next__") is not MISSING:
            return operations.advance(m, delegate)
        return m.invoke(attributes.get(m, delegate, "send"), value)
    is_closing = isinstance(value.error, GeneratorExit)
    method = attributes.find(m, delegate, "close" if is_closing else "throw")
    if method is not MISSING and not is_closing:
        try:
            return m.invoke(method, value.error)
        except BaseException:
            assert m.frame is not None
            m.frame.reraising = None  # it is thrown into this frame next, whose handled exception counts too
            raise
    if method is not MISSING:
        m.invoke(method)
    raise value.error


def _special(m: Machine, value: Any, name: str, complaint: str) -> Any:
    if (method := m.lookup(m.type_of(value), name)) is MISSING:
        raise TypeError(complaint.format(m.type_of(value).__name__))
    return m.call_special(method, value)


def _is_coroutine(value: Any) -> bool:
    if isinstance(value, types.GeneratorType):
        return bool(value.gi_code.co_flags & inspect.CO_ITERABLE_COROUTINE)
    return isinstance(value, types.CoroutineType)


_NOT_AWAITABLE = (
    NOT_AWAITABLE,
    "'async with' received an object from __aenter__ that does not implement __await__: {}",
    "'async with' received an object from __aexit__ that does not implement __await__: {}",
)


@replaces(1, "GET_AWAITABLE")
def get_awaitable(m: Machine, i: Instruction, value: Any) -> Any:
    if isinstance(value, types.CoroutineType) and value.cr_await is not None:
        raise RuntimeError("coroutine is being awaited already")
    if _is_coroutine(value):
        return value
    iterator = _special(m, value, "__await__", _NOT_AWAITABLE[i.arg])
    if _is_coroutine(iterator):
        raise TypeError("__await__() returned a coroutine")
    if m.lookup(type(iterator), "__next__") is MISSING:
        raise TypeError(f"__await__() returned non-iterator of type '{type(iterator).__name__}'")
    return iterator


@replaces(1, "GET_AITER")
def get_aiter(m: Machine, i: Instruction, value: Any) -> Any:
    return _special(m, value, "__aiter__", "'async for' requires an object with __aiter__ method, got {}")


@opcode("GET_ANEXT")
def get_anext(f: Frame, i: Instruction) -> None:
    complaint = "'async for' received an object from __aiter__ that does not implement __anext__: {}"
    step = _special(f.machine, f.stack[-1], "__anext__", complaint)
    try:
        f.stack.append(get_awaitable(f.machine, i, step))
    except Exception as error:
        raise TypeError(
            f"'async for' received an invalid object from __anext__: {type(step).__name__}"
        ) from error
