"""Put the checks of conditions on data into a trace, and take out the sizes that it never uses."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from sferic.ir.control import ASSERTION, BRANCH, DEFINITION, reads_a_size
from sferic.ir.proxies import NumberProxy
from sferic.ir.runtime import exits
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.symbols import BoundSymbol, Effect, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves


def checked_condition(bound: BoundSymbol) -> int | None:
    """The number of the condition that a bound symbol checks, if it checks one."""
    return bound.args[1] if bound.sym.fn in (exits.branch, exits.runtime_assert) else None


def with_checks(bound_symbols: Sequence[BoundSymbol], conditions: Sequence[Condition]) -> list[BoundSymbol]:
    """Each check follows the last of its variables at once, since all that uses them may rely on it."""
    present = set(map(checked_condition, bound_symbols))
    defined_at = {p: i for i, bound in enumerate(bound_symbols) for p in _defined_in(bound)}
    checks = collections.defaultdict(list)
    for number, condition in enumerate(conditions):
        if condition.depends_on_data and number not in present and condition.defines not in defined_at:
            position = max(defined_at.get(variable, -1) for variable in condition.variables)
            while checked_condition(bound_symbols[position + 1]) is not None:
                position += 1
            checks[position].append(_line_for(condition, number))
            if condition.defines is not None:
                defined_at[condition.defines] = position
    return checks[-1] + [checked for i, bound in enumerate(bound_symbols) for checked in (bound, *checks[i])]


def _line_for(condition: Condition, number: int) -> BoundSymbol:
    if condition.defines is not None:
        line = DEFINITION.bind(condition.spelling, *condition.variables, output=condition.defines)
        return line.replace(effects=Effect.NUMBERS, location=condition.location)
    check = ASSERTION if condition.is_assertion else BRANCH
    line = check.bind(condition.spelling, number, *condition.variables)
    return line.replace(effects=Effect.EXITS, location=condition.location)


def _defined_in(bound: BoundSymbol) -> list[NumberProxy]:
    if Effect.NUMBERS not in bound.effects:
        return []
    return [variable for op in (bound, *bound.operators()) for variable in leaves(op.output, NumberProxy)]


def without_unused_sizes(trace: Trace) -> Trace:
    used = set(variables_of(bound for bound in trace.bound_symbols if not reads_a_size(bound)))
    kept = (bound for bound in trace.bound_symbols if not reads_a_size(bound) or bound.output in used)
    return trace.derive(kept, trace.origin)
