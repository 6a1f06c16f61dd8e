"""Hand a call to the `__torch_function__` or `__torch_dispatch__` of the subclasses among its arguments.

Modes come before subclasses, so the recorder has to do this where torch would. What a handler does is
recorded in turn.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir import subclasses
from sferic.ir.adapters.interface import Handlers
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.reasons import Reason
from sferic.ir.recording.modes import FunctionMode, OperatorMode
from sferic.ir.recording.stand_in import class_of
from sferic.ir.tree import leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


def find(recorder: Recorder, name: str, args: Any, kwargs: Any) -> Handlers:
    """In torch's order: from left to right, but a class before its bases."""
    tensors, host = recorder.tensors, recorder.host
    first: dict[type, Any] = {}
    for tensor in leaves((args, kwargs), torch.Tensor):
        if (cls := class_of(tensor)) not in first and _may_handle(cls, name):
            tensors.stand_in(tensor)
            if host.attribute(cls, name) is not torch_private.disabled_torch_function:
                first[cls] = tensor
    order: list[type] = []
    for cls in first:
        order.insert(next((i for i, other in enumerate(order) if issubclass(cls, other)), len(order)), cls)
    return {cls: host.attribute(tensors.visible(first[cls]), name) for cls in order}


def _may_handle(cls: type, name: str) -> bool:
    is_asked = name == "__torch_function__" and subclasses.has_function_handler(cls)
    return is_asked or torch_private.has_dispatch_handler(cls)


def call_function(recorder: Recorder, handlers: Handlers, fn: Any, args: Any, kwargs: Any) -> Any:
    if (runner := recorder.runners.taking(handlers)) is not None:
        return runner.handle(handlers, FunctionMode(recorder), fn, args, kwargs)
    return invoke_in_turn(recorder, handlers, FunctionMode(recorder), fn, args, kwargs)


def dispatch(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    tensors = recorder.tensors
    if torch.Tag.inplace_view in op.tags and tensors.is_input(tensors.stand_in(args[0])):
        recorder.abort(Reason.INPUT_RESHAPED_BY, op)
    handlers = find(recorder, "__torch_dispatch__", args, kwargs)
    with recorder.in_dispatch_handler(), recorder.seeing_calls():
        if (runner := recorder.runners.taking(handlers)) is not None:
            mode = OperatorMode(recorder, passes_first=runner.dispatches_in_cpp)
            return tensors.stand_ins(runner.handle(handlers, mode, op, args, kwargs))
        return tensors.stand_ins(invoke_in_turn(recorder, handlers, OperatorMode(recorder), op, args, kwargs))


def invoke_in_turn(
    recorder: Recorder, handlers: Handlers, mode: AbstractContextManager[Any], fn: Any, args: Any, kwargs: Any
) -> Any:
    args, kwargs = recorder.tensors.visible((args, kwargs))
    with mode:
        for handler in handlers.values():
            result = recorder.host.invoke(handler, fn, tuple(handlers), args, kwargs)
            if result is not NotImplemented:
                return result
    raise TypeError(f"no implementation of {fn} was found for {[cls.__name__ for cls in handlers]}")
