"""The lines of a trace that compute no tensor themselves: they check, read a size, or call a nested trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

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
    has_bodies=True,
)


def loop(
    body: Callable[..., Any],
    indices: tuple[int, ...],
    carried: Sequence[torch.Tensor],
    scanned: Sequence[torch.Tensor],
    captured: Sequence[torch.Tensor],
    copied: Sequence[int] = (),
) -> tuple[Any, Any]:
    """Call `body` for each of `range(*indices)`. Gives what it carries in the end, and stacks of its items.

    The body gets the index, what it carries, that row of each of `scanned`, and `captured`. It gives what to
    carry on, and its items. It may write to the carried tensors at the positions in `copied`.
    """
    carried, collected = [t.clone() if i in copied else t for i, t in enumerate(carried)], []
    for index in range(*indices):
        carried, items = body(index, *carried, *[rows[index] for rows in scanned], *captured)
        collected.append(items)
    return carried, [torch.stack(items).contiguous() for items in zip(*collected)]


LOOP = Symbol("loop", loop, path="prims.loop", has_bodies=True)


def _reader(name: str, template: str) -> Symbol:
    def read(tensor: Any, dim: int) -> int:
        return getattr(tensor, name)(dim)

    return Symbol(name, read, syntax=lambda printer, bound: template.format(*map(printer.value, bound.args)))


SIZE, STRIDE = _reader("size", "{}.shape[{}]"), _reader("stride", "{}.stride({})")


def _in_order(tensor: Any, dims: tuple[int, ...]) -> bool:
    return tensor.ndim == len(dims) and not tensor.storage_offset() and tensor.permute(dims).is_contiguous()


def _spell_in_order(printer: Any, bound: BoundSymbol) -> str:
    tensor, dims = printer.value(bound.args[0]), bound.args[1]
    ordered = tensor if list(dims) == sorted(dims) else f"{tensor}.permute{dims}"
    return f"{tensor}.ndim == {len(dims)} and not {tensor}.storage_offset() and {ordered}.is_contiguous()"


# Whether a tensor fills its memory from the start, with these dimensions from the slowest to the fastest.
IN_ORDER = Symbol("in_order", _in_order, syntax=_spell_in_order)


def bind_reader(reader: Symbol, tensor: Proxy, dim: Any, variable: NumberProxy) -> BoundSymbol:
    return reader.bind(tensor, dim, output=variable).replace(effects=Effect.NUMBERS)


def reads_a_size(bound: BoundSymbol) -> bool:
    return bound.sym.fn in (SIZE.fn, STRIDE.fn, IN_ORDER.fn)
