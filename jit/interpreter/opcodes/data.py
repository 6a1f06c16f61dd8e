"""Opcodes for operators, containers and strings."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from sferic.interpreter import operations
from sferic.interpreter.bytecode import COUNTS_EXTRA_VALUES, Instruction
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.opcodes.table import natively, opcode, replaces
from sferic.interpreter.operations import BINARY, binary, each, truth, unary

replaces(2, "BINARY_OP", "COMPARE_OP")(lambda m, i, a, b: binary(m, BINARY[i.value], a, b))
replaces(2, "COMPARE_TO_BOOL")(lambda m, i, a, b: truth(m, binary(m, BINARY[i.value], a, b)))
replaces(2, "IS_OP")(lambda m, i, a, b: m.compare_identity(a, b) != bool(i.arg))
replaces(2, "CONTAINS_OP")(
    lambda m, i, item, container: operations.contains(m, container, item) != bool(i.arg)
)
replaces(1, "TO_BOOL")(lambda m, i, value: truth(m, value))
replaces(1, "UNARY_NOT")(lambda m, i, value: not truth(m, value))
replaces(1, "UNARY_NEGATIVE")(lambda m, i, value: unary(m, operator.neg, "__neg__", value))
replaces(1, "UNARY_POSITIVE")(lambda m, i, value: unary(m, operator.pos, "__pos__", value))
replaces(1, "UNARY_INVERT")(lambda m, i, value: unary(m, operator.invert, "__invert__", value))

replaces(2, "BINARY_SUBSCR")(lambda m, i, container, key: operations.get_item(m, container, key))
replaces(3, "BINARY_SLICE")(
    lambda m, i, container, *bounds: operations.get_item(m, container, slice(*bounds))
)
opcode("DELETE_SUBSCR")(lambda f, i: operations.delete_item(f.machine, *f.pop(2)))


@opcode("STORE_SUBSCR")
def store_subscript(f: Frame, i: Instruction) -> None:
    value, container, key = f.pop(3)
    operations.set_item(f.machine, container, key, value)


@opcode("STORE_SLICE")
def store_slice(f: Frame, i: Instruction) -> None:
    value, container, start, stop = f.pop(4)
    operations.set_item(f.machine, container, slice(start, stop), value)


# ----- Containers

opcode("BUILD_TUPLE")(lambda f, i: f.stack.append(tuple(f.pop(i.arg))))
opcode("BUILD_LIST")(lambda f, i: f.stack.append(f.pop(i.arg)))
opcode("BUILD_SET")(lambda f, i: f.stack.append(f.machine.invoke(set, f.pop(i.arg))))
opcode("BUILD_SLICE")(lambda f, i: f.stack.append(slice(*f.pop(i.arg))))
opcode("BUILD_STRING")(lambda f, i: f.stack.append(f.machine.call_native(str.join, ("", f.pop(i.arg)), {})))
replaces(1, "LIST_TO_TUPLE")(lambda m, i, items: tuple(items))


def _fill(f: Frame, mapping: dict[Any, Any], items: Any) -> dict[Any, Any]:
    for key, value in items:
        f.machine.call_native(dict.__setitem__, (mapping, key, value), {})
    return mapping


@opcode("BUILD_MAP")
def build_map(f: Frame, i: Instruction) -> None:
    items = f.pop(2 * i.arg)
    f.stack.append(_fill(f, {}, zip(items[::2], items[1::2])))


@opcode("BUILD_CONST_KEY_MAP")
def build_const_key_map(f: Frame, i: Instruction) -> None:
    *values, keys = f.pop(i.arg + 1)
    f.stack.append(dict(zip(keys, values)))


def _grows(name: str, method: Any, count: int = 1) -> None:
    @opcode(name)
    def grow(f: Frame, i: Instruction) -> None:
        operands = f.pop(count)
        f.machine.invoke(method, f.stack[-i.arg], *operands)


_grows("LIST_APPEND", list.append)
_grows("LIST_EXTEND", list.extend)
_grows("SET_ADD", set.add)
_grows("SET_UPDATE", set.update)
_grows("MAP_ADD", dict.__setitem__, count=2)


@opcode("DICT_UPDATE", "DICT_MERGE")
def dict_update(f: Frame, i: Instruction) -> None:
    items = operations.mapping_items(f.machine, f.stack.pop())
    for key, _ in items:
        if i.name == "DICT_MERGE" and key in f.stack[-i.arg]:
            raise TypeError(f"got multiple values for keyword argument '{key}'")
    _fill(f, f.stack[-i.arg], items)


def _unpack(f: Frame, most: int | None) -> list[Any]:
    m, value = f.machine, f.stack.pop()
    cls = m.type_of(value)
    if m.lookup(cls, "__iter__") is MISSING and m.lookup(cls, "__getitem__") is MISSING:
        raise TypeError(f"cannot unpack non-iterable {cls.__name__} object")
    return list(itertools.islice(each(m, value), most))


@opcode("UNPACK_SEQUENCE")
def unpack_sequence(f: Frame, i: Instruction) -> None:
    value, items = f.stack[-1], _unpack(f, i.arg + 1)
    if len(items) > i.arg and COUNTS_EXTRA_VALUES and type(value) in (list, tuple, dict):
        raise ValueError(f"too many values to unpack (expected {i.arg}, got {len(value)})")
    if len(items) > i.arg:
        raise ValueError(f"too many values to unpack (expected {i.arg})")
    if len(items) < i.arg:
        raise ValueError(f"not enough values to unpack (expected {i.arg}, got {len(items)})")
    f.stack += reversed(items)


@opcode("UNPACK_EX")
def unpack_with_star(f: Frame, i: Instruction) -> None:
    items, before, after = _unpack(f, None), i.arg & 0xFF, i.arg >> 8
    if len(items) < before + after:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
        )
    end = len(items) - after
    f.stack += reversed([*items[:before], items[before:end], *items[end:]])


# ----- Formatted strings

_CONVERSIONS = (None, str, repr, ascii)

replaces(1, "CONVERT_VALUE")(lambda m, i, value: m.invoke(_CONVERSIONS[i.arg], value))
replaces(1, "FORMAT_SIMPLE")(lambda m, i, value: operations.format_value(m, value))
replaces(2, "FORMAT_WITH_SPEC")(lambda m, i, value, spec: operations.format_value(m, value, spec))


@opcode("FORMAT_VALUE")
def format_value(f: Frame, i: Instruction) -> None:
    spec = f.stack.pop() if i.arg & 4 else ""
    convert, value = _CONVERSIONS[i.arg & 3], f.stack.pop()
    f.stack.append(
        operations.format_value(f.machine, f.machine.invoke(convert, value) if convert else value, spec)
    )


opcode("BUILD_INTERPOLATION")(lambda f, i: natively(f, i, 2 + (i.arg & 1)))
opcode("BUILD_TEMPLATE")(lambda f, i: natively(f, i, 2))
