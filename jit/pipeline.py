"""The passes between the first trace and the one that runs."""

from __future__ import annotations

import dataclasses
import functools
import warnings

from sferic.diagnostics.verification import compare_with_torch
from sferic.executors.api import ExecutorUnavailableError, FusionExecutor
from sferic.executors.claiming import claim
from sferic.ir import prims
from sferic.ir.autograd.agreement import Agreement
from sferic.ir.autograd.partition import Partition, Policy, partition
from sferic.ir.autograd.repetition import depends_on_order, with_same_bits
from sferic.ir.autograd.segments import Backward
from sferic.ir.chunking.chunks import without_chunk_marks
from sferic.ir.chunking.logits import Wishes, with_chunked_logits
from sferic.ir.codes import narrow_range
from sferic.ir.decompositions.registry import sharing_decompositions
from sferic.ir.distributed.waits import has_waits, sink_waits
from sferic.ir.errors import UnsupportedError
from sferic.ir.mode import Mode
from sferic.ir.passes.batch_norms import fold_batch_norms
from sferic.ir.passes.channels_last import with_channels_last
from sferic.ir.passes.common_subexpressions import remove_common_subexpressions
from sferic.ir.passes.conditions import with_checks, without_unused_sizes
from sferic.ir.passes.dead_code import remove_dead_code
from sferic.ir.passes.flatten_subclasses import flatten_subclasses, needs_flattening
from sferic.ir.passes.functionalize import functionalize
from sferic.ir.passes.growth import growing_in_place
from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.passes.nesting import all_lines, map_nested
from sferic.ir.passes.old_values import saving_old_values, written_and_read, written_before_restart
from sferic.ir.passes.scopes import close_calls
from sferic.ir.passes.shortcuts import with_shortcuts
from sferic.ir.passes.tracking import untracked
from sferic.ir.patterns.running_statistics import with_fused_statistics
from sferic.ir.plain_numbers import plain_numbers
from sferic.ir.proxies import NumberProxy, Proxy, Storage, TensorProxy, with_inner
from sferic.ir.recorded import FrozenState, Recorded
from sferic.ir.runtime.evaluation import variables_in
from sferic.ir.stopwatch import stage
from sferic.ir.symbols import RETURN, BoundSymbol, variables_of
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves
from sferic.options import Options
from sferic.runtime.training import TrainingPlan
from sferic.runtime.unit import Compiled


@stage("passes")
def compile_traces(recorded: Recorded, options: Options, agreement: Agreement | None = None) -> Compiled:
    _refuse_frozen_gradients(recorded)
    is_ready = recorded.solver is None or all(e.takes_symbolic_sizes for e in options.executors)
    with plain_numbers(not is_ready), sharing_decompositions():
        return _compile(recorded, options, agreement)


def _compile(recorded: Recorded, options: Options, agreement: Agreement | None) -> Compiled:
    traces = [recorded.computation, *recorded.transformed]
    if recorded.has_subclasses or any(map(needs_flattening, traces[-1].bound_symbols)):
        traces.append(flatten_subclasses(traces[-1], recorded.loaded))
    uses_autograd = recorded.needs_autograd is not None
    if recorded.backward is not None:
        return _compile_for_training(traces, recorded, recorded.backward, options, agreement)
    if not uses_autograd and any(bound.differentiable for bound in all_lines(traces[-1])):
        traces.append(
            traces[-1].derive(
                untracked(traces[-1].bound_symbols), "Made by dropping gradients that no result needs"
            )
        )
    if options.functionalize:
        traces.append(functionalize(traces[-1]))
    traces += [] if uses_autograd else _in_chunks(traces[-1], options)
    if recorded.frozen is not None and not uses_autograd:
        traces.append(_frozen(traces[-1], recorded.frozen, options))
    traces += _for_convolutions(traces[-1], options)
    traces += _undoable(traces[-1], recorded, options, set())
    if not uses_autograd and (grown := growing_in_place(traces[-1], recorded.carried, options.is_replaced)):
        traces.append(grown)
    return Compiled([*traces, *_checked(_lower(traces[-1], options), recorded)], None, options.cuda_graphs)


def _refuse_frozen_gradients(recorded: Recorded) -> None:
    if recorded.frozen is None or (recorded.backward is None and recorded.needs_autograd is None):
        return
    tracked = recorded.frozen.tracked
    if recorded.backward is not None and recorded.backward.segments:
        reached = {proxy for segment in recorded.backward.segments for proxy in segment.inputs}
        tracked = {proxy: name for proxy, name in tracked.items() if proxy in reached}
    if tracked:
        raise UnsupportedError(
            f"the call needs the gradient of {next(iter(tracked.values()))}, and frozen=True makes that a "
            "constant. Call under torch.no_grad(), or use requires_grad_(False), or leave out frozen=True."
        )


def _frozen(trace: Trace, state: FrozenState, options: Options) -> Trace:
    written = trace.written_storages()  # a transform may have added writes
    inputs = (p for p in trace.args if p in state.witnesses and getattr(p, "storage", None) not in written)
    frozen = frozenset(inputs)
    ranges = {p: found for p, value in state.values.items() if p in frozen and (found := narrow_range(value))}
    marked = dataclasses.replace(
        trace, frozen=frozen, ranges=ranges, origin="Made by marking the frozen inputs"
    )
    return fold_batch_norms(marked, options.is_replaced, options.is_fused)


def _in_chunks(trace: Trace, options: Options) -> list[Trace]:
    wishes = Wishes(options.is_replaced, options.is_fused, saves_less=options.activation_memory_budget < 1)
    lines = with_chunked_logits(trace.bound_symbols, trace, wishes)
    origin = "Made by computing the logits in chunks"
    return [] if lines == trace.bound_symbols else [trace.derive(lines, origin)]


def _for_convolutions(trace: Trace, options: Options) -> list[Trace]:
    lines = with_fused_statistics(trace.bound_symbols, options.is_fused, options.is_replaced)
    lines = with_channels_last(lines, options.is_fused, options.is_replaced)
    origin = "Made by arranging the work around convolutions"
    return [] if lines == trace.bound_symbols else [trace.derive(lines, origin)]


def _undoable(trace: Trace, recorded: Recorded, options: Options, remembered: set[Storage]) -> list[Trace]:
    wanted = remembered | written_before_restart(trace.bound_symbols, recorded.catches_operator_errors)
    saving = saving_old_values(trace, wanted, options.is_replaced)
    return [] if saving is None else [saving]


def _checked(lowered: list[Trace], recorded: Recorded) -> list[Trace]:
    """The passes may have assumed more about sizes from data, and may have dropped the last use of a size."""
    if recorded.solver is None:
        return lowered
    *earlier, final = lowered
    checked = final.derive(with_checks(final.bound_symbols, recorded.conditions), final.origin)
    return [*earlier, without_unused_sizes(checked)]


def _lower(trace: Trace, options: Options, is_backward: bool = False) -> list[Trace]:
    def lower_body(body: Trace) -> Trace:
        return _lower(functionalize(body) if options.functionalize else body, options)[-1]

    traces = [remove_common_subexpressions(map_nested(trace, lower_body))]
    traces.append(remove_dead_code(traces[-1]))
    traces.append(without_chunk_marks(_claim_with_available(traces[-1], options)))
    if has_waits(traces[-1]):
        traces.append(sink_waits(traces[-1]))
    return [*traces, delete_after_last_use(with_shortcuts(traces[-1]) if is_backward else traces[-1])]


def _compile_for_training(
    traces: list[Trace], recorded: Recorded, backward: Backward, options: Options, agreement: Agreement | None
) -> Compiled:
    flat, outputs = traces[-1], _forward_outputs(traces[-1], backward, recorded.loaded)
    with stage("choosing what to save"):
        split = partition(flat, backward, outputs, recorded.durable, _policy(options, agreement))
    forwards, *backwards = _alike_in_both_passes(split, options)
    backwards = [[*stages, *_lower(stages[-1], options, is_backward=True)] for stages in backwards]
    views = [prims.bind_view(base, view) for view, base in backward.views.items()]
    ending = [*views, RETURN.bind(flat.output)]
    variables = _variables_to_keep(backwards, ending, backward) if recorded.solver else []
    forwards = [_also_returning(trace, variables) for trace in forwards]
    # An output's proxy comes again where what it held before a write is saved, and the first place counts.
    values = [*recorded.loaded, *outputs, *forwards[-1].output[len(outputs) :], *backward.bridges]
    values += backward.rewritten
    number = {proxy: position for position, proxy in reversed(list(enumerate(values)))}
    # Functionalization may have given an output another proxy, by which the backward traces know it.
    saved_number = number | {p: len(recorded.loaded) + i for i, p in enumerate(split.forward.output)}
    written = flat.written_storages()
    tracked = [backward.rewritten.get(proxy, proxy) for proxy in backward.results]
    replay = recorded.repeatable and _replay_trace(recorded.repeatable, tracked, written)
    may_run_again = replay is not None and any(segment.error is None for segment in backward.segments)
    remembered = written_and_read(flat, split.backwards) if may_run_again else set()
    # A second run needs a whole copy. If one is certain, that is made at once, and later writes do no harm.
    is_certain = any(segment.untraced for segment in backward.segments)
    forwards += _undoable(forwards[-1], recorded, options, set() if is_certain else remembered)
    plan = TrainingPlan(
        number=number,
        segments=backward.segments,
        backward_traces=[[_also_taking(trace, variables) for trace in stages] for stages in backwards],
        saved=[[saved_number[proxy] for proxy in group] for group in split.saved],
        leaves=backward.leaves,
        finish=_finishing_trace(ending, variables, flat),
        replay=replay,
        written=[number[p] for p in flat.args if isinstance(p, TensorProxy) and p.storage in written],
        remembered=remembered,
        rewritten={number[after]: number[before] for after, before in backward.rewritten.items()},
        variables=variables,
    )
    lowered = _checked(_lower(forwards[-1], options), recorded)
    return Compiled([*traces, *forwards, *lowered], plan, options.cuda_graphs)


def _policy(options: Options, agreement: Agreement | None) -> Policy:
    return Policy(
        budget=options.activation_memory_budget,
        quantization=options.quantization,
        functionalize=options.functionalize,
        is_replaced=options.is_replaced,
        is_fused=options.is_fused,
        agreement=agreement,
    )


def _forward_outputs(flat: Trace, backward: Backward, loaded: list[Proxy]) -> list[Proxy]:
    """What the forward trace must give, besides what it saves."""
    returned = [p for p in leaves(flat.output, Proxy) if p not in backward.views and p not in loaded]
    bridges = backward.bridges
    frames = [p for bridge in bridges for p in bridge.frame().values()]
    results = (p for p in backward.results if p not in backward.rewritten)
    return list(dict.fromkeys((*returned, *results, *backward.leaves, *frames)))


def _finishing_trace(lines: list[BoundSymbol], variables: list[NumberProxy], flat: Trace) -> Trace:
    views = {proxy for bound in lines for proxy in bound.results}
    args = dict.fromkeys(proxy for bound in lines for proxy in bound.operands if proxy not in views)
    origin = "Makes the views among the results, under autograd"
    return Trace("finish", (*args, *variables), lines, origin, names=flat.names)


def _alike_in_both_passes(split: Partition, options: Options) -> list[list[Trace]]:
    """The stages so far of the forward trace, and of each backward one."""
    traces = [split.forward, *split.backwards]
    if not split.compared:
        return [[trace] for trace in traces]
    fusers = [e for e in options.executors if isinstance(e, FusionExecutor)]

    def is_context_free(op: BoundSymbol) -> bool:
        return not depends_on_order(op) and all(e.rounds_alike(op) for e in fusers if e.can_fuse(op))

    def claim_alone(trace: Trace) -> Trace:
        return _claim_with_available(trace, options)

    alike = with_same_bits(
        split.forward, split.backwards, split.compared, options.is_replaced, is_context_free, claim_alone
    )
    return [
        [old] if old.bound_symbols == new.bound_symbols else [old, new] for old, new in zip(traces, alike)
    ]


def _variables_to_keep(
    backwards: list[list[Trace]], ending: list[BoundSymbol], backward: Backward
) -> list[NumberProxy]:
    """What the backward pass needs to know of the forward pass's sizes and numbers."""
    lines = [*ending, *(bound for stages in backwards for trace in stages for bound in trace.bound_symbols)]
    outputs = [*backward.results, *backward.bridges]
    tensors = [*with_inner(outputs), *(arg for stages in backwards for arg in stages[0].args)]
    layouts = (tensor.layout for tensor in tensors)  # type: ignore[attr-defined]
    return list(dict.fromkeys([*variables_of(lines), *variables_in(layouts)]))


def _also_taking(backward: Trace, variables: list[NumberProxy]) -> Trace:
    return dataclasses.replace(backward, args=(*backward.args, *variables))


def _also_returning(forward: Trace, variables: list[NumberProxy]) -> Trace:
    *body, final = forward.bound_symbols
    roles = (*forward.result_roles, *["saved for backward"] * len(variables))
    body.append(final.replace(args=((*forward.output, *variables),)))
    return dataclasses.replace(forward, bound_symbols=body, result_roles=roles)


def _replay_trace(first: Trace, tracked: list[Proxy], written: set[Storage]) -> Trace | None:
    inner = set(with_inner(first.args)).difference(first.args)
    if any(isinstance(p, TensorProxy) and p.storage in written for p in inner):
        return None
    body = close_calls(
        [*first.bound_symbols[:-1], RETURN.bind(tuple(tracked))], first.args, lambda call: call.subsymbols
    )
    return dataclasses.replace(
        first, name="replay", bound_symbols=body, mode=Mode(grad=True, inference=False)
    )


def _claim_with_available(trace: Trace, options: Options) -> Trace:
    executors, audit = list(options.executors), {"audit": compare_with_torch} if options.verify else {}
    while True:
        try:
            return claim(trace, executors, offers_writes=options.functionalize, **audit)
        except ExecutorUnavailableError as error:
            _warn_once(f"Sferic: {error}. Torch runs those operations instead, without fusion.")
            executors.remove(error.executor)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
