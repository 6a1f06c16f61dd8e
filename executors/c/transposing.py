"""Print a nest that writes along its rows and reads a tensor that lies across them.

Read where it lies, each element of such a tensor costs a cache line. So a band is first turned into rows.
"""

from __future__ import annotations

from sferic.executors.c import expressions
from sferic.executors.c.expressions import TYPES
from sferic.executors.c.nests import ByRows
from sferic.executors.kernels.form import Expr, Nest, Store
from sferic.executors.kernels.index import Var
from sferic.ir.sizes import can_rely_on, hint, is_one, is_zero

_BAND, _COLUMNS_AHEAD = 16, 48
_MOST_BYTES = 2**18  # of the bands, which must stay in the cache
_FEWEST_ELEMENTS, _SHORTEST_ROW = 2**16, 32


def crossing_loads(nest: Nest) -> list[Expr]:
    """The loads to turn. There are none if the nest is better printed in another way."""
    loops = nest.loops
    if not nest.outer or not loops or any(loop.variables != loops[0].variables[-1:] for loop in loops):
        return []
    row, column = nest.outer[-1], loops[0].variables[0]
    if hint(nest.rows * column.extent) < _FEWEST_ELEMENTS or hint(row.extent) < _BAND:
        return []
    statements = [statement for loop in loops for statement in loop.body]
    stores = [statement for statement in statements if isinstance(statement, Store)]
    if (
        not stores
        or not all(is_one(s.index.stride(column)) for s in stores)
        or hint(column.extent) < _SHORTEST_ROW
    ):
        return []
    loads = list(dict.fromkeys(s for s in statements if isinstance(s, Expr) and _crosses(s, row, column)))
    column_bytes = _BAND * sum(load.dtype.itemsize for load in loads)
    return loads if loads and can_rely_on(column.extent, "<=", _MOST_BYTES // column_bytes) else []


def _crosses(expr: Expr, row: Var, column: Var) -> bool:
    if expr.op != "load" or expr.index is None or expr.inputs:
        return False
    along = expr.index.stride(column)
    return is_one(expr.index.stride(row)) and not is_zero(along) and not is_one(along)


class ByTransposedRows(ByRows):
    def emit(self) -> None:
        *slow, row = self.nest.outer
        (self._column,), rows = self.nest.loops[0].variables, self.spell(row.extent)
        self._bands = {load: f"band{i}" for i, load in enumerate(crossing_loads(self.nest))}
        each_row = f"for (i64 {row.name} = top; {row.name} < bottom; {row.name}++)"
        self._place = f"[{row.name} - top][{self._column.name}]"
        with self.tasks(slow, f"(({rows} + {_BAND - 1}) / {_BAND})"):
            self.lines.add(
                f"i64 top = {_BAND} * tile, bottom = top + {_BAND} < {rows} ? top + {_BAND} : {rows};"
            )
            for load, band in self._bands.items():
                assert load.index is not None
                tensor, pitch = self._tensors[load.detail], self._column.extent + _BAND
                ahead = self.address(load.index.shifted(_COLUMNS_AHEAD * load.index.stride(self._column)))
                self.lines.add(self.room.declare(TYPES[load.dtype][1], band, _BAND, pitch))
                with self.counting([self._column]):
                    self.lines.add(f"{{ i64 {row.name} = bottom - 1; FETCH({tensor} + {ahead}); }}")
                    self.lines.add(f"{each_row} {band}{self._place} = {tensor}[{self.address(load.index)}];")
            with self.block(each_row):
                self.row()

    def _value(self, expr: Expr) -> str:
        if expr in self._bands:
            return expressions.from_memory(self._bands[expr] + self._place, expr.dtype)
        return super()._value(expr)
