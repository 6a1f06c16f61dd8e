"""Tables of lookasides: functions that the machine calls in place of others.

A lookaside takes the machine and then the call's arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Lookaside = Callable[..., Any]


class Lookasides:
    """Call the table to get a decorator that adds to it."""

    def __init__(self) -> None:
        self.by_id: dict[int, Lookaside] = {}
        self._replaced: list[Any] = []  # keeps the ids valid

    def __call__(
        self, *functions: Any, arity: range | None = None, with_original: bool = False
    ) -> Callable[[Lookaside], Lookaside]:
        """
        arity: a call with keywords or with another number of arguments goes to the function itself.
        with_original: the lookaside gets the function that was called, before the machine.
        """

        def register(stand_in: Lookaside) -> Lookaside:
            self._replaced += functions
            for fn in functions:
                entry = functools.partial(stand_in, fn) if with_original else stand_in
                self.by_id[id(fn)] = entry if arity is None else _if_arguments_fit(entry, fn, arity)
            return stand_in

        return register


def _if_arguments_fit(stand_in: Lookaside, fn: Any, arity: range) -> Lookaside:
    def checked(m: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(m, *args) if len(args) in arity and not kwargs else m.call_native(fn, args, kwargs)

    return checked


ONE, TWO, THREE = range(1, 2), range(2, 3), range(3, 4)

lookaside = Lookasides()  # for the language itself
tracing_lookaside = Lookasides()  # for the tracer alone
