"""Decide what a row of a kernel is: the variables that its reductions and scans leave independent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sferic.executors.kernels.elements import Cut
from sferic.executors.kernels.form import Expr
from sferic.executors.kernels.index import Var, iterations
from sferic.executors.toolkit import LONG_REDUCTION
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import hint


def row_variables(variables: Sequence[Var], exprs: list[Expr], anchor: TensorProxy) -> tuple[Var, ...] | None:
    """None if nothing is reduced or scanned. What needs other rows is cut."""
    every = frozenset(variables)
    reductions = [expr for expr in exprs if expr.op == "reduce"]
    scans = {expr: expr.index.free for expr in exprs if expr.op == "scan" and expr.index}
    if not reductions and not scans:
        return None
    # The anchor's own reduction cannot be cut, so it decides. Next comes the last scan along the anchor.
    if own := [reduction.free for reduction in reductions if reduction.origin is anchor]:
        outer = frozenset[Var]().union(*own)
    elif along := [scanned for scanned in scans.values() if scanned <= every]:
        outer = every - along[-1]
    else:
        outer = max((r.free for r in reductions[::-1] if r.free <= every), key=_work)
    is_serial = not outer and _work(variables) >= LONG_REDUCTION
    loops = {every - outer, *(frozenset(reduction.detail[1]) for reduction in reductions)}
    misfits = [reduction for reduction in reductions if reduction.free != outer or is_serial]
    misfits += [scan for scan, over in scans.items() if over not in loops or scan.free != outer | over]
    if cuts := {misfit.origin for misfit in misfits if misfit.origin} - {anchor}:
        raise Cut(*cuts)
    return tuple(var for var in variables if var in outer)


def _work(variables: Iterable[Var]) -> int:
    return hint(iterations(variables))
