"""Record the collectives that work in place, and the waits for any collective."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from sferic.ir.aten import operators
from sferic.ir.distributed import collectives
from sferic.ir.layout import Layout
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.symbols import BoundSymbol, Effect, Symbol
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


@functools.cache
def _symbol(op: OpOverload) -> Symbol:
    return dataclasses.replace(
        operators.aten_symbol(op), name=collectives.IN_PLACE[operators.operator_name(op)]
    )


class CollectiveRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._works: list[Any] = []  # torch does not keep them alive

    def record_in_place(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The trace never blocks at the start of a collective, only at the wait that the program records."""
        arguments = operators.named_arguments(op, args, kwargs)
        if "async_op" in arguments:
            arguments["async_op"] = True
        proxies, handle = self._recorder.tensors.proxies(tuple(arguments.values())), Proxy("work")
        written = tuple(leaves(collectives.written_argument(op, proxies), TensorProxy))
        returns_tensors = len(torch_private.schema(op).returns) > 1
        output = (proxies[0], handle) if returns_tensors else handle
        fields: dict[str, Any] = {"writes": written, "effects": Effect.OPAQUE}
        self._recorder.emit(BoundSymbol(_symbol(op), proxies, {}, output, **fields))
        used = [] if operators.operator_name(op) == "barrier" else leaves(proxies, TensorProxy)
        wait = collectives.WAIT.bind(handle, *used)
        self._works.append(
            work := collectives.work_that_calls(lambda: self._recorder.emit(wait.replace(**fields)))
        )
        return (args[0], work.boxed()) if returns_tensors else work.boxed()

    def functional_output(self, op: OpOverload, operands: list[TensorProxy], guessed: Any) -> Any:
        """Meta kernels miss that a wait copies nothing, and that a collective's result is contiguous."""
        if operators.operator_name(op) in distributed_private.UNDECLARED_TRANSFERS:
            self._recorder.abort(Reason.BLOCKING_TRANSFER, op)
        if collectives.is_wait(op):
            return TensorProxy(operands[0].layout, operands[0].storage)
        return map_leaves(
            lambda p: p if p in operands else TensorProxy(Layout.contiguous(p.shape, p.dtype, p.device)),
            guessed,
            TensorProxy,
        )
