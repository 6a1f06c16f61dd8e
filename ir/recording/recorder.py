"""Turn torch calls on stand-ins into bound symbols.

A torch function mode sees each call as the user wrote it. The call then runs through torch's own
argument parsing, autocast and autograd, and a dispatch mode sees the ATen operators that it comes
down to. They become the call's subsymbols.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from sferic.ir.adapters.registry import Runners
from sferic.ir.aten import operators
from sferic.ir.control import GUARD
from sferic.ir.errors import Abort, Crash, DeferredError
from sferic.ir.mode import Mode
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording import function_kinds, handlers, older_torch, skipped_checks
from sferic.ir.recording.evaluation_so_far import EvaluationSoFar
from sferic.ir.recording.host import Host
from sferic.ir.recording.modes import DispatchMode, FunctionMode, is_function_mode_on
from sferic.ir.recording.node_sources import History
from sferic.ir.recording.numbers import Numbers
from sferic.ir.recording.operators import OperatorRecorder
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.recording.tensors import Tensors, is_wrapper
from sferic.ir.runtime import operator_log
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite, numbers_in
from sferic.ir.tree import leaves, map_leaves

_MOST_OPERATIONS = 200_000
_MOST_VALUE_GUARDS = 2_000

REQUIRES_GRAD = Symbol(
    "requires_grad_", torch.Tensor.requires_grad_, path="torch.Tensor.requires_grad_", runs_users_code=True
)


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
        self.outcomes: list[Any] = []
        self.failure: Abort | Crash | None = None
        self.has_values = has_values
        self.call_mode: Mode | None = None  # of the innermost call that is being recorded
        self.call_name: str | None = None  # of that call
        # False once calling the trace under autograd would not give eager's gradients.
        self.keeps_autograd = True
        self.evaluation = EvaluationSoFar({} if log is None else log)
        self.tensors = Tensors(self)
        self.numbers = Numbers(self)
        self.history = History(self)
        self.runners = Runners(self)
        self._operators = OperatorRecorder(self)
        self._known_outcomes = outcomes
        self._scope = self.bound_symbols
        self._operation_count = 0
        self._is_below_autograd = False
        self._checkpoint, self._checkpoint_numbers = 0, itertools.count(1)
        self._keys = torch_private.dispatch_keys()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with torch_private.no_saved_tensor_hooks(), FunctionMode(self), DispatchMode(self):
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
            outer += parts if keep else ()

    def add(self, bound: BoundSymbol) -> None:
        bound.location = self.history.locate()
        self._scope.append(bound)

    def emit(self, bound: BoundSymbol) -> None:
        """Add an operation that computes something, so that later values may depend on it."""
        self._operation_count += 1
        if self._operation_count > _MOST_OPERATIONS:
            self.abort(Reason.TOO_MANY_OPERATIONS, _MOST_OPERATIONS)
        mode = self.call_mode or self._mode()
        bound.mode = mode._replace(autocast=())  # autocast has already made its casts
        if bound.effects & (Effect.RAISES | Effect.OPAQUE):
            self.host.operator_may_raise()
        self.add(bound)
        self.evaluation.defer(bound)

    def _mode(self) -> Mode:
        grad, inference, autocast, _ = Mode.current()
        return Mode(grad and not self._is_below_autograd, inference, autocast, self._checkpoint)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        outer, self._checkpoint = self._checkpoint, self._checkpoint or next(self._checkpoint_numbers)
        try:
            yield
        finally:
            self._checkpoint = outer

    @contextmanager
    def below_autograd(self) -> Iterator[None]:
        """For a subclass's `__torch_dispatch__`, whose calls autograd does not see."""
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
            return self.record(operators.call_symbol(fn), run, args, kwargs)
        name = operators.function_name(fn)
        is_tensor_method = bool(args) and isinstance(args[0], torch.Tensor)
        if name == "_backward_hooks" and args[1:] == (None,):
            return None  # autograd clears them on a tensor that a custom function has changed in place
        if name in function_kinds.REFUSED:
            self.abort(function_kinds.REFUSED[name], name)
        if name in function_kinds.PROPERTY_GUARDS and is_tensor_method:
            self._depend_on(args[0], function_kinds.PROPERTY_GUARDS[name])
        args, kwargs = self.tensors.stand_ins((args, kwargs))
        if name in function_kinds.VALUE_READS and type(args[0]) is StandIn:
            return self._read_value(name, fn, args[0])
        if name == "__format__":
            if args[0].dim() or type(args[0]) is not StandIn:
                self.abort(Reason.FORMATS_TENSOR, "format")
            return format(self._read_value("item", torch.Tensor.item, args[0]), args[1])
        if name == "requires_grad_" or getattr(fn, "__name__", None) == "__set__":
            return self._set_attribute(name, args, kwargs)
        if name in function_kinds.CONSTRUCTORS and any(
            leaves(a, StandIn) for a in args if isinstance(a, (list, tuple))
        ):
            self.abort(Reason.LIST_OF_TENSORS, name)
        if name in ("tensor", "as_tensor") and self.numbers.keys and len(args) == 1:
            if (made := self.numbers.as_tensor(args[0], kwargs)) is not None:
                return made
        elif name in ("__getitem__", "__setitem__"):
            args = (*self.numbers.subscript(*args[:2]), *args[2:])
        elif name == "tensor_split":  # which reads the positions in a tensor without an operator
            args = (
                args[0],
                *(
                    self._read_value("tolist", torch.Tensor.tolist, a) if type(a) is StandIn else a
                    for a in args[1:]
                ),
            )
        fn = operators.canonical_function(fn) if is_tensor_method else fn
        return self.tensors.visible(self._record_torch_call(fn, args, kwargs))

    def _record_torch_call(self, fn: Any, args: Any, kwargs: Any) -> Any:
        symbol = operators.call_symbol(fn)
        outer = self.call_mode, self.call_name
        try:
            if symbol.name in function_kinds.QUERIES and symbol.name != "type":
                return fn(*args, **kwargs)
            self.call_mode, self.call_name = self._mode(), symbol.name
            with self.collecting() as parts, self._keeping_out_variants_whole(args, kwargs):
                result = self.record(symbol, functools.partial(_call, fn, symbol, args, kwargs), args, kwargs)
        except Exception:
            self.numbers.blame(numbers_in(self.tensors.proxies((args, kwargs))), f"`{symbol.name}`")
            raise
        finally:
            self.call_mode, self.call_name = outer
        is_harmless = symbol.name == "type" or result is NotImplemented or self.tensors.has_wrappers_in(args)
        only_tensors = result is not None and all(isinstance(leaf, torch.Tensor) for leaf in leaves(result))
        if not (parts or is_harmless or only_tensors):
            self.abort(Reason.NOT_OPERATORS, symbol.name)
        return result

    def _keeping_out_variants_whole(self, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        """Under a dispatch mode, some composite operators take a path that does not write to `out`."""
        if kwargs.get("out") is None or self.tensors.has_wrappers_in((args, kwargs)):
            return nullcontext()
        is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in leaves((args, kwargs), StandIn))
        return nullcontext() if is_tracked else torch_private.no_autograd()

    def record(self, symbol: Symbol, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Record what `run` does as a call to `symbol`, or piece by piece if no call could repeat it."""
        tensors = self.tensors.stand_ins(leaves((args, kwargs), torch.Tensor))
        (args, kwargs), mode = self.tensors.proxies((args, kwargs)), self._mode()
        with self.collecting() as parts:
            result = self.history.run_call(symbol, run, args, kwargs, tensors)
            output = self.tensors.proxies(result)
            if parts:
                call = composite(
                    symbol, args, kwargs, output, parts, mode=mode, location=self.history.locate()
                )
                written = [t for t in tensors if is_wrapper(t) or self.proxy(t) in call.writes]
                results = self.tensors.stand_ins(leaves(result, torch.Tensor))
                call.differentiable = self._is_differentiable(call, [*results, *written])
                is_reshaped = any(
                    self.proxy(tensor) is not proxy for tensor, proxy in zip(tensors, call.operands)
                )
                returns_python_value = any(p is not None and not isinstance(p, Proxy) for p in leaves(output))
                if is_reshaped or returns_python_value or call.effects & (Effect.EXITS | Effect.NUMBERS):
                    parts[:] = self.split(call)
                else:
                    parts[:] = [call]
        return result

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

    def _depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        proxy = self.proxy(tensor)
        for other, real in list(self.tensors.inputs.items()):
            is_view = (
                isinstance(proxy, TensorProxy)
                and isinstance(other, TensorProxy)
                and other.storage is proxy.storage
            )
            if other is proxy or is_view:
                with self.paused():
                    self.host.depend_on(real, attribute)

    def _set_attribute(self, name: str, args: Any, kwargs: Any) -> Any:
        tensor, wanted = args[0], [*args[1:], *kwargs.values(), True][0]
        if name == "data" and _is_same_memory(self.proxy(tensor), self.proxy(args[1])):
            return None  # the end of `x.data -= y`
        is_flag = name.startswith("requires_grad")
        if not is_flag or (tensor.requires_grad != wanted and self.tensors.is_input(tensor)):
            self.abort(Reason.TENSOR_ATTRIBUTE, name.rstrip("_"))
        if tensor.requires_grad != wanted:
            tensor.requires_grad_(wanted)
            self.add(REQUIRES_GRAD.bind(self.proxy(tensor), wanted).replace(effects=Effect.OPAQUE))
        return self.tensors.visible(tensor) if name.endswith("_") else None

    # ----- Operators

    def handle_operator(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if (answer := self.runners.bypass_operator(op, args)) is not None:
            return answer(*args, **kwargs)
        args = self.runners.substituted(args)
        if self.tensors.has_wrappers_in((args, kwargs)):
            return handlers.dispatch(self, op, args, kwargs)
        with torch_private.no_torch_function():
            if torch_private.is_composite(op):  # these arrive whole where autograd is off
                if not (outs := torch_private.out_arguments(op)):
                    with DispatchMode(self):
                        return torch_private.call_composite(op, args, kwargs)
                for tensor in leaves([kwargs[name] for name in outs], StandIn):
                    torch_private.increment_version(tensor)
            self.history.before_operator(op, args, kwargs)
            return self._operators.record(op, args, kwargs)

    # ----- Values

    def _read_value(self, name: str, fn: Any, tensor: StandIn) -> Any:
        if name != "tolist" and (tensor.numel() != 1 or (name == "__index__" and tensor.is_floating_point())):
            with self.unrecorded():
                fn(torch.empty([*map(int, tensor.shape)], dtype=tensor.dtype))  # raises eager's error
        if name in ("item", "tolist") and self.numbers.can_read(tensor):
            return self.numbers.read(getattr(torch.Tensor, name), tensor)
        read = Symbol("bool", bool, path="bool") if name == "__bool__" else operators.call_symbol(fn)
        return self.guard_on(read.bind(tensor.sferic_proxy, output=Proxy()))

    def guard_on(self, read: BoundSymbol) -> Any:
        """Learn the Python value that `read` gives, and make the trace depend on it."""
        self.emit(read)
        self.host.operator_may_raise()  # as `int` does on a NaN
        position = len(self.outcomes)
        if position >= _MOST_VALUE_GUARDS:
            self.abort(Reason.TOO_MANY_VALUE_GUARDS, _MOST_VALUE_GUARDS)
        is_known = self.has_values and position < len(self._known_outcomes)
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


def _call(fn: Any, symbol: Symbol, args: Any, kwargs: Any) -> Any:
    result = older_torch.call(fn, args, kwargs)
    skipped_checks.record(symbol.name, args, kwargs)
    return result


def _is_same_memory(a: Any, b: Any) -> bool:
    return type(a) is type(b) is TensorProxy and a.storage is b.storage and a.layout.is_same(b.layout)
