"""The full backward hooks of modules, which run as they are, on the real graph.

Torch passes a module's inputs and outputs through a node that changes nothing, and hooks that node. Here
those tensors become results of the trace, and the epilogue hooks the node that they then have.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir.autograd.functions import apply_function
from sferic.ir.errors import Abort
from sferic.ir.private import modes_private
from sferic.ir.reasons import Reason
from sferic.tracing import kinds
from sferic.tracing.lookasides.pytorch.autograd import Hooks

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


@lookaside(modes_private.watch_gradients)
def _watch_gradients(m: Tracer, hooks: Any, set_up: Any, values: Any) -> Any:
    items = m.invoke(list, values)
    positions = [position for position, item in enumerate(items) if kinds.is_tensor(item)]
    if not torch.is_grad_enabled() or not any(items[position].requires_grad for position in positions):
        return values, None
    tensors = apply_function(m.recorder, modes_private.pass_through, tuple(items[p] for p in positions), {})
    if m.recorder.tensors.has_wrappers_in(tensors):
        raise Abort(Reason.HOOKED_SUBCLASS)
    for position, tensor in zip(positions, tensors):
        items[position] = tensor
        if tensor.requires_grad:
            m.ambient.tracker(Hooks).add(tensor)
    m.journal.record(hook_gradients, set_up, tensors)
    return tuple(items) if type(values) is tuple else m.invoke(type(values), *items), positions


def hook_gradients(set_up: Callable[[Any], None], tensors: Sequence[torch.Tensor]) -> None:
    set_up(_PassThroughNode(tensors))


class _PassThroughNode:
    """A node that changes nothing gives what it gets, so a hook on it can run before the real node."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._node: Any = next(tensor.grad_fn for tensor in tensors if tensor.requires_grad)
        self._slots: list[Any] = [tensor.output_nr if tensor.requires_grad else None for tensor in tensors]
        self._zeros = [
            functools.partial(torch.zeros, t.shape, dtype=t.dtype, device=t.device) for t in tensors
        ]

    def register_hook(self, hook: Callable[[Any, Any], Any]) -> None:
        slots, zeros = self._slots, self._zeros  # a reference to the node would keep the graph alive

        def before_node(gradients: tuple[Any, ...]) -> Any:
            given = tuple(None if slot is None else gradients[slot] for slot in slots)
            passed = tuple(make() if gradient is None else gradient for gradient, make in zip(given, zeros))
            replaced = dict(zip(slots, hook(passed, given) or passed))
            return tuple(replaced.get(slot, gradient) for slot, gradient in enumerate(gradients))

        self._node.register_prehook(before_node)
