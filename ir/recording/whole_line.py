"""Record a call of a torch function as one line, whose results the trace measures.

The backward pass calls the function again, under autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import operators
from sferic.ir.errors import UntraceableBackward
from sferic.ir.layout import Layout
from sferic.ir.mode import current_autocast
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording import measured, rehearsal
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.runtime.whole_calls import call_whole, gradients_of_whole
from sferic.ir.sizes import Symbolic, current_value
from sferic.ir.symbols import Effect, Symbol
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


class WholeLine:
    def __init__(self, recorder: Recorder, fn: Any, args: Any, kwargs: Any) -> None:
        self.found: rehearsal.Rehearsal | None = None
        self._recorder, self._fn, self._arguments = recorder, fn, (args, kwargs)
        self._autocast = current_autocast()
        self._name = f"whole_{operators.function_name(fn).partition('.')[0].strip('_')}"
        self._tensors = list({id(t): t for t in leaves(self._arguments, torch.Tensor)}.values())

    def rehearse(self) -> None:
        """Sets `found` if the call can be one line. Raises what the call raises."""
        recorder, tensors = self._recorder, self._tensors
        if not all(type(tensor) is StandIn for tensor in tensors):
            return
        tracked = [recorder.sees_autograd() and tensor.requires_grad for tensor in tensors]
        if any(tracked) and self._fn in recorder.host.opaque_backwards:
            return
        args, kwargs = map_leaves(current_value, recorder.tensors.proxies(self._arguments), Symbolic)
        values = {tensor.sferic_proxy: recorder.real_value(tensor.sferic_proxy) for tensor in tensors}
        with recorder.paused():
            found = rehearsal.rehearse(self._running(call_whole), args, kwargs, values, tracked)
        self.found = found if found is not None and measured.can_measure(found.observation) else None

    def _running(self, function: Any) -> Any:
        return functools.partial(function, self._fn, self._autocast)

    def record(self) -> Any:
        assert self.found is not None
        seen, sources = self.found
        if not any(sources):
            return self._record_forward(seen)
        tensors, structure = self._tensors, []

        def forward(ctx: Any, *_: Any) -> Any:
            structure.append(self._record_forward(seen))
            results = leaves(structure[0], StandIn)
            ctx.mark_non_differentiable(*(result for result, found in zip(results, sources) if not found))
            ctx.set_materialize_grads(False)
            # Eager may not need an activation for its gradient, and then lets the program overwrite it.
            ctx.save_for_backward(*(t if t.is_leaf and t.requires_grad else t.clone() for t in tensors))
            return tuple(results)

        def backward(ctx: Any, *seeds: Any) -> Any:
            if torch.is_grad_enabled() or not all(seed is None or type(seed) is StandIn for seed in seeds):
                raise UntraceableBackward(self._fn)  # a second derivative, or a subclass
            wanted = sorted(set().union(*(found for found, s in zip(sources, seeds) if s is not None)))
            gradients = dict(zip(wanted, self._record_backward(ctx.saved_tensors, wanted, seeds)))
            return tuple(map(gradients.get, range(len(tensors))))

        members = {
            "forward": staticmethod(forward),
            "backward": staticmethod(backward),
            "__module__": __name__,
        }
        function: Any = type(self._name, (torch.autograd.Function,), members)
        tracked = iter(function.apply(*tensors))
        return map_leaves(lambda _: next(tracked), structure[0], StandIn)

    def _record_forward(self, seen: Any) -> Any:
        recorder = self._recorder
        args, kwargs = arguments = recorder.tensors.proxies(self._arguments)
        observation, readers = measured.measure(recorder, seen, arguments, from_data={})
        bound = Symbol(self._name, self._running(call_whole)).bind(*args, **kwargs)
        recorder.emit(bound.replace(output=(output := observation.proxies([])), effects=Effect.RAISES))
        readers.add_lines(recorder, output)
        return map_leaves(recorder.hold, output, TensorProxy)

    def _record_backward(
        self, saved: Sequence[Any], wanted: list[int], seeds: Sequence[Any]
    ) -> list[StandIn]:
        """`wanted` are the positions of the tensors that get a gradient."""
        recorder = self._recorder
        kept = {id(tensor): recorder.proxy(copy) for tensor, copy in zip(self._tensors, saved)}
        args, kwargs = recorder.tensors.proxies(map_leaves(lambda t: kept[id(t)], self._arguments, StandIn))
        numbers = {id(self._tensors[position]): number for number, position in enumerate(wanted)}
        positions = [numbers.get(id(tensor)) for tensor in leaves(self._arguments, StandIn)]
        output = [
            TensorProxy(Layout.contiguous(kept[i].shape, kept[i].dtype, kept[i].device)) for i in numbers
        ]
        symbol = Symbol(f"{self._name}_backward", self._running(gradients_of_whole))
        recorder.emit(symbol.bind(args, kwargs, positions, recorder.tensors.proxies(seeds), output=output))
        return list(map(recorder.hold, output))
