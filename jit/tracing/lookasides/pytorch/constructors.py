"""Ways to make a tensor that no function mode sees: the old constructors, and those that choose a class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.frame import MISSING
from sferic.interpreter.lookasides.table import DECLINED, ONE
from sferic.interpreter.lookasides.table import tracing_lookaside as lookaside
from sferic.ir import tree
from sferic.ir.errors import Abort
from sferic.ir.private import modes_private, opaque_private, torch_private
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbolic.traced import is_traced
from sferic.tracing import kinds

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def _of_class(m: Tracer, cls: Any, tensor: Any) -> torch.Tensor:
    """The tensor is new, so nobody else sees its class change."""
    if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
        raise TypeError(f"{cls} is no subclass of Tensor")  # the eager run that follows says more
    if type(tensor) is not StandIn or torch_private.has_dispatch_handler(cls) or tree.slots(cls):
        raise Abort(Reason.SUBCLASS_AROUND_MEMORY, cls.__name__)
    if m.lookup(cls, "__del__") is not MISSING:
        raise Abort(Reason.FINALIZER, cls.__name__)
    if not m.has_own_python and cls not in (torch.Tensor, torch.nn.Parameter):
        raise Abort(Reason.NOT_EXPORTED, f"making a {cls.__name__}")
    tensor.sferic_class = cls
    return tensor


@lookaside(torch.Tensor.as_subclass)
def _as_subclass(m: Tracer, tensor: Any, cls: Any) -> torch.Tensor:
    with torch_private.no_subclass_function():
        return _of_class(m, cls, torch.ops.aten.alias.default(tensor))


@lookaside(modes_private.make_subclass)
def _make_subclass(m: Tracer, cls: Any, data: Any, require_grad: bool = False, **options: Any) -> Any:
    if any(options.values()):
        raise Abort(Reason.SUBCLASS_AROUND_MEMORY, cls.__name__)
    return _of_class(m, cls, _new_leaf(data, require_grad))


@lookaside(modes_private.new_variable)
def _variable(
    m: Tracer, cls: type, data: Any = None, requires_grad: bool = False, **options: Any
) -> torch.Tensor:
    if any(options.values()) or not (data is None or kinds.is_tensor(data)):
        return DECLINED
    if m.recorder.tensors.has_wrappers_in(data):
        return DECLINED
    return _new_leaf(torch.empty(0, device="cpu") if data is None else data, requires_grad)


def _new_leaf(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    with torch_private.no_subclass_function():
        return torch.Tensor.detach(data).requires_grad_(requires_grad)


@lookaside(modes_private.new_tensor)
def _new_instance(m: Tracer, cls: type, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _of_class(m, cls, _typed_tensor(torch.Tensor, m, *args, **kwargs))


@lookaside(torch.Tensor, with_original=True)
@lookaside(of_class=type(torch.FloatTensor))
def _typed_tensor(cls: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`torch.Tensor`, `torch.LongTensor` and the like. They take sizes, or data, or a tensor."""
    m.exposure.deeply((args, kwargs))
    if any(tree.leaves(data, torch.Tensor) for data in args if isinstance(data, (list, tuple))):
        raise Abort(Reason.LIST_OF_TENSORS, cls.__name__)
    if len(args) == 1 and kinds.is_tensor(args[0]):
        m.call_torch(cls, (m.recorder.tensors.stand_in(args[0]),), kwargs)  # raises for another dtype
        return _as_subclass(m, args[0], torch.Tensor)
    sizes = args[0] if len(args) == 1 and type(args[0]) is torch.Size else args
    if any(map(is_traced, sizes)) and all(m.type_of(size) is int for size in sizes):
        return m.call_torch(cls, (0,), kwargs).new_empty(sizes)  # the constructor would fix them
    return m.call_torch(cls, args, kwargs)


@lookaside(*torch.return_types.all_return_types, arity=ONE, with_original=True)
def _named_results(cls: type, m: Tracer, items: Any) -> Any:
    """The default `__torch_function__` makes one anew, around results of its own class."""
    return cls(m.invoke(tuple, items))


@lookaside(opaque_private.nested_tensor, with_original=True)
def _nested_tensor(fn: Any, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    m.exposure.deeply((args, kwargs))
    with torch_private.no_torch_function():
        return m.recorder.handle_function(fn, args, kwargs)
