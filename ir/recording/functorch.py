"""Record beneath the transforms of torch.func.

They lie above the recorder in torch's dispatcher, so they run as in eager, on wrappers around stand-ins.
Only the operators that come out at the bottom are recorded: a call of the program's, repeated without the
transform, would do something else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten.traits import operator_name
from sferic.ir.private import functorch_private, torch_private
from sferic.ir.private.functorch_private import innermost, is_wrapped
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Storage
from sferic.ir.reasons import Reason
from sferic.ir.recording import function_kinds, functions
from sferic.ir.recording.modes import OperatorMode
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbols import numbers_in
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

aten = torch.ops.aten

# These get at a tensor's values without an operator.
_READING = ("tolist", "__format__")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_PRODUCTS = ("mul", "dot", "vdot", "linalg_cross")  # that torch skips for a known zero, unlike `mm`


class Functorch:
    def __init__(self, recorder: Recorder) -> None:
        self.is_used = False  # until the program begins a transform, no tensor need be looked at
        self.callers_switches = {switch: switch.getter() for switch in functorch_private.SWITCHES}
        self._recorder = recorder
        self._zeros: set[Storage] = set()

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether it is a wrapper that a transform inside the call has made."""
        return self.is_used and is_wrapped(tensor) and self._recorder.tensors.is_stand_in(innermost(tensor))

    def sees(self, tree: Any) -> bool:
        """Whether a transform has a part in a call with these arguments. A wrapper may outlive its own."""
        return self.is_used and (
            functorch_private.is_active() or any(map(self.is_own, leaves(tree, torch.Tensor)))
        )

    # ----- Calls

    def handle(self, name: str, fn: Any, args: Any, kwargs: Any) -> Any:
        """For a call that a transform sees. NotImplemented if the rules for all calls apply to it."""
        if fn is torch.autograd.grad:
            with torch.autograd.set_multithreading_enabled(False):
                return self.run("torch.autograd.grad", fn, args, kwargs)
        if name in function_kinds.CONSTRUCTORS and any(map(_holds_tensors, args)):
            self._recorder.abort(Reason.LIST_OF_TENSORS, name)
        if name == "tensor_split" and any(map(is_wrapped, leaves(args[1:], torch.Tensor))):
            rest = map_leaves(_values_of, args[1:], torch.Tensor)
            return functions.handle(self._recorder, fn, (args[0], *rest), kwargs)
        if not (args and isinstance(args[0], torch.Tensor) and self.is_own(args[0])):
            return NotImplemented
        if name in _READING:
            return functions.handle(self._recorder, fn, (_values_of(args[0]), *args[1:]), kwargs)
        if name in function_kinds.PROPERTY_GUARDS:
            functions.depend_on_property(self._recorder, name, innermost(args[0]))
        elif name != "requires_grad_" and getattr(fn, "__name__", None) != "__set__":
            return NotImplemented
        return self.run(name, fn, args, kwargs)

    def run(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Let torch make a call, on stand-ins."""
        recorder, tensors = self._recorder, self._recorder.tensors
        args, kwargs = tensors.stand_ins((args, kwargs))
        plain = map_leaves(innermost, (args, kwargs), torch.Tensor)
        try:
            result = recorder.operators_of(
                functools.partial(fn, *args, **kwargs), leaves(plain, torch.Tensor)
            )
        except Exception:
            # Many of functorch's rules take no symbolic sizes. Some also read those of saved tensors.
            recorder.numbers.blame(numbers_in(tensors.proxies(plain)), f"`{name}`")
            recorder.numbers.blame_since(0, f"`{name}`")
            raise
        return tensors.visible(result)

    # ----- Operators

    def record(self, record: Callable[..., Any], op: OpOverload, args: Any, kwargs: Any) -> Any:
        """An absent tangent is a tensor that is known to be zero, and stays so even times infinity."""
        if op is functorch_private.zero_tensor:
            return self._known_zero(aten.zeros.default, *args, **kwargs)
        if op is aten.is_same_size.default:  # forward mode asks these two of each tangent
            return args[0].shape == args[1].shape
        if op is functorch_private.has_same_storage_size:
            return True  # or it would copy the tangent, for the sake of `as_strided` beyond its elements
        if op is functorch_private.to_copy and type(args[0]) in _NUMBERS:
            dtype = kwargs.get("dtype") or _NUMBERS[type(args[0])]
            with OperatorMode(self._recorder):  # a rule has taken a number for a tensor
                return aten.scalar_tensor.default(args[0], dtype=dtype, device=kwargs.get("device"))
        if op is aten.as_strided.default:  # as for the gradient of a write to a view
            functions.depend_on_property(self._recorder, "as_strided", args[0])
        result = record(op, args, kwargs)
        if not self._zeros:
            return result
        if self._gives_zero(op, args, kwargs):
            return self._known_zero(aten.zeros_like.default, result)
        if torch_private.schema(op).is_mutable:
            self._zeros -= {tensor.sferic_proxy.storage for tensor in leaves(result, StandIn)}
        return result

    def _known_zero(self, factory: OpOverload, *args: Any, **kwargs: Any) -> StandIn:
        with OperatorMode(self._recorder):
            zeros = factory(*args, **kwargs)
        self._zeros.add(zeros.sferic_proxy.storage)
        return zeros

    def _gives_zero(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        zero = [type(arg) is StandIn and arg.sferic_proxy.storage in self._zeros for arg in args[:2]]
        if not any(zero) or "out" in kwargs:
            return False
        name = operator_name(op)
        return name in _PRODUCTS or (name == "div" and zero[0]) or (name in ("add", "sub") and all(zero))


def _holds_tensors(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and bool(leaves(data, torch.Tensor))


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    while functorch_private.is_tracking(tensor):
        tensor = functorch_private.unwrap(tensor)
    if is_wrapped(tensor):
        raise RuntimeError("a tensor under vmap has no values of its own")  # the eager run says it better
    return tensor
