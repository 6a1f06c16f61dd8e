"""Context variables. Most are set and reset around a block, and the epilogue need not repeat that."""

from __future__ import annotations

import collections
import contextlib
import contextvars
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.errors import Abort
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


class ContextVariables(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self.tokens: dict[Any, list[Any]] = collections.defaultdict(list)
        self.values: dict[Any, list[Any]] = collections.defaultdict(list)  # that each token's `set` was given
        self.restored: dict[Any, Any] = {}  # by a token of an earlier piece. MISSING if that leaves no value.
        m.journal.on_undo(self._reset)

    def _values(self) -> tuple[tuple[Any, Any], ...]:
        return tuple((variable, variable.get()) for variable, tokens in self.tokens.items() if tokens)

    def record(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:
        """Add an effect that runs code of the user's, which may read the variables."""
        values = self._values()
        if values:
            fn, args = with_variables, (values, self.m.provenance.pin(fn).value, *args)
        self.m.journal.record(fn, *args, **kwargs)

    def finish(self) -> None:
        """A later piece of the call may reset what is still set, and needs the real token for that."""
        journal = self.m.journal
        for variable, tokens in self.tokens.items():
            for token, value in zip(tokens, self.values[variable]):
                journal.record(contextvars.ContextVar.set, variable, value)
                journal.give_result(token)

    def _reset(self) -> None:
        for variable, tokens in self.tokens.items():
            if tokens:
                variable.reset(tokens[0])


def with_variables(values: Sequence[tuple[Any, Any]], fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for variable, value in values:
            stack.callback(variable.reset, variable.set(value))
        return fn(*args, **kwargs)


@lookaside(contextvars.ContextVar.get, with_original=True)
def _get(fn: Any, m: Tracer, variable: Any, *default: Any) -> Any:
    m.provenance.distinguish(variable)
    variables = m.ambient.tracker(ContextVariables)
    if not variables.tokens[variable] and variable in variables.restored:
        value = variables.restored[variable]
        return contextvars.Context().run(fn, variable, *default) if value is MISSING else value
    if not variables.tokens[variable]:
        m.provenance.poll(fn, (variable, MISSING), {})
        if fn(variable, MISSING) is MISSING and not default:
            return m.provenance.poll(fn, (variable,), {})
    return fn(variable, *default)


@lookaside(contextvars.ContextVar.set, with_original=True)
def _set(fn: Any, m: Tracer, variable: Any, value: Any) -> Any:
    m.provenance.distinguish(variable)
    variables = m.ambient.tracker(ContextVariables)
    variables.tokens[variable].append(token := fn(variable, value))
    variables.values[variable].append(value)
    return token


@lookaside(contextvars.ContextVar.reset, with_original=True)
def _reset(fn: Any, m: Tracer, variable: Any, token: Any) -> None:
    variables = m.ambient.tracker(ContextVariables)
    tokens = variables.tokens[variable]
    if not tokens and m.cutter.is_resumed and type(token) is contextvars.Token and m.provenance.find(token):
        old = m.provenance.read_field(token, "old_value")
        variables.restored[variable] = MISSING if old is contextvars.Token.MISSING else old
        return m.journal.record(fn, variable, token)
    if tokens[-1:] != [token]:
        raise Abort(Reason.CONTEXT_VARIABLE)
    fn(variable, tokens.pop())
    variables.values[variable].pop()
