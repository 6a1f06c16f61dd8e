"""Choose where to break a call that cannot be traced, so that only one line of it runs as it is."""

from __future__ import annotations

import types
from collections.abc import Iterator, Sequence

import torch

from sferic.interpreter.attributes import CELL_CONTENTS, is_empty
from sferic.interpreter.frame import Frame
from sferic.ir.errors import Abort
from sferic.ir.reasons import Category
from sferic.tracing import places
from sferic.tracing.cuts import Cut

# Modes, locks and process groups last beyond a line, so no piece after it could be traced either.
_OF_ONE_LINE = (Category.HOST, Category.STATE, Category.TENSOR, Category.AUTOGRAD)


def candidates(cause: Abort, frames: Sequence[Frame]) -> Iterator[Cut]:
    """The best first. `frames` are those that tracing has stopped in, from the innermost.

    A function without tensors, such as a progress bar's, has nothing to compile and is left whole.
    """
    if cause.reason.category in _OF_ONE_LINE:
        for frame in frames:
            if places.is_users(frame.code.co_filename) and (frame is frames[-1] or _has_tensors(frame)):
                yield Cut(frame.code, frame.position - 1)


def _has_tensors(frame: Frame) -> bool:
    values = [*list.__iter__(frame.variables), *frame.stack]  # which guards nothing
    cells = [value for value in values if type(value) is types.CellType]
    values += [cell.cell_contents for cell in cells if not is_empty(cell, CELL_CONTENTS)]
    return any(issubclass(type(value), (torch.Tensor, torch.nn.Module)) for value in values)
