"""A finished recording: all that is needed to compile a call and run it, whoever ran its Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Node
from sferic.ir.autograd.histories import can_rewrite
from sferic.ir.autograd.inner_passes import with_whole_passes
from sferic.ir.autograd.segments import Backward, trace_backward
from sferic.ir.errors import Abort, Crash, Refusal, UnsupportedError, UntraceableBackward
from sferic.ir.mode import Mode
from sferic.ir.names import Names
from sferic.ir.passes.conditions import with_checks
from sferic.ir.passes.flatten_subclasses import needs_flattening
from sferic.ir.passes.old_values import may_restart_at
from sferic.ir.passes.scopes import close_calls
from sferic.ir.proxies import NumberProxy, Proxy, SubclassTensorProxy, TensorProxy, with_inner
from sferic.ir.reasons import Reason
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.tensors import is_wrapper
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.symbols import RETURN, BoundSymbol
from sferic.ir.trace import Trace
from sferic.ir.transforms.applying import Transformation
from sferic.ir.transforms.recorder import GraphRecorder

if TYPE_CHECKING:
    from sferic.ir.symbolic.solver import Solver


@dataclasses.dataclass
class FrozenState:
    """The parameters and buffers that the user has promised to leave, and that the call does not write."""

    # By plain input: other inputs, whose version counters tell of writes to it that its own misses.
    witnesses: dict[Proxy, list[Proxy]] = dataclasses.field(default_factory=dict)
    tracked: dict[Proxy, str] = dataclasses.field(default_factory=dict)  # names of those that require grad
    # As they are in this call. Whatever relies on the range of one must check it.
    values: dict[Proxy, torch.Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(kw_only=True)
class Recorded:
    computation: Trace
    transformed: list[Trace]  # what the transforms have made of it, stage by stage. The last is compiled.
    loaded: list[Proxy]  # the plain inputs and numbers, then the subclass inputs that some of them are inside
    durable: set[Proxy]  # parameters, and other leaves that need gradients
    has_subclasses: bool
    backward: Backward | None
    needs_autograd: str | None  # why the gradients that are needed could not be traced
    repeatable: Trace | None  # a first trace that gives eager's gradients when it is called under autograd
    solver: Solver | None  # None if nothing is symbolic
    outcomes: list[Any]  # what the computation's guards on tensors' values expect
    catches_operator_errors: bool
    frozen: FrozenState | None = None
    carried: frozenset[Proxy] = frozenset()  # results that nobody looks at before a loop's next round

    @property
    def conditions(self) -> list[Condition]:
        return [] if self.solver is None else self.solver.conditions


@dataclasses.dataclass(kw_only=True)
class Signature:
    """What the first trace takes and gives."""

    inputs: Callable[[], Sequence[Proxy]]  # those so far, since a backward pass may come upon further ones
    output: Any
    origin: str
    mode: Mode
    names: Names
    role: Callable[[Proxy], str | None]
    # The lines that read variables from the sizes of the inputs.
    define: Callable[[list[NumberProxy]], list[BoundSymbol]] = lambda variables: []


class Ending:
    """Turns what a recorder has seen into a `Recorded`, while it is still recording.

    It applies the transforms, and then traces the gradients of `results`.
    `spent` are nodes whose saved tensors the program has freed.
    """

    def __init__(
        self, recorder: Recorder, results: list[torch.Tensor], spent: set[Node], signature: Signature
    ) -> None:
        self._recorder, self._results, self._spent, self._signature = recorder, results, spent, signature
        for tensor in results:
            recorder.tensors.prepare_to_leave(tensor)
        self._can_rewrite_inputs = _can_rewrite_inputs(recorder)
        self._transformation = self._transform(recorder) if isinstance(recorder, GraphRecorder) else None
        self._backward = self._trace_backward()
        self.needs_gradients = self._backward is not None

    def _transform(self, recorder: GraphRecorder) -> Transformation:
        lines = recorder.bound_symbols
        for backward_pass in recorder.backward_passes:
            lines = backward_pass.collapsed(lines, self._signature.output)
        inputs = self._signature.inputs()
        first = self._first_trace(inputs, lines)
        transformation = Transformation(recorder, first, _loaded(inputs))
        self._results = transformation.follow(self._results, self._spent)
        if transformation.failure and not can_run_under_autograd(first, recorder.keeps_autograd):
            abort = Abort(Reason.TRANSFORMED_GRADIENT, transformation.failure)
            raise Refusal(UnsupportedError(abort.with_hint()))
        return transformation

    def _first_trace(self, inputs: Sequence[Proxy], lines: list[BoundSymbol]) -> Trace:
        recorder, signature, inner = self._recorder, self._signature, set()
        roles = {proxy: role for proxy in inputs if (role := signature.role(proxy))}
        for wrapper in (proxy for proxy in inputs if isinstance(proxy, SubclassTensorProxy)):
            for name, proxy in wrapper.inner.items():
                inner.add(proxy)
                proxy.hint = f"{wrapper.hint or 'inner'}_{name.strip('_')}"
                roles[proxy] = f"inner tensor {name} of {wrapper.cls.__name__}, {roles[wrapper]}"
        args = tuple(proxy for proxy in inputs if proxy not in inner)
        body = [*lines, RETURN.bind(signature.output)]
        if (solver := solver_of(recorder)) is not None:
            solver.merges_variables = False
            on_data = (v for c in solver.conditions if c.depends_on_data for v in c.variables)
            sizes = signature.define([*solver.needed_variables(), *on_data])
            body = with_checks([*sizes, *body], solver.conditions)
        body = close_calls(body, args, recorder.split)
        origin, mode, apart = signature.origin, signature.mode, recorder.host.memory_apart(body)
        return Trace("computation", args, body, origin, mode, signature.names, roles, apart=apart)

    def recorded(self, catches_operator_errors: bool) -> Recorded:
        recorder, backward, inputs = self._recorder, self._backward, self._signature.inputs()
        with_passes = self._with_whole_passes(inputs)
        computation = self._first_trace(inputs, recorder.bound_symbols)
        transformed = self._transformation.traces(computation) if self._transformation else []
        final = transformed[-1] if self._transformation and not self._transformation.failure else computation
        if isinstance(backward, Abort) and not can_run_under_autograd(final, recorder.keeps_autograd):
            backward = self._backward_by_replay(backward)
        if isinstance(backward, Abort) and _may_restart_after_tracked_write(
            computation, catches_operator_errors
        ):
            raise Abort(Reason.BRANCH_AFTER_TRACKED_WRITE)
        with recorder.paused():
            durable = [proxy for proxy, real in recorder.tensors.inputs.items() if _is_durable(real)]
        return Recorded(
            computation=computation,
            transformed=transformed,
            loaded=_loaded(inputs),
            durable=set(with_inner(durable)),
            has_subclasses=recorder.tensors.has_wrappers,
            backward=None if isinstance(backward, Abort) else backward,
            needs_autograd=str(backward) if isinstance(backward, Abort) else None,
            repeatable=[computation, *transformed][-1] if recorder.keeps_autograd else with_passes,
            solver=solver_of(recorder),
            outcomes=recorder.outcomes,
            catches_operator_errors=catches_operator_errors,
        )

    def _with_whole_passes(self, inputs: Sequence[Proxy]) -> Trace | None:
        """For the second run of a call that has `autograd.grad` in it. The recorded lines do not serve."""
        recorder, trace = self._recorder, None
        if not recorder.inner_passes:
            return None
        if self.needs_gradients and (lines := with_whole_passes(recorder, self._signature.output)):
            trace = self._first_trace(inputs, lines)
        kept_autograd, recorder.keeps_autograd = recorder.keeps_autograd, False
        return trace if kept_autograd else None

    def _trace_backward(self) -> Backward | Abort | None:
        """An Abort says why the gradients are left to torch's autograd."""
        recorder = self._recorder
        if not self._can_rewrite_inputs:
            return Abort(Reason.TRACKED_INPUT_CHANGED)
        if self._transformation is not None and self._transformation.failure:
            return Abort(Reason.TRANSFORMED_GRADIENT, self._transformation.failure)
        count = recorder.host.side_effect_count()
        try:
            backward = self._segments()
        except (UntraceableBackward, Refusal, NeedsConcrete):
            raise
        except Abort as abort:
            return abort
        if recorder.host.side_effect_count() != count:
            raise Abort(Reason.HANDLER_EFFECTS)
        if isinstance(recorder.failure, Crash):
            raise recorder.failure
        return recorder.failure or backward

    def _segments(self, untraced: str | None = None) -> Backward | None:
        with engine.redirecting(self._transformation.redirections if self._transformation else {}):
            return trace_backward(self._recorder, self._results, self._spent, untraced)

    def _backward_by_replay(self, reason: Abort) -> Backward:
        """The forward pass may never be followed by a backward one, so it is worth compiling regardless."""
        recorder = self._recorder
        if not self._can_rewrite_inputs or not recorder.keeps_autograd:
            raise reason
        backward = self._segments(str(reason))
        # A replay would pass by hooks between segments, and would make leaves of its own.
        if backward is None or len(backward.segments) > 1 or backward.leaves:
            raise reason
        return backward


def _loaded(inputs: Sequence[Proxy]) -> list[Proxy]:
    return sorted(inputs, key=lambda proxy: isinstance(proxy, SubclassTensorProxy))


def solver_of(recorder: Recorder) -> Solver | None:
    return recorder.numbers.solver if recorder.numbers.keys else None


def can_run_under_autograd(computation: Trace, keeps_autograd: bool) -> bool:
    """Whether gradients survive in a trace that calls no subclass handler and no custom function."""
    return keeps_autograd and not any(
        b.differentiable and needs_flattening(b) for b in computation.bound_symbols
    )


def _can_rewrite_inputs(recorder: Recorder) -> bool:
    """Whether backward traces can give the history that eager's writes leave on inputs."""
    tensors = recorder.tensors
    if not (stand_ins := tensors.rewritten_inputs()):
        return True
    with recorder.paused():
        if any(is_wrapper(tensor) or tensor.grad_fn is None for tensor in stand_ins):  # as after `detach_`
            return False
        written = list(map(tensors.proxy, stand_ins))
        others = (p for p in tensors.inputs if p not in written and type(p) is TensorProxy)
        return recorder.host.invoke(can_rewrite, len(written), *map(tensors.inputs.get, (*written, *others)))


def _may_restart_after_tracked_write(computation: Trace, catches_errors: bool) -> bool:
    """A restart can take back the values that were written, and not what autograd has noted."""
    is_written = False
    for bound in computation.bound_symbols:
        if is_written and may_restart_at(bound, catches_errors):
            return True
        is_written |= bound.differentiable and any(tensor.storage.is_input for tensor in bound.writes)
    return False


def _is_durable(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
