"""Choose the calls to trace, so that an export covers what its examples stand for."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

from sferic.exporting.calls import ExampleCall
from sferic.exporting.examples import Example
from sferic.exporting.folder import ExportError
from sferic.ir.errors import UnsupportedError

_MOST_SUCCESSORS = 4  # a list that each call appends to never settles


def covering(
    calls: list[ExampleCall], example_of: Callable[[ExampleCall], Example], all_dynamic: bool
) -> Iterator[Example]:
    outlines: set[str] = set()
    for given, call in ((own, copy) for own in calls for copy in own.copies(all_dynamic)):
        first = example_of(call)
        first.capture.check_apart_from(given)
        for example in _with_successors(first, example_of, outlines):
            if not all_dynamic and (fixed := ", ".join(example.fixed_marks())):
                message = f"Sferic: sizes that are marked as dynamic are fixed in the export: {fixed}"
                warnings.warn(message, stacklevel=3)
            yield example
            for smaller in example.call.with_ones(example.symbolic_sizes()):
                with contextlib.suppress(ExportError, UnsupportedError):  # it may not take a size of 1
                    yield example_of(smaller)


def _with_successors(
    example: Example, example_of: Callable[[ExampleCall], Example], outlines: set[str]
) -> list[Example]:
    """A call that changes its arguments is made again with what it leaves, until that brings nothing new."""
    examples = [example]
    with contextlib.suppress(ExportError, UnsupportedError):  # it may not take what it leaves
        for _ in range(_MOST_SUCCESSORS):
            last = examples[-1]
            if (successor := last.successor()) is None:
                break
            outlines.add(last.call.outline())
            if (outline := successor.outline()) == last.call.outline():
                break
            if (general := last.call.as_dynamic_as(successor)).outline() == outline:
                examples[-1] = example_of(general)
            elif outline not in outlines:
                examples.append(example_of(successor))
            else:
                break
    return examples
