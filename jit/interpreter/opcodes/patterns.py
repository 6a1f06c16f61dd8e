"""Opcodes for `match`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.bytecode import Instruction
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.native import class_flags
from sferic.interpreter.opcodes.table import opcode, replaces

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

# Flags of classes, from CPython's object.h.
_IS_SEQUENCE, _IS_MAPPING, _MATCHES_SELF = 1 << 5, 1 << 6, 1 << 22

opcode("GET_LEN")(lambda f, i: f.stack.append(operations.length(f.machine, f.stack[-1])))


@opcode("MATCH_SEQUENCE", "MATCH_MAPPING")
def match_kind(f: Frame, i: Instruction) -> None:
    flag = _IS_SEQUENCE if i.name == "MATCH_SEQUENCE" else _IS_MAPPING
    f.stack.append(bool(class_flags(f.machine.type_of(f.stack[-1])) & flag))


@opcode("MATCH_KEYS")
def match_keys(f: Frame, i: Instruction) -> None:
    subject, keys = f.stack[-2:]
    absent, values = object(), []
    for position, key in enumerate(keys):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        values.append(f.machine.invoke(attributes.get(f.machine, subject, "get"), key, absent))
        if values[-1] is absent:
            f.stack.append(None)
            return
    f.stack.append(tuple(values))


@replaces(3, "MATCH_CLASS")
def match_class(m: Machine, i: Instruction, subject: Any, cls: Any, keywords: tuple[str, ...]) -> Any:
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not m.invoke(isinstance, subject, cls):
        return None
    positional = attributes.find(m, cls, "__match_args__") if i.arg else ()
    if positional is MISSING:
        positional = (MISSING,) if class_flags(cls) & _MATCHES_SELF else ()
    if type(positional) is not tuple:
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {type(positional).__name__})")
    if len(positional) < i.arg:
        raise TypeError(f"{cls.__name__}() accepts {len(positional)} positional sub-patterns ({i.arg} given)")
    names, values = (*positional[: i.arg], *keywords), []
    for position, name in enumerate(names):
        if name is not MISSING and type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type(name).__name__})")
        if name in names[:position]:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        values.append(subject if name is MISSING else attributes.find(m, subject, name))
        if values[-1] is MISSING:
            return None
    return tuple(values)
