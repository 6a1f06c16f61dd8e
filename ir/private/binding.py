"""Bind torch's private names so that Sferic still imports when a new release lacks one.

A name that is looked up while Sferic is imported goes through one of these functions. One that a function
looks up as it runs need not: tracing falls back to eager on its own errors.
"""

from __future__ import annotations

import pkgutil
import warnings
from typing import Any

import torch

MISSING_REQUIRED: list[str] = []  # while this has a name, nothing is compiled


def required(path: str) -> Any:
    """For a name without which no trace can be trusted."""
    if (found := find(path)) is None:
        MISSING_REQUIRED.append(path)
        return _placeholder(path)
    return found


def optional(path: str, loss: str, substitute: Any = None) -> Any:
    """`loss` ends the warning. A substitute does the same job by public means."""
    if (found := find(path)) is None:
        warnings.warn(f"Sferic finds no `{path}` in torch {torch.__version__}, so {loss}.", stacklevel=2)
        return _placeholder(path) if substitute is None else substitute
    return found


def watched(path: str) -> Any:
    """For a function or an operator that Sferic recognises in programs, and does not call by itself."""
    return optional(path, "code that uses its successor may run untraced or unfused")


def find(path: str) -> Any:
    """None if this release lacks the name."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _placeholder(path: str) -> type:
    """A class serves as a key, as a base, in `isinstance` and as an operator, and matches nothing."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"torch {torch.__version__} has no `{path}`")

    methods = dict.fromkeys(("__new__", "__enter__", "__exit__"), refuse)
    return type(path.rpartition(".")[2], (), {**methods, "name": staticmethod(lambda: path)})
