"""Where in the user's program something happened."""

from __future__ import annotations

import os
from typing import NamedTuple


class _Line(NamedTuple):
    filename: str
    line: int


class Location(_Line):
    """A file and a line of the user's. It compares and unpacks as that pair, whatever else is known."""

    module: str | None  # the path of the innermost nn.Module that was running, such as "layers.1.mlp"
    inside: Location | None  # the line of torch or of the standard library that the user's line had reached
    operator: str | None  # the call of torch's that was being made

    def __new__(
        cls,
        filename: str,
        line: int,
        module: str | None = None,
        inside: Location | None = None,
        operator: str | None = None,
    ) -> Location:
        self = super().__new__(cls, filename, line)
        self.module, self.inside, self.operator = module, inside, operator
        return self

    def of_operator(self, operator: str) -> Location:
        return Location(self.filename, self.line, self.module, self.inside, operator)

    def heading(self) -> str:
        """For a comment in a trace, such as "layers.1.mlp, model.py:40"."""
        place = f"{os.path.basename(self.filename)}:{self.line}"
        return f"{self.module}, {place}" if self.module else place

    def in_full(self) -> str:
        """Such as "`view` at model.py:40, in layers.1.mlp, inside torch/nn/modules/flatten.py:55"."""
        parts = [f"`{self.operator}` at {self}" if self.operator else str(self)]
        parts += [f"in {self.module}"] if self.module else []
        parts += [f"inside {self.inside}"] if self.inside else []
        return ", ".join(parts)

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"
