"""The state of one running function."""

from __future__ import annotations

import builtins
import inspect
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from sferic.interpreter.bytecode import LOCALS_ARE_SHARED, Instruction, decode

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine


class _Sentinel:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


MISSING: Any = _Sentinel("MISSING")  # no such attribute, key or binding
NULL: Any = _Sentinel("NULL")  # the empty slot that CPython keeps next to a callable


class Frame:
    def __init__(
        self, machine: Machine, code: CodeType, globals_: dict[str, Any], closure: tuple[CellType, ...] | None
    ) -> None:
        self.machine = machine
        self.code, self.instructions, self.names = decode(code)
        self.globals, self.closure = globals_, closure or ()
        self.builtins: Any = vars(builtins)
        self.variables: list[Any] = [MISSING] * len(self.names)
        self.namespace: Any = None  # the body of a class has this in place of variables
        self.stack: list[Any] = []
        self.position = 0  # of the next instruction
        # Where on the stack each `for` has its own, by the loop's position.
        self.iterators: dict[int, int] = {}
        self.keyword_names: tuple[str, ...] = ()
        self.handling: BaseException | None = None
        self.reraising: BaseException | None = None
        self.keeps_traceback = False  # the exception in flight already has this frame in its traceback
        self.shared_locals: dict[str, Any] = {}
        self.caller: Frame | None = None

    @property
    def instruction(self) -> Instruction:
        return self.instructions[max(0, self.position - 1)]

    def pop(self, count: int) -> list[Any]:
        items = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return items

    def locals(self) -> Any:
        if self.namespace is not None:
            # The variables of a comprehension are the only ones that a module or a class keeps apart.
            inner = {n: v for n, v in self.visible_variables().items() if n in self.code.co_varnames}
            return {**self.namespace, **inner} if inner else self.namespace
        if not LOCALS_ARE_SHARED:
            return self.visible_variables()
        for name in self.names:
            self.shared_locals.pop(name, None)
        self.shared_locals.update(self.visible_variables())
        return self.shared_locals

    def visible_variables(self) -> dict[str, Any]:
        cells = {*self.code.co_cellvars, *self.code.co_freevars}
        values = (
            (name, self.machine.read_cell(value) if name in cells and type(value) is CellType else value)
            for name, value in zip(self.names, self.variables)
        )
        return {name: value for name, value in values if value is not MISSING}

    def bind_arguments(self, fn: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """False if the arguments do not fit the parameters."""
        code, variables = self.code, self.variables
        positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        has_rest = bool(code.co_flags & inspect.CO_VARARGS)
        variables[: min(positional, len(args))] = args[:positional]
        if has_rest:
            variables[named] = tuple(args[positional:])
        elif len(args) > positional:
            return False
        extra: dict[str, Any] | None = None
        if code.co_flags & inspect.CO_VARKEYWORDS:
            extra = variables[named + has_rest] = {}
        by_keyword = self.names[code.co_posonlyargcount : named]
        for name, value in kwargs.items():
            if name in by_keyword and variables[index := self.names.index(name)] is MISSING:
                variables[index] = value
            elif name in by_keyword or extra is None:
                return False
            else:
                extra[name] = value
        for index in range(min(positional, len(args)), named):
            if variables[index] is MISSING:
                variables[index] = self._default(fn, index)
                if variables[index] is MISSING:
                    return False
        return True

    def _default(self, fn: FunctionType, index: int) -> Any:
        if index >= self.code.co_argcount:
            defaults = self.machine.read_field(fn, "__kwdefaults__")
            return MISSING if defaults is None else self.machine.read_key(defaults, self.names[index])
        defaults = self.machine.read_field(fn, "__defaults__") or ()
        from_end = self.code.co_argcount - index
        return defaults[-from_end] if from_end <= len(defaults) else MISSING
