"""Find the real layout that a symbolic one stands for, while a trace's results are put to use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sferic.ir.layout import Layout
from sferic.ir.proxies import NumberProxy
from sferic.ir.sizes import Symbolic


def variables_in(layouts: Iterable[Layout]) -> list[NumberProxy]:
    sizes = (size for layout in layouts for size in (*layout.shape, *layout.strides))
    return list(
        dict.fromkeys(v for size in sizes if type(size) is Symbolic for v in size.spelling().variables)
    )


def evaluator(layout: Layout, variables: Sequence[NumberProxy]) -> Callable[[Sequence[Any]], Layout]:
    """A function from the variables' values to the layout, whose offset it leaves out."""
    if layout.is_static:
        static = layout.evaluated()._replace(offset=0)
        return lambda values: static

    def spell(sizes: Sequence[Any]) -> str:
        parts = (
            size.spelling().fill(lambda v: f"values[{variables.index(v)}]")
            if type(size) is Symbolic
            else size
            for size in sizes
        )
        return f"({''.join(f'{part}, ' for part in parts)})"

    namespace = {"Layout": Layout, "dtype": layout.dtype, "device": layout.device, "math": math}
    return eval(
        f"lambda values: Layout({spell(layout.shape)}, {spell(layout.strides)}, dtype, device)", namespace
    )
