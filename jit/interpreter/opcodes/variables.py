"""Opcodes for the stack, variables, attributes and imports."""

from __future__ import annotations

import sys
from types import CellType
from typing import TYPE_CHECKING, Any

from sferic.interpreter import attributes, operations
from sferic.interpreter.bytecode import NULL_COMES_FIRST, Instruction
from sferic.interpreter.frame import MISSING, NULL, Frame
from sferic.interpreter.opcodes.table import opcode, replaces

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

opcode("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "CACHE")(lambda f, i: None)
opcode("LOAD_CONST")(lambda f, i: f.stack.append(i.value))
opcode("PUSH_NULL")(lambda f, i: f.stack.append(NULL))
opcode("COPY")(lambda f, i: f.stack.append(f.stack[-i.arg]))
opcode("LOAD_CLOSURE")(lambda f, i: f.stack.append(f.variables[i.arg]))
opcode("LOAD_LOCALS")(lambda f, i: f.stack.append(f.namespace))


@opcode("POP_TOP")
def pop_top(f: Frame, i: Instruction) -> None:
    f.stack.pop()


@opcode("SWAP")
def swap(f: Frame, i: Instruction) -> None:
    f.stack[-1], f.stack[-i.arg] = f.stack[-i.arg], f.stack[-1]


def _unbound(f: Frame, index: int) -> NameError:
    name, complaint = f.names[index], "where it is not associated with a value"
    if name in f.code.co_freevars:
        return NameError(f"cannot access free variable '{name}' {complaint} in enclosing scope", name=name)
    return UnboundLocalError(f"cannot access local variable '{name}' {complaint}")


def _load(f: Frame, index: int) -> None:
    if f.variables[index] is MISSING:
        raise _unbound(f, index)
    f.stack.append(f.variables[index])


def _store(f: Frame, index: int) -> None:
    f.variables[index] = value = f.stack.pop()
    f.machine.assigned(f.names[index], value)


opcode("LOAD_FAST", "LOAD_FAST_CHECK")(lambda f, i: _load(f, i.arg))
opcode("STORE_FAST")(lambda f, i: _store(f, i.arg))

for _name, _first, _second in (
    ("LOAD_FAST_LOAD_FAST", _load, _load),
    ("STORE_FAST_LOAD_FAST", _store, _load),
    ("STORE_FAST_STORE_FAST", _store, _store),
):
    opcode(_name)(lambda f, i, first=_first, second=_second: first(f, i.arg >> 4) or second(f, i.arg & 15))  # type: ignore[misc]


@opcode("LOAD_FAST_AND_CLEAR")
def load_fast_and_clear(f: Frame, i: Instruction) -> None:
    f.stack.append(f.variables[i.arg])
    f.variables[i.arg] = MISSING


@opcode("DELETE_FAST")
def delete_fast(f: Frame, i: Instruction) -> None:
    if f.variables[i.arg] is MISSING:
        raise _unbound(f, i.arg)
    f.variables[i.arg] = MISSING


# ----- Cells


@opcode("MAKE_CELL")
def make_cell(f: Frame, i: Instruction) -> None:
    value = f.variables[i.arg]
    f.variables[i.arg] = CellType() if value is MISSING else CellType(value)


@opcode("COPY_FREE_VARS")
def copy_free_vars(f: Frame, i: Instruction) -> None:
    f.variables[-i.arg :] = f.closure


@opcode("LOAD_DEREF")
def load_deref(f: Frame, i: Instruction) -> None:
    if (value := f.machine.read_cell(f.variables[i.arg])) is MISSING:
        raise _unbound(f, i.arg)
    f.stack.append(value)


@opcode("STORE_DEREF")
def store_deref(f: Frame, i: Instruction) -> None:
    f.machine.assigned(i.value, f.stack[-1])
    f.machine.write_field(f.variables[i.arg], attributes.CELL_CONTENTS, f.stack.pop())


@opcode("DELETE_DEREF")
def delete_deref(f: Frame, i: Instruction) -> None:
    if f.machine.read_cell(f.variables[i.arg]) is MISSING:
        raise _unbound(f, i.arg)
    f.machine.write_field(f.variables[i.arg], attributes.CELL_CONTENTS, MISSING)


# ----- Globals, and the namespaces of classes


def _undefined(name: str) -> NameError:
    return NameError(f"name '{name}' is not defined", name=name)


def _push_global(f: Frame, i: Instruction) -> None:
    value = f.machine.read_key(f.globals, i.value)
    if value is MISSING:
        value = f.machine.read_builtin(f, i.value)
    if value is MISSING:
        raise _undefined(i.value)
    f.stack.append(value)


@opcode("LOAD_GLOBAL")
def load_global(f: Frame, i: Instruction) -> None:
    _push_global(f, i)
    if i.arg & 1:
        f.stack.insert(len(f.stack) - NULL_COMES_FIRST, NULL)


def _push_from(f: Frame, namespace: Any, name: str) -> bool:
    try:
        f.stack.append(operations.get_item(f.machine, namespace, name))
    except KeyError:
        return False
    return True


def _delete_from(f: Frame, namespace: Any, name: str) -> None:
    try:
        operations.delete_item(f.machine, namespace, name)
    except KeyError:
        raise _undefined(name) from None


def _load_from_namespace(name: str, namespace: Any, otherwise: Any) -> None:
    opcode(name)(lambda f, i: None if _push_from(f, namespace(f), i.value) else otherwise(f, i))


_load_from_namespace("LOAD_NAME", lambda f: f.namespace, _push_global)
_load_from_namespace("LOAD_CLASSDEREF", lambda f: f.namespace, load_deref)
_load_from_namespace("LOAD_FROM_DICT_OR_GLOBALS", lambda f: f.stack.pop(), _push_global)
_load_from_namespace("LOAD_FROM_DICT_OR_DEREF", lambda f: f.stack.pop(), load_deref)
opcode("STORE_GLOBAL")(lambda f, i: operations.set_item(f.machine, f.globals, i.value, f.stack.pop()))
opcode("STORE_NAME")(lambda f, i: operations.set_item(f.machine, f.namespace, i.value, f.stack.pop()))
opcode("DELETE_GLOBAL")(lambda f, i: _delete_from(f, f.globals, i.value))
opcode("DELETE_NAME")(lambda f, i: _delete_from(f, f.namespace, i.value))


@opcode("SETUP_ANNOTATIONS")
def setup_annotations(f: Frame, i: Instruction) -> None:
    if _push_from(f, f.namespace, "__annotations__"):
        f.stack.pop()
    else:
        operations.set_item(f.machine, f.namespace, "__annotations__", {})


# ----- Attributes

replaces(1, "LOAD_ATTR")(lambda m, i, value: attributes.get(m, value, i.value))
opcode("LOAD_METHOD")(lambda f, i: f.stack.extend((attributes.get(f.machine, f.stack.pop(), i.value), NULL)))
opcode("STORE_ATTR")(lambda f, i: attributes.assign(f.machine, f.stack.pop(), i.value, f.stack.pop()))
opcode("DELETE_ATTR")(lambda f, i: attributes.assign(f.machine, f.stack.pop(), i.value, MISSING))


@opcode("LOAD_SUPER_ATTR")
def load_super_attr(f: Frame, i: Instruction) -> None:
    make_super, *arguments = f.pop(3)
    proxy = f.machine.invoke(make_super, *(arguments if i.arg & 2 else ()))
    f.stack.append(attributes.get(f.machine, proxy, i.value))
    if i.arg & 1:  # a call follows
        f.stack.append(NULL)


# ----- Imports


@opcode("IMPORT_NAME")
def import_name(f: Frame, i: Instruction) -> None:
    level, names = f.pop(2)
    f.stack.append(f.machine.import_module(i.value, f.globals, names, level))


@opcode("IMPORT_FROM")
def import_from(f: Frame, i: Instruction) -> None:
    module = f.stack[-1]
    value = attributes.find(f.machine, module, i.value)
    if value is MISSING:  # during a circular import, a submodule is not yet an attribute of its package
        value = sys.modules.get(f"{module.__name__}.{i.value}", MISSING)
    if value is MISSING:
        raise ImportError(f"cannot import name '{i.value}' from '{module.__name__}'", name=module.__name__)
    f.stack.append(value)


def import_star(m: Machine, module: Any) -> None:
    assert m.frame is not None
    names = attributes.find(m, module, "__all__")
    if names is MISSING:
        names = [name for name in operations.each(m, m.invoke(vars, module)) if not name.startswith("_")]
    for name in operations.each(m, names):
        operations.set_item(m, m.frame.namespace, name, attributes.get(m, module, name))


opcode("IMPORT_STAR")(lambda f, i: import_star(f.machine, f.stack.pop()))
