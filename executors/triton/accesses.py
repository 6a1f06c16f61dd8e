"""What a nest's loads and stores say about how to lay it over a block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sferic.executors.kernels.form import Expr, Nest, Store
from sferic.executors.kernels.index import Affine, Var, iterations
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import hint


class Access(NamedTuple):
    tensor: TensorProxy
    position: Affine

    @property
    def elements(self) -> int:
        """How many distinct elements it touches."""
        return min(hint(iterations(self.position.free)), hint(self.tensor.layout.span))

    def runs_along(self, var: Var) -> bool:
        return abs(hint(self.position.stride(var))) == 1


def accesses(statements: Iterable[Expr | Store]) -> Iterator[Access]:
    for statement in statements:
        if isinstance(statement, Store):
            yield Access(statement.tensor, statement.index)
        elif statement.op == "load" and statement.index is not None:
            yield Access(statement.detail, statement.index)


def main_accesses(nest: Nest) -> list[Access]:
    """Those that touch about the most elements. The rest are broadcast, and stay in the cache."""
    found = list(accesses(nest.statements()))
    most = max(access.elements for access in found)
    # A symbolic size may be 0 in the traced call.
    return [access for access in found if 2 * access.elements > most or access.elements == most]


def vector_length(nest: Nest) -> int:
    """How many elements a thread needs so that each of the main accesses moves 16 bytes."""
    return max(4, 16 // min(access.tensor.dtype.itemsize for access in main_accesses(nest)))


def with_fastest_last(variables: Iterable[Var], among: Iterable[Access]) -> tuple[Var, ...] | None:
    """The variables, ending with one along which an access runs through memory. None if there is none."""
    variables = tuple(variables)
    for access in among:
        for var in filter(access.runs_along, variables):
            return (*(other for other in variables if other is not var), var)
    return None
