"""Calls that only torch can see into: on sparse, quantized and nested tensors, and on packed sequences.

No stand-in could imitate these, since their C++ reads the data. So the call runs once on the real values,
and becomes a line without parts. The sizes of its results are read from them, like those of a selection.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.control import GEOMETRY, SIZE, bind_reader
from sferic.ir.errors import Abort, DeferredError
from sferic.ir.layout import Layout, dense_strides, stride_order
from sferic.ir.mode import current_autocast
from sferic.ir.private import opaque_private, torch_private
from sferic.ir.proxies import NumberProxy, OpaqueTensorProxy, Proxy, Storage, TensorProxy, opaque_kind
from sferic.ir.reasons import Reason
from sferic.ir.recording import function_kinds
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.runtime import randomness
from sferic.ir.runtime.opaque_calls import OpaqueCall, TapedCall, gradients_from_tape, with_leaves
from sferic.ir.runtime.snapshots import Snapshot
from sferic.ir.sizes import SIZE_LIMITS, Symbolic, current_value, fixed
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbolic.scalars import limits_of
from sferic.ir.symbols import BoundSymbol, Effect, Symbol, composite, numbers_in
from sferic.ir.tree import leaves, map_leaves

if TYPE_CHECKING:
    from sferic.ir.recording.recorder import Recorder

_EFFECTS = Effect.OPAQUE | Effect.RAISES
_GRADIENTS = Symbol("gradients_from_tape", gradients_from_tape)
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class OpaqueCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.shared: set[Storage] = set()  # dense memory that an opaque tensor uses too, out of sight

    def takes(self, name: str, fn: Any, args: Any, kwargs: Any) -> bool:
        if name in function_kinds.ABOUT_AUTOGRAD or not self._recorder.host.takes_opaque_tensors():
            return False
        if name in _RECURRENT:  # whose second argument is either a state, or the sizes of a packed batch
            return any(type(sizes) is StandIn and sizes.dtype is torch.int64 for sizes in args[1:2])
        return (
            _is_opaque_function(fn, name)
            or kwargs.get("layout") in _SPARSE_LAYOUTS
            or (self._recorder.tensors.has_opaque and any(map(is_opaque, leaves((args, kwargs), StandIn))))
        )

    def record(self, name: str, fn: Any, args: Any, kwargs: Any) -> Any:
        recorder, tensors = self._recorder, leaves((args, kwargs), torch.Tensor)
        is_plain = not (recorder.tensors.has_wrappers_in(tensors) or recorder.functorch.sees(tensors))
        if not is_plain or _may_write(name, fn, kwargs):
            recorder.abort(Reason.OPAQUE_CALL, name)
        args, kwargs = recorder.tensors.proxies((args, kwargs))
        tracked = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
        call = OpaqueCall(fn, current_autocast())
        seen, given = self._run(call, (args, kwargs), tracked)
        if name in function_kinds.FACTS:
            return seen
        if not leaves(seen, torch.Tensor):
            return self._record_answer(Symbol(name, call).bind(*args, **kwargs), seen)
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves(seen)):
            recorder.abort(Reason.NOT_ONLY_TENSORS, name)
        line = Symbol(name, call).bind(*args, **kwargs)
        return self._record_tensors(line, tensors, seen, given, numbers_in((args, kwargs)))

    def record_conversion(self, fn: Any, value: Proxy, sources: Any) -> Any:
        """`fn` makes a new tensor of a Python value, whose sizes may be among those in `sources`."""
        call = OpaqueCall(fn, current_autocast())
        seen, _ = self._run(call, ((value,), {}), [])
        line = Symbol(fn.__name__, call).bind(value)
        with torch_private.no_torch_function():
            return self._record_tensors(line, [], seen, set(), numbers_in(sources))

    def _run(self, call: OpaqueCall, arguments: Any, tracked: list[bool]) -> tuple[Any, set[int]]:
        """The result on the real values, and the memory that those lie in."""
        recorder, operands = self._recorder, leaves(arguments, TensorProxy)
        values = map_leaves(current_value, map_leaves(recorder.real_value, arguments, Proxy), Symbolic)
        devices, is_enabled = [operand.device for operand in operands], torch.is_grad_enabled()
        with recorder.paused(), torch.set_grad_enabled(is_enabled):
            draws = Snapshot(randomness.generators(values, devices))
            try:
                (args, kwargs), _ = with_leaves(values, tracked)
                seen = call(*args, **kwargs)
            except Exception as error:
                raise DeferredError from error
            finally:
                draws.restore()
            results = _memory_of(seen)
            pairs = zip(operands, leaves(values, torch.Tensor))
            self.shared |= {p.storage for p, real in pairs if not results.isdisjoint(_memory_of(real))}
            return seen, _memory_of(values)

    # ----- Numbers

    def _number(self, variable: NumberProxy, value: Any, limits: Any, known: list[Symbolic]) -> Any:
        """Fixed until it changes, unless it may be one of the sizes that are `known` to."""
        recorder = self._recorder
        number = recorder.numbers.from_data(variable, value, limits)
        has_changed = recorder.host.has_changed(variable.hint, value)
        is_tied = any(number == size for size in known if current_value(size) == value)
        return number if has_changed or is_tied else fixed(number)

    def _record_answer(self, line: BoundSymbol, seen: Any) -> Any:
        recorder, values = self._recorder, list(seen) if type(seen) is torch.Size else [seen]
        if not (recorder.host.reads_symbolically and values and all(type(v) in (int, float) for v in values)):
            return recorder.guard_on(line.replace(output=Proxy(), effects=_EFFECTS))
        variables = [recorder.numbers.new_variable() for _ in values]
        is_shape = type(seen) is torch.Size
        output = tuple(variables) if is_shape else variables[0]
        recorder.emit(line.replace(output=output, effects=_EFFECTS | Effect.NUMBERS))
        limits = SIZE_LIMITS if is_shape else limits_of(torch.int64 if type(seen) is int else torch.float64)
        numbers = [to_torch(self._number(*pair, limits, [])) for pair in zip(variables, values)]
        return recorder.tensors.visible(torch.Size(numbers) if is_shape else numbers[0])

    # ----- Tensors

    def _record_tensors(
        self, line: BoundSymbol, tensors: list[Any], seen: Any, given: set[int], known: list[Symbolic]
    ) -> Any:
        recorder, readers = self._recorder, list[BoundSymbol]()
        with recorder.paused():
            reals = leaves(seen, torch.Tensor)
            orders = [None if opaque_kind(t) else tuple(stride_order(t.shape, t.stride())) for t in reals]
            proxies = [self._result(*pair, known, readers) for pair in zip(reals, orders)]
            self.shared |= {p.storage for p, t in zip(proxies, reals) if _memory_of(t) & given}
        supply, call = iter(proxies), dataclasses.replace(line.sym.fn, orders=orders)
        output = map_leaves(lambda _: next(supply), seen, torch.Tensor)
        line = line.replace(sym=Symbol(line.sym.name, call), output=output, effects=_EFFECTS)
        with recorder.unrecorded():
            held = {proxy: stand_in_for(proxy) for proxy in proxies}
        if roots := [proxy for proxy, real in zip(proxies, reals) if real.requires_grad]:
            held |= zip(roots, self.with_gradients(line, tensors, [held[proxy] for proxy in roots]))
        else:
            recorder.emit(line)
        for reader in readers:
            recorder.add(reader)
        for proxy, stand_in in held.items():
            recorder.evaluation.held_by(proxy, stand_in)
            if type(proxy) is TensorProxy and not recorder.host.reads_symbolically:
                self._guard_shape(proxy)
        return recorder.tensors.visible(map_leaves(held.__getitem__, output, Proxy))

    def _result(
        self, real: Any, order: Any, known: list[Symbolic], readers: list[BoundSymbol]
    ) -> TensorProxy:
        recorder = self._recorder
        if order is None:
            recorder.tensors.has_opaque = True
            return OpaqueTensorProxy(real)
        shape = list(real.shape)
        variables = [recorder.numbers.new_variable() for _ in shape if recorder.host.reads_symbolically]
        for dim, variable in enumerate(variables):
            shape[dim] = self._number(variable, shape[dim], SIZE_LIMITS, known)
        proxy = TensorProxy(Layout(tuple(shape), dense_strides(shape, order), real.dtype, real.device))
        readers += (bind_reader(SIZE, proxy, dim, variable) for dim, variable in enumerate(variables))
        return proxy

    def _guard_shape(self, proxy: TensorProxy) -> None:
        geometry = self._recorder.guard_on(GEOMETRY.bind(proxy, output=Proxy()))
        if geometry[0] != proxy.shape:
            self._recorder.abort(Reason.UNSTEADY_SHAPE)

    def with_gradients(
        self, line: BoundSymbol, tensors: list[Any], roots: list[StandIn], check: Any = None
    ) -> Any:
        """One node for the call. A second run calls the line as it is, and a forward trace its one part.

        `check` is called with the gradients that come in, before the tape is asked.
        """
        recorder, inputs = self._recorder, [tensor for tensor in tensors if tensor.requires_grad]
        tape = TensorProxy(Layout.contiguous((0,), torch.uint8, torch.device("cpu")), hint="tape")
        call = TapedCall(line.sym.fn, [tensor.requires_grad for tensor in tensors])
        taped = line.replace(sym=Symbol(f"{line.sym.name}_with_tape", call), output=(line.output, tape))
        with recorder.collecting() as lines:
            recorder.emit(taped)
            fields: Any = {"mode": taped.mode, "location": taped.location, "differentiable": True}
            lines[:] = [composite(line.sym, line.args, line.kwargs, line.output, [taped], **fields)]
        is_dense = not any(map(is_opaque, (*inputs, *roots)))
        backward = functools.partial(
            self._backward, check, tape if is_dense else None, recorder.tensors.proxies(inputs)
        )
        return OpaqueFunction.apply(roots, backward, *inputs)

    def _backward(
        self, check: Any, tape: TensorProxy | None, inputs: list[TensorProxy], gradients: Any
    ) -> list[StandIn]:
        recorder = self._recorder
        if check is not None:
            check(gradients)
        if tape is None or torch.is_grad_enabled() or recorder.tensors.has_wrappers_in(gradients):
            raise Abort(Reason.OPAQUE_GRADIENT)
        found = [TensorProxy(proxy.layout.packed()) for proxy in inputs]
        orders = [tuple(stride_order(proxy.shape, proxy.strides)) for proxy in found]
        line = _GRADIENTS.bind(
            tape, recorder.tensors.proxies(gradients), orders, not recorder.has_values, output=found
        )
        # As a tensor that backward writes, the tape is kept from the hooks that would copy it.
        recorder.emit(line.replace(writes=(tape,), effects=Effect.RAISES))
        with recorder.unrecorded():
            return list(map(recorder.hold, found))


class OpaqueFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[StandIn], backward: Any, *inputs: Any) -> Any:
        ctx.record_backward = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None, None, *ctx.record_backward(gradients))


def is_opaque(tensor: Any) -> bool:
    return type(tensor) is StandIn and type(tensor.sferic_proxy) is OpaqueTensorProxy


@functools.lru_cache(maxsize=4096)
def _is_opaque_function(fn: Any, name: str) -> bool:
    is_quantized = _is_operator(fn) and str(fn).partition(".")[0] in opaque_private.QUANTIZED_NAMESPACES
    is_packing = name in (opaque_private.PACK_SEQUENCE, opaque_private.PAD_SEQUENCE)
    return is_quantized or is_packing or opaque_private.MAKERS.match(name) is not None


def _is_operator(fn: Any) -> bool:
    return isinstance(fn, (torch_private.OpOverload, torch_private.OpOverloadPacket))


def _may_write(name: str, fn: Any, kwargs: Any) -> bool:
    """A custom operator may have effects of any kind."""
    if _is_operator(fn) and str(fn).partition(".")[0] not in ("aten", *opaque_private.QUANTIZED_NAMESPACES):
        return True
    name, _, overload = name.partition(".")
    is_in_place = name.endswith("_") and not name.endswith("__")
    has_target = kwargs.get("out") is not None or kwargs.get("inplace") or "out" in overload
    return bool(is_in_place or has_target or name in function_kinds.WRITING_OPERATORS)


def _memory_of(values: Any) -> set[int]:
    parts = (
        part for tensor in leaves(values, torch.Tensor) for part in opaque_private.parts(tensor.detach())
    )
    return set(map(torch_private.storage_identity, parts))
