"""Decode code objects. What differs between CPython versions, apart from opcodes' names, is here."""

from __future__ import annotations

import dis
import functools
import opcode
import sys
from types import CodeType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
SUPPORTED_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
IS_SUPPORTED = sys.implementation.name == "cpython" and VERSION in SUPPORTED_VERSIONS

# A finished `for` loop skips this many instructions at its target, which would only pop its iterator.
LOOP_EPILOGUE_LENGTH = {(3, 11): 0, (3, 12): 1}.get(VERSION, 2)
# From 3.12, a finished `yield from` leaves its delegate on the stack, for END_SEND.
SEND_KEEPS_DELEGATE = VERSION >= (3, 12)
# Until 3.13, the empty slot lies below a callable, so that attributes may still be read from it.
NULL_COMES_FIRST = VERSION < (3, 13)
# How far below an exception the `__exit__` of its `with` lies. From 3.14, an empty slot follows it.
EXIT_METHOD_DEPTH = 4 if VERSION < (3, 14) else 5
# Until 3.13, `locals()` in a function gives the same dict each time, brought up to date.
LOCALS_ARE_SHARED = VERSION < (3, 13)
# 3.14 rewords some errors.
NOT_AWAITABLE = (
    "object {} can't be used in 'await' expression" if VERSION < (3, 14) else "'{}' object can't be awaited"
)
COUNTS_EXTRA_VALUES = VERSION >= (3, 14)

# Opcodes that differ from an older one only in how they count references or encode their argument.
_SYNONYMS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "NOT_TAKEN": "NOP",
    "POP_ITER": "POP_TOP",
}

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
    position: dis.Positions  # with no line, if the compiler made the instruction up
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
        elif name == "LOAD_COMMON_CONSTANT":
            name, value = "LOAD_CONST", opcode._common_constants[arg]  # type: ignore[attr-defined]
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name == "CALL_FUNCTION_EX" and VERSION >= (3, 14):
            arg = 1  # the keywords always have a slot, which may be empty
        elif name in ("BINARY_OP", "CALL_INTRINSIC_1", "CALL_INTRINSIC_2", "LOAD_SPECIAL"):
            value = instruction.argrepr
        elif name == "LOAD_ATTR" and VERSION >= (3, 12) and arg & 1:
            name = "LOAD_METHOD"
        elif name == "COMPARE_OP" and VERSION >= (3, 13) and arg & 16:
            name = "COMPARE_TO_BOOL"
        elif name == "MAKE_FUNCTION" and VERSION >= (3, 13):
            arg = 0
        span, handler = instruction.positions or dis.Positions(), handlers.get(instruction.offset)
        instructions.append(Instruction(_SYNONYMS.get(name, name), arg, value, line, span, handler))
    return instructions


# ----- Making code objects


def _varint(number: int) -> list[int]:
    return [number] if number < 64 else [64 | number & 63, *_varint(number >> 6)]


def location_table(code: CodeType, first_line: int, position: dis.Positions) -> bytes:
    """A `co_linetable` that puts all of the code at one position. An entry covers two bytes of code."""
    count = len(code.co_code) // 2
    if position.lineno is None:
        return bytes([0xF8] * count)  # no location
    columns = (0 if column is None else column + 1 for column in position[2:])
    rest = (position.end_lineno or position.lineno) - position.lineno, *columns

    def entry(step: int) -> list[int]:
        signed = abs(step) << 1 | (step < 0)
        return [0xF0, *(byte for number in (signed, *rest) for byte in _varint(number))]  # the long form

    return bytes(entry(position.lineno - first_line) + entry(0) * (count - 1))


@functools.cache
def single_instruction(name: str, arg: int, count: int) -> CodeType:
    """The code of a function that applies one opcode to its `count` arguments."""
    steps = [
        ("RESUME", 0),
        *(("LOAD_FAST", index) for index in range(count)),
        (name, arg),
        ("RETURN_VALUE", 0),
    ]
    code = (lambda: None).__code__.replace(
        co_code=bytes(byte for step, number in steps for byte in (dis.opmap[step], number)),
        co_varnames=tuple(f"operand{index}" for index in range(count)),
        co_argcount=count,
        co_nlocals=count,
        co_stacksize=count + 1,
    )
    table = location_table(code, code.co_firstlineno, dis.Positions(code.co_firstlineno))
    return code.replace(co_linetable=table)
