"""Trace one call, and leave the world as it was."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.executors.api import Executor
from sferic.interpreter.machine import room_to_recurse
from sferic.interpreter.suspension import Site, Suspended
from sferic.ir.adapters.registry import adapter_of_size
from sferic.ir.autograd.functions import UntraceableBackward
from sferic.ir.errors import Abort, Crash, DeferredError, Refusal
from sferic.ir.location import Location
from sferic.ir.names import Names
from sferic.ir.private import torch_private
from sferic.ir.proxies import NumberProxy, Proxy
from sferic.ir.reasons import Category, Reason
from sferic.ir.recorded import Ending, Recorded, Signature, solver_of
from sferic.ir.recording.numbers import NeedsConcrete, TraceAgain
from sferic.ir.recording.recorder import Recorder
from sferic.ir.runtime import operator_log
from sferic.ir.runtime.signals import pass_on_if_from_signal
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves
from sferic.tracing import breaks, places
from sferic.tracing.carrying import only_stored
from sferic.tracing.cuts import DUE_TO_A_CUT, Break, Cut, Cuts, CutsChanged
from sferic.tracing.epilogue import EpilogueBuilder, is_plain_result
from sferic.tracing.frozen_state import frozen_state
from sferic.tracing.guarded_machine import is_new_parameter
from sferic.tracing.interrupts import Interrupted, signals_deferred
from sferic.tracing.liftable import require_liftable
from sferic.tracing.lookasides.pytorch.autograd import Backpropagation
from sferic.tracing.lookasides.replaced_functions import Replaced
from sferic.tracing.lookasides.stdlib.locks import Locks
from sferic.tracing.lookasides.stdlib.numpy_arrays import Arrays
from sferic.tracing.prologue import Guards, PrologueBuilder
from sferic.tracing.second_runs import SecondRuns
from sferic.tracing.sources import Source
from sferic.tracing.tracer import Tracer
from sferic.tracing.variation import FixedVariables, PastCalls


@dataclasses.dataclass(kw_only=True)
class Traced:
    """A recording, and the Python around it: when it holds, and what else the call does."""

    recorded: Recorded
    find_guards: Callable[[], Guards]  # to be called last, since passes may add conditions on sizes
    epilogue: Trace | None  # None if the computation returns the call's result, and there are no effects
    reaches_handlers: bool  # the epilogue prints, logs or warns
    repeated: dict[str, int]  # the calls of modules that were not interpreted, by class
    symbolic_failure: BaseException | None = None  # what an earlier attempt, on symbolic numbers, raised

    @functools.cached_property
    def guards(self) -> Guards:
        return self.find_guards()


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
    *,
    frozen: bool = False,
    new_recorder: Callable[..., Recorder] = Recorder,
    executors: Sequence[Executor] = (),
    cuts: Cuts | None = None,
    levels: tuple[str, ...] = (),
    nests_traces: bool = False,
    keeps_second_run: bool = False,
) -> Traced | Untraceable | Raised:
    """Nothing is symbolic without a `past`. Whatever fails on symbolic numbers adds to `fixed`.

    Without `cuts` every loop is unrolled. With them `fn` may be a Site, and the result may be Suspended.
    `levels` are transforms of torch.func that the caller has set aside, and will apply to the trace.
    Unless it `nests_traces`, torch.cond and torch's loops are traced as Python's own.
    If it `keeps_second_run`, it gives up the constructs that would cost the call one.
    """
    opaque_backwards: set[type] = set()
    signals: set[int] = set()
    refused_breaks: set[Cut] = set()
    irregular_layers: set[type] = set()
    symbolic_failure = None
    symbolic_refusal: Any = None
    past, fixed = past or PastCalls(), FixedVariables() if fixed is None else fixed
    was_fixed = fixed.covers_all
    with room_to_recurse() as depth_limit:
        while True:
            tracer = Tracer(depth_limit, outcomes, replaced, opaque_backwards, log, past, fixed, new_recorder)
            tracer.recorder.numbers.known_values = known_numbers or {}
            tracer.executors, tracer.cutter.cuts = executors, cuts or tracer.cutter.cuts
            tracer.cutter.refused_breaks = refused_breaks
            tracer.levels, tracer.recorder.has_values = levels, not levels
            tracer.layers.irregular = irregular_layers
            tracer.nests_traces = nests_traces
            try:
                # If tracing stops inside one of torch's `with` blocks, that is left late and out of order.
                with signals_deferred(tracer.stop, signals), torch_private.preserved_dispatch_keys():
                    result = _Session(tracer, frozen, keeps_second_run).run(fn, args, kwargs)
            except (Interrupted, CutsChanged):
                continue
            except UntraceableBackward as untraceable:
                opaque_backwards.add(untraceable.function)
                continue
            except NeedsConcrete as failure:
                fixed.keys.update(failure.keys)
                fixed.reasons += [] if isinstance(failure, TraceAgain) else [str(failure)]
                continue
            if isinstance(result, Traced):
                tracer.variation.remember()
                result.symbolic_failure = symbolic_failure
                return result
            if tracer.cutter.refuse():
                continue
            is_fixed = all(key in fixed for key in tracer.recorder.numbers.keys.values())
            if isinstance(result, Untraceable) and _adds_break(tracer, result, is_fixed):
                fixed.covers_all, fixed.reasons[:] = was_fixed, []
                continue
            if isinstance(result, Untraceable):
                tracer.variation.remember()
            if is_fixed:
                return symbolic_refusal if _are_alike(symbolic_refusal, result) else result
            symbolic_refusal = result
            fixed.covers_all = True
            if isinstance(result, Raised):
                symbolic_failure = result.error or result.cause
            cause = result.cause if isinstance(result, Untraceable) else repr(symbolic_failure)
            fixed.reasons.append(f"tracing with symbolic numbers failed: {cause}")


def _are_alike(symbolic: Any, fixed: Any) -> bool:
    """If the sizes were not the cause, the wider guards spare tracing other sizes in vain."""
    are_refusals = isinstance(symbolic, Untraceable) and isinstance(fixed, Untraceable)
    return are_refusals and (symbolic.cause.reason, symbolic.location) == (fixed.cause.reason, fixed.location)


def _adds_break(tracer: Tracer, result: Untraceable, is_fixed: bool) -> bool:
    """Fixed sizes may help, unless the code has to run as it is. Unrolling the loops may help too."""
    cuts, reason = tracer.cutter.cuts, result.cause.reason
    if not is_fixed and reason.category is not Category.HOST:
        return False
    if tracer.cutter.is_resumed and reason in DUE_TO_A_CUT and not cuts.breaks:
        return False
    candidates = breaks.candidates(result.cause, tracer.stopped_frames)
    why = Break(str(result.cause), reason.hint, result.location, result.cause.is_expected)
    return tracer.cutter.add_break(candidates, why)


class _Session:
    def __init__(self, tracer: Tracer, frozen: bool, keeps_second_run: bool) -> None:
        self._tracer, self._is_frozen, self._keeps_second_run = tracer, frozen, keeps_second_run
        self._parameters = [Source(name) for name in ("fn", "args", "kwargs")]

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced | Untraceable | Raised:
        tracer = self._tracer
        try:
            tracer.ambient.guard()
            args, kwargs = self._adopt_arguments(fn, args, kwargs)
            with tracer.recorder.recording():
                result = tracer.cutter.run(fn, args, kwargs, self._parameters[1])
                tracer.stopped_at = _definition_of(fn)
                return self._finish(fn, result)
        except (UntraceableBackward, NeedsConcrete, Interrupted, CutsChanged, KeyboardInterrupt, MemoryError):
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
        if type(fn) is Site:  # which comes with the one argument that it expects
            provenance.check("{} is {}", fn_source, provenance.pin(fn, "site").source)
            return args, kwargs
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

    def _guards(self, results: list[Source]) -> Guards:
        conditions = self._tracer.provenance.finish()
        if (solver := solver_of(self._tracer.recorder)) is not None:
            solver.close()
            on_inputs = (condition for condition in solver.conditions if not condition.depends_on_data)
            conditions += map(self._tracer.variation.guard_for, on_inputs)
        locks = [Source("{}", source) for source in self._tracer.ambient.tracker(Locks).sources.values()]
        finder = PrologueBuilder(self._parameters, [], locks).build().compile().function if locks else None
        return Guards(
            parameters=self._parameters,
            conditions=conditions,
            results=results,
            reads_subclasses=self._tracer.recorder.tensors.has_subclasses,
            had_handlers_on=self._tracer.ambient.had_handlers_on,
            has_callers_modes=bool(self._tracer.function_modes.of_caller),
            find_locks=finder,
        )

    def _finish(self, fn: Any, result: Any) -> Traced:
        tracer, tensors = self._tracer, self._tracer.recorder.tensors
        tensors.relate_inner_sizes()
        self._check_loose_ends()
        goes_round = type(result) is Suspended and result.site is fn
        for wrapper in tensors.changed_input_wrappers():
            tracer.journal.record(torch_private.increment_version, wrapper)
        arrays, names = tracer.ambient.tracker(Arrays), tracer.recorder.names
        builder = EpilogueBuilder(tracer.provenance, tensors, arrays, tracer.cutter.recipe_for_generator)
        is_plain = not tracer.journal.calls and is_plain_result(result, tracer.provenance, set())
        if is_plain:
            results, output = leaves(result, torch.Tensor), tensors.proxies(result)
        else:
            for position, call in tracer.journal.merged().items():
                builder.add_effect(call, tracer.journal.placeholders.get(position))
            result = builder.value(result)
            if builder.deferred and not tracer.has_own_python:
                builder.deferred[0].refuse()
            if tracer.cutter.cut and any(map(builder.rebuilds, tracer.exposure.addressed)):
                raise Abort(Reason.OUTLIVES, "an object whose address is known")
            results, output = list(builder.tensors.values()), (*builder.tensors, *builder.numbers.values())
        self._check_may_leave(result, results)
        recorded = self._recorded(results, output, names)
        if tracer.levels:
            require_liftable(tracer, recorded)
        elif self._keeps_second_run:
            tracer.ambient.tracker(SecondRuns).require(recorded)
        if torch.cuda.is_initialized():  # "cuda" without an ordinal means the current device
            tracer.provenance.poll(torch.cuda.current_device, (), {})
            tracer.provenance.poll(torch.are_deterministic_algorithms_enabled, (), {})  # which bars atomics
        sources = [tracer.variation.inputs.get(p) or tracer.loader_of(p) for p in recorded.loaded]
        epilogue = None if is_plain else builder.build(result, names)
        is_watched = tracer.journal.reaches_handlers() or tracer.ambient.tracker(Locks).sources
        if epilogue and goes_round and not is_watched:
            recorded.carried = only_stored(epilogue)
        return Traced(
            recorded=recorded,
            find_guards=functools.partial(self._guards, [*sources, *builder.sources]),
            epilogue=epilogue,
            repeated={cls.__name__: count for cls, count in tracer.layers.repeated.items()},
            reaches_handlers=tracer.journal.reaches_handlers(),
        )

    def _recorded(self, results: list[torch.Tensor], output: Any, names: Names) -> Recorded:
        tracer, reals = self._tracer, self._tracer.recorder.tensors.inputs
        frozen = frozen_state(tracer) if self._is_frozen else None  # which may add inputs

        def inputs() -> list[Proxy]:
            order = tracer.provenance.position()
            return [*sorted(reals, key=lambda proxy: order[id(reals[proxy])]), *tracer.variation.inputs]

        def define(variables: list[NumberProxy]) -> list[Any]:
            return tracer.variation.definitions({id(t): p for p, t in reals.items()}, variables)

        signature = Signature(
            inputs=inputs,
            output=output,
            origin="Made by the interpreter",
            mode=tracer.ambient.mode,
            names=names,
            role=tracer.roles.get,
            define=define,
        )
        spent = tracer.ambient.tracker(Backpropagation).spent_nodes
        ending = Ending(tracer.recorder, results, spent, signature)
        if ending.needs_gradients and tracer.reshapes_an_input:
            raise Abort(Reason.TRACKED_INPUT_RESHAPED)
        return dataclasses.replace(ending.recorded(tracer.catches_operator_errors), frozen=frozen)

    def _check_may_leave(self, result: Any, tensors: list[torch.Tensor]) -> None:
        tracer = self._tracer
        if adapter := adapter_of_size(leaves([result, *(call.args for call in tracer.journal.calls)])):
            raise Abort(Reason.NATIVE_SIZE_LEAVES, adapter.size_noun)
        if any(map(is_new_parameter, tensors)):
            raise Abort(Reason.PARAMETER_OUTLIVES)

    def _check_loose_ends(self) -> None:
        tracer = self._tracer
        if tracer.recorder.failure is not None:
            raise tracer.recorder.failure
        tracer.ambient.finish(is_piece=tracer.cutter.is_resumed or tracer.cutter.cut is not None)
        tracer.recorder.runners.check_at_end()


def _definition_of(fn: Any) -> Location | None:
    code = getattr(fn.forward if isinstance(fn, torch.nn.Module) else fn, "__code__", None)
    return None if code is None else Location(code.co_filename, code.co_firstlineno)
