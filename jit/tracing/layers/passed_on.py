"""Recognize an attribute that differs between layers and goes straight into a call, as an index does."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from sferic.interpreter.attributes import real_dict
from sferic.interpreter.frame import Frame

# The instructions that may lie between the read and the call, with the number of values that each pushes.
_PUSHES = {
    "LOAD_FAST": 1,
    "LOAD_CONST": 1,
    "LOAD_DEREF": 1,
    "LOAD_FAST_LOAD_FAST": 2,
    "KW_NAMES": 0,
    "PRECALL": 0,
}


class PassedOn(NamedTuple):
    frame: Frame
    position: int  # of the frame while it makes the call
    argument: int  # its index among the call's arguments, from the end

    def is_reached(self, frame: Frame | None) -> bool:
        return frame is self.frame and frame.position == self.position


def passed_on(frame: Frame | None, mapping: Any, key: Any, siblings: dict[type, Any]) -> PassedOn | None:
    """For a key that is being read. Only the call sees its value, which lies on the stack till then."""
    if frame is None or frame.instruction.name != "LOAD_ATTR" or frame.instruction.value is not key:
        return None
    module = list.__getitem__(frame.variables, 0) if frame.variables else None
    if not issubclass(type(module), torch.nn.Module) or real_dict(module) is not mapping:
        return None
    value, other = dict.get(mapping or {}, key), (real_dict(siblings.get(type(module))) or {}).get(key)
    if type(value) not in (int, float, str) or type(other) is not type(value) or other == value:
        return None
    above = 0
    for position, instruction in enumerate(frame.instructions[frame.position :], frame.position):
        if instruction.name in ("CALL", "CALL_KW"):
            above -= instruction.name == "CALL_KW"  # the keywords' names
            return PassedOn(frame, position + 1, -1 - above) if above < instruction.arg else None
        if instruction.name not in _PUSHES and not (instruction.name == "LOAD_ATTR" and above):
            return None
        above += _PUSHES.get(instruction.name, 0)
    return None
