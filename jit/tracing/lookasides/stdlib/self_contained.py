"""Tell from its bytecode that a function can change nothing but NumPy's generators, on any path."""

from __future__ import annotations

import builtins
import inspect
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sferic.interpreter.bytecode import Instruction, decode
from sferic.interpreter.frame import MISSING, Frame
from sferic.ir.symbolic.traced import is_traced
from sferic.tracing import kinds
from sferic.tracing.lookasides.stdlib import numpy_arrays
from sferic.tracing.native_methods import words

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_REACHING_OUT = words("STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR IMPORT_NAME LOAD_BUILD_CLASS")
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_BUILTINS = [
    getattr(builtins, name)
    for name in words(
        "abs all any bool dict divmod enumerate float int isinstance len list max min range reversed round "
        "set slice sorted str sum tuple zip"
    )
]
_MAKERS_IN_PYTHON = words("ones full eye identity indices tri")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def is_numpy_generator(value: Any) -> bool:
    cls = type(value)
    return cls.__name__ in ("RandomState", "Generator") and cls.__module__.startswith("numpy.random")


def generators_of(m: Tracer, frame: Frame) -> list[Any] | None:
    """Those that the frame's globals lead to. None unless it is self-contained, given plain arguments."""
    if frame.code.co_freevars or frame.code.co_flags & _SUSPENDING:
        return None
    found = []
    for value in _reached(m, frame, frame.code):
        owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else value
        if is_numpy_generator(owner):
            found.append(owner)
        elif not _is_harmless(value):
            return None
    return found


def _reached(m: Tracer, frame: Frame, code: types.CodeType) -> Iterator[Any]:
    """All that the code could get from outside, with guards. MISSING stands for a way out of it."""
    instructions = [step for step in decode(code).instructions if step.name != "EXTENDED_ARG"]
    for position, step in enumerate(instructions):
        if step.name in _REACHING_OUT or (step.name in _ATTRIBUTES and _is_risky(step.value)):
            yield MISSING
        elif step.name == "LOAD_GLOBAL":
            yield _followed(m, frame, step.value, instructions[position + 1 :])
        elif type(step.value) is types.CodeType:
            yield from _reached(m, frame, step.value)


def _is_risky(attribute: str) -> bool:
    return attribute.startswith("_") or attribute == "spawn" or attribute in numpy_arrays.IMPURE


def _followed(m: Tracer, frame: Frame, name: str, later: Sequence[Instruction]) -> Any:
    """A global, or what the code takes from it if it is a module."""
    if (value := m.read_key(frame.globals, name)) is MISSING:
        return m.read_builtin(frame, name)
    for step in itertools.takewhile(lambda step: step.name in _ATTRIBUTES, later):
        if type(value) is not types.ModuleType or value.__name__.partition(".")[0] not in ("numpy", "math"):
            break
        value = m.invoke(getattr, value, step.value, MISSING)
    return value


def _is_harmless(value: Any) -> bool:
    if is_traced(value) or kinds.is_value(value) or any(value is builtin for builtin in _BUILTINS):
        return True
    if type(value) is types.FunctionType:
        return value.__module__ == "numpy" and value.__name__ in _MAKERS_IN_PYTHON
    is_error = isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "builtins"
    is_math = type(value) is types.BuiltinFunctionType and value.__self__ is math
    return is_error or is_math or numpy_arrays.is_numpy_function(value)
