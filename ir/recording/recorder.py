"""Turn torch calls on stand-ins into bound symbols.

A torch function mode sees each call as the user wrote it. The call then runs through torch's own
argument parsing, autocast and autograd, and a dispatch mode sees the ATen operators that it comes
down to. They become the call's subsymbols.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, Protocol

import torch
from torch.overrides import TorchFunctionMode

from sferic.ir import exits, metadata, operators, torch_private
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.mode import Mode
from sferic.ir.proxies import Proxy, Storage, TensorProxy
from sferic.ir.recording import rules
from sferic.ir.recording.replay import Replay
from sferic.ir.recording.stand_in import StandIn, retarget, stand_in_for, stand_in_for_input
from sferic.ir.symbols import BoundSymbol, Effect, Level, Location, Symbol, composite
from sferic.ir.torch_private import OpOverload
from sferic.ir.tree import leaves, map_leaves

aten = torch.ops.aten

GUARD = Symbol("guard", exits.guard, Level.PRIM, "prims.guard")
GEOMETRY = Symbol("geometry", exits.geometry, Level.PRIM, "prims.geometry")


class Host(Protocol):
    """What the recorder needs to know about the program that is being traced."""

    def location(self) -> Location | None: ...

    def declare_input(self, tensor: torch.Tensor, proxy: TensorProxy) -> None:
        """The program uses a real tensor, which becomes an argument of the trace."""

    def depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        """The trace holds only while an input's property or method gives the same answer."""

    def operator_may_raise(self) -> None: ...


class Recorder:
    """`outcomes` are values that the first guards are known to see, from a run that left another trace."""

    def __init__(self, host: Host, outcomes: Sequence[Any] = (), has_values: bool = True) -> None:
        self.host = host
        self.bound_symbols: list[BoundSymbol] = []
        self.inputs: list[TensorProxy] = []
        self.outcomes: list[Any] = []
        self.failure: Abort | None = None
        self._known_outcomes = outcomes
        self._has_values = has_values
        self._stand_ins: dict[int, StandIn] = {}  # by the id of a real input
        self._real: dict[int, torch.Tensor] = {}  # by the id of an input's stand-in
        self._replay = Replay()
        self._scope = self.bound_symbols
        self._call_mode: Mode | None = None
        self._keys = torch_private.dispatch_keys()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with _FunctionMode(self), _DispatchMode(self):
                yield
        finally:
            with self._unrecorded():
                self._replay.undo()

    def _unrecorded(self) -> AbstractContextManager[None]:
        return torch_private.below_autograd(self._keys)

    def paused(self) -> AbstractContextManager[None]:
        """Inside this block torch works on real tensors, as it does outside the trace."""
        return torch_private.plain_torch(self._keys)

    def abort(self, reason: str) -> NoReturn:
        # C++ may swallow or translate the exception, so the tracer looks at `failure` as well.
        self.failure = self.failure or Abort(reason)
        raise self.failure

    # ----- Tensors, stand-ins and proxies

    def stand_in(self, tensor: torch.Tensor) -> StandIn:
        """The program holds its inputs as the real tensors, and torch must see their stand-ins."""
        if type(tensor) is StandIn:
            return tensor
        if id(tensor) not in self._stand_ins:
            with self.paused():
                self._add_input(tensor)
        return self._stand_ins[id(tensor)]

    def _add_input(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self.abort(f"{type(tensor).__name__} is a tensor subclass")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            self.abort("an input is a sparse, nested or quantized tensor")
        proxy = TensorProxy(Layout.of(tensor), Storage(tensor.untyped_storage().nbytes(), is_input=True))
        self.host.declare_input(tensor, proxy)
        self.inputs.append(proxy)
        self._replay.add_input(proxy, tensor)
        self._stand_ins[id(tensor)] = stand_in = stand_in_for_input(proxy, tensor)
        self._real[id(stand_in)] = tensor

    def proxy(self, tensor: torch.Tensor) -> TensorProxy:
        return self.stand_in(tensor).sferic_proxy

    def _proxies(self, tree: Any) -> Any:
        return map_leaves(self.proxy, tree, torch.Tensor)

    def _visible(self, tree: Any) -> Any:
        return map_leaves(lambda tensor: self._real.get(id(tensor), tensor), tree, StandIn)

    # ----- Calls

    def handle_function(self, fn: Any, args: Any, kwargs: Any) -> Any:
        name = operators.function_name(fn)
        is_tensor_method = bool(args) and isinstance(args[0], torch.Tensor)
        if name in rules.REFUSED:
            self.abort(f"`{name}` {rules.REFUSED[name]}")
        if name in rules.PROPERTY_GUARDS and is_tensor_method:
            self._depend_on(args[0], rules.PROPERTY_GUARDS[name])
        args, kwargs = map_leaves(self.stand_in, (args, kwargs), torch.Tensor)
        if name in rules.VALUE_READS:
            return self._read_value(name, fn, args[0])
        if name == "__format__":
            if args[0].dim():
                self.abort("`format` formats a tensor's values")
            return format(self._read_value("item", torch.Tensor.item, args[0]), args[1])
        if name == "requires_grad_" or getattr(fn, "__name__", None) == "__set__":
            return self._set_attribute(name, fn, args, kwargs)
        if name in rules.CONSTRUCTORS and any(
            leaves(a, StandIn) for a in args if isinstance(a, (list, tuple))
        ):
            self.abort(f"`{name}` reads a list of tensors number by number; `torch.stack` can be traced")
        fn = operators.canonical_function(fn) if is_tensor_method else fn
        return self._visible(self._record_call(operators.call_symbol(fn), fn, args, kwargs))

    def _depend_on(self, tensor: torch.Tensor, attribute: str) -> None:
        storage = self.proxy(tensor).storage
        for real in self._real.values():
            if self.proxy(real).storage is storage:
                with self.paused():
                    self.host.depend_on(real, attribute)

    def _set_attribute(self, name: str, fn: Any, args: Any, kwargs: Any) -> Any:
        tensor, wanted = args[0], [*args[1:], *kwargs.values(), True][0]
        if name.startswith("requires_grad") and tensor.requires_grad == wanted:
            return self._visible(tensor) if name.endswith("_") else None
        self.abort(f"a tensor's `{name.rstrip('_')}` is changed in place")

    def record_function(self, symbol: Symbol, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Record a Python function as one call, if its tensor work depends on nothing but its arguments."""
        arguments, outer_scope, mode = self._proxies((args, kwargs)), self._scope, Mode.current()
        self._scope = parts = []
        try:
            result = run()
            if parts and all(type(leaf) is StandIn for leaf in leaves(result)):
                call = composite(symbol, *arguments, self._proxies(result), parts, mode=mode)
                call.location, call.differentiable = (
                    self.host.location(),
                    any(p.differentiable for p in parts),
                )
                known = {*call.operands, *(proxy for part in parts for proxy in part.results)}
                if Effect.EXITS not in call.effects and all(known.issuperset(p.operands) for p in parts):
                    parts = [call]
            return result
        finally:
            self._scope = outer_scope
            outer_scope += parts

    def _record_call(self, symbol: Symbol, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record what `run` does as the subsymbols of one call to `symbol`."""
        arguments = self._proxies((args, kwargs))
        outer_scope, outer_mode = self._scope, self._call_mode
        self._scope = parts = []
        self._call_mode = mode = Mode.current()
        try:
            result = run(*args, **kwargs)
        except BaseException:
            outer_scope += parts  # the program may catch the error, and what happened before it stands
            raise
        finally:
            self._scope, self._call_mode = outer_scope, outer_mode
        if not parts:
            self._check_nothing_happened(symbol.name, result)
            return result
        results = leaves(result)
        call = composite(
            symbol, *arguments, self._proxies(result), parts, mode=mode, location=self.host.location()
        )
        tensors = leaves((args, kwargs), torch.Tensor)
        written = [tensor for tensor in tensors if self.proxy(tensor) in call.writes]
        call.differentiable = self._is_differentiable(call, [*results, *written])
        is_reshaped = any(self.proxy(tensor) is not proxy for tensor, proxy in zip(tensors, call.operands))
        returns_python_value = any(r is not None and not isinstance(r, torch.Tensor) for r in results)
        if is_reshaped or returns_python_value or Effect.EXITS in call.effects:
            # Calling it again would skip a guard or change a value, so only its parts go in the trace.
            outer_scope += [part.replace(differentiable=call.differentiable) for part in parts]
        else:
            outer_scope.append(call)
        return result

    def _is_differentiable(self, call: BoundSymbol, tensors: list[Any]) -> bool:
        tracked = [t for t in tensors if type(t) is StandIn and t.requires_grad]
        if torch.is_grad_enabled():
            return bool(tracked)
        # Without grad mode, only a factory that was given `requires_grad=True` makes something new to track.
        storages = {p.storage for p in call.operands if isinstance(p, TensorProxy)}
        return any(t.sferic_proxy.storage not in storages for t in tracked)

    def _check_nothing_happened(self, name: str, result: Any) -> None:
        if name in rules.QUERIES or result is NotImplemented:
            return
        if result is None or not all(type(leaf) is StandIn for leaf in leaves(result)):
            self.abort(f"`{name}` does something other than run tensor operators")

    # ----- Values

    def _read_value(self, name: str, fn: Any, tensor: StandIn) -> Any:
        if name != "tolist" and (tensor.numel() != 1 or (name == "__index__" and tensor.is_floating_point())):
            with self._unrecorded():
                fn(torch.empty(tensor.shape, dtype=tensor.dtype))  # raises eager's error
        read = Symbol("bool", bool, path="bool") if name == "__bool__" else operators.call_symbol(fn)
        return self._guard_on(read.bind(tensor.sferic_proxy, output=Proxy()))

    def _guard_on(self, read: BoundSymbol) -> Any:
        """Learn the Python value that `read` gives, and make the trace depend on it."""
        self._emit(read)
        position = len(self.outcomes)
        known = self._known_outcomes
        value = known[position] if position < len(known) else self._real_value(read.output)
        self.outcomes.append(value)
        guard = GUARD.bind(read.output, map_leaves(lambda leaf: leaf, value), position)
        self._scope.append(guard.replace(effects=Effect.EXITS, location=read.location))
        return map_leaves(lambda leaf: leaf, value)

    def _real_value(self, proxy: Proxy) -> Any:
        if not self._has_values:
            self.abort("a tensor's value is needed, and proxies have none")
        with self._unrecorded():
            try:
                return self._replay.value(proxy)
            except Exception as error:
                raise DeferredError from error

    # ----- Operators

    def handle_operator(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:  # `torch.tensor` has filled a real tensor
            with self._unrecorded():
                constant = args[0].clone()
            output = TensorProxy(Layout.of(constant))
            self._emit(operators.bind_operator(aten.lift_fresh_copy.default, (constant,), {}, output))
            return self._hold(output, None)
        if torch_private.is_composite(op):  # these arrive whole in inference mode
            with _DispatchMode(self):
                return torch_private.call_composite(op, args, kwargs)
        tensors = [self.stand_in(tensor) for tensor in leaves((args, kwargs), torch.Tensor)]
        args, kwargs = self._proxies((args, kwargs))
        if torch.Tag.data_dependent_output in op.tags:
            return self._guard_on(operators.bind_operator(op, args, kwargs, Proxy()))
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs, tensors[0])
        is_dynamic = operators.has_data_dependent_shape(op, args, kwargs)
        observation = self._observe(op, args, kwargs, is_dynamic)
        operands = [tensor.sferic_proxy for tensor in tensors]
        output = observation.proxies(operands)
        if not all(leaf is None or isinstance(leaf, TensorProxy) for leaf in leaves(output)):
            if op.namespace != "aten":
                self.abort(f"{op} returns something other than tensors")
            if not leaves(output, TensorProxy):
                return output  # a query, such as `is_same_size`
        for position, layout in observation.reshaped.items():
            output = self._resize(op, tensors[position], layout, output)
        bound = operators.bind_operator(op, args, kwargs, output)
        if observation.reshaped:
            bound.effects |= Effect.OPAQUE
        bound.differentiable = self._call_mode is None and _is_tracked(tensors)
        self._emit(bound)
        held = {tensor.sferic_proxy: tensor for tensor in tensors}
        result = map_leaves(lambda p: held[p] if p in held else self._hold(p, tensors), output, TensorProxy)
        if is_dynamic:
            for proxy in bound.results:
                self._guard_geometry(proxy)
        return result

    def _guard_geometry(self, proxy: Any) -> None:
        if self._guard_on(GEOMETRY.bind(proxy, output=Proxy())) != (proxy.shape, proxy.strides):
            self.abort("a shape that depends on data came out differently in a generated kernel")

    def _observe(self, op: OpOverload, args: Any, kwargs: Any, is_dynamic: bool) -> metadata.Observation:
        operands = metadata.tensor_operands(args, kwargs)
        if not self._has_values and is_dynamic:
            self.abort(f"the shape that {op} returns depends on values, and proxies have none")
        if not is_dynamic and (metadata.zeros_are_safe(op, operands) or not self._has_values):
            with self._unrecorded():
                try:
                    return metadata.infer(op, args, kwargs)
                except Exception:
                    if not self._has_values:
                        return metadata.infer_on_meta(op, args, kwargs)
                    if op.namespace != "aten" and not torch_private.has_meta_kernel(op):
                        self.abort(f"{op} has no fake implementation; see torch.library.register_fake")
        # Only the real values can tell, and an error that they cause is the program's own.
        values = {proxy: self._real_value(proxy) for proxy in operands}
        with self._unrecorded():
            return metadata.infer_from_values(op, args, kwargs, values)

    def _reshape_in_place(self, op: OpOverload, args: Any, kwargs: Any, tensor: StandIn) -> StandIn:
        name = operators.operator_name(op)
        if id(tensor) in self._real:
            self.abort(f"`{name}` changes the shape of an input in place")
        if name in rules.IN_PLACE_VIEWS:
            twin = getattr(getattr(aten, name[:-1]), torch_private.overload_name(op))
        elif name == "resize_" and (not args[0].numel() or args[0].shape == tuple(args[1])):
            if args[0].shape == tuple(args[1]) and not kwargs.get("memory_format"):
                return tensor
            if args[0].numel():
                self.abort("`resize_` changes the layout of a tensor that holds data")
            twin, args = aten.empty.memory_format, (args[1],)
            kwargs = {**kwargs, "dtype": tensor.dtype, "device": tensor.device}
        else:
            self.abort(f"`{name}` changes which memory a tensor uses")
        output = self._observe(twin, args, kwargs, False).proxies(metadata.tensor_operands(args, kwargs))
        self._emit(operators.bind_operator(twin, args, kwargs, output))
        self._retarget(tensor, output)
        return tensor

    def _resize(self, op: OpOverload, tensor: StandIn, layout: Layout, output: Any) -> Any:
        """An `out=` argument got another shape, and is from here on a new value."""
        old = tensor.sferic_proxy
        if old.numel() or old.storage.is_input or old not in leaves(output, TensorProxy):
            self.abort(f"{op} resizes a tensor in place")
        new = TensorProxy(layout)
        self._retarget(tensor, new)
        return map_leaves(lambda proxy: new if proxy is old else proxy, output, TensorProxy)

    def _retarget(self, tensor: StandIn, proxy: TensorProxy) -> None:
        with self._unrecorded():
            retarget(tensor, proxy)
        self._replay.held_by(proxy, tensor)

    def _hold(self, proxy: TensorProxy, operands: list[StandIn] | None) -> StandIn:
        """The stand-in for a new result. A view is an inference tensor if its base is one."""
        base = next((t for t in operands or () if t.sferic_proxy.storage is proxy.storage), None)
        if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(base.is_inference()):
                tensor = stand_in_for(proxy)
        else:
            tensor = stand_in_for(proxy)
        self._replay.held_by(proxy, tensor)
        return tensor

    def _emit(self, bound: BoundSymbol) -> None:
        mode = self._call_mode or Mode.current()
        bound.mode = Mode(mode.grad, mode.inference)  # autocast has already made its casts
        bound.location = self.host.location()
        if bound.effects & (Effect.RAISES | Effect.OPAQUE):
            self.host.operator_may_raise()
        self._scope.append(bound)
        self._replay.defer(bound)


class DeferredError(BaseException):
    """An operator that was recorded earlier raises on the real values, so the program took another path."""


def _is_tracked(tensors: list[StandIn]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.handle_function(func, args, kwargs or {})


class _DispatchMode(torch_private.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.no_torch_function():
            return self.recorder.handle_operator(func, args, kwargs or {})
