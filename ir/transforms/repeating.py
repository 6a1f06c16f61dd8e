"""Record a line of a trace again, under autograd, so that it makes the proxies that the trace has for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from sferic.ir.aten.operators import is_torch_function
from sferic.ir.autograd.functions import apply_function
from sferic.ir.errors import Abort, Refusal, UntraceableBackward
from sferic.ir.mode import Mode
from sferic.ir.passes.flatten_subclasses import flattened
from sferic.ir.passes.rewriting import Substitution
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.recording.rewrite import as_fresh
from sferic.ir.recording.stand_in import StandIn, stand_in_for
from sferic.ir.sizes import Symbolic
from sferic.ir.symbolic.nodes import to_torch
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.ir.transforms.recorder import GraphRecorder
from sferic.ir.tree import leaves, map_leaves


class NoGradient(Exception):
    """The gradient of a transformed trace cannot be traced. The message completes "after the transforms,"."""


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, proxy: TensorProxy) -> torch.Tensor:
        return stand_in_for(proxy)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None]:
        return None, None


def tracked_stand_in(recorder: GraphRecorder, proxy: TensorProxy) -> Any:
    """Its gradient goes nowhere, unless its edge is redirected."""
    with recorder.paused(), torch.enable_grad():
        return _Source.apply(torch.empty(0, device="cpu", requires_grad=True), proxy)


class Repetition:
    """A block that does the work of `line`. After it, `lines` has what it recorded."""

    def __init__(
        self, recorder: GraphRecorder, line: BoundSymbol, mode: Mode, is_backward: bool = False
    ) -> None:
        self.lines: list[BoundSymbol] = []
        self._recorder, self._line, self._mode, self._is_backward = recorder, line, mode, is_backward
        self._substitution, self._stack, self._taken = Substitution(), ExitStack(), set[Storage]()

    def __enter__(self) -> Repetition:
        recorder = self._recorder
        # Without values, a custom backward would count as one that runs after the call.
        self._first, recorder.has_values = len(recorder.made), self._is_backward
        self._recorded = self._stack.enter_context(recorder.in_place_of(self._line, self._mode))
        return self

    def deliver(self, tensor: Any, proxy: TensorProxy) -> Any:
        """Let the tensor be the line's result `proxy`. Returns it, or a copy with the right layout."""
        if type(tensor) is not StandIn or (tensor.sferic_proxy.shape, tensor.dtype) != (
            proxy.shape,
            proxy.dtype,
        ):
            raise NoGradient(f"`{self._line}` gives {tensor!r}")
        if all(proxy.storage is not operand.storage for operand in leaves(self._line.operands, TensorProxy)):
            working = (op for line in self._recorded for op in line.operators() if not op.is_view)
            storage = tensor.sferic_proxy.storage
            if all(storage is not p.storage for op in working for p in leaves(op.results, TensorProxy)):
                self._taken.add(storage)
            tensor = as_fresh(tensor, proxy, self._taken)
        elif tensor.sferic_proxy in self._line.operands or not tensor.sferic_proxy.layout.is_same(
            proxy.layout
        ):
            raise NoGradient(f"`{self._line}` does not make the view that it claims to")
        self._substitution.replace(tensor.sferic_proxy, proxy)
        return tensor

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        recorder, failure = self._recorder, self._recorder.failure
        self._stack.close()
        recorder.has_values, recorder.failure, error = True, None, failure or error
        if isinstance(error, UntraceableBackward) and error.function not in recorder.host.opaque_backwards:
            raise error
        if isinstance(error, (NoGradient, NeedsConcrete, Refusal)):
            raise error
        if isinstance(error, (Exception, Abort)):
            raise NoGradient(f"`{self._line}` cannot be traced: {error}") from error
        if error is not None:
            raise error
        if any(line.effects & (Effect.EXITS | Effect.NUMBERS) for line in self._recorded):
            raise NoGradient(f"`{self._line}` reads the values of a tensor")
        recorded = flattened(self._recorded) if self._is_backward else self._recorded
        self.lines = [self._substitution.apply(line) for line in recorded]
        for tensor in recorder.made[self._first :]:  # the nodes have saved some of these
            tensor.sferic_proxy = self._substitution(tensor.sferic_proxy)


def record_line(
    recorder: GraphRecorder, line: BoundSymbol, mode: Mode, stand_in: Callable[[TensorProxy], Any]
) -> tuple[list[BoundSymbol], dict[TensorProxy, Any]]:
    """The lines to run in place of a line in grad mode, and a stand-in for each of its results."""
    changed = leaves((line.results, line.writes), TensorProxy)
    if not any(p.dtype.is_floating_point or p.dtype.is_complex for p in changed):
        return [line.replace(mode=mode)], {}
    args, kwargs = map_leaves(functools.partial(_argument, stand_in), (line.args, line.kwargs))
    if (call := _traceable(recorder, line)) is not None:
        with Repetition(recorder, line, mode) as repetition:
            with recorder.host.without_side_effects():
                found = dict(zip(leaves(line.output), leaves(call(*args, **kwargs))))
            results = {p: repetition.deliver(found[p], p) for p in leaves(line.results, TensorProxy)}
        return repetition.lines, results
    try:
        return _with_shadow(recorder, line.replace(mode=mode), args, kwargs)
    except NoGradient as failure:
        may_hold_weights = getattr(failure.__cause__, "reason", None) is Reason.UNKNOWN_TENSOR
        if may_hold_weights or any(tensor.requires_grad for tensor in leaves((args, kwargs), StandIn)):
            raise
        return [line.replace(mode=mode)], {}


def _traceable(recorder: GraphRecorder, line: BoundSymbol) -> Callable[..., Any] | None:
    """What to call so that the recorder can take the line's place, if its function need not run itself."""
    fn, host = line.sym.fn, recorder.host
    if line.sym.runs_users_code:
        return functools.partial(host.invoke, host.outside(fn))
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return lambda *args, **kwargs: apply_function(recorder, host.outside(owner), args, kwargs)
    return fn if is_torch_function(fn) else None


def _with_shadow(
    recorder: GraphRecorder, line: BoundSymbol, args: Any, kwargs: Any
) -> tuple[list[BoundSymbol], dict[TensorProxy, Any]]:
    """A function of the user's still runs on every call. Its traced copy runs as far as backward needs it."""
    if line.writes or line.effects & ~Effect.RAISES:
        raise NoGradient(f"`{line}` has effects")
    assert line.mode is not None
    with Repetition(recorder, line, line.mode) as repetition:
        found = zip(leaves(line.output), leaves(line.sym.fn(*args, **kwargs)))
        # A copy has a node of its own, even if the function has returned an argument.
        results = {p: t.clone() for p, t in found if type(p) is TensorProxy and p in line.results}
    operands = {tensor.storage for tensor in leaves(line.operands, TensorProxy)}
    if any(
        b.effects & ~Effect.RAISES or any(t.storage in operands for t in b.writes) for b in repetition.lines
    ):
        raise NoGradient(f"`{line}` has effects")
    for proxy, tensor in results.items():
        if not tensor.sferic_proxy.layout.is_same(proxy.layout):
            raise NoGradient(f"`{line}` gives {tensor!r}")
        tensor.sferic_proxy = proxy
    is_tracked = any(tensor.requires_grad for tensor in results.values())
    return [*repetition.lines, line.replace(differentiable=is_tracked)], results


def _argument(stand_in: Callable[[TensorProxy], Any], value: Any) -> Any:
    if type(value) is TensorProxy:
        return stand_in(value)
    if isinstance(value, Trace):
        return value.compile().function
    return to_torch(value) if type(value) is Symbolic else value
