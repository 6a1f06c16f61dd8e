"""Python's arithmetic on Symbolic numbers.

Integers form sympy polynomials, which can be compared and simplified. A float is only ever an atom that
repeats the program's own operations in their order, since any algebra would round differently.

A long expression is abbreviated: it gets a variable of its own, which the trace assigns. Each step of a
running total then costs the same to trace and to print, and no line is too deep for Python's parser.
"""

from __future__ import annotations

import collections
import math
import operator
from typing import Any

import sympy

from sferic.ir.proxies import NumberProxy
from sferic.ir.sizes import FLOAT_LIMITS, INT64_LIMITS, NO_LIMITS, Limits, Spelling, Symbolic, is_float
from sferic.ir.symbolic import atoms
from sferic.ir.symbolic.atoms import Atom, Expr

_POLYNOMIAL = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_LONGEST_SPELLING = 400  # characters, which cannot reach the parser's limit of 200 nested brackets
_MOST_FROM_DATA = 8  # variables in one expression, counting repeats
_HIGHEST_POWER = 8
_LONGEST_ROUNDING = 24  # characters. A size that is rounded from a longer formula gets a name.
_EXACT_IN_FLOAT = 2**52  # up to here, rounding a quotient cannot carry it past an integer


class Arithmetic:
    """A subclass decides the comparisons that some operations need."""

    def __init__(self) -> None:
        self.variables: dict[NumberProxy, Atom] = {}
        # Once the trace is recorded, no expression may come to need a variable that it did not before.
        self.merges_variables = True
        # By the names of variables, the values in a run that left another trace.
        self.known_values: dict[Any, Any] = {}
        self._atoms: dict[Any, Atom] = {}  # by their sympy symbols
        self._symbols: dict[NumberProxy, Any] = {}
        self._numbers: dict[Expr, Symbolic] = {}
        self._derived: dict[Spelling, Any] = {}
        self._derived_from: dict[NumberProxy, list[Atom]] = collections.defaultdict(list)
        self._abbreviations: dict[Expr, Symbolic] = {}
        self._roundings: dict[Expr, Symbolic] = {}  # the variables that name them
        self._fractions: dict[Expr, tuple[Any, int]] = {}  # floats that are an integer over a constant
        self._replacements: dict[Any, Expr] = {}  # of atoms that have turned out to equal something simpler
        self._fixed_floats: dict[Any, float] = {}
        self._memo: dict[Any, Any] = {}  # emptied whenever something is learnt

    def decide(self, symbol: str, left: Any, right: Any, is_assertion: bool = False) -> bool:
        raise NotImplementedError

    def known(self, symbol: str, left: Any, right: Any) -> bool | None:
        raise NotImplementedError

    def fits(self, number: Any, lower: float, upper: float) -> bool:
        raise NotImplementedError

    def fix(self, number: Any) -> Any:
        raise NotImplementedError

    def _note(self, nonnegative: Expr) -> None:
        raise NotImplementedError

    def _define(self, variable: NumberProxy, spelling: Spelling) -> None:
        raise NotImplementedError

    # ----- Atoms

    def new_variable(self, variable: NumberProxy, value: Any, limits: Limits) -> Symbolic:
        example = 2 if variable.is_from_data and type(value) is int and value in (0, 1) else value
        fields = {"lower": limits[0], "upper": limits[1], "variable": variable}
        symbol = self._new_atom(Spelling("{}", (variable,)), value, example, **fields)
        self.variables[variable], self._symbols[variable] = self._atoms[symbol], symbol
        return self._number(symbol)

    def _new_atom(self, spelling: Spelling, value: Any, example: Any, **fields: Any) -> Any:
        symbol = sympy.Symbol(f"a{len(self._atoms):06}")
        self._atoms[symbol] = Atom(len(self._atoms), spelling, value, example, **fields)
        return symbol

    def _derive(self, template: str, *operands: Any, bracket: bool = True, **fields: Any) -> Any:
        parts = map(self.spell, operands)
        spelling = atoms.joined(template, map(atoms.bracketed, parts) if bracket else parts)
        if spelling not in self._derived:
            value = atoms.run(spelling, lambda variable: self.variables[variable].value)
            if not spelling.variables:
                return value
            self._derived[spelling] = symbol = self._new_atom(spelling, value, value, **fields)
            self._update_example(self._atoms[symbol])
            for variable in set(spelling.variables):
                self._derived_from[variable].append(self._atoms[symbol])
        return self._number(self._canonical(self._derived[spelling]))

    def _update_example(self, atom: Atom) -> None:
        try:
            atom.example = atoms.run(atom.spelling, lambda variable: self.variables[variable].example)
        except (ArithmeticError, ValueError):
            atom.example = atom.value

    def abbreviated(self, number: Symbolic) -> Any:
        number = self.simplify(number)
        if type(number) is not Symbolic or not self.merges_variables:
            return number
        if number.expr not in self._abbreviations:
            spelling = self.spell(number)
            from_data = sum(variable.is_from_data for variable in spelling.variables)
            if from_data <= _MOST_FROM_DATA and len(spelling.template) <= _LONGEST_SPELLING:
                return number
            # Only the trace knows the new variable, so it counts as one from data whatever it is made of.
            variable = NumberProxy(f"part{len(self._abbreviations)}", is_from_data=True)
            self._abbreviations[number.expr] = self._abbreviate(number, spelling, variable)
        return self.simplify(self._abbreviations[number.expr])

    def _abbreviate(self, number: Symbolic, spelling: Spelling, variable: NumberProxy) -> Symbolic:
        value = self.value(number)
        if number.is_float and type(self.known_values.get(variable.hint)) is float:
            value = self.known_values[variable.hint]
        self._define(variable, spelling)
        limits = NO_LIMITS if number.is_float else atoms.bounds(number.expr, self._atoms.__getitem__)
        short = self.new_variable(variable, value, limits)
        self.variables[variable].example, self.variables[variable].abbreviates = value, number.expr
        return short

    def _shortest(self, expr: Expr) -> Expr:
        """Spells out an abbreviation whose terms cancel, as in the length of `x[total : total + n]`."""
        short = [symbol for symbol in expr.free_symbols if self._atoms[symbol].abbreviates is not None]
        if short and expr.is_Add:
            newest = max(short, key=lambda symbol: self._atoms[symbol].number)
            meaning = self._canonical(self._atoms[newest].abbreviates)
            if not meaning.free_symbols.isdisjoint(expr.free_symbols) and newest not in meaning.free_symbols:
                spelled_out = sympy.expand(expr.xreplace({newest: meaning}))
                if len(atoms.terms(spelled_out)) < len(atoms.terms(expr)):
                    return self._shortest(spelled_out)
        return expr

    def variables_behind(self, number: Symbolic) -> set[NumberProxy]:
        """Those that it was made from, and those that it has since turned out to depend on."""
        found: set[NumberProxy] = set()
        waiting = [number.expr, self._canonical(number.expr)]
        while waiting:
            symbols = waiting.pop().free_symbols
            new = {v for symbol in symbols for v in self._atoms[symbol].spelling.variables} - found
            waiting += [expr for v in new if (expr := self.variables[v].abbreviates) is not None]
            found |= new
        return found

    def needed_variables(self) -> list[NumberProxy]:
        """All that any expression can mention from now on, if no more variables are merged."""
        live = (atom for symbol, atom in self._atoms.items() if symbol not in self._replacements)
        return list(dict.fromkeys(variable for atom in live for variable in atom.spelling.variables))

    # ----- Expressions

    def _number(self, expr: Expr) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr in self._fixed_floats:
            return self._fixed_floats[expr]
        if expr not in self._numbers:
            is_real = expr.is_Symbol and isinstance(self._atoms[expr].value, float)
            self._numbers[expr] = Symbolic(self, expr, is_real)  # type: ignore[arg-type]
        return self._numbers[expr]

    def _canonical(self, expr: Expr) -> Expr:
        if not self._replacements:
            return expr
        if expr not in self._memo:
            is_stale = any(symbol in self._replacements for symbol in expr.free_symbols)
            replaced = sympy.expand(expr.xreplace(self._replacements)) if is_stale else expr
            self._memo[expr] = self._canonical(replaced) if is_stale else expr
        return self._memo[expr]

    def _expr(self, number: Any) -> Expr:
        return self._canonical(number.expr) if type(number) is Symbolic else sympy.Integer(int(number))

    def simplify(self, number: Any) -> Any:
        return self._number(self._canonical(number.expr)) if type(number) is Symbolic else number

    def value(self, number: Any) -> Any:
        return self._value_of(number.expr) if type(number) is Symbolic else number

    def _value_of(self, expr: Expr) -> Any:
        return atoms.evaluate(expr, lambda symbol: self._atoms[symbol].value)

    def example(self, number: Symbolic) -> Any:
        return atoms.evaluate(self._canonical(number.expr), lambda symbol: self._atoms[symbol].example)

    def spell(self, number: Any, in_atoms: bool = False) -> Spelling:
        """With `in_atoms`, it is only a polynomial, with a hole for each atom, and so is valid C too.

        If a part of it could pass 64 bits, it is one hole, for Python to compute.
        """
        number = self.simplify(number)
        if type(number) is not Symbolic:
            return atoms.literal(number)
        if in_atoms and not self._has_small_parts(number.expr):
            return Spelling("{}", (number,))
        if in_atoms:
            return atoms.spell(number.expr, lambda symbol: Spelling("{}", (self._number(symbol),)))
        spelling = atoms.spell(number.expr, lambda symbol: self._atoms[symbol].spelling)
        if len(spelling.variables) == 1:
            (variable,) = spelling.variables
            if self._canonical(self._symbols[variable]) == number.expr:  # `n` for `4 * (n // 4)`
                return self.variables[variable].spelling
        return spelling

    def _has_small_parts(self, expr: Expr) -> bool:
        parts: list[float] = [coefficient for coefficient, _ in atoms.terms(expr)]
        parts += [end for s in expr.free_symbols for end in (self._atoms[s].lower, self._atoms[s].upper)]
        return INT64_LIMITS[0] <= min(parts) and max(parts) <= INT64_LIMITS[1]

    def depends_on_data(self, *numbers: Any) -> bool:
        return any(variable.is_from_data for number in numbers for variable in self.spell(number).variables)

    # ----- Operations

    def calculate(self, symbol: str, left: Any, right: Any) -> Any:
        left, right = self.simplify(left), self.simplify(right)
        is_whole = not is_float(left) and not is_float(right)
        if is_whole and symbol in _POLYNOMIAL:
            key = (symbol, self._expr(left), self._expr(right))
            if key not in self._memo:
                result = _POLYNOMIAL[symbol](*key[1:])
                expanded = sympy.expand(result) if symbol == "*" else result  # a sum is already
                self._memo[key] = self._number(self._shortest(expanded))
            return self._memo[key]
        if is_whole and symbol in ("//", "%") and self.decide(">", right, 0):
            return self._divide(symbol, left, right)
        if symbol == "**":
            if is_whole and type(right) is int and 0 <= right <= _HIGHEST_POWER:
                return math.prod([left] * right)
            # These decide between an int, a float and a complex number.
            if is_whole:
                self.decide(">=", right, 0)
            elif is_float(right) and self.decide("<", left, 0):
                left, right = self.fix(left), self.fix(right)
        if self._may_raise(symbol, left, right):
            left, right = self.fix(left), self.fix(right)
        result = self._derive(f"{{}} {symbol} {{}}", left, right)
        if symbol in ("*", "/") and type(result) is Symbolic:
            self._note_fraction(result, symbol, left, right)
        if symbol == "*" and type(result) is Symbolic:
            self._note_fraction(result, symbol, right, left)
        return result

    def _note_fraction(self, result: Symbolic, symbol: str, number: Any, constant: Any) -> None:
        """If an integer is multiplied or divided by a whole constant, as in `n / 32.0`."""
        if (
            type(number) is Symbolic
            and type(constant) is not Symbolic
            and constant >= 1
            and constant % 1 == 0
        ):
            whole, divisor = self._fractions.get(number.expr, (None, 0)) if number.is_float else (number, 1)
            if divisor == 1 and constant < _EXACT_IN_FLOAT:
                fraction = (whole * int(constant), 1) if symbol == "*" else (whole, int(constant))
                self._fractions[result.expr] = fraction

    def rounded(self, function: str, number: Symbolic) -> Any:
        """`int`, `round`, or `math.floor` and its like, of a finite float.

        A fraction becomes a division of integers, about which much more can be proved.
        """
        whole, divisor = self._fractions.get(number.expr, (None, 0))
        if (
            divisor
            and (function != "round" or divisor == 1)
            and self.fits(whole, -_EXACT_IN_FLOAT, _EXACT_IN_FLOAT)
        ):
            if function == "math.ceil":
                return (whole + divisor - 1) // divisor
            if function == "math.floor" or divisor == 1 or self.known(">=", whole, 0):
                return whole // divisor
        return self._named(self.call(function, number))

    def _named(self, number: Any) -> Any:
        """Every later size may mention it. The prologue can compute it too, so it is not from data."""
        if type(number) is not Symbolic or not self.merges_variables:
            return number
        if number.expr not in self._roundings:
            spelling = self.spell(number)
            are_inputs = not any(
                v.is_from_data or self.variables[v].abbreviates is not None for v in spelling.variables
            )
            if len(spelling.template) <= _LONGEST_ROUNDING or not are_inputs:
                return number
            variable = NumberProxy(f"rounded{len(self._roundings)}")
            self._roundings[number.expr] = self._abbreviate(number, spelling, variable)
        return self.simplify(self._roundings[number.expr])

    def _may_raise(self, symbol: str, left: Any, right: Any) -> bool:
        """Guards on the answer, so that no line of a trace raises, and an unused one loses no error."""
        if symbol in ("<<", ">>"):
            return right < 0
        if symbol in ("/", "//", "%") and right == 0:
            return True
        is_whole = not is_float(left) and not is_float(right)
        if is_whole and symbol != "/" and (symbol != "**" or right >= 0):
            return False
        if not all(is_float(x) or self.fits(x, *FLOAT_LIMITS) for x in (left, right)):
            return True
        if symbol != "**" or (type(right) is not Symbolic and 0 <= right <= 1):
            return False
        if type(left) is not Symbolic and 0 < abs(left) <= 1 and right >= 0:
            return False
        binary_exponent = self._derive("{} * math.log2(abs({}) or 5e-324)", right, left)
        return binary_exponent >= 1023 or (right < 0 and left == 0)

    def call(self, function: str, *arguments: Any) -> Any:
        """A pure function of Python's, by the name under which a trace can reach it."""
        result = self._derive(f"{function}({', '.join(['{}'] * len(arguments))})", *arguments, bracket=False)
        if function == "float" and type(result) is Symbolic:
            self._fractions[result.expr] = arguments[0], 1
        return result

    def extreme(self, function: str, left: Any, right: Any, may_guard: bool = True) -> Any:
        """`min` or `max`. A guard gives a simpler result than a formula, but a trace for each answer."""
        if is_float(left) and is_float(right):
            return self._extreme_of_floats(function, left, right)
        symbol = "<=" if function == "min" else ">="
        is_open = self.known(symbol, left, right) is None and self.known(symbol, right, left) is None
        if (
            is_open
            and is_float(left) == is_float(right)
            and (not may_guard or self.depends_on_data(left, right))
        ):
            result = self.call(function, left, right)
            if type(result) is Symbolic and result.expr.is_Symbol:
                ends = [atoms.bounds(self._expr(x), self._atoms.__getitem__) for x in (left, right)]
                atom, pick = self._atoms[result.expr], min if function == "min" else max
                lower, upper = (pick(pair) for pair in zip(*ends))
                atom.lower, atom.upper = max(atom.lower, lower), min(atom.upper, upper)
                for operand in (left, right):
                    self._note(self._expr(operand - result if function == "min" else result - operand))
            return result
        return right if not self.known(symbol, left, right) and self.decide(symbol[0], right, left) else left

    def _extreme_of_floats(self, function: str, left: Any, right: Any) -> Any:
        """A constant bounds the result, so that dividing by `max(1.0, x)` needs no check."""
        constants = [x for x in map(self.simplify, (left, right)) if type(x) is float and math.isfinite(x)]
        end = {"upper" if function == "min" else "lower": constants[0]} if constants else {}
        return self._derive(f"{function}({{}}, {{}})", left, right, bracket=False, **end)

    def exact_quotient(self, dividend: Any, divisor: Any) -> Any:
        key = ("/", self._expr(dividend), self._expr(divisor))
        if key not in self._memo:
            quotient = sympy.expand(key[1] / key[2]) if key[2] != 0 else sympy.nan
            if key[2].is_Add:
                quotient = sympy.expand(sympy.cancel(key[1] / key[2]))
            coefficients = quotient.as_coefficients_dict().values()
            is_whole = quotient.is_polynomial() and all(sympy.sympify(c).is_Integer for c in coefficients)
            self._memo[key] = self._number(quotient) if is_whole and quotient is not sympy.nan else None
        return self._memo[key]

    def _divide(self, symbol: str, dividend: Any, divisor: Any) -> Any:
        """`divisor` is positive."""
        dividend, divisor = self.simplify(dividend), self.simplify(divisor)
        if (quotient := self.exact_quotient(dividend, divisor)) is not None:
            return quotient if symbol == "//" else 0
        if self.known(">=", dividend, 0) and self.known("<", dividend, divisor):
            return 0 if symbol == "//" else dividend
        lower, upper = atoms.bounds(self._expr(dividend), self._atoms.__getitem__)
        if type(divisor) is int and type(dividend) is Symbolic:
            constant = int(dividend.expr.as_coeff_Add()[0])
            if (quotient := self.exact_quotient(dividend - constant, divisor)) is not None:
                return quotient + constant // divisor if symbol == "//" else constant % divisor
            if (common := math.gcd(divisor, *(c for c, _ in atoms.terms(dividend.expr)))) > 1:
                smaller = self._divide(symbol, self.exact_quotient(dividend, common), divisor // common)
                return smaller if symbol == "//" else smaller * common
            lower, upper = (end if math.isinf(end) else end // divisor for end in (lower, upper))
        else:
            lower, upper = min(lower, 0), max(upper, 0)
        if symbol == "%":
            most = atoms.bounds(self._expr(divisor), self._atoms.__getitem__)[1] - 1
            result = self._derive(
                "{} % {}", dividend, divisor, lower=0, upper=most, remainder_of=(dividend, divisor)
            )
            self._note(self._expr(divisor - 1 - result))
        else:
            result = self._derive("{} // {}", dividend, divisor, lower=lower, upper=upper)
            self._note(self._expr(dividend - result * divisor))
            self._note(self._expr(result * divisor + divisor - 1 - dividend))
        return result
