"""Python's operators and protocols, so that special methods written in Python are interpreted."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from sferic.interpreter import attributes
from sferic.interpreter.frame import MISSING
from sferic.interpreter.native import is_builtin_class, is_native, mro

if TYPE_CHECKING:
    from sferic.interpreter.machine import Machine

SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})


class Binary(NamedTuple):
    symbol: str
    native: Any
    method: str
    reflected: str


_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"@": "matmul", "<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor"},
}
_COMPARISONS = {"<": "lt gt", "<=": "le ge", ">": "gt lt", ">=": "ge le", "==": "eq eq", "!=": "ne ne"}

BINARY: dict[str, Binary] = {}
for _symbol, _name in _ARITHMETIC.items():
    BINARY[_symbol] = Binary(_symbol, getattr(operator, f"__{_name}__"), f"__{_name}__", f"__r{_name}__")
    BINARY[f"{_symbol}="] = Binary(f"{_symbol}=", getattr(operator, f"__i{_name}__"), f"__i{_name}__", "")
for _symbol, _names in _COMPARISONS.items():
    _name, _mirror = _names.split()
    BINARY[_symbol] = Binary(_symbol, getattr(operator, _name), f"__{_name}__", f"__{_mirror}__")


def binary(m: Machine, op: Binary, a: Any, b: Any) -> Any:
    if type(a) in SCALARS and type(b) in SCALARS:
        return op.native(a, b)
    if not op.reflected:
        method = m.lookup(m.type_of(a), op.method)
        result = NotImplemented if method is MISSING else m.call_special(method, a, b)
        return binary(m, BINARY[op.symbol[:-1]], a, b) if result is NotImplemented else result
    is_comparison = op.symbol in _COMPARISONS
    if is_comparison and type(a) is type(b) and type(a) in (list, tuple) and compares_in_python(m, (a, b)):
        return op.native(*([Compared(m, item) for item in each(m, items)] for items in (a, b)))
    names = ("__eq__",) if op.symbol == "!=" else ()  # the default `!=` asks `==`
    if not any(m.override(x, n) for x, name in ((a, op.method), (b, op.reflected)) for n in (name, *names)):
        return m.call_native(op.native, (a, b), {})
    left, right = m.type_of(a), m.type_of(b)
    attempts = [(a, op.method, b)]
    if is_comparison or left is not right:
        attempts.append((b, op.reflected, a))
    is_subclass = left is not right and left in mro(right)
    if is_subclass and (is_comparison or m.lookup(right, op.reflected) is not m.lookup(left, op.reflected)):
        attempts.reverse()
    elif issubclass(left, (list, tuple, str, bytes)) and op.symbol in "+*" and not m.override(a, op.method):
        attempts.reverse()  # concatenation and repetition come after the other operand's arithmetic
    for value, name, other in attempts:
        method = m.lookup(m.type_of(value), name)
        if method is not MISSING and (result := m.call_special(method, value, other)) is not NotImplemented:
            return result
    if op.symbol in ("==", "!="):
        return m.compare_identity(a, b) == (op.symbol == "==")
    operands = f"'{left.__name__}' and '{right.__name__}'"
    if is_comparison:
        raise TypeError(f"'{op.symbol}' not supported between instances of {operands}")
    raise TypeError(f"unsupported operand type(s) for {op.symbol}: {operands}")


class Compared:
    """Has C compare `value` in the interpreter. `item` is what the value is the key of."""

    def __init__(self, m: Machine, value: Any, item: Any = None) -> None:
        self._machine, self.value, self.item = m, value, item

    def _compare(self, symbol: str, other: Compared) -> bool:
        m, a, b = self._machine, self.value, other.value
        return (symbol == "==" and m.compare_identity(a, b)) or truth(m, binary(m, BINARY[symbol], a, b))

    __eq__, __lt__, __le__, __gt__, __ge__ = (
        lambda self, other, symbol=symbol: self._compare(symbol, other)
        for symbol in ("==", "<", "<=", ">", ">=")
    )

    def __repr__(self) -> str:
        return to_text(self._machine, repr, self.value)


def compares_in_python(m: Machine, value: Any, depth: int = 4) -> bool:
    """The depth is limited because a list may hold itself."""
    if type(value) in (list, tuple):
        items = m.call_native(tuple, (value,), {})
        return depth > 0 and any(compares_in_python(m, item, depth - 1) for item in items)
    return any(m.override(value, name) for name in ("__eq__", "__lt__", "__gt__"))


def unary(m: Machine, native: Any, name: str, value: Any, *args: Any) -> Any:
    """`native(value, *args)`, which calls the special method `name`."""
    if (method := m.override(value, name)) is not None:
        return m.call_special(method, value, *args)
    return m.call_native(native, (value, *args), {})


def _through_class(m: Machine, native: Any, name: str, value: Any, *args: Any) -> Any:
    """Like `unary`, but also a method in C is called by its own name, which tells the tracer what it does."""
    method = m.lookup(m.type_of(value), name)
    if method is MISSING or method is None:
        return m.call_native(native, (value, *args), {})
    return m.call(method, (value, *args), {}) if is_native(method) else m.call_special(method, value, *args)


def truth(m: Machine, value: Any) -> bool:
    if type(value) in SCALARS:
        return bool(value)
    if (cls := m.type_of(value)) is str:  # it only passes for one, and its length is more than is asked
        return m.call_native(bool, (value,), {})
    if m.lookup(cls, "__bool__") is not MISSING:
        result = _through_class(m, bool, "__bool__", value)
        if type(result) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
        return result
    return m.lookup(cls, "__len__") is MISSING or length(m, value) > 0


def length(m: Machine, value: Any) -> int:
    result = operator.index(_through_class(m, len, "__len__", value))
    if result < 0:
        raise ValueError("__len__() should return >= 0")
    return result


def get_item(m: Machine, container: Any, key: Any) -> Any:
    cls = m.type_of(container)
    method = m.lookup(cls, "__getitem__")
    is_generic_class = method is MISSING and isinstance(container, type) and container is not type
    if is_generic_class and (hook := attributes.find(m, container, "__class_getitem__")) is not MISSING:
        return m.invoke(hook, key)
    return _through_class(m, operator.getitem, "__getitem__", container, key)


def set_item(m: Machine, container: Any, key: Any, value: Any) -> None:
    _through_class(m, operator.setitem, "__setitem__", container, key, value)


def delete_item(m: Machine, container: Any, key: Any) -> None:
    _through_class(m, operator.delitem, "__delitem__", container, key)


def contains(m: Machine, container: Any, item: Any) -> bool:
    method = m.lookup(m.type_of(container), "__contains__")
    if method is not MISSING:
        return truth(m, _through_class(m, operator.contains, "__contains__", container, item))
    return any(
        m.compare_identity(x, item) or truth(m, binary(m, BINARY["=="], x, item)) for x in each(m, container)
    )


def iterate(m: Machine, value: Any) -> Any:
    """`iter(value)`"""
    if m.lookup(m.type_of(value), "__iter__") is MISSING and m.override(value, "__getitem__"):
        return iter(_Indexed(m, value))
    iterator = _through_class(m, iter, "__iter__", value)
    if m.lookup(type(iterator), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type '{type(iterator).__name__}'")
    return iterator


class _Indexed:
    """Lets CPython's own iterator walk a sequence whose `__getitem__` is interpreted."""

    def __init__(self, m: Machine, sequence: Any) -> None:
        self._machine, self._sequence = m, sequence

    def __getitem__(self, index: int) -> Any:
        return get_item(self._machine, self._sequence, index)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._sequence,), 0)


def advance(m: Machine, iterator: Any) -> Any:
    """`next(iterator)`"""
    return unary(m, next, "__next__", iterator)


def each(m: Machine, iterable: Any) -> Iterator[Any]:
    """An iterator that C may consume, while any Python behind it is still interpreted."""
    return _drain(m, iterate(m, iterable))


def _drain(m: Machine, iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = advance(m, iterator)
        except StopIteration:
            return
        yield item


def iterator_behind(value: Any) -> Any:
    """What an unfinished result of `each` takes its items from, or else None."""
    frame = value.gi_frame if type(value) is types.GeneratorType else None
    return frame.f_locals["iterator"] if frame is not None and frame.f_code is _drain.__code__ else None


def iterates_in_python(m: Machine, value: Any) -> bool:
    cls = m.type_of(value)
    if is_builtin_class(cls):
        return m.is_hidden_from_c(value)
    if m.lookup(cls, "__iter__") is MISSING:
        return m.override(value, "__getitem__") is not None
    return m.override(value, "__iter__") is not None


def mapping_items(m: Machine, mapping: Any) -> list[tuple[Any, Any]]:
    """The items as `**mapping` and `dict(mapping)` find them."""
    if isinstance(mapping, dict) and m.lookup(type(mapping), "__iter__") is dict.__iter__:
        return list(m.call_native(dict.items, (mapping,), {}))
    keys = attributes.find(m, mapping, "keys")
    if keys is MISSING:
        raise TypeError(f"'{m.type_of(mapping).__name__}' object is not a mapping")
    return [(key, get_item(m, mapping, key)) for key in list(each(m, m.invoke(keys)))]


def to_text(m: Machine, convert: Any, value: Any) -> str:
    """`str(value)` or `repr(value)`"""
    name = "__repr__"
    if convert is str and m.lookup(m.type_of(value), "__str__") is not object.__str__:
        name = "__str__"
    text = unary(m, convert, name, value)
    if not isinstance(text, str):
        raise TypeError(f"{name} returned non-string (type {type(text).__name__})")
    return text


def format_value(m: Machine, value: Any, spec: str = "") -> str:
    if not spec and m.lookup(m.type_of(value), "__format__") is object.__format__:
        return to_text(m, str, value)
    return unary(m, format, "__format__", value, spec)
