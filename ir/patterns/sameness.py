"""Decide whether a pattern, recorded on values of a trace, computes what some lines of that trace do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.aten.operators import named_arguments
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.patterns.driver import Block
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import Symbolic, fixed, is_float, is_number, surely
from sferic.ir.symbols import BoundSymbol, Level

aten = torch.ops.aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
_EXACT_AS_FLOAT = 2**24

Inner = dict[Proxy, Proxy]  # from what the pattern's call has made so far, to what the trace's call has


class Sameness:
    """In each comparison the pattern's side comes first. Both sides share the captured proxies."""

    def __init__(self, recorded: Sequence[BoundSymbol], block: Block) -> None:
        self._ours, self._theirs = Block(recorded).producers, block.producers
        self._answers: dict[tuple[BoundSymbol, BoundSymbol], bool] = {}

    @property
    def lines(self) -> set[BoundSymbol]:
        """The trace's lines that have been found in the pattern."""
        return {line for (_, line), is_same in self._answers.items() if is_same}

    def of_values(self, a: Any, b: Any, inner: Inner, among_floats: bool = False) -> bool:
        if isinstance(a, Proxy) or isinstance(b, Proxy):
            if not (isinstance(a, Proxy) and isinstance(b, Proxy)):
                return False
            return inner[a] is b if a in inner else self._of_proxies(a, b)
        if is_number(a) and is_number(b):
            return _are_same_numbers(a, b, among_floats)
        if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
            is_alike = len(a) == len(b) and isinstance(a, list) == isinstance(b, list)  # as indices differ
            return is_alike and all(self.of_values(x, y, inner, among_floats) for x, y in zip(a, b))
        if type(a) is not type(b):
            return False
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(self.of_values(a[k], b[k], inner, among_floats) for k in a)
        if isinstance(a, slice):
            return self.of_values((a.start, a.stop, a.step), (b.start, b.stop, b.step), inner)
        if isinstance(a, torch.Tensor):  # the numbers in `torch.tensor(...)`
            return a.dtype == b.dtype and self.of_values(a.tolist(), b.tolist(), inner)
        return a is b or (isinstance(a, (str, complex, torch.device)) and repr(a) == repr(b))

    def _of_proxies(self, a: Proxy, b: Proxy) -> bool:
        ours, theirs = self._ours.get(a), self._theirs.get(b)
        if ours is None or theirs is None:
            return a is b
        if (ours, theirs) not in self._answers:
            self._answers[ours, theirs] = self._of_lines(ours, theirs)
        return self._answers[ours, theirs] and ours.results.index(a) == theirs.results.index(b)

    def _of_lines(self, a: BoundSymbol, b: BoundSymbol) -> bool:
        if len(a.results) != len(b.results):
            return False
        if a.mode and b.mode and (a.mode.grad, a.mode.autocast) != (b.mode.grad, b.mode.autocast):
            return False
        # One call may come down to other operators where it needs gradients, so equal calls are enough.
        is_same_call = a.sym.fn == b.sym.fn and self.of_values((a.args, a.kwargs), (b.args, b.kwargs), {})
        return (is_same_call or self._of_parts(a, b)) and all(
            isinstance(x, TensorProxy) and isinstance(y, TensorProxy) and x.layout.is_same(y.layout)
            for x, y in zip(a.results, b.results)
        )

    def _of_parts(self, a: BoundSymbol, b: BoundSymbol) -> bool:
        """Two spellings are one operation if they come down to the same operators."""
        if _only_rearranges(a) and _only_rearranges(b):  # as `x.T` and `x.t()` do; their layouts decide
            return self.of_values(a.operands, b.operands, {})
        ours, theirs = (live_bound_symbols([*line.operators()], line.results) for line in (a, b))
        inner: Inner = {}
        for x, y in zip(ours, theirs):
            if not self._of_operators(x, y, inner):
                return False
            inner.update(zip(x.results, y.results))
        return len(ours) == len(theirs) and [inner.get(result) for result in a.results] == b.results

    def _of_operators(self, a: BoundSymbol, b: BoundSymbol, inner: Inner) -> bool:
        op = a.sym.fn
        if op is not b.sym.fn or not isinstance(op, OpOverload) or b.sym.level is not Level.ATEN:
            return False
        ours, theirs = (named_arguments(op, line.args, line.kwargs) for line in (a, b))
        orders = [ours]
        if op in _COMMUTATIVE and surely(ours.get("alpha", 1), "==", 1):
            orders.append(ours | {"self": ours["other"], "other": ours["self"]})
        tensors = [p for line in (a, b) for p in line.operands or line.results]
        among_floats = all(isinstance(p, TensorProxy) and p.dtype.is_floating_point for p in tensors)
        return any(self.of_values(order, theirs, inner, among_floats) for order in orders)


def _only_rearranges(line: BoundSymbol) -> bool:
    return line.is_view and all(op.sym.fn is not aten.detach.default for op in line.operators())


def _are_same_numbers(a: Any, b: Any, among_floats: bool) -> bool:
    """A number that may change is compared with a constant under a guard. Among floats, 2 is 2.0."""
    is_same_kind = (is_float(a), isinstance(a, bool)) == (is_float(b), isinstance(b, bool))
    if type(a) is Symbolic and type(b) is Symbolic:
        return a is b or (is_same_kind and not is_float(a) and surely(a, "==", b))
    if not (is_same_kind or among_floats) or (Symbolic in (type(a), type(b)) and a != b):
        return False
    a, b = fixed(a), fixed(b)
    if is_same_kind:
        return repr(a) == repr(b)  # which tells -0.0 from 0.0, and finds NaN
    return abs(a) <= _EXACT_AS_FLOAT and repr(float(a)) == repr(float(b))
