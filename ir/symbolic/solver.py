"""Decide comparisons between Symbolic numbers, and learn from each one that becomes a guard."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import sympy

from sferic.ir.location import Location
from sferic.ir.proxies import NumberProxy
from sferic.ir.sizes import COMPARISONS, INT64_LIMITS, SIZE_LIMITS, Spelling, Symbolic, fits, is_float
from sferic.ir.symbolic import atoms
from sferic.ir.symbolic.arithmetic import Arithmetic
from sferic.ir.symbolic.atoms import Expr
from sferic.ir.symbolic.conditions import Condition, Undecided

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
# Between integers, each of these says that `sign * (left - right) - margin` is not negative.
_INEQUALITIES = {">=": (1, 0), ">": (1, 1), "<=": (-1, 0), "<": (-1, 1)}
_FAR = 2**31 - 1  # a limit beyond this comes from a dtype, and is not worth a guard to keep
_MOST_FACTS = 12  # tried for each symbol, newest first, or a loop that adds one a step would be quadratic


class Solver(Arithmetic):
    """One compilation's variables and conditions.

    Every variable has a value, so every comparison has an answer. One that cannot be proved adds a
    condition, which from then on is a fact. A condition is checked as soon as its variables exist, so a
    fact holds throughout the trace, also before the line that led to it.
    """

    def __init__(self, locate: Callable[[], Location | None]) -> None:
        super().__init__()
        self.conditions: list[Condition] = []
        self.locate = locate
        self.fixings: list[Symbolic] = []  # the integers that something has needed the values of
        self.observations: dict[Any, Any] = {}  # the results of operators, by their signatures
        self.is_closed = False  # the guards are built, and answers are only for people who look at a trace
        self._nonnegative: dict[Any, dict[Expr, None]] = collections.defaultdict(dict)  # by each symbol
        self._conditions_on: dict[NumberProxy, list[Condition]] = collections.defaultdict(list)
        self._equalities: dict[Expr, bool] = {}  # whether each is zero
        self._answers: dict[Spelling, bool] = {}  # to questions from which no algebra follows
        self._may_branch_on_data = True
        self._counts: dict[NumberProxy, Any] = {}  # of the iterations of a loop, by its index
        self.unsteady_answers = 0  # how many questions had no answer for all iterations

    @contextmanager
    def without_branching_on_data(self) -> Iterator[None]:
        before, self._may_branch_on_data = self._may_branch_on_data, False
        try:
            yield
        finally:
            self._may_branch_on_data = before

    # ----- Asking

    def known(self, symbol: str, left: Any, right: Any) -> bool | None:
        """The answer in every call that the trace is run for, or None if there is no proof."""
        left, right = self.simplify(left), self.simplify(right)
        if type(left) is not Symbolic and type(right) is not Symbolic:
            return COMPARISONS[symbol](left, right)
        if is_float(left) or is_float(right):
            if (
                symbol in ("==", "!=")
                and type(right) is not Symbolic
                and right == 0
                and self._is_never_zero(left)
            ):
                return symbol == "!="
            return self._answers.get(self._spell_comparison(symbol, left, right))
        key = (symbol, self._expr(left), self._expr(right))
        if key not in self._memo:
            self._memo[key] = self._prove(symbol, self._expr(left - right))
        return self._memo[key]

    def _is_never_zero(self, number: Symbolic) -> bool:
        atom = self._atoms[number.expr] if number.is_float else None
        return atom is not None and not atom.lower <= 0 <= atom.upper

    def _prove(self, symbol: str, difference: Expr) -> bool | None:
        if difference.is_Integer:
            return COMPARISONS[symbol](int(difference), 0)
        if symbol in _INEQUALITIES:
            sign, margin = _INEQUALITIES[symbol]
            slack = sign * difference - margin
            return (
                True if self._is_nonnegative(slack) else False if self._is_nonnegative(-slack - 1) else None
            )
        is_zero = self._equalities.get(difference, self._equalities.get(-difference))
        if is_zero is None:
            constant, rest = difference.as_coeff_Add()
            never_reaches = constant % math.gcd(*(coefficient for coefficient, _ in atoms.terms(rest)))
            if never_reaches or self._is_nonnegative(difference - 1) or self._is_nonnegative(-difference - 1):
                is_zero = False
            elif (core := self._core(difference)) != difference:
                return self._prove(symbol, core)
        return None if is_zero is None else is_zero == (symbol == "==")

    def _is_nonnegative(self, expr: Expr) -> bool:
        atom_of = self._atoms.__getitem__
        if (value := self._value_of(expr)) < 0:
            return False
        if atoms.is_never_negative(expr, atom_of):
            return True
        recent = (itertools.islice(reversed(self._nonnegative[s]), _MOST_FACTS) for s in expr.free_symbols)
        latest = self._latest(expr)
        # A fact about a variable that does not exist yet has not been checked yet.
        return any(
            self._latest(fact) <= latest and atoms.is_never_negative(expr - fact, atom_of)
            for fact in set().union(*recent)
            if self._value_of(fact) <= value  # which is quicker to see
        )

    def _latest(self, expr: Expr) -> int:
        """The number of the last variable from data that the expression needs."""
        used = (v for s in expr.free_symbols for v in self._atoms[s].spelling.variables if v.is_from_data)
        return max((self.variables[variable].number for variable in used), default=-1)

    def _core(self, difference: Expr) -> Expr:
        """Zero exactly when `difference` is, without the factors that never are."""
        parts = atoms.terms(difference)
        shared = set.intersection(*(set(symbols) for _, symbols in parts))
        factor = math.gcd(*(coefficient for coefficient, _ in parts))
        return sympy.expand(
            difference / math.prod((s for s in shared if self._atoms[s].lower > 0), start=factor)
        )

    def decide(self, symbol: str, left: Any, right: Any, is_assertion: bool = False) -> bool:
        if (answer := self.known(symbol, left, right)) is not None:
            return answer
        answer = COMPARISONS[symbol](self.value(left), self.value(right))
        if self.is_closed:
            return answer
        if (index := self._index_in(left, right)) is not None:
            return self._decide_for_all(index, symbol, left, right, is_assertion)
        if is_float(left) or is_float(right):
            self._add_answer(self._spell_comparison(symbol, left, right), answer, is_assertion)
        else:
            symbol = symbol if answer else _OPPOSITES[symbol]
            if symbol in ("==", "!=") and type(right) is int and not right:
                left = self._number(self._core(self._expr(left)))
            self._add(self._spell_comparison(symbol, left, right), is_assertion and answer)
            self._learn(symbol, self._expr(left - right))
        return answer

    def fits(self, number: Any, lower: float, upper: float) -> bool:
        """The limits of a float have to be symmetric."""
        number = self.simplify(number)
        answer = fits(self.value(number), (lower, upper))
        if type(number) is not Symbolic or self.is_closed:
            return answer
        least, most = atoms.bounds(number.expr, self._atoms.__getitem__)
        if lower <= least and most <= upper:
            return True
        if answer and not number.is_float and (index := self._index_in(number)) is not None:
            return all(self.fits(end, lower, upper) for end in self._ends(index, number)) or self._give_up()
        if number.is_float:  # asked the other way round, which is false for infinities and NaN
            template, holds = f"{upper!r} < abs({{}}) < math.inf", not answer
        else:
            template, holds = f"{lower!r} <= {{}} <= {upper!r}", answer
        spelling = atoms.joined(template, [self.spell(number)])
        if spelling not in self._answers:
            self._add_answer(spelling, holds)
            if answer and not number.is_float and upper <= INT64_LIMITS[1]:
                self._narrow(number.expr, int(lower), int(upper))
        return answer

    def _narrow(self, expr: Expr, lower: int, upper: int) -> None:
        """What is later derived from a single atom then needs no such guard of its own."""
        if len(expr.free_symbols) == 1 and len(atoms.terms(expr)[0][1]) == 1:
            self._note(expr - lower)
            self._note(self._canonical(upper - expr))

    def fix(self, number: Any) -> Any:
        number = self.simplify(number)
        value = self.value(number)
        if type(number) is Symbolic and not number.is_float:
            self.fixings.append(number)
            self.decide("==", number, value)
        elif type(number) is Symbolic and not self.is_closed:
            is_plain = value and not math.isnan(value)  # `==` cannot tell -0.0 from 0.0, or find NaN
            parts = [self.spell(number), atoms.literal(value if is_plain else repr(value))]
            self._add(atoms.joined("{} == {}" if is_plain else "repr({}) == {}", parts), False)
            self._fixed_floats[number.expr] = value
        return value

    def _spell_comparison(self, symbol: str, left: Any, right: Any) -> Spelling:
        return atoms.joined(f"{{}} {symbol} {{}}", map(self.spell, (left, right)))

    # ----- The index of a loop. No condition can name it, so an answer has to hold in every iteration.

    def new_index(self, variable: NumberProxy, count: Any) -> Symbolic:
        most = atoms.bounds(self._expr(count), self._atoms.__getitem__)[1]
        index = self.new_variable(variable, 0, (0, min(most, SIZE_LIMITS[1]) - 1))
        self._counts[variable] = count
        self._note(self._expr(count - 1 - index))
        return index

    def depends_on_data(self, *numbers: Any) -> bool:
        return super().depends_on_data(*numbers) or self._index_in(*numbers) is not None

    def _index_in(self, *numbers: Any) -> NumberProxy | None:
        """That of the innermost loop."""
        used = {v for number in numbers for v in self.spell(number).variables} if self._counts else ()
        return next((index for index in reversed(self._counts) if index in used), None)

    def _ends(self, index: NumberProxy, number: Any) -> list[Any]:
        """Its values in the first iteration and in the last, between which it must move steadily."""
        expr, symbol = self._expr(number), self._symbols[index]
        rest = self._number(sympy.expand(expr - expr.coeff(symbol) * symbol))
        slope = self._number(expr.coeff(symbol))
        self._require_steady(self.spell(rest), self.spell(slope), indices=[index])
        return [rest, rest + slope * (self._counts[index] - 1)]

    def _decide_for_all(
        self, index: NumberProxy, symbol: str, left: Any, right: Any, is_assertion: bool
    ) -> bool:
        if is_float(left) or is_float(right):
            self._give_up()
        first, last = self._ends(index, left - right)
        answer = COMPARISONS[symbol](self.value(first), 0)
        holding = symbol if answer else _OPPOSITES[symbol]
        if holding == "!=":
            holding = ">" if self.value(first) > 0 else "<"
        if not COMPARISONS[holding](self.value(last), 0):
            self._give_up()
        for end in (first, last):
            self.decide(holding, end, 0, is_assertion and answer)
        return answer

    def _require_steady(self, *spellings: Spelling, indices: Collection[NumberProxy] = ()) -> None:
        if any(v in (indices or self._counts) for spelling in spellings for v in spelling.variables):
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.unsteady_answers += self._may_branch_on_data  # in case torch or the program catches the error
        raise Undecided

    # ----- Learning

    def _add(self, spelling: Spelling, is_assertion: bool) -> None:
        condition = Condition(spelling, self.locate(), is_assertion)
        self._require_steady(spelling)
        if condition.depends_on_data and not self._may_branch_on_data:
            raise Undecided
        self.conditions.append(condition)
        if condition.depends_on_data:
            for variable in condition.variables:
                self._conditions_on[variable].append(condition)
            if not self._holds_for_examples(condition):
                self._drop_examples(condition.variables)

    def _add_answer(self, question: Spelling, answer: bool, is_assertion: bool = False) -> None:
        """Denied with `not`, since with NaN neither a comparison nor its opposite need hold."""
        self._add(question if answer else atoms.joined("not {}", [question]), is_assertion and answer)
        self._answers[question] = answer

    def _define(self, variable: NumberProxy, spelling: Spelling) -> None:
        self._require_steady(spelling)
        self.conditions.append(Condition(spelling, self.locate(), defines=variable))
        self._drop_examples(spelling.variables)  # so that the new variable's never has to change

    def _drop_examples(self, variables: Iterable[NumberProxy]) -> None:
        """Go by their real values, and by those of any others that the conditions then require."""
        waiting = list(variables)
        while waiting:
            atom = self.variables[variable := waiting.pop()]
            if atom.example is not atom.value:
                atom.example = atom.value
                for derived in self._derived_from[variable]:
                    self._update_example(derived)
                broken = (c for c in self._conditions_on[variable] if not self._holds_for_examples(c))
                waiting += [other for condition in broken for other in condition.variables]

    def _holds_for_examples(self, condition: Condition) -> bool:
        try:
            return atoms.run(condition.spelling, lambda variable: self.variables[variable].example)
        except (ArithmeticError, ValueError):
            return False

    def _learn(self, symbol: str, difference: Expr) -> None:
        if symbol in _INEQUALITIES:
            sign, margin = _INEQUALITIES[symbol]
            self._note(sign * difference - margin)
        elif symbol == "==":
            self._learn_zero(difference)
        else:
            self._equalities[self._core(difference)] = False
            for signed in (difference, -difference):
                if self._is_nonnegative(signed):
                    self._note(signed - 1)
        self._memo.clear()

    def _note(self, nonnegative: Expr) -> None:
        """A bound on one atom narrows its range. Any other is kept as it is."""
        constant, rest = nonnegative.as_coeff_Add()
        coefficient, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol:
            atom, limit = self._atoms[symbol], int(constant) // abs(int(coefficient))
            if coefficient > 0 and -limit > atom.lower:
                atom.lower = -limit
            elif coefficient < 0 and limit < atom.upper:
                atom.upper = limit
            else:
                return
            if atom.lower == atom.upper:
                self._replace(symbol, sympy.Integer(atom.lower))
        elif rest.free_symbols and all(nonnegative not in self._nonnegative[s] for s in rest.free_symbols):
            for symbol in rest.free_symbols:
                self._nonnegative[symbol][nonnegative] = None
        else:
            return
        self._memo.clear()

    def _learn_zero(self, difference: Expr) -> None:
        if not difference.free_symbols:
            return
        difference = self._core(difference)
        self._equalities[difference] = True
        for symbol in sorted(difference.free_symbols, key=lambda symbol: -self._atoms[symbol].number):
            coefficient = difference.coeff(symbol)
            rest = sympy.expand(difference - coefficient * symbol)
            if abs(coefficient) == 1 and self._may_replace(symbol, rest):
                self._replace(symbol, -coefficient * rest)
                return
        self._note(difference)
        self._note(-difference)

    def _may_replace(self, symbol: Any, replacement: Expr) -> bool:
        """The replacement has to be computable wherever the atom was."""
        is_usable = symbol not in replacement.free_symbols and self._latest(replacement) <= self._latest(
            symbol
        )
        return not replacement.free_symbols or (self.merges_variables and is_usable)

    def _replace(self, symbol: Any, replacement: Expr) -> None:
        atom, facts = self._atoms[symbol], list(self._nonnegative.pop(symbol, ()))
        for fact in facts:
            for other in fact.free_symbols - {symbol}:
                del self._nonnegative[other][fact]
        facts += [symbol - int(atom.lower)] if abs(atom.lower) < _FAR else []
        facts += [int(atom.upper) - symbol] if abs(atom.upper) < _FAR else []
        divides = atom.remainder_of if replacement == 0 and self.merges_variables else None
        multiple = None if divides is None else self._divide("//", *divides) * divides[1]
        self._replacements[symbol] = replacement
        self._memo.clear()
        for fact in facts:
            if self._latest(rewritten := self._canonical(fact)) == self._latest(fact):
                self._note(rewritten)
            else:  # it is now about earlier variables, and has to be checked where those appear
                self.decide(">=", self._number(rewritten), 0)
        if divides is not None:  # `n % 4 == 0` teaches that `n` is `4 * (n // 4)`
            self._learn_zero(self._expr(divides[0] - multiple))

    def close(self) -> None:
        """Also lets go of the tracer, and so of all that the call was given."""
        self.is_closed, self.locate = True, lambda: None
        self.observations.clear()
