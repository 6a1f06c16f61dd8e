"""Print a scatter of whole rows, which may meet in one row of the target.

Each thread looks at every index, and takes the rows that go to its own part of the target. So no two threads
store to one element, and the values arrive in the program's order, however many threads there are.
"""

from __future__ import annotations

from sferic.executors.c.nests import ByRows
from sferic.executors.kernels.form import Expr, Nest, Store, reachable
from sferic.executors.kernels.index import Affine
from sferic.ir.sizes import is_zero

_BATCH = 128  # rows that are sorted out at a time, without a branch for each
_STRETCH = 512  # rows that start within so many elements have one owner, and may share cache lines


def meeting_rows(nest: Nest) -> Store | None:
    scatters = (s for s in nest.statements() if isinstance(s, Store) and not s.index.is_plain)
    return next((s for s in scatters if any(is_zero(s.index.stride(var)) for var in nest.outer)), None)


class ByOwners(ByRows):
    def emit(self) -> None:
        store, rows = meeting_rows(self.nest), self.spell(self.nest.rows)
        assert store is not None
        start = store.index.substitute(dict.fromkeys(self.nest.loops[0].variables, Affine()))
        with self.block(f"for (i64 base = 0; base < {rows}; base += {_BATCH})"):
            self.lines.add(
                f"i64 own[{_BATCH}], count = 0, end = base + {_BATCH} < {rows} ? base + {_BATCH} : {rows};"
            )
            with self.block("for (i64 task = base; task < end; task++)"):
                self.unflatten("task", self.nest.outer)
                for expr in reachable(atom for atom, _ in start.terms if isinstance(atom, Expr)):
                    self.statement(expr)
                self.lines.add(
                    f"u32 scrambled = (u64)({self.address(start)}) / {_STRETCH} * 0x9E3779B9u;",
                    "own[count] = task;",
                    "count += (i64)((u64)scrambled * parts >> 32) == part;",
                )
            with self.block("for (i64 taken = 0; taken < count; taken++)"):
                self.unflatten("own[taken]", self.nest.outer)
                self.row()
