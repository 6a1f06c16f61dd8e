"""Spell guards as the steps that `native.c` takes. Whatever it has no operation for, it asks of Python."""

from __future__ import annotations

import array
import enum
import functools
import gc
import itertools
import re
import struct
import sys
import types
from collections.abc import Sequence
from typing import Any

from sferic.checking.walking import as_function
from sferic.interpreter.native import class_dict, mro
from sferic.ir.printer import Constant
from sferic.ir.private.torch_private import TensorBase
from sferic.tracing.guard_list import KEY_ADDRESS
from sferic.tracing.prologue import Guards
from sferic.tracing.sources import Source


class Operation(enum.IntEnum):
    """`native.c` says what each does."""

    ITEM = enum.auto()
    ATTRIBUTE = enum.auto()
    INSTANCE_DICT = enum.auto()
    CALL = enum.auto()
    IS_TRUE = enum.auto()
    IS_FALSE = enum.auto()
    IS = enum.auto()
    HAS_ADDRESS = enum.auto()
    EQUALS = enum.auto()
    HAS_TYPE = enum.auto()
    IS_EMPTY = enum.auto()
    IS_VALUE = enum.auto()
    HAS_LENGTH = enum.auto()
    HAS_KEYS = enum.auto()
    LACKS = enum.auto()
    LACKS_ALL = enum.auto()
    SAME_OBJECT = enum.auto()  # only `shortcut.c` makes this one and the next two
    SAME_WORD = enum.auto()
    REMEMBERED = enum.auto()
    ARE_DISTINCT = enum.auto()  # from here on they take a list, as CALL does
    HAS_LAYOUT = enum.auto()
    RETURN = enum.auto()


_HAS_TYPE = "type({}) is {}"
# By template: the operation, and which of the guard's operands it takes. The others repeat the first.
_TESTS = {
    "{}": (Operation.IS_TRUE, (0,)),
    "not {}": (Operation.IS_FALSE, (0,)),
    "{} is {}": (Operation.IS, (0, 1)),
    KEY_ADDRESS: (Operation.HAS_ADDRESS, (0, 1)),
    "{} == {}": (Operation.EQUALS, (0, 1)),
    _HAS_TYPE: (Operation.HAS_TYPE, (0, 1)),
    "type({}) is {} and not {}": (Operation.IS_EMPTY, (0, 1)),
    "type({}) is {} and {} == {}": (Operation.IS_VALUE, (0, 1, 3)),
    "len({}) == {}": (Operation.HAS_LENGTH, (0, 1)),
    "tuple({}) == {}": (Operation.HAS_KEYS, (0, 1)),
    "{} not in {}": (Operation.LACKS, (1, 0)),
    "{}.keys().isdisjoint({})": (Operation.LACKS_ALL, (0, 1)),
}
_ATTRIBUTE = re.compile(r"\{\}\.(\w+)")
_CALL = re.compile(r"\{\}\((\{\}(, \{\})*)?\)")
# A test of an attribute, or of what a method or a query returns.
_TEST_OF_PART = re.compile(r"(not (?!.* ))?(\{\}(?:\.\w+)?(?:\(\))?)( is \{\}| == \{\})?")
_DISTINCT = re.compile(r"len\(set\(map\(id, \((\{\}, )+\)\)\)\) == \d+")
_TUPLE_OF_SIZES = re.compile(r"\([\d{}*, ]*\)")
# What follows from the few words in which torch keeps a tensor's layout.
_LAYOUT = {
    "shape",
    "stride",
    "dtype",
    "device",
    "is_cpu",
    "is_neg",
    "is_conj",
    "layout",
    "requires_grad",
}

_STEP = struct.Struct("@B4iPQ")  # a `Step` of native.c
_STEPS_AHEAD = 24  # how far that looks ahead, also at the end


class Steps:
    """An operand is a place among a call's values, or if it is negative among the constants."""

    def __init__(self, guards: Guards) -> None:
        self._places = {source: place for place, source in enumerate(guards.parameters)}
        self.value_count = len(self._places)
        self.lists = array.array("i")  # the operands of steps that have many
        self.packed = bytearray()
        self.layouts: dict[Any, int] = {}  # which remembered layout each test goes by
        self._constants: dict[int, tuple[int, Any]] = {}
        self._classes: dict[Source, type] = {}
        self._tuples: dict[Any, int] = {}
        for tensor, group in itertools.groupby(guards.conditions, self._tensor_of):
            if tensor is None:
                for guard in group:
                    self._test(guard.template, guard.operands)
            else:
                self._test_layout(tensor, list(group))
        self._add(Operation.RETURN, 0, *self._listed(guards.results))
        self.packed += bytes(_STEP.size * _STEPS_AHEAD)

    def constants(self) -> tuple[Any, ...]:
        return tuple(value for _, value in reversed(self._constants.values()))

    def _add(self, operation: Operation, a: int, b: int = 0, c: int = 0, target: int = 0) -> None:
        self.packed += _STEP.pack(operation, target, a, b, c, 0, 0)

    # ----- Values

    def _place(self, operand: Any) -> int:
        if type(operand) is not Source:
            value = operand.value if type(operand) is Constant else operand
            return self._constants.setdefault(id(value), (~len(self._constants), value))[0]
        if operand not in self._places:
            self._places[operand] = self._load(operand.template, operand.operands)
        return self._places[operand]

    def _listed(self, operands: Sequence[Any]) -> tuple[int, int]:
        places = [self._place(operand) for operand in operands]
        self.lists.extend(places)
        return len(self.lists) - len(places), len(places)

    def _load(self, template: str, operands: Sequence[Any]) -> int:
        if template == "{}[{}]":
            container, key = operands
            return self._value(Operation.ITEM, self._place(_dict_behind(container)), self._place(key))
        if template == "{}.__closure__[{}]":
            return self._load("{}[{}]", [Source("{}.__closure__", operands[0]), operands[1]])
        if template == "{}.__dict__" and _has_plain_dict(self._classes.get(operands[0], object)):
            return self._value(Operation.INSTANCE_DICT, self._place(operands[0]))
        if match := _ATTRIBUTE.fullmatch(template):
            name = sys.intern(match[1])
            return self._value(Operation.ATTRIBUTE, self._place(operands[0]), self._place(name))
        if _CALL.fullmatch(template):
            return self._call(operands[0], operands[1:])
        if not _TUPLE_OF_SIZES.fullmatch(template):
            return self._call(as_function(template, len(operands)), operands)
        if (key := (template, *map(self._place, operands))) not in self._tuples:  # as a cache's layers share
            self._tuples[key] = self._call(as_function(template, len(operands)), operands)
        return self._tuples[key]

    def _call(self, function: Any, operands: Sequence[Any]) -> int:
        return self._value(Operation.CALL, self._place(function), *self._listed(operands))

    def _value(self, operation: Operation, a: int, b: int = 0, c: int = 0) -> int:
        self._add(operation, a, b, c, target=self.value_count)
        self.value_count += 1
        return self.value_count - 1

    # ----- Tests

    def _test(self, template: str, operands: Sequence[Any]) -> None:
        if template in _TESTS:
            operation, positions = _TESTS[template]
            first, *others = (operands[position] for position in positions)
            if operation is Operation.HAS_TYPE:
                self._classes[first] = others[0]
            elif operation in (Operation.LACKS, Operation.LACKS_ALL):
                first = _dict_behind(first)
            self._add(operation, self._place(first), *map(self._place, others))
        elif match := _TEST_OF_PART.fullmatch(template):
            negation, part, comparison = match.groups("")
            self._test(f"{negation}{{}}{comparison}", [Source(part, operands[0]), *operands[1:]])
        elif _DISTINCT.fullmatch(template):
            self._add(Operation.ARE_DISTINCT, 0, *self._listed(operands))
        else:
            self._add(Operation.IS_TRUE, self._load(template, operands))

    def _tensor_of(self, guard: Source) -> Source | None:
        """The tensor whose layout the guard is about, if it is, and torch itself gives the answer."""
        if (name := _attribute_tested(guard.template)) not in _LAYOUT:
            return None
        tensor, *others = guard.operands
        if any(type(each) is Source and not _TUPLE_OF_SIZES.fullmatch(each.template) for each in others):
            return None
        return tensor if _owner(self._classes.get(tensor, object), name) is TensorBase else None

    def _test_layout(self, tensor: Source, guards: list[Source]) -> None:
        """Python runs these guards only for a layout other than the last one to pass the same guards."""
        template = " and ".join(guard.template for guard in guards)
        operands = [operand for guard in guards for operand in guard.operands]
        expected = [operand for guard in guards for operand in guard.operands[1:]]
        varies = any(type(operand) is Source for operand in expected)
        # Sizes that vary are new in each call, so the tensors that are to have the same ones share a memory.
        sizes = [(Source, self._place(each)) if type(each) is Source else each for each in expected]
        key = (template, self._classes[tensor], *sizes) if varies else len(self.packed)
        test = self._place(as_function(template, len(operands)))
        start, count = self._listed(operands)
        self.lists.extend([self.layouts.setdefault(key, len(self.layouts)), varies])
        self._add(Operation.HAS_LAYOUT, test, start, count)


@functools.lru_cache(maxsize=1024)
def _attribute_tested(template: str) -> str:
    match = _TEST_OF_PART.fullmatch(template)
    return match[2].strip("{}.()") if match else ""


def _owner(cls: type, name: str) -> type | None:
    return next((base for base in mro(cls) if name in class_dict(base)), None)


def _has_plain_dict(cls: type) -> bool:
    """Whether `__dict__` gives what CPython keeps for an instance, and runs no other code."""
    owner = _owner(cls, "__dict__")
    is_usual = owner is not None and type(class_dict(owner)["__dict__"]) is types.GetSetDescriptorType
    return is_usual and _owner(cls, "__getattribute__") is object and type not in mro(cls)


def _dict_behind(operand: Any) -> Any:
    """A class shows its attributes through a proxy, which has no version."""
    if type(operand) is Constant and type(operand.value) is types.MappingProxyType:
        (mapping,) = gc.get_referents(operand.value)
        return Constant(mapping, operand.hint) if type(mapping) is dict else operand
    return operand
