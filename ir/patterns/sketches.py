"""Run a pattern once on blanks, to learn which operations lead from its parameters to its result.

Sizes and dtypes are not known yet, so a sketch serves only to find where the pattern may stand.
"""

from __future__ import annotations

import dataclasses
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from sferic.ir.aten.operators import call_symbol
from sferic.ir.patterns.spellings import family
from sferic.ir.tree import leaves, map_leaves

_QUERIES = {"shape", "size", "ndim", "dim", "numel", "dtype", "device"}
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHER_OPERATORS = ["neg", "abs", "invert", "getitem", "eq", "ne", "lt", "le", "gt", "ge"]


@dataclasses.dataclass(eq=False)
class Parameter:
    name: str


@dataclasses.dataclass(eq=False)
class Step:
    """One operation. Its arguments are steps, parameters and constants, or containers of those."""

    family: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_tensor: bool  # for certain, unlike `x.shape[0] // 2` or `1 - p`


def sketch(pattern: Callable[..., Any]) -> tuple[list[Parameter], Step]:
    if not inspect.isfunction(pattern):
        raise TypeError(f"a pattern must be a Python function, such as `lambda x: x.sin()`, got {pattern!r}")
    declared = inspect.signature(pattern).parameters.values()
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in declared):
        raise TypeError(f"the pattern {pattern.__name__} may only have positional parameters, without `*`")
    parameters = [Parameter(p.name) for p in declared]
    last = _unwrapped(pattern(*map(_Blank, parameters)))
    if not isinstance(last, Step):
        raise ValueError(f"the pattern {pattern.__name__} must return the result of one torch operation")
    used = _behind(last)
    if unused := [p.name for p in parameters if p not in used]:
        raise ValueError(f"the result of the pattern {pattern.__name__} does not depend on `{unused[0]}`")
    return parameters, last


def _behind(last: Step) -> set[Step | Parameter]:
    seen: set[Step | Parameter] = set()
    waiting = [last]
    while waiting:
        step = waiting.pop()
        fresh = set(leaves((step.args, step.kwargs), (Step, Parameter))) - seen
        seen |= fresh
        waiting += [node for node in fresh if isinstance(node, Step)]
    return seen


class _Blank:
    """Stands for any value, and answers each operation with a blank for its result."""

    def __init__(self, node: Step | Parameter) -> None:
        self._node = node

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Blank:
        return _apply(call_symbol(fn).name, args, kwargs or {}, is_tensor=True)

    def __getattr__(self, name: str) -> _Blank:
        if name.startswith("__"):
            raise AttributeError(name)
        return _apply(name, (self,), {}, is_tensor=name not in _QUERIES)

    def __call__(self, *args: Any, **kwargs: Any) -> _Blank:
        method = self._node
        if not isinstance(method, Step):
            raise TypeError(f"a pattern cannot call its parameter `{method.name}`")
        return _apply(method.family, (*method.args, *args), kwargs, method.is_tensor)

    def __iter__(self) -> Iterator[_Blank]:
        """Only the assignment in `a, b = x.chunk(2)` can say how many items there are."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise TypeError("a pattern cannot loop over a value or use `*` on it; write `a, b = ...`")
        return (_operator("getitem")(self, position) for position in range(count))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write()

    def __bool__(self) -> NoReturn:
        raise TypeError("a pattern cannot branch on its parameters; put the condition in `when=`")

    def __float__(self) -> float:
        return 1.0  # for `math.sqrt(x.shape[-1])`: the numbers in a sketch are never compared


def _unwrapped(tree: Any) -> Any:
    return map_leaves(lambda blank: blank._node, tree, _Blank)


def _apply(name: str, args: Any, kwargs: Any, is_tensor: bool) -> _Blank:
    if name.endswith("_") and not name.endswith("__"):
        _refuse_write()
    return _Blank(Step(family(name), _unwrapped(tuple(args)), _unwrapped(kwargs), is_tensor))


def _operator(name: str) -> Callable[..., _Blank]:
    def method(*operands: Any) -> _Blank:
        is_tensor = any(step.is_tensor for step in leaves(_unwrapped(operands), Step))
        return _apply(name, operands, {}, is_tensor)

    return method


def _refuse_write(*operands: Any) -> NoReturn:
    raise TypeError("a pattern cannot change a tensor in place")


for _name in _ARITHMETIC:
    setattr(_Blank, f"__{_name}__", _operator(_name))
    setattr(_Blank, f"__r{_name}__", _operator(_name))
    setattr(_Blank, f"__i{_name}__", _refuse_write)
for _name in _OTHER_OPERATORS:
    setattr(_Blank, f"__{_name}__", _operator(_name))
