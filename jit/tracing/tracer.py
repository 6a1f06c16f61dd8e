"""Join the guarded interpreter to the recorder: route each call, and answer what the recorder asks."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from sferic.executors.api import Executor
from sferic.interpreter import attributes, handlers
from sferic.interpreter.frame import MISSING, Frame
from sferic.interpreter.lookasides.table import BEFORE_C, DECLINED, IN_C, lookaside, tracing_lookaside
from sferic.interpreter.machine import Kwargs
from sferic.interpreter.native import is_builtin_class
from sferic.interpreter.suspension import Suspending, passes_result_on
from sferic.ir.adapters.registry import adapter_of
from sferic.ir.aten import operators
from sferic.ir.errors import Abort, Crash, DeferredError
from sferic.ir.layout import Layout
from sferic.ir.location import Location
from sferic.ir.proxies import OpaqueTensorProxy, Proxy, Storage, TensorProxy, opaque_kind
from sferic.ir.reasons import Reason
from sferic.ir.recording.host import GradientRule, Host
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.reshaping import take_layout
from sferic.ir.recording.stand_in import StandIn
from sferic.ir.runtime import operator_log
from sferic.ir.symbolic.traced import is_traced
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves
from sferic.tracing import deferred, function_modes, kinds, places
from sferic.tracing.ambient import Ambient
from sferic.tracing.apart import guard_apart
from sferic.tracing.counts import Counts
from sferic.tracing.cuts import CutsChanged
from sferic.tracing.cutter import Cutter
from sferic.tracing.exposure import Exposure
from sferic.tracing.function_modes import FunctionModes
from sferic.tracing.guarded_machine import GuardedMachine
from sferic.tracing.interrupts import Interrupted
from sferic.tracing.layers.calls import Layers
from sferic.tracing.lookasides import replaced_functions, user
from sferic.tracing.lookasides.pytorch import registered_gradients, triton_kernels
from sferic.tracing.lookasides.pytorch.tensor_state import TensorStates
from sferic.tracing.lookasides.stdlib import generators, numbers
from sferic.tracing.loops.rolling import Roller
from sferic.tracing.provenance import Provenance
from sferic.tracing.snapshots import field_of
from sferic.tracing.sources import Source
from sferic.tracing.unknown_keys import Stores, before_use
from sferic.tracing.variation import FixedVariables, PastCalls, Variation
from sferic.tracing.varying_items import twin_of


class Transparent:
    """A callable that the tracer sees through, to the one in its attribute `__wrapped__`."""

    __slots__ = ()


@tracing_lookaside(of_class=Transparent)
@passes_result_on
def _see_through(fn: Transparent, m: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.attribute(fn, "__wrapped__"), args, kwargs)


class Tracer(GuardedMachine, Host):
    uncatchable = (
        Abort,
        Crash,
        DeferredError,
        Interrupted,
        CutsChanged,
        Suspending,
        KeyboardInterrupt,
        MemoryError,
    )
    tables = (lookaside, tracing_lookaside)

    def __init__(
        self,
        depth_limit: int,
        outcomes: Sequence[Any],
        replaced: replaced_functions.Replaced,
        opaque_backwards: set[type],
        log: operator_log.Log | None,
        past: PastCalls,
        fixed: FixedVariables,
        new_recorder: Callable[..., Recorder],
    ) -> None:
        """Calls to the functions in `replaced` are recorded whole, for an executor to claim."""
        self.variation = Variation(self, past, fixed)
        super().__init__(depth_limit, Provenance(self.variation.substitute, self.location))
        self.reads_symbolically, self.fixed = past.is_enabled, fixed
        self.recorder = new_recorder(self, outcomes, log=log)
        self.has_own_python = past.has_own_python
        self.deferred_keys: set[Hashable] = set()
        self.unknown_stores: dict[int, Stores] = {}  # by the id of the container
        self.leaves_calls_whole = past.is_enabled and past.has_own_python  # an export cannot spell them
        self.exposure = Exposure(self)
        self.ambient = Ambient(self)
        self.function_modes = FunctionModes(self)
        self.cutter, self.roller = Cutter(self), Roller(self)
        self.layers = Layers(self)
        self.roles: dict[Proxy, str] = {}
        self.opaque_backwards = opaque_backwards
        self.catches_operator_errors = False
        self.reshapes_an_input = False
        self.executors: Sequence[Executor] = ()
        self.nests_traces = False
        self.levels: tuple[str, ...] = ()  # the transforms of torch.func around the call
        self.stopped_at: Location | None = None
        self.stopped_frames: list[Frame] = []  # the innermost first
        self._replaced, self.has_gradient_rules = replaced, bool(replaced)
        self._parameter_names: dict[int, str] = {}
        self._loaders: dict[Proxy, Source] = {}
        self._relied_on: set[Any] = set()
        self.journal.on_undo(self.halt)
        triton_kernels.add_lookasides(self.lookasides)
        replaced_functions.add_lookasides(self.lookasides, replaced)
        function_modes.add_lookasides(self.lookasides)
        user.add_lookasides(self.lookasides)

    # ----- For the recorder

    def location(self) -> Location | None:
        if (repetition := self.layers.current) is not None:
            return repetition.location()
        return places.locate(self.frame, self.provenance)

    def stopped_in(self, frame: Frame) -> None:
        self.stopped_at = self.stopped_at or self.location()
        self.stopped_frames.append(frame)

    def source_of(self, tensor: torch.Tensor) -> Source:
        outside = self.provenance.find(tensor)
        if outside is None:
            self.recorder.abort(Reason.UNKNOWN_TENSOR)
        return outside.source

    def load_through(self, proxy: Proxy, convert: Callable[[Any], Any]) -> None:
        if not self.has_own_python:
            self.recorder.abort(Reason.NOT_EXPORTED, "a tensor with a `__torch_function__`")
        self._loaders[proxy] = Source("{}({})", convert, self.loader_of(proxy), label="{1}")

    def loader_of(self, proxy: Proxy) -> Source:
        """What the prologue hands the trace for an input."""
        return self._loaders.get(proxy) or self.source_of(self.recorder.tensors.inputs[proxy])

    def access_state(self, name: str, tensor: torch.Tensor, *args: Any) -> Any:
        return self.ambient.tracker(TensorStates).access(name, tensor, *args)

    def must_be_fixed(self, key: Any) -> bool:
        return key in self.fixed

    def takes_opaque_tensors(self) -> bool:
        return self.has_own_python and not self.levels

    def has_changed(self, key: Any, value: Any) -> bool:
        return self.variation.has_changed(key, value)

    def is_known_to_vary(self, key: Any) -> bool:
        return self.variation.is_known_to_vary(key)

    def input_layout(self, tensor: torch.Tensor, holders: Sequence[torch.Tensor] = ()) -> Layout:
        return self.variation.layout(tensor, self.source_of(tensor), holders)

    def declare_input(self, tensor: torch.Tensor, proxy: Any) -> None:
        source, sizes = self.source_of(tensor), (proxy.layout.shape, proxy.layout.strides)
        if adapter_of(type(tensor)).keeps_own_sizes:  # all else follows from its inner tensors
            self.depend_on(tensor, "requires_grad")
        elif type(proxy) is OpaqueTensorProxy:
            self.provenance.check("{}({}) == {}", opaque_kind, source, proxy.kind, label="{1} is {2}")
            self.depend_on(tensor, "requires_grad")
        else:
            self.provenance.check_tensor(tensor, source, *map(self.variation.as_operand, sizes))
        proxy.hint = "_".join(source.path) or self._parameter_names.get(id(tensor))
        kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "input"
        self.roles[proxy] = f"{kind} {'.'.join(source.path) or source}"

    def depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        answer = getattr(tensor, attribute)
        template = f"{{}}.{attribute}{'()' * callable(answer)} == {{}}"
        self.provenance.check(template, self.source_of(tensor), answer() if callable(answer) else answer)

    def foresee(self, op: BoundSymbol) -> None:
        for executor in self.executors:
            executor.foresee(op)

    def memory_apart(self, lines: Sequence[BoundSymbol]) -> frozenset[Storage]:
        return frozenset() if self.levels else guard_apart(self, lines)

    def number_before_call(self, counter: TensorProxy, value: float) -> Any:
        return self.ambient.tracker(Counts).read(counter, value) if self.has_own_python else None

    def rely_on(self, query: Any, answer: Any) -> None:
        if query not in self._relied_on:
            self._relied_on.add(query)
            self.provenance.check("{}() == {}", query, answer)

    def seen_gradients(self) -> Any:
        return self.variation.seen_gradients()

    def keep_apart(self, first: torch.Tensor, second: torch.Tensor) -> None:
        self.compare_identity(first, second)

    def is_fresh(self, wrapper: torch.Tensor) -> bool:
        return adapter_of(type(wrapper)).runs_natively and self.provenance.find(wrapper) is None

    def reshape_input(self, tensor: torch.Tensor, like: torch.Tensor, had_no_memory: bool) -> None:
        if had_no_memory:
            self.provenance.check("not {}.untyped_storage().nbytes()", self.source_of(tensor))
        self.provenance.distinguish(tensor)
        self.journal.record(take_layout, tensor, like)
        self.reshapes_an_input = True

    def operator_may_raise(self) -> None:
        self.catches_operator_errors = self.catches_operator_errors or any(
            map(handlers.may_handle, places.frames_from(self.frame))
        )

    def operator_returned(self, op: Any, result: Any, caller: types.FrameType) -> None:
        registered_gradients.follow(self, op, result, caller)

    def outside(self, fn: Any) -> Any:
        return self.provenance.pin(fn).value

    def attribute(self, value: Any, name: str) -> Any:
        return attributes.get(self, value, name)

    def freeze(self, value: Any) -> Any:
        if kinds.is_tensor(value) or kinds.is_value(value) or kinds.is_pinned(value) or callable(value):
            return value
        if is_traced(value) or type(value) is torch.Size:
            return value
        if type(value) is dict:
            return {key: self.freeze(item) for key, item in self.invoke(dict.items, value)}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self.freeze, self.invoke(list, value)))
        state = [
            self.instance_dict(value),
            self.slot_values(value),
            list(value) if isinstance(value, tuple) else None,
        ]
        if leaves(self.freeze(state), torch.Tensor):
            raise Abort(Reason.TENSOR_IN_METADATA, type(value).__name__)
        return copy.deepcopy(value)

    def trusted(self, fn: Any) -> Any:
        self.lookasides(fn)(lambda m, /, *args, **kwargs: fn(*args, **kwargs))
        return fn

    def is_replaced(self, fn: Any) -> bool:
        return fn in self._replaced

    def gradient_rule(self, fn: Any, args: Any, kwargs: Any) -> GradientRule | None:
        return replaced_functions.gradient_rule(self._replaced, fn, args, kwargs)

    def side_effect_count(self) -> int:
        return len(self.journal.calls)

    @contextlib.contextmanager
    def without_side_effects(self) -> Iterator[None]:
        count = self.side_effect_count()
        yield
        del self.journal.calls[count:]

    # ----- Names

    def arguments_bound(self, frame: Frame) -> None:
        for name, value in zip(frame.names, frame.variables):
            if kinds.is_tensor(value) and type(value) is not StandIn:
                self._parameter_names.setdefault(id(value), name)
            elif is_traced(value):
                self.variation.name_after(value, name)

    def assigned(self, name: str, value: Any) -> None:
        if type(value) is StandIn and self.frame is not None and places.is_users(self.frame.code.co_filename):
            value.sferic_proxy.hint = value.sferic_proxy.hint or (name if name != "_" else None)

    # ----- Deferred values

    def is_inspected(self, key: Hashable) -> bool:
        """Whether an earlier attempt has found that the program needs the real value."""
        return key in self.fixed.keys

    def read_key(self, mapping: dict[Any, Any], key: Any) -> Any:
        before_use(self, mapping)
        return super().read_key(mapping, key)

    def read_field(self, value: Any, name: str, descriptor: Any = None) -> Any:
        if type(value) is deferred.Deferred:
            return field_of(self, value, name)
        return super().read_field(value, name, descriptor)

    def raised(self, error: BaseException) -> None:
        if self.deferred_keys:
            deferred.blame(self, error)

    # ----- Calls

    def handlers_for(self, frame: Frame) -> Any:
        return self.cutter.handlers_for(frame)

    def at_loop_head(self, frame: Frame) -> None:
        self.roller.at_head(frame)

    def is_hidden_from_c(self, iterable: Any) -> bool:
        is_outside_array = kinds.is_array(iterable) and self.provenance.find(iterable) is not None
        has_twin = twin_of(self, iterable) is not iterable
        return is_outside_array or has_twin or generators.is_outside_iterator(self, iterable)

    def instantiate(self, cls: type, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if not is_builtin_class(cls) and self.lookup(cls, "__del__") is not MISSING:
            raise Abort(Reason.FINALIZER, cls.__name__)
        run = functools.partial(super().instantiate, cls, args, kwargs)
        return (
            self.recorder.tensors.construct(cls, run, args, kwargs)
            if issubclass(cls, torch.Tensor)
            else run()
        )

    @passes_result_on
    def call_object(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        if issubclass(type(fn), torch.nn.Module):
            return self.layers.call(super().call_object, fn, args, kwargs)
        return super().call_object(fn, args, kwargs)

    def call_native(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        try:
            if (result := self.lookasides.answer(BEFORE_C, self, fn, args, kwargs)) is not DECLINED:
                return result
            has_tensor = any(map(kinds.is_tensor, args))  # as `operator.mul` may
            with self.exposure.tripwire.around_call(), self.function_modes.relaying(has_tensor):
                return self.lookasides.answer(IN_C, self, fn, args, kwargs)
        except TypeError:  # which the program must not catch, if a real number would have done
            numbers.blame_symbolic(self, args, kwargs)
            raise
        finally:
            self._raise_swallowed_abort()

    def call_torch(self, fn: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
        args = tuple(twin_of(self, arg) if type(arg) is list else arg for arg in args)
        self.exposure.deeply((args, kwargs))
        for leaf in leaves((args, kwargs)):
            if not (_is_operand(leaf) or kinds.is_pinned(leaf)) or callable(leaf):
                self._check_foreign_argument(fn, leaf)
        try:
            with self.function_modes.relaying():
                return fn(*args, **kwargs)
        finally:
            self._raise_swallowed_abort()

    def _check_foreign_argument(self, fn: Any, value: Any) -> None:
        name = operators.function_name(fn)
        is_operand_of_operator = name.startswith("__") and not self.override(value, "__torch_function__")
        if not isinstance(value, type) and not (
            is_operand_of_operator and not self.override(value, "__index__")
        ):
            raise Abort(Reason.ODD_ARGUMENT, name, type(value).__name__)

    def _raise_swallowed_abort(self) -> None:
        if self.recorder.failure is not None:
            raise self.recorder.failure


def _is_operand(value: Any) -> bool:
    return kinds.is_tensor(value) or kinds.is_value(value) or is_traced(value)
