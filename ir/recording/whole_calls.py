"""Keep sizes symbolic through a torch function that would fix them, by leaving the call whole.

Such a function reads sizes in C++, or comes down to an operator or a gradient formula that does. That shows
only once it has happened, so tracing then starts again.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.aten import operators
from sferic.ir.errors import DeferredError, UntraceableBackward
from sferic.ir.mode import current_autocast
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import next_sequence_number
from sferic.ir.proxies import TensorProxy
from sferic.ir.recording import measured, rehearsal
from sferic.ir.recording.numbers import TraceAgain
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.runtime.opaque_calls import OpaqueCall
from sferic.ir.sizes import Symbolic, current_value, is_static
from sferic.ir.symbols import Effect, Symbol, numbers_in
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder


class WholeCalls:
    """A call is known by its line and its function's name, from one attempt at tracing to the next."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._nodes: list[tuple[range, Hashable, list[Symbolic]]] = []  # of calls that could be left whole

    def _key(self, name: str | None) -> Hashable:
        return "whole", name, self._recorder.host.location()

    def has_fixed_sizes_before(self, name: str | None, arguments: Any) -> bool:
        """Whether this call did in an earlier attempt."""
        return self._may_measure(arguments) and self._recorder.host.must_be_fixed(self._key(name))

    def _may_measure(self, arguments: Any) -> bool:
        recorder = self._recorder
        is_allowed = bool(recorder.numbers.keys) and recorder.has_values and recorder.host.leaves_calls_whole
        return is_allowed and not all(map(is_static, numbers_in(recorder.tensors.proxies(arguments))))

    # ----- Finding the calls

    def watch(self, name: str, run: Callable[[], Any], arguments: Any) -> Any:
        """`run()`, which records a call as its operators."""
        if not self._may_measure(arguments) or self._recorder.host.must_be_fixed(key := self._key(name)):
            return run()
        operands = leaves(self._recorder.tensors.proxies(arguments), TensorProxy)
        sizes, first_node = numbers_in(operands), next_sequence_number()
        fixings = self._recorder.numbers.solver.fixings
        count = len(fixings)
        try:
            result = run()
        except Exception:
            self._retry_if_any_varies(key, numbers_in(self._recorder.tensors.proxies(arguments)), sizes)
            raise
        results = [t.sferic_proxy.storage for t in leaves(result, StandIn)]
        if results and {proxy.storage for proxy in operands}.isdisjoint(results):
            self._retry_if_any_varies(key, fixings[count:], sizes)
            if nodes := range(first_node, next_sequence_number()):
                self._nodes.append((nodes, key, sizes))
        return result

    @contextmanager
    def watching_node(self, number: int) -> Iterator[None]:
        """The block runs the gradient formula of the node with this number."""
        position = bisect.bisect_right(self._nodes, number, key=lambda entry: entry[0].start) - 1
        if position < 0 or number not in self._nodes[position][0]:
            yield
            return
        (_, key, sizes), fixings = self._nodes[position], self._recorder.numbers.solver.fixings
        count = len(fixings)
        try:
            yield
        except Exception:
            self._retry_if_any_varies(key, sizes, sizes)
            raise
        self._retry_if_any_varies(key, fixings[count:], sizes)

    def _retry_if_any_varies(self, key: Hashable, fixed: list[Symbolic], sizes: list[Symbolic]) -> None:
        """Other numbers, such as a dimension, take few values, and a trace for each is faster."""
        recorder, numbers = self._recorder, self._recorder.numbers
        behind = numbers.solver.variables_behind
        wanted = numbers.sizes.union(*map(behind, sizes)) if fixed else set()
        variables = {variable for number in fixed for variable in behind(number)} & wanted
        if any(recorder.host.is_known_to_vary(numbers.keys.get(variable)) for variable in variables):
            recorder.failure = recorder.failure or TraceAgain(key)
            raise recorder.failure

    # ----- Recording them

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`fn(*args, **kwargs)` as one line. If it cannot be, it is recorded as its operators after all."""
        run, tensors = OpaqueCall(fn, current_autocast()), leaves((args, kwargs), torch.Tensor)
        found = self._rehearse(run, (args, kwargs), tensors) if self._may_measure((args, kwargs)) else None
        if found is None or not measured.can_measure(found.observation):
            return fn(*args, **kwargs)
        recorder = self._recorder
        args, kwargs = arguments = recorder.tensors.proxies((args, kwargs))
        observation, readers = measured.measure(recorder, found.observation, arguments, from_data={})
        output, name = observation.proxies([]), operators.function_name(fn).partition(".")[0].strip("_")
        has_state = found.is_random or any(found.are_tracked)
        effects = Effect.RAISES | Effect.OPAQUE if has_state else Effect.RAISES
        line = Symbol(f"whole_{name}", run).bind(*args, **kwargs).replace(output=output, effects=effects)
        held = {proxy: recorder.hold(proxy) for proxy in leaves(output, TensorProxy)}
        if roots := list(itertools.compress(held, found.are_tracked)):
            results = [held[proxy] for proxy in roots]
            saved = [*tensors, *results] if found.saves_results else tensors
            check = functools.partial(self._check_tape, fn, saved, torch_private.versions(saved))
            held |= zip(roots, recorder.opaque_calls.with_gradients(line, tensors, results, check))
        else:
            recorder.emit(line)
        readers.add_lines(recorder, output)
        return map_leaves(held.__getitem__, output, TensorProxy)

    def _check_tape(self, fn: Any, saved: list[Any], versions: list[int], gradients: Any) -> None:
        """Where a tape cannot serve, tracing starts again with the function's operators and fixed sizes."""
        with torch_private.no_torch_function():
            is_overwritten = torch_private.versions(saved) != versions
        if is_overwritten or torch.is_grad_enabled() or self._recorder.tensors.has_wrappers_in(gradients):
            raise UntraceableBackward(fn)

    def _rehearse(self, run: OpaqueCall, arguments: Any, tensors: list[Any]) -> rehearsal.Rehearsal | None:
        recorder = self._recorder
        if not all(type(t) is StandIn and type(t.sferic_proxy) is TensorProxy for t in tensors):
            return None
        tracked = [recorder.sees_autograd() and tensor.requires_grad for tensor in tensors]
        if any(tracked) and run.fn in recorder.host.opaque_backwards:
            return None
        arguments = map_leaves(current_value, recorder.tensors.proxies(arguments), Symbolic)
        try:
            values = {tensor.sferic_proxy: recorder.real_value(tensor.sferic_proxy) for tensor in tensors}
        except DeferredError:  # an earlier line raises on these values, as it will when the trace runs
            return None
        # An error of the call's own comes again from its operators.
        with recorder.paused(), suppress(Exception):
            return rehearsal.rehearse(run, arguments, values, tracked)
        return None
