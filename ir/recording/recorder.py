"""Turn torch calls on stand-ins into bound symbols.

A torch function mode sees each call as the user wrote it. The call then runs through torch's own
argument parsing, autocast and autograd, and a dispatch mode sees the ATen operators that it comes
down to. They become the call's subsymbols.

`modes.py` brings both here. From here a call goes on to `functions.py` and an operator to `operators.py`,
unless `handlers.py` finds a subclass that takes it.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from sferic.ir.adapters.registry import Runners
from sferic.ir.aten import operators
from sferic.ir.control import GUARD
from sferic.ir.errors import Abort, Crash, DeferredError
from sferic.ir.mode import Mode
from sferic.ir.names import Names
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording import functions, handlers, tensor_lists
from sferic.ir.recording.evaluation_so_far import EvaluationSoFar
from sferic.ir.recording.functorch import Functorch
from sferic.ir.recording.host import Host
from sferic.ir.recording.modes import FunctionMode, OperatorMode, is_function_mode_on
from sferic.ir.recording.node_sources import NodeSources
from sferic.ir.recording.numbers import Numbers
from sferic.ir.recording.opaque_calls import OpaqueCalls
from sferic.ir.recording.operators import OperatorRecorder
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.recording.tensors import Tensors, is_wrapper
from sferic.ir.recording.whole_calls import WholeCalls
from sferic.ir.runtime import operator_log
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite
from sferic.ir.tree import leaves, map_leaves

_MOST_OPERATIONS = 200_000
_MOST_VALUE_GUARDS = 2_000


class Recorder:
    """`outcomes` are values that the first guards are known to see, from a run that left another trace."""

    def __init__(
        self,
        host: Host,
        outcomes: Sequence[Any] = (),
        has_values: bool = True,
        log: operator_log.Log | None = None,
    ) -> None:
        self.host = host
        self.bound_symbols: list[BoundSymbol] = []
        self.names = Names()
        self.effects = Effect.NONE  # of all operations so far
        self.outcomes: list[Any] = []
        self.failure: Abort | Crash | None = None
        self.has_values = has_values
        self.backward_pass_count = 0
        self.write_counts = collections.Counter[Storage]()
        self.call_mode: Mode | None = None  # of the innermost call that is being recorded
        self.call_name: str | None = None  # of that call
        # False once calling the trace under autograd would not give eager's gradients.
        self.keeps_autograd = True
        # The lines of each `autograd.grad` in the call, and the one line that a second run has for them.
        self.inner_passes: list[tuple[list[BoundSymbol], BoundSymbol]] = []
        self.tensors = Tensors(self)
        self.numbers = Numbers(self)
        self.evaluation = EvaluationSoFar({} if log is None else log, self.numbers.value_of)
        self.node_sources = NodeSources(self)
        self.opaque_calls = OpaqueCalls(self)
        self.runners = Runners(self)
        self.functorch = Functorch(self)
        self.whole_calls = WholeCalls(self)
        self._operators = OperatorRecorder(self)
        self._known_outcomes = outcomes
        self._scope = self.bound_symbols
        self.operation_count = 0
        self._is_below_autograd = False
        self._checkpoint, self._checkpoint_numbers = 0, itertools.count(1)
        self._keys = torch_private.dispatch_keys()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with torch_private.no_saved_tensor_hooks(), FunctionMode(self), OperatorMode(self):
                yield
        finally:
            self.runners.clean_up()
            with self.unrecorded():
                self.evaluation.undo()

    def unrecorded(self) -> AbstractContextManager[None]:
        """Inside this block, ATen operators run on real tensors."""
        return torch_private.below_autograd(self._keys)

    def paused(self) -> AbstractContextManager[None]:
        """Inside this block torch works on real tensors, as it does outside the trace."""
        return torch_private.plain_torch(self._keys)

    def seeing_calls(self) -> AbstractContextManager[Any]:
        """The function mode is off while it handles a call, and still on under a backward formula."""
        return nullcontext() if is_function_mode_on() else FunctionMode(self)

    def abort(self, reason: Reason, *details: object) -> NoReturn:
        # C++ may swallow or translate the exception, so the tracer looks at `failure` as well.
        self.failure = self.failure or Abort(reason, *details)
        raise self.failure

    def proxy(self, tensor: torch.Tensor) -> Any:
        return self.tensors.proxy(tensor)

    def hold(self, proxy: TensorProxy) -> StandIn:
        """The stand-in for a new result, whose value can be asked for while the program holds it."""
        self.evaluation.held_by(proxy, tensor := stand_in_for(proxy))
        return tensor

    def sees_autograd(self) -> bool:
        return torch.is_grad_enabled() and not self._is_below_autograd

    # ----- Adding to the trace

    @contextmanager
    def collecting(self, keep: bool = True) -> Iterator[list[BoundSymbol]]:
        """Gather what the block records in a list. With `keep`, what is left in it joins the trace."""
        outer, self._scope = self._scope, []
        parts = self._scope
        try:
            yield parts
        finally:  # the program may catch an error, and what happened before it stands
            self._scope = outer
            if keep:
                outer += parts

    @contextmanager
    def apart(self) -> Iterator[list[BoundSymbol]]:
        """Gather the lines of a body, which runs any number of times, and so has no values to show."""
        had_values, self.has_values = self.has_values, False
        torch.clear_autocast_cache()  # a body shares no cast with the lines around it
        try:
            with self.collecting(keep=False) as lines:
                yield lines
        finally:
            self.has_values = had_values
            torch.clear_autocast_cache()

    def holders_of(self, proxies: Iterable[Proxy]) -> list[Any]:
        """The stand-ins for these values, as far as anything still holds one."""
        inputs, holder_of = self.tensors.inputs, self.evaluation.holder_of
        held = (self.tensors.stand_in(inputs[p]) if p in inputs else holder_of(p) for p in proxies)
        return [tensor for tensor in held if tensor is not None]

    def add(self, bound: BoundSymbol) -> None:
        if self.tensors.generators and bound.effects:
            arguments = bound.args, bound.kwargs
            bound.args, bound.kwargs = map_leaves(self.tensors.generator, arguments, torch.Generator)
            vars(bound).pop("operands", None)
        bound.location = self.node_sources.locate()
        self._scope.append(bound)

    def emit(self, bound: BoundSymbol) -> None:
        """Add an operation that computes something, so that later values may depend on it."""
        mode = self.call_mode or self.current_mode()
        bound.mode = mode._replace(autocast=())  # autocast has already made its casts
        self.add(bound)
        self.host.foresee(bound)
        self._follow(bound)

    def repeat(self, lines: Iterable[BoundSymbol], operators: Iterable[BoundSymbol]) -> None:
        """Add copies of lines that have been recorded, and of the operations that were emitted for them."""
        self._scope += lines
        for bound in operators:
            self._follow(bound)

    def _follow(self, bound: BoundSymbol) -> None:
        self.operation_count += 1
        if self.operation_count > _MOST_OPERATIONS:
            self.abort(Reason.TOO_MANY_OPERATIONS, _MOST_OPERATIONS)
        if any(tensor.storage in self.opaque_calls.shared for tensor in bound.writes):
            self.abort(Reason.OPAQUE_MEMORY_WRITTEN)
        if bound.effects:
            self.effects |= bound.effects
        if bound.effects and bound.effects & (Effect.RAISES | Effect.OPAQUE):
            self.host.operator_may_raise()
        for tensor in bound.writes:
            self.write_counts[tensor.storage] += 1
        if self.has_values:
            self.evaluation.defer(bound)
        self.numbers.counters.note(bound)

    @property
    def can_repeat(self) -> bool:
        """Whether a call's lines join the trace itself here, and depend only on its operands and the mode."""
        is_plain = type(self) is Recorder and self._scope is self.bound_symbols and self.call_mode is None
        return is_plain and self.has_values and not self._is_below_autograd and not self.tensors.has_seals

    def current_mode(self) -> Mode:
        grad, inference, autocast, *_ = Mode.current()
        return Mode(grad and not self._is_below_autograd, inference, autocast, self._checkpoint)

    @property
    def is_in_checkpoint(self) -> bool:
        return bool(self._checkpoint)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        outer, self._checkpoint = self._checkpoint, self._checkpoint or next(self._checkpoint_numbers)
        try:
            yield
        finally:
            self._checkpoint = outer

    @contextmanager
    def in_dispatch_handler(self) -> Iterator[None]:
        """Autograd does not see the calls of a subclass's `__torch_dispatch__`."""
        outer, self._is_below_autograd = self._is_below_autograd, True
        try:
            yield
        finally:
            self._is_below_autograd = outer

    # ----- Calls

    def handle_function(self, fn: Any, args: Any, kwargs: Any) -> Any:
        if (answer := self.runners.bypass_function(fn)) is not None:
            return answer(*args, **kwargs)
        args = self.runners.substituted(args)
        found = handlers.find(self, "__torch_function__", args, kwargs)
        if found and torch_private.is_subclass_function_enabled():
            run = functools.partial(handlers.call_function, self, found, fn, args, kwargs)
            if not all(map(torch_private.has_dispatch_handler, found)):
                return run()  # the trace has plain tensors for such a class, so no line could repeat the call
            return self.record(operators.call_symbol(fn), run, args, kwargs)
        return functions.handle(self, fn, args, kwargs)

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """The block's operators are those of one torch function, and were called in its mode."""
        outer = self.call_mode, self.call_name
        self.call_mode, self.call_name = self.current_mode(), name
        try:
            yield
        finally:
            self.call_mode, self.call_name = outer

    def record(self, symbol: Symbol, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Record what `run` does as a call to `symbol`, or piece by piece if no call could repeat it."""
        if self.functorch.sees((args, kwargs)):
            return run()
        tensors = self.tensors.stand_ins(leaves((args, kwargs), torch.Tensor))
        (args, kwargs), mode = self.tensors.proxies((args, kwargs)), self.current_mode()
        with self.collecting() as parts:
            result = self.node_sources.run_call(symbol, run, args, kwargs, tensors)
            output = self.tensors.proxies(result)
            if parts:
                call = composite(
                    symbol, args, kwargs, output, parts, mode=mode, location=self.node_sources.locate()
                )
                written = [t for t in tensors if is_wrapper(t) or self.proxy(t) in call.writes]
                results = self.tensors.stand_ins(leaves(result, torch.Tensor))
                call.differentiable = self._is_differentiable(call, [*results, *written])
                parts[:] = [call] if self._can_be_repeated(call, tensors) else self.split(call)
        return result

    def _can_be_repeated(self, call: BoundSymbol, tensors: list[Any]) -> bool:
        is_reshaped = any(self.proxy(tensor) is not proxy for tensor, proxy in zip(tensors, call.operands))
        returns_python_value = any(p is not None and not isinstance(p, Proxy) for p in leaves(call.output))
        return not (is_reshaped or returns_python_value or call.effects & (Effect.EXITS | Effect.NUMBERS))

    def split(self, call: BoundSymbol) -> list[BoundSymbol]:
        """The parts that take the place of a call in the first trace."""
        is_plain = not call.sym.runs_users_code and all(isinstance(p, TensorProxy) for p in call.operands)
        self.keeps_autograd &= is_plain or not call.differentiable
        return [part.replace(differentiable=call.differentiable) for part in call.subsymbols]

    def _is_differentiable(self, call: BoundSymbol, tensors: list[Any]) -> bool:
        with torch_private.no_torch_function():
            tracked = [self.proxy(tensor) for tensor in tensors if tensor.requires_grad]
        if torch.is_grad_enabled():
            return bool(tracked)
        # Without grad mode, only a factory that was given `requires_grad=True` makes something new to track.
        storages = {p.storage for p in call.operands if isinstance(p, TensorProxy)}
        return any(isinstance(p, TensorProxy) and p.storage not in storages for p in tracked)

    # ----- Autograd's own calls, which the recorder of a transformed call follows

    def custom_function(self, apply: Callable[[], Any]) -> Any:
        return apply()

    def operators_of(self, run: Callable[[], Any], operands: list[torch.Tensor]) -> Any:
        """`run` calls operators that belong to no call of the trace."""
        return run()

    def backward_pass(self, walk: Callable[..., Any], outputs: Any, seeds: Any, wanted: Any) -> Any:
        self.backward_pass_count += 1
        return walk(outputs, seeds, wanted)

    # ----- Operators

    def handle_operator(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if (answer := self.runners.bypass_operator(op, args)) is not None:
            return answer(*args, **kwargs)
        args = self.runners.substituted(args)
        if self.tensors.has_wrappers_in((args, kwargs)):
            return handlers.dispatch(self, op, *self.numbers.doubles.unmarked((args, kwargs)))
        with torch_private.no_torch_function():
            if torch_private.is_composite(op):  # these arrive whole where autograd is off
                if not (outs := torch_private.out_arguments(op)):
                    with OperatorMode(self):
                        return torch_private.call_composite(op, args, kwargs)
                for tensor in leaves([kwargs[name] for name in outs], StandIn):
                    torch_private.increment_version(tensor)
            args, kwargs = self.numbers.doubles.unmarked((args, kwargs))
            self.node_sources.before_operator(op, args, kwargs)
            if tensor_lists.can_unroll(op, args):
                return tensor_lists.unroll(self, op, args, kwargs)
            if self.functorch.is_used:
                return self.functorch.record(self._operators.record, op, args, kwargs)
            return self._operators.record(op, args, kwargs)

    # ----- Values

    def guard_on(self, read: BoundSymbol) -> Any:
        """Learn the Python value that `read` gives, and make the trace depend on it."""
        self.emit(read)
        self.host.operator_may_raise()  # as `int` does on a NaN
        position = len(self.outcomes)
        if position >= _MOST_VALUE_GUARDS:
            self.abort(Reason.TOO_MANY_VALUE_GUARDS, _MOST_VALUE_GUARDS)
        is_known = self.has_values and position < len(self._known_outcomes)
        is_list = read.sym.name == "tolist" and bool(read.args[0].shape)
        if is_known and is_list != (type(self._known_outcomes[position]) is list):
            is_known, self._known_outcomes = False, ()  # only one of the two traces has looked at that list
        value = self._known_outcomes[position] if is_known else self.real_value(read.output)
        self.outcomes.append(value)
        self.add(GUARD.bind(read.output, value, position).replace(effects=Effect.EXITS))
        return map_leaves(lambda leaf: leaf, value)  # the program may change the lists of `tolist`

    def real_value(self, proxy: Proxy) -> Any:
        if not self.has_values:
            self.abort(Reason.VALUE_UNKNOWN)
        with self.unrecorded():
            try:
                return self.evaluation.value(proxy)
            except Exception as error:
                raise DeferredError from error
