"""One backward trace, and how saved tensors and incoming gradients become its arguments."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.results import conform
from sferic.ir import subclasses
from sferic.ir.adapters.registry import payload_of
from sferic.ir.autograd.opaque import as_the_caller
from sferic.ir.autograd.segments import Segment
from sferic.ir.autograd.stages import cut_into_stages
from sferic.ir.layout import Layout
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.proxies import OpaqueTensorProxy, SubclassTensorProxy, TensorProxy
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.sizes import ints
from sferic.ir.symbols import Effect
from sferic.ir.trace import Trace
from sferic.runtime.familiar import Familiar
from sferic.runtime.graphs import GraphedProgram
from sferic.runtime.observing import compile_observed

LayoutOf = Callable[[Any, list[Any]], Layout]  # from a proxy and a call's numbers

_SAVED = "a hook or a write to `.data` has changed a tensor saved for the backward pass: autograd"


class CompiledStage(NamedTuple):
    consume: Callable[[list[Any]], Any]  # gives the gradients, and then the arguments of the next stage
    gradient_count: int
    inputs: list[int]  # the arguments whose memory the caller can reach


class CompiledBackward:
    def __init__(self, segment: Segment, trace: Trace, saved: list[int], stages: list[list[int]]) -> None:
        """`saved` numbers the values that the trace takes first. `choose_stages` gives `stages`."""
        self.segment, self.saved, self._trace = segment, saved, trace
        traces = cut_into_stages(trace, segment.inputs, stages) if len(stages) > 1 else [trace]
        self.stages = [_compile_stage(part, len(positions)) for part, positions in zip(traces, stages)]
        self.consume: Any = self.stages[0].consume
        self._familiar_saved, self.familiar_gradients = Familiar(), Familiar()
        storages = trace.written_storages()
        self.written = {i for i, arg in zip(saved, trace.args) if getattr(arg, "storage", None) in storages}
        self.has_effects = bool(self.written) or any(b.effects & Effect.OPAQUE for b in trace.bound_symbols)
        self.can_be_graphed = not (segment.error or segment.untraced or segment.is_opaque)

    def use_cuda_graph(self) -> GraphedProgram:
        graphed = GraphedProgram(self._trace, consumes_arguments=True)
        self.consume = graphed.consume
        return graphed

    def serves(self, autocast: Any) -> bool:
        """Whether the trace gives what eager does in a backward pass that has this state of autocast."""
        segment = self.segment
        if autocast in segment.autocasts or segment.is_opaque:
            return True
        return segment.autocasts[0] == () and not (segment.has_custom or self._has_autocast_rule(autocast))

    def _has_autocast_rule(self, autocast: Any) -> bool:
        return any(
            torch_private.has_autocast_rule(op, device) for op in self._operators for device, _ in autocast
        )

    @functools.cached_property
    def _operators(self) -> set[Any]:
        functions = (op.sym.fn for bound in self.segment.bound_symbols for op in bound.operators())
        return {fn for fn in functions if isinstance(fn, torch_private.OpOverload)}

    def arguments(
        self, saved: Sequence[Any], gradients: Sequence[Any], numbers: list[Any], layout_of: LayoutOf
    ) -> list[Any] | None:
        """None if a gradient has another class than the trace expects."""
        tangents = self.familiar_gradients.convert(gradients, numbers)
        if tangents is None:
            if (tangents := self._tangents(gradients, lambda proxy: layout_of(proxy, numbers))) is None:
                return None
            self.familiar_gradients.learn(gradients, tangents, numbers)
        return [*self.restored(saved, numbers, layout_of), *tangents, *numbers]

    def restored(self, saved: Sequence[Any], numbers: list[Any], layout_of: LayoutOf) -> Sequence[Any]:
        if (found := self._familiar_saved.convert(saved, numbers)) is None:
            found = [
                t if type(proxy) is OpaqueTensorProxy else _restored(t, layout_of(proxy, numbers))
                for t, proxy in zip(saved, self._trace.args)
            ]
            self._familiar_saved.learn(saved, found, numbers)
        return found

    def _tangents(self, gradients: Sequence[Any], layout_of: Callable[[Any], Layout]) -> list[Any] | None:
        segment, do_all_fit = self.segment, True
        tangents: list[Any] = []
        for gradient, expected in zip(gradients, segment.tangents):
            if gradient is None and segment.takes_none:
                tangents.append(None)
            elif not _flatten(gradient, expected, tangents, layout_of):
                do_all_fit = False
                if expected in segment.note_unexpected:
                    segment.note_unexpected[expected](gradient)
        return tangents if do_all_fit else None

    def run(self, arguments: list[Any], autocast: Any) -> Sequence[Any]:
        """Autocast is off by now, and `autocast` is the state that it had."""
        if not self.segment.is_opaque:
            return self.consume(arguments)
        token = as_the_caller.set(functools.partial(_as_the_caller_had_it, autocast))
        try:
            return self.consume(arguments)
        finally:
            as_the_caller.reset(token)


def _compile_stage(trace: Trace, gradient_count: int) -> CompiledStage:
    inputs = [i for i, arg in enumerate(trace.args) if isinstance(arg, TensorProxy) and arg.storage.is_input]
    return CompiledStage(compile_observed(trace, consumes_arguments=True).consume, gradient_count, inputs)


@contextlib.contextmanager
def _as_the_caller_had_it(autocast: Any) -> Iterator[None]:
    with torch_private.with_subclass_function(), contextlib.ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        yield


def _restored(saved: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A hook may give back fewer bits than it took, which eager's formulas promote again."""
    return conform(saved if saved.dtype is layout.dtype else saved.to(layout.dtype), layout, _SAVED)


def _flatten(
    gradient: Any, expected: Any, flat: list[torch.Tensor], layout_of: Callable[[Any], Layout]
) -> bool:
    """Add the plain tensors in a gradient to `flat`, and tell whether it has the expected class."""
    if type(gradient) is not torch.Tensor:
        gradient = payload_of(distributed_private.awaited(gradient))
    if not isinstance(expected, SubclassTensorProxy):
        layout = layout_of(expected)
        if gradient is None:  # only where zeros come to the same; see `grouping.py`
            gradient = torch.zeros(ints(layout.shape), dtype=layout.dtype, device=layout.device)
        if is_wrapper(gradient) or (gradient.shape, gradient.dtype) != (layout.shape, layout.dtype):
            return False
        if gradient.layout is torch.strided and not torch_private.has_storage(gradient):
            return False  # a batch of gradients, as in a vectorized Jacobian
        dense = gradient if gradient.layout is torch.strided else gradient.to_dense()
        flat.append(conform(dense, layout, "autograd"))
        return True
    if gradient is None:
        return all(_flatten(None, inner, flat, layout_of) for inner in expected.inner.values())
    own = subclasses.members(gradient)
    return (
        type(gradient) is expected.cls
        and own.keys() == expected.inner.keys() | expected.attributes.keys()
        and all((own[name] == value) is True for name, value in expected.attributes.items())
        and all(_flatten(own[name], inner, flat, layout_of) for name, inner in expected.inner.items())
    )
