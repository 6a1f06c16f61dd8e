"""Symbolic floats for the parameters that torch's C++ takes as plain doubles, such as dropout's `p`.

Parsing the arguments would fix such a float. So torch is given a marker instead: a double that no program
holds. Wherever it reaches an operator, in the call or in its gradient, the symbolic float takes its place.

That is right only if torch treats all values in a range alike, and computes nothing from the double but what
is listed here. `tests/shapes/test_doubles.py` checks each row against the installed torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sferic.ir.private import torch_private
from sferic.ir.sizes import Symbolic, fixed
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbolic.traced import is_traced, traced
from sferic.ir.tree import map_leaves


class Row(NamedTuple):
    """It covers all floats that a function is given."""

    lower: float
    upper: float
    derive: Callable[[Any, Any], tuple[Any, ...]] = lambda value, first_argument: ()


def _smoothing(value: Any, scores: Any) -> tuple[Any, ...]:
    return 1 - value, value / fixed(scores.sferic_proxy.shape[min(1, scores.dim() - 1)])


def _rows(row: Row, names: str) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


_POSITIVE = Row(0, math.inf)
ROWS = {
    **_rows(
        Row(0, 1, lambda p, _: (1 - p, 1 / (1 - p))),
        "dropout dropout_ dropout1d dropout2d dropout3d feature_dropout native_dropout "
        "scaled_dot_product_attention multi_head_attention_forward",
    ),
    **_rows(Row(0, 1), "bernoulli bernoulli_"),
    **_rows(Row(0, 1, _smoothing), "cross_entropy"),
    **_rows(Row(-math.inf, math.inf), "uniform_ margin_ranking_loss hinge_embedding_loss"),
    **_rows(
        _POSITIVE,
        "normal normal_ exponential_ huber_loss smooth_l1_loss "
        "layer_norm group_norm batch_norm instance_norm",
    ),
    **dict.fromkeys((torch_private.FUSED_ADAM, torch_private.FUSED_ADAMW), _POSITIVE),
    **dict.fromkeys((torch_private.FUSED_SGD, torch_private.FUSED_ADAGRAD), _POSITIVE),
}
_NOT_PASSED_ON = ("scale",)  # attention may take its root
_FIRST_MARKER, _SPACING = 0.2718093517264409, 1.7320511e-9


class Doubles:
    def __init__(self) -> None:
        self._meanings: dict[float, Any] = {}

    def marked(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments of a call to a function in `ROWS`, with markers. Their ranges become guards."""
        row = ROWS[name]

        def mark(value: Any) -> Any:
            number = from_torch(value) if is_traced(value) else None
            if type(number) is not Symbolic or not number.is_float or number.solver.depends_on_data(number):
                return value
            if not row.lower < number < row.upper:
                return value
            marker = _FIRST_MARKER + len(self._meanings) * _SPACING
            self._meanings[marker] = number
            self._meanings.update(zip(row.derive(marker, args[0]), row.derive(number, args[0])))
            return marker

        return (
            tuple(map(mark, args)),
            {key: value if key in _NOT_PASSED_ON else mark(value) for key, value in kwargs.items()},
        )

    def unmarked(self, tree: Any) -> Any:
        """An operator's arguments."""
        if not self._meanings:
            return tree
        return map_leaves(lambda value: traced(self._meanings.get(value, value)), tree, float)
