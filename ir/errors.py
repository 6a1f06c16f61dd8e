"""Errors that every layer may raise."""

from __future__ import annotations

from typing import Any

from sferic.ir.reasons import Reason


class UnsupportedError(RuntimeError):
    """The program cannot be traced. Raised under `strict=True`, where the default is to run eagerly."""


class Abort(BaseException):
    """Ends a tracing attempt. It is no Exception, so that the traced program cannot catch it."""

    is_expected = False  # the program has said that this code is not for a compiler

    def __init__(self, reason: Reason, *details: object) -> None:
        super().__init__(reason.sentence.format(*details))
        self.reason = reason

    def with_hint(self) -> str:
        return f"{self}. {self.reason.hint}"


class UntraceableBackward(Abort):
    """Tracing starts again, without the backward of a custom function, an executor or a nested body."""

    def __init__(self, function: Any) -> None:
        super().__init__(Reason.UNTRACEABLE_BACKWARD, getattr(function, "__name__", function))
        self.function = function


class DeferredError(BaseException):
    """An operator raises on the real values, so the program took another path."""


class BrokenSubclassError(RuntimeError):
    """A tensor subclass does not keep the protocol of `__tensor_flatten__` and `__tensor_unflatten__`."""


class Refusal(Abort):
    """Ends a tracing attempt with an error for the user, where running eagerly would hide a mistake."""

    def __init__(self, error: Exception) -> None:
        super().__init__(Reason.USERS_ERROR, error)
        self.error = error


class Crash(BaseException):
    """Ends a tracing attempt in which Sferic's own code has raised `error`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(repr(error))
        self.error = error


class InternalErrorWarning(UserWarning):
    """Sferic has a bug, which is worth reporting. The call took a slower way, and its result is right."""


class InvalidTraceError(RuntimeError):
    """A pass or an executor made a trace that breaks the IR's rules."""


def has_plain_message(error: BaseException) -> bool:
    """Then replacing its one argument changes what it prints, and nothing else."""
    return len(error.args) == 1 and type(error.args[0]) is str and str(error) == error.args[0]
