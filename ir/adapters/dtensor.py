"""Run DTensor's own code on stand-ins.

DTensor is a wrapper subclass like any other, but its dispatch is written in C++, where no interpreter can
follow. It depends only on the operands' meshes and placements, which are guarded, so it runs as it is, and
the recorder sees the local operators and collectives that it calls.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from sferic.ir.adapters.interface import Adapter, Handlers, RecorderView, Runner
from sferic.ir.aten.traits import Trait, operator_name, traits
from sferic.ir.layout import Layout
from sferic.ir.private import distributed_private
from sferic.ir.private.distributed_private import LOCAL, SPEC, is_dtensor
from sferic.ir.private.torch_private import FOREACH
from sferic.ir.proxies import SubclassTensorProxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.sizes import current_value
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.tree import leaves, map_leaves

_ON_LISTS = {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv"}


class DTensorAdapter(Adapter):
    noun = "DTensor"
    runs_natively = True
    takes_symbolic_sizes = False  # it puts sizes in its specs and its caches, which outlive a trace

    def owns(self, cls: type) -> bool:
        return is_dtensor(cls)

    def runner(self, recorder: RecorderView) -> Runner:
        return DTensorRunner(recorder)

    def guess_gradient(self, result: SubclassTensorProxy) -> SubclassTensorProxy:
        spec = distributed_private.with_partials_replicated(result.attributes[SPEC])
        local = result.inner[LOCAL].layout._replace(dtype=result.dtype)  # plain, even if that is quantized
        return SubclassTensorProxy(result.cls, result.layout, {LOCAL: TensorProxy(local)}, {SPEC: spec})

    def form_of_gradient(self, gradient: Any) -> SubclassTensorProxy | None:
        if distributed_private.mask_buffers(gradient):
            return None
        local = distributed_private.awaited(getattr(gradient, LOCAL))
        if type(local) is not torch.Tensor:
            return None
        inner, attributes = {LOCAL: TensorProxy(Layout.of(local))}, {SPEC: getattr(gradient, SPEC)}
        return SubclassTensorProxy(type(gradient), Layout.of(gradient), inner, attributes)


class DTensorRunner(Runner):
    dispatches_in_cpp = True

    def __init__(self, recorder: RecorderView) -> None:
        super().__init__(recorder)
        self._settings = distributed_private.dtensor_settings()
        self._masks: list[Any] = []
        self._depth = 0
        self._awaited: tuple[Any, Any] | None = None  # an operator, and its arguments with symbolic factors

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
        return self.recorder.tensors.stand_ins(result)

    def bypass_function(self, fn: Any) -> Callable[..., Any] | None:
        """What runs on fake tensors only finds a result's global shape."""
        return fn if self._depth and distributed_private.is_faking() else None

    def bypass_operator(self, op: Any, args: Any) -> Callable[..., Any] | None:
        if (answer := self.bypass_function(op)) is not None or self._awaited is None:
            return answer
        return self._with_symbolic_factors if op is self._awaited[0] and not _dtensors(args) else None

    def _with_symbolic_factors(self, *args: Any, **kwargs: Any) -> Any:
        """DTensor has been shown the factors' present values, and now calls the operator on local tensors."""
        assert self._awaited is not None
        (op, given), self._awaited = self._awaited, None
        local = leaves((args, kwargs), torch.Tensor)
        assert len(local) == len(leaves(given, torch.Tensor))
        tensors = iter(local)
        return self.recorder.handle_operator(op, *map_leaves(lambda _: next(tensors), given, torch.Tensor))

    def takes(self, handlers: Handlers) -> bool:
        return any(map(is_dtensor, handlers))

    def handle(
        self, handlers: Handlers, mode: AbstractContextManager[Any], fn: Any, args: Any, kwargs: Any
    ) -> Any:
        """`fn` is an operator, since DTensor has no handler for functions."""
        recorder, tensors = self.recorder, self.recorder.tensors
        dtensors = _dtensors(tensors.stand_ins((args, kwargs)))
        if distributed_private.draws_across_ranks(fn, dtensors[0]):
            recorder.abort(Reason.RANDOM_DTENSOR, fn)
        inputs = [(t, getattr(t, SPEC)) for t in dtensors if tensors.is_input(t)]
        if any(distributed_private.mask_buffers(tensor) for tensor, _ in inputs):
            recorder.abort(Reason.UNREDUCED_LOOKUP)
        recorder.host.rely_on(distributed_private.dtensor_settings, self._settings)
        if leaves((args, kwargs), torch.SymFloat) and _passes_factors_on(fn, dtensors):
            self._awaited = fn, (args, kwargs)
            args, kwargs = map_leaves(lambda x: current_value(from_torch(x)), (args, kwargs), torch.SymFloat)
        try:
            with mode:
                result = self.call(fn, *tensors.with_fixed_sizes((args, kwargs)))
        finally:
            self._awaited = None
        if any(getattr(tensor, SPEC) != spec for tensor, spec in inputs):
            recorder.abort(Reason.INPUT_PLACEMENTS, fn)
        return result

    def check_at_end(self) -> None:
        if self._unspent_masks():
            self.recorder.abort(Reason.UNREDUCED_LOOKUP)

    def clean_up(self) -> None:
        for mask in self._unspent_masks():
            mask.data, mask.refcount = None, 0

    def _unspent_masks(self) -> list[Any]:
        return [mask for mask in self._masks if self.recorder.tensors.is_made_here(mask.data)]


def _passes_factors_on(op: Any, dtensors: list[Any]) -> bool:
    """Whether the floats among the arguments, such as a learning rate, cannot bear on the placements."""
    name = operator_name(op).removesuffix("_")
    is_elementwise = Trait.POINTWISE in traits(op) or name.removeprefix(FOREACH) in _ON_LISTS
    return is_elementwise and not any(p.is_partial() for t in dtensors for p in getattr(t, SPEC).placements)


def _dtensors(tree: Any) -> list[Any]:
    return [tensor for tensor in leaves(tree, torch.Tensor) if is_dtensor(type(tensor))]
