"""Functions that the user has the tracer call in place of others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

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
