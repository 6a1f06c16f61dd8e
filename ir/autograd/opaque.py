"""A user's backward that runs as it is: one operation, which is all that its segment does.

So it can be given None, and autograd itself checks what it returns.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.autograd.functions import OWN_ATTRIBUTES, is_constant
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.stand_in import stand_in_for
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbols import Effect, Symbol
from sferic.ir.tree import leaves

# A backward trace runs with autocast and subclasses' handlers off. This gives a block that turns them on.
as_the_caller: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar("as_the_caller")


def record(recorder: Recorder, node: Node, gradients: dict[Edge, Any]) -> list[torch.Tensor]:
    """A stand-in for what the backward gives along each of the node's edges."""
    custom = engine.custom_backward(node)
    assert custom is not None
    kept = {name: value for name, value in vars(node).items() if name not in OWN_ATTRIBUTES}
    bookkeeping = {name: kept.pop(name) for name in torch_private.CONTEXT_BOOKKEEPING if name in kept}
    if any(
        isinstance(value, (list, dict)) or not all(map(is_constant, leaves(value))) for value in kept.values()
    ):
        recorder.abort(Reason.OBJECT_IN_CTX)
    with recorder.node_sources.differentiating(node):
        incoming = [gradients.get(Edge(node, slot)) for slot in range(torch_private.slot_count(node))]
        incoming, saved = engine.with_zeros(node, incoming), node.saved_tensors
        if recorder.tensors.has_wrappers_in((kept, saved, incoming)):
            recorder.abort(Reason.SUBCLASS_IN_OPAQUE_BACKWARD)
        slots = [torch_private.gradient_slot(*edge) for edge in engine.next_edges(node)]
        layouts = [
            Layout.contiguous([*map(from_torch, shape)], dtype, device) for shape, dtype, device in slots
        ]
        fixed = bookkeeping | {"needs_input_grad": node.needs_input_grad}
        symbol = Symbol(node.name(), functools.partial(_run, node.name(), custom.untraced, fixed))
        attributes = recorder.tensors.proxies(kept)
        arguments = recorder.tensors.proxies((kept | {"saved_tensors": saved}, *incoming))
        bound = symbol.bind(*arguments, output=[TensorProxy(layout) for layout in layouts])
        recorder.emit(bound.replace(effects=Effect.OPAQUE, writes=tuple(leaves(attributes, TensorProxy))))
    return [stand_in_for(proxy) for proxy in bound.output]


def _run(name: str, backward: Any, fixed: dict[str, Any], kept: dict[str, Any], *gradients: Any) -> list[Any]:
    with as_the_caller.get(contextlib.nullcontext)():
        returned = backward(types.SimpleNamespace(**fixed, **kept), *gradients)
    return engine.needed_gradients(name, fixed["needs_input_grad"], returned)
