"""Functions that the user has the tracer call in place of others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from sferic.interpreter.lookasides.table import Lookasides

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

Replacement = TypeVar("Replacement", bound=Callable[..., Any])

REPLACEMENTS: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by id, with the function to keep that id valid


def register_lookaside(fn: Callable[..., Any]) -> Callable[[Replacement], Replacement]:
    """A decorator for a function that is traced wherever jitted code calls `fn`.

    Use it to give a function that cannot be traced, such as one written in C, a version in Python and
    torch. It applies to traces made from now on. Inside the replacement, `fn` is itself.
    """
    if not callable(fn):
        raise TypeError(f"register_lookaside takes the function to replace, got {fn!r}")

    def register(replacement: Replacement) -> Replacement:
        REPLACEMENTS[id(fn)] = fn, replacement
        return replacement

    return register


def add_lookasides(table: Lookasides) -> None:
    for fn, replacement in REPLACEMENTS.values():
        table(fn, with_original=True)(functools.partial(_call, replacement))


def _call(replacement: Any, fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    with m.lookasides.without_rows_for(fn):
        return m.call(m.provenance.pin(replacement).value, args, kwargs)
