"""What a trace assumes about its variables."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sferic.ir.sizes import Spelling

if TYPE_CHECKING:
    from sferic.ir.location import Location
    from sferic.ir.proxies import NumberProxy
    from sferic.ir.symbols import BoundSymbol

working_on: contextvars.ContextVar[BoundSymbol | None] = contextvars.ContextVar("working_on", default=None)


@contextmanager
def assuming_for(bound: BoundSymbol) -> Iterator[None]:
    """A condition that a pass adds inside the block is put down to this line, or to the one around it."""
    token = working_on.set(working_on.get() or bound)
    try:
        yield
    finally:
        working_on.reset(token)


@dataclasses.dataclass(eq=False)
class Condition:
    """The prologue checks one on inputs alone, and the trace checks one on data.

    Eager raises if an assertion does not hold. For any other condition it takes another path.
    One that `defines` a variable needs no check: the trace assigns the expression to that variable.
    """

    spelling: Spelling
    location: Location | None
    is_assertion: bool = False
    defines: NumberProxy | None = None

    @property
    def variables(self) -> tuple[NumberProxy, ...]:
        return tuple(dict.fromkeys(self.spelling.variables))

    @property
    def depends_on_data(self) -> bool:
        return self.defines is not None or any(variable.is_from_data for variable in self.spelling.variables)

    @property
    def is_programs_own(self) -> bool:
        """Whether the program's Python has branched on it, and no operator or pass."""
        return self.location is not None and not (self.location.operator or self.is_assertion or self.defines)

    def __str__(self) -> str:
        return str(self.spelling)


class Undecided(Exception):
    """A comparison depends on data, where a new branch of the trace would cost more than it gains."""
