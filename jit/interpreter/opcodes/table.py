"""The table of opcodes, across the supported versions of CPython."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from sferic.interpreter.bytecode import Instruction, single_instruction
from sferic.interpreter.frame import Frame
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason

# A handler returns nothing, unless the frame returns (True, value) or yields (False, value).
Handler = Callable[[Frame, Instruction], Any]


class _Handlers(dict[str, Handler]):
    def __missing__(self, name: str) -> Handler:
        raise Abort(Reason.UNKNOWN_OPCODE, name)


HANDLERS = _Handlers()


def opcode(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def replaces(count: int, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `fn(machine, instruction, *operands)` for opcodes that pop operands and push one result."""

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        opcode(*names)(lambda f, i: f.stack.append(fn(f.machine, i, *f.pop(count))))
        return fn

    return register


def natively(f: Frame, i: Instruction, count: int) -> None:
    """Leave an opcode to CPython, because it only builds an object from its operands."""
    f.stack.append(FunctionType(single_instruction(i.name, i.arg, count), f.globals)(*f.pop(count)))
