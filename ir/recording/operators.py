"""Record one ATen operator on plain stand-ins, and make stand-ins for its results."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sferic.ir.adapters.registry import META_KERNELS
from sferic.ir.aten import fakes, layouts, operators, probing, selections
from sferic.ir.control import GEOMETRY, SIZE
from sferic.ir.distributed import collectives
from sferic.ir.errors import Abort, DeferredError
from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording import measured, recurrent, reshaping
from sferic.ir.recording.collectives import CollectiveRecorder
from sferic.ir.recording.opaque_calls import is_opaque
from sferic.ir.recording.stand_in import StandIn, retarget
from sferic.ir.runtime import operator_log
from sferic.ir.sizes import SIZE_LIMITS, current_value
from sferic.ir.symbols import Effect
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

aten = torch.ops.aten


class _Learnt(NamedTuple):
    """What is known of the layouts of an operator's results."""

    observation: probing.Observation
    readers: measured.Readers
    needs_guard: bool  # the shapes are only those of this call


class OperatorRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._tensors = recorder, recorder.tensors
        self._collectives = CollectiveRecorder(recorder)

    def record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            return self._record_constant(args[0])
        if collectives.is_in_place(op):
            return self._collectives.record_in_place(op, args, kwargs)
        tensors = [self._tensors.stand_in(tensor) for tensor in leaves((args, kwargs), torch.Tensor)]
        if self._tensors.has_opaque and any(map(is_opaque, tensors)):
            self._recorder.abort(Reason.OPAQUE_CALL, op)
        given, (args, kwargs) = (args, kwargs), self._tensors.proxies((args, kwargs))
        if torch.Tag.data_dependent_output in op.tags:
            return self._read_value(op, args, kwargs, tensors)
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs, tensors[0])
        if op is recurrent.LAYER_BACKWARD or (op is recurrent.LAYER and _is_tracked(tensors)):
            record = recurrent.record_layer if op is recurrent.LAYER else recurrent.record_layer_backward
            return tuple(self._hold(proxy, []) for proxy in record(self._recorder, args))
        learnt = self._learn_layouts(op, args, kwargs)
        if self._replace_empty_input(learnt.observation, tensors):
            return self.record(op, *given)
        return self._record_results(op, args, kwargs, tensors, learnt)

    def _record_constant(self, filled: torch.Tensor) -> StandIn:
        """`torch.tensor` has filled a real tensor."""
        with self._recorder.unrecorded():
            constant = filled.clone()
        output = TensorProxy(Layout.of(constant))
        self._recorder.emit(operators.bind_operator(aten.lift_fresh_copy.default, (constant,), {}, output))
        return self._hold(output, [])

    def _read_value(self, op: OpOverload, args: Any, kwargs: Any, tensors: list[StandIn]) -> Any:
        if op is torch_private.read_scalar and self._recorder.numbers.can_read(tensors[0]):
            return self._recorder.numbers.read(torch.Tensor.item, tensors[0])
        return self._recorder.guard_on(operators.bind_operator(op, args, kwargs, Proxy()))

    def _replace_empty_input(self, observation: probing.Observation, tensors: list[StandIn]) -> bool:
        """An input without memory that is to be resized gives way to a tensor of the trace's own."""
        for position in observation.reshaped:
            proxy = tensors[position].sferic_proxy
            if proxy.storage.is_input and proxy.storage.nbytes == 0:
                self._retarget(tensors[position], self._emit(*reshaping.emptied(proxy, (0,))))
                return True
        return False

    # ----- Results

    def _record_results(
        self, op: OpOverload, args: Any, kwargs: Any, tensors: list[StandIn], learnt: _Learnt
    ) -> Any:
        observation, operands = learnt.observation, [tensor.sferic_proxy for tensor in tensors]
        output = observation.proxies(operands)
        if self._is_query(op, output):
            return output
        if collectives.is_functional(op) or collectives.is_wait(op):
            output = self._collectives.functional_output(op, operands, output)
        for position, layout in observation.reshaped.items():
            output = self._resize(op, tensors[position], layout, output)

        bound = operators.bind_operator(op, args, kwargs, output)
        if observation.reshaped:
            bound.effects |= Effect.OPAQUE
        bound.differentiable = self._recorder.call_mode is None and _is_tracked(tensors)
        self._recorder.emit(bound)
        learnt.readers.add_lines(self._recorder, output)

        held = {tensor.sferic_proxy: tensor for tensor in tensors}
        result = map_leaves(lambda p: held[p] if p in held else self._hold(p, tensors), output, TensorProxy)
        if learnt.needs_guard:
            for proxy in bound.results:
                self._guard_geometry(proxy)
        return result

    def _is_query(self, op: OpOverload, output: Any) -> bool:
        """Whether the operator only answers from layouts, as `is_same_size` does."""
        if all(leaf is None or isinstance(leaf, TensorProxy) for leaf in leaves(output)):
            return False
        if op.namespace != "aten":
            self._recorder.abort(Reason.NOT_ONLY_TENSORS, op)
        return not leaves(output, TensorProxy)

    def _guard_geometry(self, proxy: Any) -> None:
        if self._recorder.guard_on(GEOMETRY.bind(proxy, output=Proxy())) != (proxy.shape, proxy.strides):
            self._recorder.abort(Reason.UNSTEADY_SHAPE)

    # ----- Layouts

    def _learn_layouts(self, op: OpOverload, args: Any, kwargs: Any) -> _Learnt:
        if operators.has_data_dependent_shape(op, args, kwargs):
            return self._learn_from_data(op, args, kwargs)
        if op.namespace != "aten" and (learnt := self._learn_of_custom(op, args, kwargs)):
            return learnt
        observation = self._observe(op, args, kwargs)
        return _Learnt(observation, measured.Readers(), _asked_for_data(op, observation))

    def _learn_of_custom(self, op: OpOverload, args: Any, kwargs: Any) -> _Learnt | None:
        """For an operator whose fake implementation asks for sizes from data, or would fix symbolic ones."""
        recorder = self._recorder
        if not (recorder.has_values and recorder.host.reads_symbolically):
            return None
        twins = layouts.concrete_call(args, kwargs, current_value)
        with recorder.unrecorded():
            from_data = fakes.sizes_from_data(op, *twins[:2])
        if from_data:
            return self._measure(self._observe_values(op, *twins), args, kwargs, from_data)
        if not recorder.whole_calls.has_fixed_sizes_before(recorder.call_name, (args, kwargs)):
            return None
        seen = self._observe_concrete(op, *twins)
        return self._measure(seen, args, kwargs, {}) if measured.can_measure(seen) else None

    def _learn_from_data(self, op: OpOverload, args: Any, kwargs: Any) -> _Learnt:
        if not self._recorder.has_values:
            self._recorder.abort(Reason.SHAPE_WITHOUT_VALUES, op)
        if op.namespace != "aten" and (learnt := self._learn_of_custom(op, args, kwargs)):
            return learnt
        seen = self._observe_values(op, *layouts.concrete_call(args, kwargs, current_value))
        numbers, readers = self._recorder.numbers, measured.Readers()

        def count(dim: int) -> Any:
            readers.wanted.append((SIZE, 0, dim, variable := numbers.new_variable()))
            return numbers.from_data(variable, leaves(seen.output)[0].layout.shape[dim], SIZE_LIMITS)

        is_allowed = self._recorder.host.reads_symbolically
        if is_allowed and (symbolic := selections.with_selection(op, args, kwargs, seen, count)):
            return _Learnt(symbolic, readers, False)
        learnt = self._measure(seen, args, kwargs, None)
        learnt.readers.wanted += readers.wanted  # a rule may have made a variable before it gave up
        return learnt

    def _measure(self, seen: probing.Observation, args: Any, kwargs: Any, from_data: Any) -> _Learnt:
        if not (self._recorder.host.reads_symbolically and measured.can_measure(seen)):
            return _Learnt(seen, measured.Readers(), True)
        return _Learnt(*measured.measure(self._recorder, seen, (args, kwargs), from_data), False)

    def _observe(self, op: OpOverload, args: Any, kwargs: Any) -> probing.Observation:
        with self._recorder.unrecorded() if layouts.numbers_in((args, kwargs)) else contextlib.nullcontext():
            return layouts.infer(op, args, kwargs, functools.partial(self._observe_concrete, op))

    def _observe_concrete(
        self, op: OpOverload, args: Any, kwargs: Any, originals: dict[TensorProxy, TensorProxy]
    ) -> probing.Observation:
        operands = probing.tensor_operands(args, kwargs)
        are_zeros_safe = probing.zeros_are_safe(op, operands)
        if are_zeros_safe and (known := probing.recall(op, args, kwargs)) is not None:
            return known  # which spares switching torch's modes off and on
        if are_zeros_safe or not self._recorder.has_values:
            with self._recorder.unrecorded():
                if probing.may_harm_device(op, operands):
                    return probing.infer_on_meta(META_KERNELS.get(op, op), args, kwargs)
                try:
                    return probing.infer(op, args, kwargs)
                except Exception:
                    if not self._recorder.has_values:
                        return probing.infer_on_meta(META_KERNELS.get(op, op), args, kwargs)
                    if op.namespace != "aten" and not torch_private.has_meta_kernel(op):
                        self._recorder.abort(Reason.NO_FAKE, op)
        return self._observe_values(op, args, kwargs, originals)

    def _observe_values(
        self, op: OpOverload, args: Any, kwargs: Any, originals: dict[TensorProxy, TensorProxy]
    ) -> probing.Observation:
        """Only the real values can tell, and an error that they cause is the program's own."""
        operands = probing.tensor_operands(args, kwargs)
        values = {proxy: self._recorder.real_value(originals.get(proxy, proxy)) for proxy in operands}
        is_logged = operator_log.is_logged(op)
        perform = functools.partial(self._recorder.evaluation.run_ahead, op) if is_logged else op
        try:
            with self._recorder.unrecorded():
                observation = probing.infer_from_values(op, args, kwargs, values, perform)
        except Exception as error:
            # A trace that went on into the program's handler would take it on all values.
            if is_logged or operators.may_raise(op, args):
                raise DeferredError from error
            raise
        return observation._replace(needed_values=True)

    # ----- Stand-ins that change their shape, and new ones

    def _reshape_in_place(self, op: OpOverload, args: Any, kwargs: Any, tensor: StandIn) -> StandIn:
        if op is aten.detach_.default:  # autograd has done all there is to do
            return tensor
        try:
            with self._recorder.unrecorded():
                call = reshaping.restated(op, args, kwargs)
        except Abort as refusal:
            self._recorder.failure = self._recorder.failure or refusal
            raise
        if call is not None:
            self._retarget(tensor, self._emit(*call))
        return tensor

    def _emit(self, op: OpOverload, args: Any, kwargs: Any) -> TensorProxy:
        output = self._observe(op, args, kwargs).proxies(probing.tensor_operands(args, kwargs))
        self._recorder.emit(operators.bind_operator(op, args, kwargs, output))
        return output

    def _resize(self, op: OpOverload, tensor: StandIn, layout: Layout, output: Any) -> Any:
        """An `out=` argument got another shape, and is from here on a new value."""
        old = tensor.sferic_proxy
        if old.storage.nbytes != 0 or old.storage.is_input or old not in leaves(output, TensorProxy):
            self._recorder.abort(Reason.RESIZED, op)
        new = TensorProxy(layout)
        self._retarget(tensor, new)
        return map_leaves(lambda proxy: new if proxy is old else proxy, output, TensorProxy)

    def _retarget(self, tensor: StandIn, proxy: TensorProxy) -> None:
        if self._tensors.is_input(tensor):
            # The trace reads the real tensor as it came, so it gets its new layout only afterwards.
            if tensor.requires_grad:
                self._recorder.abort(Reason.TRACKED_INPUT_RESHAPED)
            is_filled = tensor.sferic_proxy.storage.is_input and not proxy.storage.is_input
            with self._recorder.unrecorded():
                like = self._hold(proxy, [tensor])
                self._recorder.host.reshape_input(self._tensors.visible(tensor), like, is_filled)
        with self._recorder.unrecorded():
            retarget(tensor, proxy)
        self._recorder.evaluation.held_by(proxy, tensor)

    def _hold(self, proxy: TensorProxy, operands: list[StandIn]) -> StandIn:
        """The stand-in for a new result. A view is an inference tensor if its base is one."""
        base = next((t for t in operands if t.sferic_proxy.storage is proxy.storage), None)
        if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(base.is_inference()):
                return self._recorder.hold(proxy)
        return self._recorder.hold(proxy)


def _asked_for_data(op: OpOverload, observation: probing.Observation) -> bool:
    """A fake implementation that gives no layouts has asked for a size that depends on data."""
    return op.namespace != "aten" and observation.needed_values


def _is_tracked(tensors: list[StandIn]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
