"""Choose the calls to trace, so that an export covers what its examples stand for."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable

from sferic.exporting.calls import ExampleCall
from sferic.exporting.examples import Example
from sferic.exporting.exploring import Exploration, Gap
from sferic.exporting.folder import ExportError
from sferic.exporting.preparing import Preparations
from sferic.ir.errors import UnsupportedError

_MOST_SUCCESSORS = 4  # a list that each call appends to never settles
_MOST_LISTED = 5


def covering(
    calls: list[ExampleCall], example_of: Callable[[ExampleCall], Example], all_dynamic: bool
) -> list[Example]:
    outlines: set[str] = set()
    firsts = []
    for given, call in ((own, copy) for own in calls for copy in own.copies(all_dynamic)):
        first = example_of(call)
        first.capture.check_apart_from(given)
        for example in _with_successors(first, example_of, outlines):
            if not all_dynamic and (fixed := ", ".join(example.fixed_marks())):
                message = f"Sferic: sizes that are marked as dynamic are fixed in the export: {fixed}"
                warnings.warn(message, stacklevel=3)
            firsts.append(example)
    alike = {kind: [each for each in firsts if each.kind == kind] for kind in {each.kind for each in firsts}}
    explorations = [Exploration(first, alike[first.kind], example_of) for first in firsts]
    examples = _printable(explorations)
    _warn_of([gap for each in explorations for gap in each.gaps(examples)])
    return examples


def _printable(explorations: list[Exploration]) -> list[Example]:
    """Without the variants that an export cannot hold, as one that changes Python state which others read."""
    kept = [each.examples[0] for each in explorations]
    variants = [example for each in explorations for example in each.examples[1:]]
    if not variants or _can_print(kept + variants):
        return kept + variants
    for variant in variants:
        kept += [variant] if _can_print([*kept, variant]) else []
    return kept


def _can_print(examples: list[Example]) -> bool:
    drafts, preparations = [example.draft() for example in examples], Preparations()
    try:
        for draft in drafts:
            draft.function("draft", drafts, preparations)
    except ExportError:
        return False
    return True


def _warn_of(gaps: list[Gap]) -> None:
    instances: dict[str, str] = {}
    for gap in gaps:
        instances.setdefault(gap.assumption, gap.instance and f", unlike in a call with {gap.instance}")
    if listed := [assumption + instance for assumption, instance in instances.items()]:
        rest = f"; and {len(listed) - _MOST_LISTED} more things" if len(listed) > _MOST_LISTED else ""
        warnings.warn(
            f"Sferic: the export assumes that {'; and that '.join(listed[:_MOST_LISTED])}{rest}. "
            "Other calls will raise. To cover one, add it to `more_examples`.",
            stacklevel=4,
        )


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
