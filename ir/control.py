"""The lines of a trace that compute no tensor: they check, read a size, or call a nested trace."""

from __future__ import annotations

from typing import Any

from sferic.ir.proxies import NumberProxy, Proxy
from sferic.ir.runtime import exits
from sferic.ir.symbols import BoundSymbol, Effect, Level, Symbol

GUARD = Symbol("guard", exits.guard, Level.PRIM, "prims.guard")
GEOMETRY = Symbol("geometry", exits.geometry, Level.PRIM, "prims.geometry")
BRANCH = Symbol("branch", exits.branch, Level.PRIM, "prims.branch")
ASSERTION = Symbol("runtime_assert", exits.runtime_assert, Level.PRIM, "prims.runtime_assert")
DEFINITION = Symbol(
    "abbreviate", lambda value, *variables: value, syntax=lambda printer, bound: printer.value(bound.args[0])
)
CALL = Symbol(
    "call",
    lambda body, *args: body(*args),
    syntax=lambda printer, bound: f"{printer.value(bound.args[0])}({printer.arguments(bound.args[1:])})",
)


def _reader(name: str, template: str) -> Symbol:
    def read(tensor: Any, dim: int) -> int:
        return getattr(tensor, name)(dim)

    return Symbol(name, read, syntax=lambda printer, bound: template.format(*map(printer.value, bound.args)))


SIZE, STRIDE = _reader("size", "{}.shape[{}]"), _reader("stride", "{}.stride({})")


def bind_reader(reader: Symbol, tensor: Proxy, dim: int, variable: NumberProxy) -> BoundSymbol:
    return reader.bind(tensor, dim, output=variable).replace(effects=Effect.NUMBERS)


def reads_a_size(bound: BoundSymbol) -> bool:
    return bound.sym.fn in (SIZE.fn, STRIDE.fn)
