"""Errors that every layer may raise."""

from __future__ import annotations


class UnsupportedError(RuntimeError):
    """The program cannot be traced. Raised under `strict=True`, where the default is to run eagerly."""


class Abort(BaseException):
    """Ends a tracing attempt. It is no Exception, so that the traced program cannot catch it."""


class InvalidTraceError(RuntimeError):
    """A pass or an executor made a trace that breaks the IR's rules."""
