"""Let torch compute with Symbolic numbers, as the nodes behind its SymInt, SymFloat and SymBool.

Torch's C++ asks a node's methods by name. Gradient formulas and composite operators then pass sizes on
without reading them, and whatever they do read becomes a guard.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir import sizes
from sferic.ir.layout import Layout, stride_order
from sferic.ir.sizes import COMPARISONS, Symbolic, is_float

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Comparison:
    """A truth value that nothing has asked for yet."""

    def __init__(self, symbol: str, left: Any, right: Any) -> None:
        self.parts, self.solver = (symbol, left, right), sizes.solver_of(left, right)
        self.value = COMPARISONS[symbol](sizes.current_value(left), sizes.current_value(right))

    def known(self) -> bool | None:
        return self.solver.known(*self.parts)

    def decide(self, is_assertion: bool = False) -> bool:
        return self.solver.decide(*self.parts, is_assertion=is_assertion)

    def assume(self, default: bool) -> bool:
        """For torch's code that is right either way, or checks later. Data then needs no branch."""
        if self.known() is None and self.solver.depends_on_data(*self.parts[1:]):
            return default
        return self.decide()


class Combination:
    """`any` of the parts if `dominant` is True, and otherwise `all`."""

    def __init__(self, dominant: bool, parts: Sequence[Any]) -> None:
        self.dominant, self.parts = dominant, parts
        self.value = self._combine([part.value for part in parts])

    def _combine(self, answers: Any) -> Any:
        return (any if self.dominant else all)(answers)

    def known(self) -> bool | None:
        answers = [part.known() for part in self.parts]
        return self.dominant if self.dominant in answers else None if None in answers else not self.dominant

    def decide(self, is_assertion: bool = False) -> bool:
        if (answer := self.known()) is not None:
            return answer
        deciding = [part for part in self.parts if part.value is self.dominant][:1] or self.parts
        return self._combine([part.decide(is_assertion) for part in deciding])

    def assume(self, default: bool) -> bool:
        ordered = sorted(self.parts, key=lambda part: part.value is not self.dominant)
        answer = self.known()
        return self._combine(part.assume(default) for part in ordered) if answer is None else answer


class Negation:
    def __init__(self, part: Any) -> None:
        self.part, self.value = part, not part.value

    def known(self) -> bool | None:
        return None if (answer := self.part.known()) is None else not answer

    def decide(self, is_assertion: bool = False) -> bool:
        return not self.part.decide()

    def assume(self, default: bool) -> bool:
        return not self.part.assume(not default)


def _truth(value: bool) -> Combination:
    return Combination(not value, ())


def compare(symbol: str, left: Any, right: Any) -> Any:
    if type(left) is Symbolic or type(right) is Symbolic:
        return Comparison(symbol, left, right)
    return _truth(COMPARISONS[symbol](left, right))


def is_likely(left: Any, symbol: str, right: Any) -> bool:
    """The guarded answer if inputs decide it. If data does, False unless there is a proof."""
    return compare(symbol, left, right).assume(False)


def _is_packed(shape: Sequence[Any], strides: Sequence[Any], fastest_first: Sequence[int]) -> bool:
    expected = 1
    for dim in fastest_first:
        if not sizes.surely(strides[dim], "==", expected):
            is_harmless = is_likely(shape[dim], "==", 1) or is_likely(strides[dim], "==", expected)
            if not is_harmless:
                return False
        expected *= shape[dim]
    return True


def _looks_channels_last(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    """The order of strides is the same in every call, so the hints can tell."""
    reach = 0
    for dim in order:
        if not shape[dim] or not strides[1] or strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def _layout_query(answer: Any, rank: int | None = None) -> Any:
    def method(self: Node, shape: Sequence[Node], strides: Sequence[Node]) -> Node:
        fits = rank in (None, len(shape))
        return Node(_truth(fits and answer([n.content for n in shape], [n.content for n in strides])))

    return method


def _is_channels_last(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    return _is_packed(shape, strides, _channels_last_order(len(shape)))


def _has_channels_last_strides(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    hints = [list(map(sizes.hint, numbers)) for numbers in (shape, strides)]
    return _looks_channels_last(hints[0], hints[1], _channels_last_order(len(shape)))


def _arithmetic(operation: Any) -> Any:
    return lambda self, *others: Node(operation(self.content, *(other.content for other in others)))


def _comparison(symbol: str) -> Any:
    return lambda self, other: Node(compare(symbol, self.content, other.content))


def call(function: Any, name: str, *arguments: Any) -> Any:
    """`function(*arguments)`, which a trace spells with `name`."""
    if not any(type(argument) is Symbolic for argument in arguments):
        return function(*arguments)
    solver = sizes.solver_of(*arguments)
    is_extreme = name in ("min", "max")
    return sizes.abbreviated((solver.extreme if is_extreme else solver.call)(name, *arguments))


def as_float(number: Any) -> Any:
    if is_float(number):
        return number
    return call(float, "float", number) if sizes.fits(number, sizes.FLOAT_LIMITS) else float(number)


def is_finite(number: Any) -> bool:
    return not is_float(number) or abs(number) < math.inf


def rounding(function: Any, name: str) -> Any:
    def rounded(number: Any) -> Any:
        if not is_float(number):
            return number
        if type(number := sizes.simplified(number)) is not Symbolic or not is_finite(number):
            return function(float(number))  # which may raise
        return sizes.abbreviated(number.solver.rounded(name, number))

    return rounded


class Node:
    """`content` is a number, Symbolic or not, or a truth value."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def is_bool(self) -> bool:
        return not sizes.is_number(self.content)

    def is_float(self) -> bool:
        return is_float(self.content)

    def is_int(self) -> bool:
        return not self.is_bool() and not self.is_float()

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def wrap_int(self, value: Any) -> Node:
        return Node(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> Node:
        return Node(_truth(value))

    def clone(self) -> Node:
        return self

    def str(self) -> str:
        """Only for error messages, which the user never sees: eager runs the call again and raises."""
        return repr(self.hint)

    _graph_repr = str

    @property
    def hint(self) -> Any:
        return self.content.value if self.is_bool() else sizes.current_value(self.content)

    _hint = hint

    def maybe_as_int(self) -> int | None:
        number = sizes.simplified(self.content)
        return number if type(number) is int else None

    def guard_int(self, *where: Any) -> Any:
        return sizes.fixed(self.content)

    guard_float = int_ = guard_int

    def guard_bool(self, *where: Any) -> bool:
        return self.content.decide()

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *where: Any) -> bool:
        return self.content.decide(is_assertion=True)

    def guard_or_false(self, *where: Any) -> bool:
        return self.content.assume(False)

    def guard_or_true(self, *where: Any) -> bool:
        return self.content.assume(True)

    def statically_known_true(self, *where: Any) -> bool:
        return self.content.known() is True

    def sym_sum(self, terms: Sequence[Node]) -> Node:
        return Node(sizes.running_totals(term.content for term in terms)[-1])

    add = _arithmetic(lambda a, b: sizes.abbreviated(a + b))
    sub = _arithmetic(lambda a, b: a - b)
    mul = _arithmetic(lambda a, b: a * b)
    mod = _arithmetic(lambda a, b: a % b)
    truediv = float_truediv = int_truediv = _arithmetic(lambda a, b: a / b)
    floordiv = int_floordiv = _arithmetic(lambda a, b: a // b)
    pow = float_pow = pow_by_natural = _arithmetic(lambda a, b: a**b)
    neg = _arithmetic(lambda a: -a)
    abs = _arithmetic(abs)
    sym_min = _arithmetic(lambda a, b: call(min, "min", a, b))
    sym_max = _arithmetic(lambda a, b: call(max, "max", a, b))
    sym_float = _arithmetic(as_float)
    sym_sqrt = _arithmetic(lambda a: call(math.sqrt, "math.sqrt", a))
    floor = _arithmetic(rounding(math.floor, "math.floor"))
    ceil = _arithmetic(rounding(math.ceil, "math.ceil"))
    trunc = sym_int = _arithmetic(rounding(int, "int"))
    eq, ne, lt, le, gt, ge = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))
    sym_or = or_ = _arithmetic(lambda a, b: Combination(True, (a, b)))
    sym_and = and_ = _arithmetic(lambda a, b: Combination(False, (a, b)))
    sym_not = _arithmetic(Negation)
    sym_ite = _arithmetic(lambda condition, a, b: a if condition.decide() else b)

    is_contiguous = _layout_query(
        lambda shape, strides: (
            _is_packed(shape, strides, range(len(shape))[::-1]) or is_likely(math.prod(shape), "==", 0)
        )
    )
    is_non_overlapping_and_dense = _layout_query(
        lambda shape, strides: _is_packed(shape, strides, stride_order(shape, strides))
    )
    is_channels_last_contiguous_2d = _layout_query(_is_channels_last, 4)
    is_channels_last_contiguous_3d = _layout_query(_is_channels_last, 5)
    is_channels_last_strides_2d = _layout_query(_has_channels_last_strides, 4)
    is_channels_last_strides_3d = _layout_query(_has_channels_last_strides, 5)

    # Torch's Python helpers reach past the node, to its expression and to the environment that decides it.

    @property
    def expr(self) -> Node:
        return self

    shape_env = expr
    free_symbols: frozenset[Any] = frozenset()  # so that they ask, and do not reason about sympy's symbols

    def _maybe_evaluate_static(self, node: Node) -> bool | None:
        return node.content.known()

    def evaluate_sym_node(self, node: Node, size_oblivious: bool = False, fallback_value: Any = None) -> bool:
        return node.content.decide() if fallback_value is None else node.content.assume(fallback_value)


def to_torch(number: Any) -> Any:
    number = sizes.simplified(number)
    if type(number) is not Symbolic:
        return number
    return (torch.SymFloat if number.is_float else torch.SymInt)(Node(number))


def from_torch(number: Any) -> Any:
    """A Symbolic or plain number for a SymInt or a SymFloat of ours, and a guarded bool for a SymBool."""
    node = getattr(number, "node", None)
    if type(node) is not Node:
        return number
    return node.guard_bool() if node.is_bool() else sizes.simplified(node.content)


def layout_of(tensor: torch.Tensor) -> Layout:
    """Unlike `Layout.of`, this takes tensors with symbolic sizes."""
    return Layout.of(tensor).evaluated(from_torch)
