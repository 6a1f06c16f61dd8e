"""A transform that is written as a pattern and a replacement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.ir.errors import InvalidTraceError
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.nesting import map_nested
from sferic.ir.patterns.driver import Rule, apply_rules
from sferic.ir.patterns.matching import CodePattern
from sferic.ir.plain_numbers import plain
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording.rewrite import rewrite_in_its_mode
from sferic.ir.symbolic.conditions import assuming_for
from sferic.ir.symbols import BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves


class PatternRewrite:
    """A transform that runs `replacement` wherever a program computes what `pattern` does.

    Both are torch code, with the same positional parameters. Each captures a tensor, a number or another
    argument of the program's. `when` gets the same, with a proxy for each tensor, and may refuse a match.
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        *,
        when: Callable[..., Any] | None = None,
    ) -> None:
        for role, fn in (("replacement", replacement), ("when", replacement if when is None else when)):
            if not callable(fn):
                raise TypeError(f"`{role}` must be a function of the pattern's parameters, got {fn!r}")
        self._pattern, self._replacement, self._when = CodePattern(pattern), replacement, when
        self.__name__ = f"replace {pattern.__name__}"

    def __call__(self, trace: Trace) -> Trace:
        trace = map_nested(trace, self)
        rule = Rule(self._pattern, self._replace)
        body = apply_rules(trace.bound_symbols, [rule], enters=lambda call: False)
        return trace if body == trace.bound_symbols else trace.derive(live_bound_symbols(body), trace.origin)

    def _replace(self, match: BoundSymbol) -> list[BoundSymbol] | None:
        try:
            with assuming_for(match):
                if self._when is not None and not self._when(*plain(match.args)):
                    return None
                lines = rewrite_in_its_mode(match, self._replacement)
            captured = {tensor.storage for tensor in leaves(match.operands, TensorProxy)}
            if any(tensor.storage in captured for line in lines for tensor in line.writes):
                raise InvalidTraceError(f"`{match}` cannot be rewritten by changing an argument in place")
        except Exception as error:
            error.add_note(f"Sferic was replacing the pattern {match.sym.name} at {match.location}")
            raise
        return lines
