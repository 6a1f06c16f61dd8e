"""Warnings and their filters. The epilogue repeats both, in order."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sferic.interpreter import operations
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.stdlib.output import caller

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


_python_warnings: Any = warnings  # its private functions have no stubs


class _Filters(Tracker):
    """The filters that the program has put in front of the caller's. They really apply while tracing."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.added: list[Any] = []
        self.blocks: list[tuple[Any, int]] = []  # each with the number of filters from before it

    def open_block(self) -> Any:
        """A real block. Closing it takes back all that was done inside."""
        (real := warnings.catch_warnings()).__enter__()
        self.m.journal.on_undo(real.__exit__, None, None, None)
        return real

    def finish(self) -> None:
        if self.blocks:
            raise Abort(Reason.WARNINGS_LEFT_OPEN)


@lookaside(warnings.catch_warnings.__enter__, with_original=True)
def _enter_block(fn: Any, m: Tracer, block: Any) -> None:
    if m.provenance.find(block) is not None or block._record:
        raise Abort(Reason.WARNINGS_RECORDED)
    filters, options = m.ambient.tracker(_Filters), block._filter
    block._filter = None  # the epilogue adds it apart
    filters.blocks.append((filters.open_block(), len(filters.added)))
    m.journal.record(fn, block)
    if options is not None:
        m.invoke(warnings.simplefilter, *options)


@lookaside(warnings.catch_warnings.__exit__, with_original=True)
def _leave_block(fn: Any, m: Tracer, block: Any, *error: Any) -> None:
    filters = m.ambient.tracker(_Filters)
    if not filters.blocks:
        raise Abort(Reason.WARNINGS_UNPAIRED)
    real, count = filters.blocks.pop()
    real.__exit__(None, None, None)
    del filters.added[count:]
    m.journal.record(fn, block, None, None, None)


@lookaside(_python_warnings._add_filter, with_original=True)
def _add_filter(fn: Any, m: Tracer, /, *item: Any, append: bool) -> None:
    m.exposure.deeply((item, append))
    if item[0] == "error":
        raise Abort(Reason.WARNINGS_ARE_ERRORS)
    filters = m.ambient.tracker(_Filters)
    filters.added += [] if append else [item]
    if not filters.blocks:
        filters.open_block()
    fn(*item, append=append)
    m.journal.record(fn, *item, append=append)


@lookaside(warnings.warn)
def _warn(m: Tracer, /, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
    frame, category = caller(m, stacklevel), type(message) if isinstance(message, Warning) else category
    text, category = operations.to_text(m, str, message), category or UserWarning
    where = frame.code.co_filename, frame.instruction.line
    warning = text, category, frame.globals.get("__name__", ""), where[1]
    is_settled = _action(m.ambient.tracker(_Filters).added, *warning) is not None
    if not is_settled and m.provenance.poll(_is_error, warning, {}):
        raise message if isinstance(message, Warning) else m.invoke(category, message)
    m.journal.record(_warn_from, text, category, *where, frame.globals)


def _action(filters: Sequence[Any], text: str, category: type[Warning], module: str, line: int) -> str | None:
    def matches(pattern: Any, subject: str) -> bool:
        return pattern is None or bool(pattern == subject if type(pattern) is str else pattern.match(subject))

    for action, texts, base, modules, number in filters:
        is_of_kind = issubclass(category, base) and number in (0, line)
        if is_of_kind and matches(texts, text) and matches(modules, module):
            return action
    return None


def _is_error(*warning: Any) -> bool:
    return _action(warnings.filters, *warning) == "error"


def _warn_from(text: str, category: type[Warning], filename: str, line: int, globals_: Any) -> None:
    registry = globals_.setdefault("__warningregistry__", {})
    warnings.warn_explicit(text, category, filename, line, globals_.get("__name__"), registry)
