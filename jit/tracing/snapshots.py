"""Keep values as they are now for the epilogue, which sees only what the whole call has left."""

from __future__ import annotations

import collections
import functools
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter import operations
from sferic.interpreter.attributes import real_dict
from sferic.ir.errors import Abort
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.tree import leaves, rebuild_tuple
from sferic.tracing import kinds
from sferic.tracing.ambient import Tracker
from sferic.tracing.deferred import Deferred, place

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def is_at_hand(m: Tracer, value: Any) -> bool:
    """Whether it is a tensor that the epilogue can be given, and whose use no handler has to see."""
    is_allowed = m.has_own_python and m.recorder.has_values and not m.function_modes.stack
    is_plain = m.type_of(value) in (torch.Tensor, torch.nn.Parameter)
    return is_allowed and is_plain and type(m.recorder.tensors.stand_in(value)) is StandIn


def copy_now(m: Tracer, tensor: torch.Tensor) -> torch.Tensor:
    return m.call_torch(torch.Tensor.clone, (m.call_torch(torch.Tensor.detach, (tensor,), {}),), {})


def as_array(tensor: torch.Tensor) -> Any:
    """A result that was detached can come back as a view of one that needs gradients."""
    return tensor.detach().numpy()


def tensor_behind(value: Any) -> Any:
    """The one whose memory a deferred array shares, or else None."""
    is_view = type(value) is Deferred and value.recipe and value.recipe[0] is as_array
    return value.recipe[1] if is_view else None


def is_single_number(value: Any) -> bool:
    """Whether it is a deferred array without dimensions, which converts and formats as its item does."""
    return tensor_behind(value) is not None and not value.example.ndim and value.example.dtype.kind in "iuf"


def field_of(m: Tracer, value: Deferred, name: str) -> Any:
    """An attribute that C computes."""
    if kinds.is_array(value.example) and name in ("dtype", "ndim"):
        return getattr(value.example, name)
    if name == "shape" and (tensor := tensor_behind(value)) is not None:
        return tuple(m.attribute(tensor, "shape"))
    value.refuse()


def array_now(m: Tracer, array: Deferred) -> Deferred:
    if (tensor := tensor_behind(array)) is None:
        return array
    return Deferred(m, place(m), array.example, as_array, copy_now(m, tensor), made_from=array)


# ----- For printing


class Formatted:
    """What an object looked like when it was printed."""

    def __init__(self, as_str: str, as_repr: str) -> None:
        self._str, self._repr = as_str, as_repr

    def __str__(self) -> str:
        return self._str

    def __repr__(self) -> str:
        return self._repr


class _UncopiedTensors(Tracker):
    """The epilogue shows the values that they have at the end, so those must be the ones from back then."""

    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._printed: list[tuple[TensorProxy, int]] = []  # each with the length of the trace at the time

    def add(self, tensor: torch.Tensor) -> None:
        self._printed.append((self.m.recorder.proxy(tensor), len(self.m.recorder.bound_symbols)))

    def finish(self) -> None:
        for proxy, position in self._printed:
            later = self.m.recorder.bound_symbols[position:]
            if proxy.storage.may_alias({tensor.storage for bound in later for tensor in bound.writes}):
                raise Abort(Reason.PRINTED_TENSOR_CHANGED)


@functools.cache
def _function_named(node: str) -> Any:
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            type(ctx).__name__ = node
            return tensor.clone()

    return Identity.apply


def with_history(tensor: torch.Tensor, is_parameter: bool, requires_grad: bool, node: str | None) -> Any:
    """Torch prints the name of a tensor's node, and that of a compiled call is not eager's."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = tensor.clone().requires_grad_(requires_grad)
        if is_parameter:
            return torch.nn.Parameter(leaf, requires_grad)
        return leaf if node is None else _function_named(node)(leaf)


def _tensor_now(m: Tracer, tensor: torch.Tensor) -> Any:
    if is_at_hand(m, tensor) and not m.is_inspected(key := place(m)):
        stand_in, is_parameter = m.recorder.tensors.stand_in(tensor), m.type_of(tensor) is torch.nn.Parameter
        with torch_private.no_torch_function():
            requires_grad, node = stand_in.requires_grad, stand_in.grad_fn
        if not requires_grad and not is_parameter:
            return copy_now(m, tensor)
        if not m.recorder.tensors.is_input(stand_in) or m.attribute(tensor, "is_leaf"):
            history = is_parameter, requires_grad, node and type(node).__name__
            return Deferred(m, key, object(), with_history, copy_now(m, tensor), *history)
    m.ambient.tracker(_UncopiedTensors).add(tensor)
    return tensor


def snapshot(m: Tracer, value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """Something that the epilogue formats as the value looks now."""
    if type(value) is Deferred:
        return value.refuse() if value.cls is tuple else array_now(m, value)  # a tuple may hold anything
    if kinds.is_tensor(value):
        return _tensor_now(m, value)
    if kinds.is_value(value) or is_traced(value):
        return value
    if id(value) in enclosing:
        raise Abort(Reason.CYCLE_PRINTED)
    inner = functools.partial(snapshot, m, enclosing=(*enclosing, id(value)))
    if isinstance(value, tuple) and not real_dict(value):
        return rebuild_tuple(type(value), list(map(inner, tuple.__iter__(value))))
    if type(value) is list:
        return list(map(inner, operations.each(m, value)))
    if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
        factory = [m.attribute(value, "default_factory")] if type(value) is collections.defaultdict else []
        items = operations.each(m, m.invoke(m.attribute(value, "items")))
        return type(value)(*factory, {inner(key): inner(item) for key, item in items})
    if m.provenance.find(value) is not None:  # the epilogue repeats the changes to it in order
        m.exposure.deeply(value)
        for tensor in leaves(value, torch.Tensor):
            m.ambient.tracker(_UncopiedTensors).add(tensor)
        return value
    return Formatted(operations.to_text(m, str, value), operations.to_text(m, repr, value))
