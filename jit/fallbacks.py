"""Tell the user, once for each reason, what a jitted function runs eagerly."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

from sferic.diagnostics import internal_errors
from sferic.ir.errors import Abort, InternalErrorWarning, UnsupportedError
from sferic.ir.location import Location
from sferic.ir.reasons import Reason
from sferic.tracing.cuts import Break


class Fallbacks:
    """It adds to `reasons` and `bugs`, which are lists of the function's `Stats`."""

    def __init__(self, name: str, is_strict: bool, reasons: list[str], bugs: list[str]) -> None:
        self._name, self._is_strict, self._reasons, self._bugs = name, is_strict, reasons, bugs
        self.allows_breaks = not is_strict
        self.places: dict[str, Location | None] = {}
        self.hints: dict[str, str] = {}

    def note(self, cause: Abort, location: Location | None, even_if_strict: bool = False) -> None:
        reason = str(cause) if location is None else f"{location}: {cause}"
        hint = cause.reason.hint
        if self._is_strict and not even_if_strict:
            raise UnsupportedError(f"Sferic cannot trace {self._name}: {reason}. {hint}")
        if self._is_new(reason, location, hint):
            warnings.warn(f"Sferic runs {self._name} eagerly: {reason}. {hint}", stacklevel=_callers_level())

    def note_quietly(self, cause: Abort, location: Location | None) -> None:
        """For what the user need not act on."""
        self._is_new(f"{location}: {cause}", location, cause.reason.hint)

    def note_break(self, why: Break) -> None:
        reason = f"{why.location}: {why.cause}"
        if self._is_new(reason, why.location, why.hint) and not why.is_expected:
            message = f"Sferic runs {self._name} eagerly for one line: {reason}. {why.hint}"
            warnings.warn(message, stacklevel=_callers_level())

    def _is_new(self, reason: str, location: Location | None, hint: str) -> bool:
        if is_new := reason not in self._reasons:
            self._reasons.append(reason)
            self.places[reason], self.hints[reason] = location, hint
        return is_new

    def note_bug(self, stage: str, error: BaseException) -> None:
        description = internal_errors.describe(stage, error)
        if self._is_strict:
            internal_errors.note(self._bugs, description)
            raise UnsupportedError(
                f"Sferic cannot trace {self._name}: it had {description}. {internal_errors.PLEA}"
            ) from error
        self._is_new(description, None, "")
        self.report_bug(description, "runs eagerly instead")

    def report_bug(self, description: str, outcome: str) -> None:
        if internal_errors.note(self._bugs, description):
            message = f"Sferic had {description}. {self._name} {outcome}, with the same results."
            warnings.warn(f"{message} {internal_errors.PLEA}", InternalErrorWarning, _callers_level())

    def run_after_tracing_error(self, error: BaseException | None, eagerly: Callable[[], Any]) -> Any:
        """Eager raises the same error, with the user's own traceback and the effects that come before it."""
        if error is None:
            return self.run_after_operator_error("an operator raised", eagerly)
        result = eagerly()
        self.note_bug("tracing", error)
        return result

    def run_after_operator_error(self, reason: str | Abort, eagerly: Callable[[], Any]) -> Any:
        result = eagerly()
        cause = reason if isinstance(reason, Abort) else Abort(Reason.ERROR_HANDLED, reason)
        self.note(cause, None, even_if_strict=True)
        return result


class QuietFallbacks(Fallbacks):
    """For a function that the user has not asked for, so that only `explain` tells why it runs eagerly."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.allows_breaks = False

    def note(self, cause: Abort, location: Location | None, even_if_strict: bool = False) -> None:
        self._is_new(str(cause), location, "")


def _callers_level() -> int:
    """The `stacklevel` at which a warning points at the line that called the jitted function."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("sferic."):
        level, frame = level + 1, frame.f_back
    return level
