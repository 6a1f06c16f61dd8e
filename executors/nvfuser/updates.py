"""Which writes a fusion can make where their targets lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sferic.executors.toolkit import Views
from sferic.ir import prims
from sferic.ir.sizes import are_same
from sferic.ir.symbols import BoundSymbol

_AT_ONE_PLACE = (prims.cast, prims.copy, prims.full, prims.write)


def can_update_in_place(parts: Sequence[BoundSymbol], outputs: Sequence[Any]) -> bool:
    """Only if one thread both reads and writes each element: nvFuser orders nothing between threads."""
    targets = {target.storage: target for part in parts for target in part.writes}
    shape = next(iter(targets.values())).shape
    views = Views(part for part in parts if part.sym.fn is prims.view)
    working: list[Any] = [part for part in parts if part not in views]
    made = {part.output for part in working}

    def is_read_in_place(tensor: Any) -> bool:
        base: Any = views.base(tensor)
        if (target := targets.get(tensor.storage)) is not None:
            return base is views.base(target) and tensor.layout.is_same(target.layout)
        return base not in made or tensor.layout.is_same(base.layout)

    return (
        all(part.sym.fn in _AT_ONE_PLACE or isinstance(part.sym.fn, prims.Elementwise) for part in working)
        and all(are_same(tensor.shape, shape) for tensor in (*targets.values(), *outputs))
        and all(target.layout.is_dense for target in targets.values())
        and all(is_read_in_place(tensor) for part in working for tensor in part.operands)
    )
