"""What bytecode shows without being run: its loops, and where its values go."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from sferic.interpreter.bytecode import Instruction, decode

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_FORGETS = ("STORE_FAST", "DELETE_FAST")
_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")
_IDLE = ("EXTENDED_ARG", "PRECALL", "NOP")  # a long jump's argument begins in an instruction of its own
_READS_BY_NAME = frozenset({"locals", "vars", "eval", "exec"})


class Loop(NamedTuple):
    head: int  # the position to which each iteration jumps back
    end: int  # the first one after the loop
    is_for: bool
    leaves_early: bool  # by `break` or `return`

    def holds(self, position: int) -> bool:
        return self.head <= position < self.end


def _target(instruction: Instruction) -> int | None:
    is_jump = "JUMP" in instruction.name or instruction.name in ("FOR_ITER", "SEND")
    return instruction.value if is_jump else None


def _from(instructions: list[Instruction], position: int) -> Instruction:
    return next(step for step in instructions[position:] if step.name not in _IDLE)


@functools.lru_cache(maxsize=4096)
def loops(code: CodeType) -> dict[int, Loop]:
    """By the position of each jump back."""
    instructions, found = decode(code).instructions, {}
    for position, jump in enumerate(instructions):
        if (head := _target(jump)) is None or head > position or jump.name.endswith("NO_INTERRUPT"):
            continue
        first = _from(instructions, head)
        is_for = first.name == "FOR_ITER"
        end = first.value if is_for else position + 1
        leaves_early = any(
            step.name.startswith("RETURN") or not (_target(step) is None or head <= step.value < end)
            for step in instructions[head:end]
            if step is not first
        )
        found[position] = Loop(head, end, is_for, leaves_early)
    return found


def loop_over_result(code: CodeType, position: int) -> int | None:
    """The head of the `for` loop that iterates over what the instruction before `position` gives."""
    instructions = decode(code).instructions
    is_iterated = instructions[position].name == "GET_ITER"
    return position + 1 if is_iterated and _from(instructions, position + 1).name == "FOR_ITER" else None


def _successors(instruction: Instruction, position: int) -> Iterator[int]:
    if instruction.name not in (*_ENDS, *_ALWAYS_JUMPS):
        yield position + 1
    if (target := _target(instruction)) is not None:
        yield target
    if instruction.handler is not None:
        yield instruction.handler.target


def may_read(code: CodeType, position: int, name: str) -> bool:
    """Whether the code, from `position` on, could read what a local variable holds now."""
    is_read_by_super = name == code.co_varnames[0] and "super" in code.co_names
    if is_read_by_super or not _READS_BY_NAME.isdisjoint(code.co_names):
        return True
    instructions, waiting, seen = decode(code).instructions, [position], {position}
    while waiting:
        step = instructions[position := waiting.pop()]
        if "FAST" in step.name and name in (step.value if type(step.value) is tuple else [step.value]):
            if step.name in _FORGETS:
                continue
            return True
        ahead = {after for after in _successors(step, position) if after < len(instructions)} - seen
        seen |= ahead
        waiting += ahead
    return False


def use_of_address(code: CodeType, position: int) -> Instruction | None:
    """If `position` follows a call such as `id(self.x)`: the instruction that gets the result."""
    instructions = decode(code).instructions
    before = (step for step in reversed(instructions[: position - 1]) if step.name not in _IDLE)
    variable = next((step for step in before if step.name != "LOAD_ATTR"), None)
    callee = next((step for step in before if step.name != "PUSH_NULL"), None)
    if not (variable and callee) or not (variable.name in _LOADS and callee.name == "LOAD_GLOBAL"):
        return None
    return _from(instructions, position) if callee.value == "id" else None
