"""Writes to buffers inside a checkpoint, such as a batch norm's. Eager makes them again in the backward pass.

A trace computes a checkpoint's values again from what the forward pass saw, and eager from what the buffers
hold by then. The two agree if the buffers are only written, and nothing else is computed from them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from sferic.ir.aten.traits import Trait, traits
from sferic.ir.autograd import engine
from sferic.ir.private import autograd_private, torch_private
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.sizes import Symbolic
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import BoundSymbol, Effect, Level
from sferic.ir.tree import leaves, map_leaves


def _writes_an_input(op: BoundSymbol) -> bool:
    return any(tensor.storage.is_input for tensor in op.writes)


def repeat_in_backward(
    lines: Sequence[BoundSymbol], results: Sequence[Any], made: range, stops_early: bool
) -> bool:
    """False if it cannot be arranged. `made` has the numbers of the nodes that the lines have made."""
    operators = [op for line in lines for op in line.operators()]
    if not _only_updates(operators) or (stops_early and not _saves_after_writes(lines)):
        return False
    if (node := _saving_node_behind_all(results, made)) is None:
        return False
    engine.run_before(node, functools.partial(_write_again, list(filter(_writes_an_input, operators))))
    return True


def _storages(tensors: Any) -> set[Storage]:
    return {tensor.storage for tensor in leaves(tensors, TensorProxy)}


def _only_updates(operators: list[BoundSymbol]) -> bool:
    buffers = {storage for op in operators for storage in _storages(op.writes) if storage.is_input}
    needed: set[Storage] = set()  # by the writes so far, as they were then
    for op in operators:
        if not needed.isdisjoint(_storages(op.writes)):
            return False
        if _writes_an_input(op):
            gives_nothing = not op.results or Trait.UPDATES_STATISTICS in traits(op.sym.fn)
            if op.sym.level is not Level.ATEN or op.effects & ~Effect.RAISES or not gives_nothing:
                return False
            needed |= _storages(op.operands) - buffers
        elif not op.is_view and not buffers.isdisjoint(_storages(op.operands)):
            return False
    return True


def _saves_after_writes(lines: Sequence[BoundSymbol]) -> bool:
    """Eager stops computing again at the last operator that saves a tensor. These are sure to."""
    is_pending = False
    for line in lines:
        for op in line.operators():
            saves = (
                traits(op.sym.fn) & (Trait.PRODUCT | Trait.UPDATES_STATISTICS) or op.sym.name == "convolution"
            )
            is_pending = (is_pending or _writes_an_input(op)) and not (saves and line.differentiable)
    return not is_pending


def _saving_node_behind_all(results: Sequence[Any], made: range) -> engine.Node | None:
    """Whichever results get a gradient, this node runs, and makes eager compute the checkpoint again."""

    def is_earlier(node: engine.Node) -> bool:
        return torch_private.sequence_number(node) not in made

    first, *others = (engine.nodes_behind([engine.edge_of(result)], is_earlier) for result in results)
    common = set(first).intersection(*others)
    return next((node for node in first if node in common and autograd_private.saves_tensors(node)), None)


def _write_again(writes: list[BoundSymbol]) -> None:
    for op in writes:
        arguments = map_leaves(to_torch, (op.args, op.kwargs), Symbolic)
        args, kwargs = map_leaves(stand_in_for, arguments, TensorProxy)
        op.sym.fn(*args, **kwargs)
