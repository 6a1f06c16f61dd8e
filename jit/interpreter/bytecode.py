"""Decode code objects. What differs between CPython versions, apart from opcodes' names, is here."""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
SUPPORTED_VERSIONS = ((3, 11), (3, 12), (3, 13))
IS_SUPPORTED = sys.implementation.name == "cpython" and VERSION in SUPPORTED_VERSIONS

# A finished `for` loop skips this many instructions at its target, which would only pop its iterator.
LOOP_EPILOGUE_LENGTH = {(3, 11): 0, (3, 12): 1}.get(VERSION, 2)
# From 3.12, a finished `yield from` leaves its delegate on the stack, for END_SEND.
SEND_KEEPS_DELEGATE = VERSION >= (3, 12)
# Until 3.13, the empty slot lies below a callable, so that attributes may still be read from it.
NULL_COMES_FIRST = VERSION < (3, 13)

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_MOST_DECODED = 20_000


class Handler(NamedTuple):
    target: int
    depth: int
    wants_position: bool


class Instruction(NamedTuple):
    name: str
    arg: int
    value: Any  # the constant or name that `arg` stands for; for a jump, the target's position
    line: int
    handler: Handler | None


class Decoded(NamedTuple):
    code: CodeType
    instructions: list[Instruction]
    variables: tuple[str, ...]  # locals, cells and free variables, as instructions number them


_decoded: dict[int, Decoded] = {}


def decode(code: CodeType) -> Decoded:
    if id(code) not in _decoded:
        if len(_decoded) >= _MOST_DECODED:
            _decoded.clear()
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        _decoded[id(code)] = Decoded(
            code, _instructions(code), (*code.co_varnames, *cells, *code.co_freevars)
        )
    return _decoded[id(code)]


def _instructions(code: CodeType) -> list[Instruction]:
    raw = list(dis.get_instructions(code))
    position = {instruction.offset: index for index, instruction in enumerate(raw)}
    handlers = {
        offset: Handler(position[entry.target], entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    instructions, line = [], code.co_firstlineno
    for instruction in raw:
        name, arg, value = instruction.opname, instruction.arg or 0, instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or line
        if instruction.opcode in _JUMPS:
            value = position[value]
        elif name == "KW_NAMES":
            value = code.co_consts[arg]
        elif name in ("BINARY_OP", "CALL_INTRINSIC_1", "CALL_INTRINSIC_2"):
            value = instruction.argrepr
        elif name == "LOAD_ATTR" and VERSION >= (3, 12) and arg & 1:
            name = "LOAD_METHOD"
        elif name == "COMPARE_OP" and VERSION >= (3, 13) and arg & 16:
            name = "COMPARE_TO_BOOL"
        elif name == "MAKE_FUNCTION" and VERSION >= (3, 13):
            arg = 0
        instructions.append(Instruction(name, arg, value, line, handlers.get(instruction.offset)))
    return instructions


def has_except_clause(instructions: list[Instruction], position: int) -> bool:
    """Whether an exception raised here could be swallowed, as opposed to passing through `finally`."""
    handler, seen = instructions[position].handler, set()
    while handler is not None and handler.target not in seen:
        seen.add(handler.target)
        opening = [instruction.name for instruction in instructions[handler.target : handler.target + 12]]
        if opening[0] == "PUSH_EXC_INFO" and (opening[1] == "POP_TOP" or "CHECK_EXC_MATCH" in opening):
            return True
        handler = instructions[min(handler.target + 1, len(instructions) - 1)].handler
    return False
