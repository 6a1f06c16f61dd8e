"""Expressions that find outside values again."""

from __future__ import annotations

import functools
import re
from typing import Any

from sferic.ir.location import Location
from sferic.ir.printer import Constant, Printer
from sferic.ir.private.distributed_private import is_description
from sferic.ir.symbols import BoundSymbol, Symbol

_LONGEST_CONSTANT = 60
_LEFT_SIDE = re.compile(r"(\{\}[\w.()]*|(?:len|tuple|type)\(\{\}\)) (?:==|is) \S+$")  # such as `{}.shape`


class Source:
    """A Python expression: a template with a `{}` for each operand, which is a Source or a constant.

    Users' strings only ever appear as constants. `label` is how messages spell the expression, with
    numbered operands, if not as the template does. `path` names the value by the keys that lead to it.
    """

    __slots__ = ("label", "location", "operands", "path", "start", "template")

    def __init__(
        self,
        template: str,
        *operands: Any,
        label: str | None = None,
        key: Any = None,
        location: Location | None = None,
    ) -> None:
        self.template, self.operands, self.label = template, operands, label
        self.location = location  # of a guard: the line that relies on it
        parent = next((operand for operand in operands if type(operand) is Source), None)
        pinned = (operand for operand in operands if type(operand) is Constant)
        # A parameter of the prologue, an object that is known by identity, or a query.
        self.start: Source | Constant = next(pinned, self) if parent is None else parent.start
        self.path: tuple[str, ...] = () if parent is None else parent.path
        self.path += () if key is None else (str(key),)

    @property
    def parameter(self) -> str | None:
        """The parameter of the prologue that the expression starts from, if it starts from one."""
        return self.start.template if type(self.start) is Source and not self.start.operands else None

    def subject(self) -> Source:
        """Of a guard: the side of its comparison that comes from the call. Otherwise all its operands."""
        sources = dict.fromkeys(operand for operand in self.operands if type(operand) is Source)
        left = _LEFT_SIDE.match(self.template)
        if left is not None and type(self.operands[0]) is Source:
            return Source(left[1], self.operands[0])
        return Source(f"({'{}, ' * len(sources)})", *sources) if sources else self

    def __str__(self) -> str:
        return (self.label or self.template).format(*map(_describe, self.operands))


def _describe(operand: Any) -> str:
    if type(operand) is Source:
        return str(operand)
    if type(operand) is Constant:
        return operand.hint
    if is_description(type(operand)):
        return str(operand)  # shows the placements, which `repr` puts after the whole mesh
    name = getattr(operand, "__qualname__", None) or getattr(operand, "co_qualname", None)
    return str(name or repr(operand))[:_LONGEST_CONSTANT]


@functools.cache
def template_symbol(name: str, template: str) -> Symbol:
    def syntax(printer: Printer, bound: BoundSymbol) -> str:
        return template.format(*map(printer.value, bound.args))

    return Symbol(name, syntax=syntax)
