"""What bytecode shows without being run: its loops, and where its values go."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from sferic.interpreter.bytecode import Instruction, decode

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_FORGETS = ("STORE_FAST", "DELETE_FAST")
_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")
_IDLE = ("EXTENDED_ARG", "PRECALL", "NOP")  # a long jump's argument begins in an instruction of its own
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ADDS_TO_RESULT = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_READS_BY_NAME = frozenset({"locals", "vars", "eval", "exec"})


class Loop(NamedTuple):
    head: int  # the position to which each iteration jumps back
    start: int  # of its first instruction that does something
    end: int  # the first one after the loop
    is_for: bool
    leaves_early: bool  # by `break` or `return`

    def holds(self, position: int) -> bool:
        return self.head <= position < self.end


def _target(instruction: Instruction) -> int | None:
    is_jump = "JUMP" in instruction.name or instruction.name in ("FOR_ITER", "SEND")
    return instruction.value if is_jump else None


def _skipping_idle(instructions: list[Instruction], position: int) -> int:
    return next(at for at in range(position, len(instructions)) if instructions[at].name not in _IDLE)


def first_from(instructions: list[Instruction], position: int) -> Instruction:
    return instructions[_skipping_idle(instructions, position)]


@functools.lru_cache(maxsize=4096)
def loops(code: CodeType) -> dict[int, Loop]:
    """By the position of each jump back."""
    instructions, found = decode(code).instructions, {}
    for position, jump in enumerate(instructions):
        if (head := _target(jump)) is None or head > position or jump.name.endswith("NO_INTERRUPT"):
            continue
        first = instructions[start := _skipping_idle(instructions, head)]
        is_for = first.name == "FOR_ITER"
        end = first.value if is_for else position + 1
        leaves_early = any(
            step.name.startswith("RETURN") or not (_target(step) is None or head <= step.value < end)
            for step in instructions[head:end]
            if step is not first
        )
        found[position] = Loop(head, start, end, is_for, leaves_early)
    return found


def for_loop(code: CodeType, start: int) -> Loop:
    """One that never goes round is taken to leave early."""
    never_repeated = Loop(start, start, start + 1, is_for=True, leaves_early=True)
    return next((loop for loop in loops(code).values() if loop.start == start), never_repeated)


def loop_over_result(code: CodeType, position: int, stack: Sequence[Any]) -> tuple[CodeType, int] | None:
    """The FOR_ITER that iterates over what the instruction before `position` gives, or that it starts.

    The result may pass through `enumerate`. Until Python 3.12, a comprehension is a function that is called
    with its iterator.
    """
    instructions = decode(code).instructions
    if any(value is enumerate for value in stack[-2:]) and first_from(instructions, position).name == "CALL":
        position = _skipping_idle(instructions, position) + 1
    if instructions[position - 1].name != "GET_ITER":
        if instructions[position].name != "GET_ITER":
            return None
        position += 1
    if instructions[position := _skipping_idle(instructions, position)].name == "FOR_ITER":
        return code, position
    callee = next((value.__code__ for value in stack[-1:] if type(value) is FunctionType), None)
    if callee is None or callee.co_name != "<listcomp>" or instructions[position].name != "CALL":
        return None
    return callee, [step.name for step in decode(callee).instructions].index("FOR_ITER")


class Uses(NamedTuple):
    """The variables that a loop names."""

    live: list[str]  # that may be read as they are at its head
    dead: list[str]
    only_appended: set[str]
    builds: bool  # it may be part of a comprehension, whose result lies on the stack


@functools.lru_cache(maxsize=256)
def uses_in_loop(code: CodeType, start: int) -> Uses:
    _, instructions, names = decode(code)
    steps = [step for step in instructions[start : for_loop(code, start).end] if step.name not in _IDLE]
    cells = {*code.co_cellvars, *code.co_freevars}
    reads_any = "super" in code.co_names or not _READS_BY_NAME.isdisjoint(code.co_names)
    named, otherwise = set(names if reads_any else ()), set(cells)
    for step, following in itertools.pairwise(steps):
        if "FAST" in step.name or "DEREF" in step.name or step.name == "LOAD_CLOSURE":
            *firsts, last = step.value if type(step.value) is tuple else [step.value]
            is_append = (
                step.name.endswith("LOAD_FAST")
                and following.name in _ATTRIBUTE_LOADS
                and following.value == "append"
            )
            named.update([*firsts, last])
            otherwise.update(firsts if is_append else [*firsts, last])
    live = [name for name in names if name in named and (name in cells or may_read(code, start, name))]
    builds = any(step.name in _ADDS_TO_RESULT for step in steps)
    return Uses(live, sorted(named.difference(live)), named - otherwise, builds)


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
    return first_from(instructions, position) if callee.value == "id" else None
