"""Run DTensor's own code on stand-ins.

DTensor is a wrapper subclass like any other, but its dispatch is written in C++, where no interpreter can
follow. It depends only on the operands' meshes and placements, which are guarded, so it runs as it is, and
the recorder sees the local operators and collectives that it calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.private import distributed_private
from sferic.ir.private.distributed_private import SPEC
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.sizes import fixed
from sferic.ir.symbolic.traced import concrete
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


class DTensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._settings = distributed_private.dtensor_settings()
        self._masks: list[Any] = []
        self._depth = 0

    def is_propagating_shapes(self) -> bool:
        """Operators on fake tensors are DTensor's own business."""
        return self._depth > 0 and distributed_private.is_faking()

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function of torch.distributed, which takes and gives stand-ins."""
        self._depth += 1
        try:
            with distributed_private.waiting_at_once():
                result = fn(*args, **kwargs)
        finally:
            self._depth -= 1
        for dtensor in _dtensors(result):
            self._masks += distributed_private.mask_buffers(dtensor)
        return self._recorder.tensors.stand_ins(result)

    def dispatch(self, op: OpOverload, mode: Any, args: Any, kwargs: Any) -> Any:
        """`mode` leaves the first operator that it sees to the subclass."""
        recorder, dtensors = self._recorder, _dtensors(self._recorder.tensors.stand_ins((args, kwargs)))
        if distributed_private.draws_across_ranks(op, dtensors[0]):
            recorder.abort(Reason.RANDOM_DTENSOR, op)
        inputs = [(t, getattr(t, SPEC)) for t in dtensors if recorder.tensors.is_input(t)]
        if any(distributed_private.mask_buffers(tensor) for tensor, _ in inputs):
            recorder.abort(Reason.UNREDUCED_LOOKUP)
        recorder.host.rely_on(distributed_private.dtensor_settings, self._settings)
        with mode:
            result = self.call(op, *self.with_fixed_sizes((args, kwargs)))
        if any(getattr(tensor, SPEC) != spec for tensor, spec in inputs):
            recorder.abort(Reason.INPUT_PLACEMENTS, op)
        return result

    def with_fixed_sizes(self, tree: Any) -> Any:
        tree = map_leaves(concrete, self._recorder.tensors.stand_ins(tree))
        for tensor in leaves(tree, StandIn):
            tensor.sferic_proxy.layout.evaluated(fixed)
        return tree

    def check_masks_are_spent(self) -> None:
        if any(type(mask.data) is StandIn for mask in self._masks):
            self._recorder.abort(Reason.UNREDUCED_LOOKUP)

    def clean_up(self) -> None:
        for mask in self._masks:
            if type(mask.data) is StandIn:
                mask.data, mask.refcount = None, 0


def _dtensors(tree: Any) -> list[Any]:
    return [tensor for tensor in leaves(tree, torch.Tensor) if distributed_private.is_dtensor(type(tensor))]
