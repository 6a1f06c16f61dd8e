"""Trace one call, and leave the world as it was."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sferic.interpreter.machine import room_to_recurse
from sferic.ir.autograd.engine import edge_of
from sferic.ir.autograd.functions import UntraceableBackward
from sferic.ir.autograd.segments import Backward, trace_backward
from sferic.ir.errors import Abort, Crash, DeferredError, Refusal
from sferic.ir.location import Location
from sferic.ir.names import Names
from sferic.ir.passes.conditions import with_checks
from sferic.ir.passes.flatten_subclasses import needs_flattening
from sferic.ir.passes.scopes import close_calls
from sferic.ir.private import torch_private
from sferic.ir.private.jagged_private import is_ragged_size
from sferic.ir.proxies import Proxy, SubclassTensorProxy, with_inner
from sferic.ir.reasons import Reason
from sferic.ir.recording.numbers import NeedsConcrete
from sferic.ir.runtime import operator_log
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.symbolic.conditions import Condition
from sferic.ir.symbols import RETURN, BoundSymbol, Effect
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves
from sferic.tracing import places
from sferic.tracing.epilogue import EpilogueBuilder, is_plain_result
from sferic.tracing.interrupts import Interrupted, signals_deferred
from sferic.tracing.lookasides.replaced_functions import Replaced
from sferic.tracing.lookasides.stdlib.locks import Locks
from sferic.tracing.lookasides.stdlib.numpy_arrays import Arrays
from sferic.tracing.prologue import PrologueBuilder
from sferic.tracing.sources import Source
from sferic.tracing.tracer import Tracer
from sferic.tracing.variation import FixedVariables, PastCalls

if TYPE_CHECKING:
    from sferic.ir.symbolic.solver import Solver


@dataclasses.dataclass
class Guards:
    """The prologue returns the tensors in `Traced.loaded`, then the outside objects for the epilogue."""

    prologue: Trace
    conditions: list[Source]  # by the number that the prologue returns for one that fails
    source_of: dict[BoundSymbol, Source]
    reads_subclasses: bool
    has_callers_modes: bool
    find_locks: Callable[..., Any] | None  # takes what the prologue does, and gives the locks to hold


@dataclasses.dataclass
class Traced:
    find_guards: Callable[[], Guards]  # to be called last, since passes may add conditions on sizes
    computation: Trace
    epilogue: Trace | None  # None if the computation returns the call's result, and there are no effects
    outcomes: list[Any]  # what the computation's guards on tensors' values expect
    catches_operator_errors: bool
    loaded: list[Proxy]  # the plain inputs and numbers, then the subclass inputs that some of them are inside
    durable: set[Proxy]  # parameters, and other leaves that need gradients
    has_subclasses: bool
    backward: Backward | None
    needs_autograd: str | None  # why the gradients that are needed could not be traced
    keeps_autograd: bool  # the computation, called under autograd, gives eager's gradients
    solver: Solver | None  # None if nothing is symbolic
    reaches_handlers: bool = False  # the epilogue prints, logs or warns
    symbolic_failure: BaseException | None = None  # what an earlier attempt, on symbolic numbers, raised

    @functools.cached_property
    def guards(self) -> Guards:
        return self.find_guards()

    @property
    def conditions(self) -> list[Condition]:
        return [] if self.solver is None else self.solver.conditions


@dataclasses.dataclass
class Untraceable:
    """Calls that pass `guards` would run into the same thing."""

    guards: Guards
    cause: Abort
    location: Location | None


@dataclasses.dataclass
class Raised:
    """The program raised. `error` is None if an operator raised `cause` on the real values."""

    error: BaseException | None
    cause: BaseException | None = None


def trace_call(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    outcomes: Sequence[Any],
    replaced: Replaced,
    log: operator_log.Log | None = None,
    past: PastCalls | None = None,
    fixed: FixedVariables | None = None,
    known_numbers: dict[str, Any] | None = None,
) -> Traced | Untraceable | Raised:
    """Nothing is symbolic without a `past`. Whatever fails on symbolic numbers adds to `fixed`."""
    opaque_backwards: set[type] = set()
    signals: set[int] = set()
    symbolic_failure = None
    past, fixed = past or PastCalls(), FixedVariables() if fixed is None else fixed
    with room_to_recurse() as depth_limit:
        while True:
            tracer = Tracer(depth_limit, outcomes, replaced, opaque_backwards, log, past, fixed)
            tracer.recorder.numbers.known_values = known_numbers or {}
            try:
                # If tracing stops inside one of torch's `with` blocks, that is left late and out of order.
                with signals_deferred(tracer.stop, signals), torch_private.preserved_dispatch_keys():
                    result = _Session(tracer).run(fn, args, kwargs)
            except Interrupted:
                continue
            except UntraceableBackward as untraceable:
                opaque_backwards.add(untraceable.function)
                continue
            except NeedsConcrete as failure:
                fixed.keys.update(failure.keys)
                fixed.reasons.append(str(failure))
                continue
            if isinstance(result, Traced):
                tracer.variation.remember()
                result.symbolic_failure = symbolic_failure
                return result
            if all(key in fixed for key in tracer.recorder.numbers.keys.values()):
                return result
            fixed.covers_all = True
            if isinstance(result, Raised):
                symbolic_failure = result.error or result.cause
            cause = result.cause if isinstance(result, Untraceable) else repr(symbolic_failure)
            fixed.reasons.append(f"tracing with symbolic numbers failed: {cause}")


class _Session:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._parameters = [Source(name) for name in ("fn", "args", "kwargs")]

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced | Untraceable | Raised:
        tracer = self._tracer
        try:
            tracer.ambient.guard()
            args, kwargs = self._adopt_arguments(fn, args, kwargs)
            with tracer.recorder.recording():
                result = tracer.call(fn, args, kwargs)
                tracer.stopped_at = _definition_of(fn)
                return self._finish(result)
        except (UntraceableBackward, NeedsConcrete, Interrupted, KeyboardInterrupt, MemoryError):
            raise
        except Refusal as refusal:
            raise refusal.error from None
        except Abort as abort:
            cause = places.in_users_terms(abort, tracer.stopped_frames)
            return Untraceable(self._guards([]), cause, tracer.stopped_at or _definition_of(fn))
        except DeferredError as deferred:
            return Raised(None, deferred.__cause__)
        except Crash as crash:
            return Raised(crash.error)
        except BaseException as error:
            pass_on_if_from_signal(error)
            return Raised(error)
        finally:
            tracer.journal.undo()

    def _adopt_arguments(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        provenance = self._tracer.provenance
        fn_source, args_source, kwargs_source = self._parameters
        provenance.check("len({}) == {}", args_source, len(args))
        if kwargs:
            provenance.check("tuple({}) == {}", kwargs_source, tuple(kwargs), label="the keywords are {1}")
        else:
            provenance.check("not {}", kwargs_source, label="there are no keywords")
        args = tuple(
            provenance.adopt_varying(v, Source("{}[{}]", args_source, i)) for i, v in enumerate(args)
        )
        kwargs = {
            name: provenance.adopt_varying(value, Source("{}[{}]", kwargs_source, name, key=name))
            for name, value in kwargs.items()
        }
        provenance.adopt(fn, fn_source)
        return args, kwargs

    def _solver(self) -> Solver | None:
        numbers = self._tracer.recorder.numbers
        return numbers.solver if numbers.keys else None

    def _guards(self, results: list[Source]) -> Guards:
        conditions = self._tracer.provenance.finish()
        if (solver := self._solver()) is not None:
            solver.close()
            on_inputs = (condition for condition in solver.conditions if not condition.depends_on_data)
            conditions += map(self._tracer.variation.guard_for, on_inputs)
        builder = PrologueBuilder(self._parameters, conditions, results)
        locks = [Source("{}", source) for source in self._tracer.ambient.tracker(Locks).sources.values()]
        finder = PrologueBuilder(self._parameters, [], locks).build().compile().function if locks else None
        has_wrappers, modes = (
            self._tracer.recorder.tensors.has_wrappers,
            self._tracer.function_modes.of_caller,
        )
        return Guards(builder.build(), conditions, builder.guard_of, has_wrappers, bool(modes), finder)

    def _finish(self, result: Any) -> Traced:
        tracer, recorder, tensors = self._tracer, self._tracer.recorder, self._tracer.recorder.tensors
        tensors.relate_inner_sizes()
        self._check_loose_ends()
        for wrapper in tensors.changed_input_wrappers():
            tracer.journal.record(torch_private.increment_version, wrapper)
        builder, names = EpilogueBuilder(tracer.provenance, tensors, tracer.ambient.tracker(Arrays)), Names()
        is_plain = not tracer.journal.calls and is_plain_result(result, tracer.provenance, set())
        if is_plain:
            results, output = leaves(result, torch.Tensor), tensors.proxies(result)
        else:
            for position, call in enumerate(tracer.journal.calls):
                builder.add_effect(call, tracer.results_of_effects.get(position))
            result = builder.value(result)
            results, output = list(builder.tensors.values()), (*builder.tensors, *builder.numbers.values())
        if any(map(is_ragged_size, leaves([result, *(call.args for call in tracer.journal.calls)]))):
            raise Abort(Reason.NATIVE_SIZE_LEAVES, "ragged size")
        for tensor in results:
            if id(tensor) in tracer.new_parameters:
                raise Abort(Reason.PARAMETER_OUTLIVES)
            tensors.prepare_to_leave(tensor)
        backward = self._trace_backward(results)
        loaded, computation = self._computation(output, names)
        if backward is not None and tracer.reshapes_an_input:
            raise Abort(Reason.TRACKED_INPUT_RESHAPED)
        if _may_restart_after_tracked_write(computation, tracer.catches_operator_errors):
            raise Abort(Reason.BRANCH_AFTER_TRACKED_WRITE)
        if isinstance(backward, Abort) and not can_run_under_autograd(computation, recorder.keeps_autograd):
            backward = self._backward_by_replay(results, backward)
        if torch.cuda.is_initialized():  # "cuda" without an ordinal means the current device
            tracer.provenance.poll(torch.cuda.current_device, (), {})
        with recorder.paused():
            durable = {p for p, real in tensors.inputs.items() if _is_durable(real)}
        sources = [tracer.variation.inputs.get(p) or tracer.source_of(tensors.inputs[p]) for p in loaded]
        return Traced(
            functools.partial(self._guards, [*sources, *builder.sources]),
            computation,
            None if is_plain else builder.build(result, names),
            recorder.outcomes,
            tracer.catches_operator_errors,
            loaded,
            durable | set(with_inner(durable)),
            tensors.has_wrappers,
            None if isinstance(backward, Abort) else backward,
            str(backward) if isinstance(backward, Abort) else None,
            recorder.keeps_autograd,
            self._solver(),
            tracer.journal.reaches_handlers(),
        )

    def _trace_backward(self, results: list[torch.Tensor]) -> Backward | Abort | None:
        """An Abort says why the gradients are left to torch's autograd."""
        tracer, recorder = self._tracer, self._tracer.recorder
        if recorder.tensors.rewrites_history():
            return Abort(Reason.TRACKED_INPUT_CHANGED)
        count = tracer.effect_count()
        try:
            backward = trace_backward(recorder, results, tracer.spent_nodes)
        except (UntraceableBackward, Refusal, NeedsConcrete):
            raise
        except Abort as abort:
            return abort
        if tracer.effect_count() != count:
            raise Abort(Reason.HANDLER_EFFECTS)
        if isinstance(recorder.failure, Crash):
            raise recorder.failure
        return recorder.failure or backward

    def _backward_by_replay(self, results: list[torch.Tensor], reason: Abort) -> Backward:
        """The forward pass may never be followed by a backward one, so it is worth compiling regardless."""
        recorder = self._tracer.recorder
        if recorder.tensors.rewrites_history() or not recorder.keeps_autograd:
            raise reason
        backward = trace_backward(recorder, results, self._tracer.spent_nodes, str(reason))
        if backward is None or len(backward.segments) > 1:  # a replay would pass by hooks between segments
            raise reason
        return backward

    def _computation(self, output: Any, names: Names) -> tuple[list[Proxy], Trace]:
        tracer, inputs = self._tracer, self._tracer.recorder.tensors.inputs
        order = tracer.provenance.position()
        ordered = sorted(inputs, key=lambda proxy: order[id(inputs[proxy])])
        roles, inner = dict(tracer.roles), set()
        for wrapper in (proxy for proxy in ordered if isinstance(proxy, SubclassTensorProxy)):
            for name, proxy in wrapper.inner.items():
                inner.add(proxy)
                proxy.hint = f"{wrapper.hint or 'inner'}_{name.strip('_')}"
                roles[proxy] = f"inner tensor {name} of {wrapper.cls.__name__}, {roles[wrapper]}"
        body, numbers = [*tracer.recorder.bound_symbols, RETURN.bind(output)], [*tracer.variation.inputs]
        args = (*(proxy for proxy in ordered if proxy not in inner), *numbers)
        if (solver := self._solver()) is not None:
            solver.merges_variables = False
            on_data = (v for c in solver.conditions if c.depends_on_data for v in c.variables)
            proxies = {id(real): proxy for proxy, real in inputs.items()}
            definitions = tracer.variation.definitions(proxies, [*solver.needed_variables(), *on_data])
            body = with_checks([*definitions, *body], solver.conditions)
        body = close_calls(body, args, tracer.recorder.split)
        computation = Trace(
            "computation", args, body, "Made by the interpreter", tracer.ambient.mode, names, roles
        )
        return sorted([*ordered, *numbers], key=lambda p: isinstance(p, SubclassTensorProxy)), computation

    def _check_loose_ends(self) -> None:
        tracer = self._tracer
        if tracer.recorder.failure is not None:
            raise tracer.recorder.failure
        tracer.ambient.finish()
        tracer.recorder.dtensors.check_masks_are_spent()
        if any(edge_of(tensor) != edge for tensor, edge in tracer.hooked):
            raise Abort(Reason.HOOKED_TENSOR_CHANGED)
        for proxy, position in tracer.printed:
            written = {
                tensor.storage
                for bound in tracer.recorder.bound_symbols[position:]
                for tensor in bound.writes
            }
            if proxy.storage.may_alias(written):
                raise Abort(Reason.PRINTED_TENSOR_CHANGED)


def can_run_under_autograd(computation: Trace, keeps_autograd: bool) -> bool:
    """Whether gradients survive in a trace that calls no subclass handler and no custom function."""
    return keeps_autograd and not any(
        b.differentiable and needs_flattening(b) for b in computation.bound_symbols
    )


def _may_restart_after_tracked_write(computation: Trace, catches_errors: bool) -> bool:
    """A restart can take back the values that were written, and not what autograd has noted."""
    exits = Effect.EXITS | (Effect.RAISES | Effect.OPAQUE if catches_errors else Effect.NONE)
    is_written = False
    for bound in computation.bound_symbols:
        if is_written and bound.effects & exits:
            return True
        is_written |= bound.differentiable and any(tensor.storage.is_input for tensor in bound.writes)
    return False


def _is_durable(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _definition_of(fn: Any) -> Location | None:
    code = getattr(fn.forward if isinstance(fn, torch.nn.Module) else fn, "__code__", None)
    return None if code is None else Location(code.co_filename, code.co_firstlineno)
