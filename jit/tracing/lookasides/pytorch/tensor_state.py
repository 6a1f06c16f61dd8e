"""`requires_grad_`, `detach_` and `.data = ...`, which change what a tensor has besides its elements.

Torch changes the stand-in as it would the tensor, and the epilogue changes a real input. The backward pass
needs that input as it came, so the trace is given an alias that no such change reaches.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import operators
from sferic.ir.autograd.histories import with_history
from sferic.ir.errors import UntraceableBackward
from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.symbols import Symbol, composite
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.tracing.ambient import Tracker
from sferic.tracing.lookasides.pytorch.versions import Versions
from sferic.tracing.second_runs import SecondRuns

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer

_WITH_HISTORY = Symbol("with_history", with_history)

# ----- What the prologue and the epilogue call


def as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return with_history(tensor, tensor.detach())


def as_tracked_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """Its gradient goes to `tensor`, which needs none until the epilogue says so."""
    try:
        return as_it_is_now(tensor.requires_grad_())
    finally:
        tensor.requires_grad_(False)


def set_state(tensor: torch.Tensor, name: str, *value: Any) -> None:
    """A subclass's handler has had its say while tracing."""
    with torch_private.no_torch_function():
        setattr(tensor, name, *value) if value else getattr(tensor, name)()


def is_view(tensor: torch.Tensor) -> bool:
    return torch_private.view_base(tensor) is not None


def have_own_flags(count: int, *inputs: torch.Tensor) -> bool:
    """A view needs gradients if its base does. Whether that ties none of the first `count` to another."""
    bases = [torch_private.view_base(tensor) for tensor in inputs]
    has_tracked_base = any(base is not None and base.requires_grad for base in bases[:count])
    return not has_tracked_base and set(map(id, bases)).isdisjoint(map(id, inputs[:count]))


# ----- While tracing


@dataclasses.dataclass
class _Changed:
    stand_in: StandIn
    came: TensorProxy
    came_tracked: bool
    has_new_flag: bool = False
    is_replaced: bool = False  # it has lost its history or its data


class TensorStates(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._recorder, self._tensors = m.recorder, m.recorder.tensors
        self._changed: dict[int, _Changed] = {}  # inputs, by the ids of their stand-ins
        self.change_count = 0  # reads of versions included, since those differ between iterations too

    def access(self, name: str, tensor: Any, *args: Any) -> Any:
        if self.m.levels or self._recorder.functorch.sees((tensor, args)):
            self._recorder.abort(Reason.USES_GRAPH, name)
        if not self.m.has_own_python and (name == torch_private.VERSION or self._tensors.is_input(tensor)):
            self._recorder.abort(Reason.NOT_EXPORTED, f"`{name}` of an input")
        self.change_count += 1
        if name == torch_private.VERSION:
            return self.m.ambient.tracker(Versions).read(tensor)
        are_plain = all(_is_plain(t) for t in (tensor, *args) if isinstance(t, torch.Tensor))
        is_refused = TensorStates in self.m.opaque_backwards or isinstance(self._recorder, GraphRecorder)
        if is_refused or not are_plain or not self._recorder.has_values:
            self._recorder.abort(Reason.TENSOR_ATTRIBUTE, "grad_fn" if name == "detach_" else name)
        changes: dict[str, Any] = {
            "requires_grad": self._set_flag,
            "detach_": self._detach,
            "data": self._set_data,
        }
        self.m.ambient.tracker(SecondRuns).risked_by_call("a change of a tensor's data, flag or history")
        changes[name](tensor, *args)
        return tensor

    def _poll(self, fn: Any, *args: Any) -> Any:
        with self._recorder.paused():
            return self.m.provenance.poll(fn, self._tensors.visible(args), {})

    def _input(self, tensor: StandIn) -> _Changed:
        if id(tensor) not in self._changed:
            self._changed[id(tensor)] = _Changed(tensor, tensor.sferic_proxy, tensor.requires_grad)
            self.m.provenance.distinguish(real := self._tensors.visible(tensor))
            with self._recorder.paused():
                self.m.depend_on(real, "is_leaf")
                self.m.depend_on(real, "is_inference")
        return self._changed[id(tensor)]

    def _point(self, tensor: StandIn, values: TensorProxy, history: Any = None) -> None:
        """Give the stand-in a proxy with which a second run, too, follows the right history or none."""
        proxy = TensorProxy(values.layout, values.storage, tensor.sferic_proxy.hint)
        with self._recorder.collecting() as lines:
            self._recorder.emit(operators.bind_operator(torch.ops.aten.detach.default, (values,), {}, proxy))
            if history is not None:
                fields: Any = {"mode": lines[0].mode._replace(grad=True), "location": lines[0].location}  # type: ignore[union-attr]
                lines[:] = [composite(_WITH_HISTORY, (history, values), {}, proxy, lines, **fields)]
                lines[0].differentiable = True
        tensor.sferic_proxy = proxy
        self._recorder.evaluation.held_by(proxy, tensor)

    def _note_if_saved(self, proxy: TensorProxy) -> None:
        """Eager's formulas for earlier lines will find the tensor as it is now. A second run's would not."""
        lines = self._recorder.bound_symbols if self._recorder.keeps_autograd else ()
        if any(line.differentiable and proxy in line.operands for line in lines):
            self._recorder.keeps_autograd = False

    def _set_flag(self, tensor: StandIn, wanted: bool) -> None:
        """Of an input."""
        changed = self._input(tensor)
        if changed.is_replaced and wanted:  # its gradient cannot be given a way before the epilogue has run
            self._recorder.abort(Reason.TENSOR_ATTRIBUTE, "requires_grad")
        tensor.requires_grad_(wanted)
        changed.has_new_flag = True
        self.m.journal.record(set_state, self._tensors.visible(tensor), "requires_grad", wanted)
        if wanted:
            self._note_if_saved(tensor.sferic_proxy)
            tensor.sferic_proxy = self._tensors.tracked_argument(tensor) or self._second_argument(changed)
        else:
            self._point(tensor, tensor.sferic_proxy)

    def _second_argument(self, changed: _Changed) -> TensorProxy:
        argument = self._tensors.add_tracked_argument(changed.stand_in, changed.came)
        self.m.roles[argument] = f"{self.m.roles[changed.came]}, once it needs gradients"
        self.m.load_through(argument, as_tracked_leaf)
        return argument

    def _detach(self, tensor: StandIn) -> None:
        is_input = self._tensors.is_input(tensor)
        if self._poll(is_view, tensor) if is_input else is_view(tensor):
            self._recorder.abort(Reason.TENSOR_ATTRIBUTE, "grad_fn")  # which eager refuses, in its own words
        if not tensor.requires_grad:
            return
        if is_input:
            changed = self._input(tensor)
            self._refuse_tracked_writes()
            changed.has_new_flag = True
            changed.is_replaced |= not tensor.is_leaf
            self._tensors.cut_history(tensor)
            self.m.journal.record(set_state, self._tensors.visible(tensor), "detach_")
        tensor.detach_()
        self._point(tensor, tensor.sferic_proxy)

    def _set_data(self, tensor: StandIn, value: Any) -> None:
        old, is_input = tensor.sferic_proxy, self._tensors.is_input(tensor)
        if not isinstance(value, torch.Tensor):
            raise TypeError("Variable data has to be a tensor")
        new = value.sferic_proxy  # type: ignore[attr-defined]
        is_tracked = tensor.requires_grad or self._tensors.tracked_argument(tensor) is not None
        if is_tracked and (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            self._recorder.abort(Reason.TRACKED_DATA_RESHAPED)
        if is_input:
            self._input(tensor).is_replaced = True
            self.m.journal.record(set_state, self._tensors.visible(tensor), "data", value.detach())
        with self._recorder.unrecorded():
            tensor.data = value
        self._note_if_saved(old)
        self._point(tensor, new, old if tensor.requires_grad else None)

    # ----- At the end

    def _refuse_tracked_writes(self) -> None:
        if any(id(tensor) in self._changed for tensor in self._tensors.rewritten_inputs()):
            raise UntraceableBackward(TensorStates)  # the next attempt gives up at the change

    def finish(self) -> None:
        self._refuse_tracked_writes()
        flagged = [changed.stand_in for changed in self._changed.values() if changed.has_new_flag]
        reals = [real for p, real in self._tensors.inputs.items() if type(p) is TensorProxy]
        if flagged and not self._poll(have_own_flags, len(flagged), *flagged, *reals):
            raise UntraceableBackward(TensorStates)
        has_gradients = any(line.differentiable for line in self._recorder.bound_symbols)
        with torch_private.no_torch_function():
            for changed in self._changed.values():
                tensor = changed.stand_in
                if has_gradients and (changed.is_replaced or tensor.requires_grad != changed.came_tracked):
                    self.m.load_through(changed.came, as_it_is_now)
                if self._tensors.tracked_argument(tensor) and self._tensors.first_node(tensor) is None:
                    tensor.requires_grad_()  # or the backward pass could not find its accumulator


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is StandIn and type(tensor.sferic_proxy) is TensorProxy
