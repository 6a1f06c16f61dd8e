"""Whether the program could handle an exception, as opposed to letting it pass to its caller."""

from __future__ import annotations

import contextlib
import itertools
import types
from typing import Any

from sferic.interpreter import generators
from sferic.interpreter.bytecode import EXIT_METHOD_DEPTH, decode
from sferic.interpreter.frame import Frame

# A plain `finally` has none of these, and one that returns has the first.
_HANDLING = {"POP_EXCEPT", "CHECK_EXC_MATCH", "CHECK_EG_MATCH", "RAISE_VARARGS"}


def may_handle(frame: Frame) -> bool:
    """For an exception that the frame's current instruction raises."""
    instructions, handler, seen = frame.instructions, frame.instruction.handler, set()
    while handler is not None and handler.target not in seen:
        seen.add(start := handler.target)
        outer = instructions[min(start + 1, len(instructions) - 1)].handler
        if instructions[start].name == "PUSH_EXC_INFO" and outer is not None:
            if instructions[start + 1].name == "WITH_EXCEPT_START":
                if _may_suppress(frame.stack[handler.depth + 3 - EXIT_METHOD_DEPTH]):
                    return True
            elif any(step.name in _HANDLING for step in instructions[start : outer.target]):
                return True
        handler = outer
    return False


def _may_suppress(exit_method: Any) -> bool:
    function = getattr(exit_method, "__func__", exit_method)
    if type(function) is not types.FunctionType:
        return False  # those in C that can be traced only release or restore something
    if function.__globals__ is vars(contextlib) and (generator := vars(exit_method.__self__).get("gen")):
        frame = generators.frame_of(generator)
        return frame is None or may_handle(frame)
    return any(
        step.name == "RAISE_VARARGS"
        or (step.name == "RETURN_CONST" and step.value)
        or (step.name == "RETURN_VALUE" and (before.name != "LOAD_CONST" or before.value))
        for before, step in itertools.pairwise(decode(function.__code__).instructions)
    )
