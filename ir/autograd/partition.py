"""Split a joint trace into a forward trace, and a backward trace for each segment."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sferic.ir import prims
from sferic.ir.autograd import min_cut, random_ops, repetition
from sferic.ir.autograd.agreement import Agreement
from sferic.ir.autograd.quantization import ActivationQuantization
from sferic.ir.autograd.row_statistics import Test, with_row_statistics
from sferic.ir.autograd.segments import Backward, Bridge, Segment
from sferic.ir.chunking.logits import Wishes, with_chunked_logits
from sferic.ir.mode import Mode
from sferic.ir.passes.channels_last import with_channels_last
from sferic.ir.passes.dead_code import live_bound_symbols
from sferic.ir.passes.functionalize import functionalize
from sferic.ir.passes.memory import peak_memory
from sferic.ir.passes.rewriting import swap_proxies
from sferic.ir.passes.scopes import close_calls, made_inside
from sferic.ir.passes.tracking import untracked
from sferic.ir.patterns.running_statistics import with_fused_statistics
from sferic.ir.proxies import Proxy, SubclassTensorProxy, TensorProxy, with_inner
from sferic.ir.subclasses import bind_ctor
from sferic.ir.symbols import RETURN, BoundSymbol, Effect, Level, Symbol
from sferic.ir.trace import Trace

# In the joint trace, this ends the forward pass and each segment, and takes what they give.
_GIVE = Symbol("give")
_MODE = Mode(grad=False, inference=False)


@dataclasses.dataclass(frozen=True)
class Policy:
    budget: float
    quantization: ActivationQuantization | None
    functionalize: bool
    is_replaced: Test  # whether an executor wants a call whole, and so hides its inside
    is_fused: Test
    agreement: Agreement | None = None


@dataclasses.dataclass
class Partition:
    """`forward` returns the outputs, then what it saves. A backward trace takes `saved`, then tangents."""

    forward: Trace
    backwards: list[Trace]
    saved: list[list[Proxy]]  # by backward trace. The forward trace does not return the inputs among them.
    compared: set[Proxy]  # forward values that backward computes again, and whose last bit matters there

    def peak_memory(self) -> int:
        forward = self.forward.derive(live_bound_symbols(self.forward.bound_symbols), self.forward.origin)
        return max(map(peak_memory, (forward, *self.backwards)))


def partition(
    trace: Trace, backward: Backward, outputs: Sequence[Proxy], durable: Collection[Proxy], policy: Policy
) -> Partition:
    forward, *segments = _joint_parts(trace, backward, outputs, durable, policy)
    *body, given = forward
    operators = [op for bound in body for op in bound.operators()]
    writes = {tensor.storage for segment in segments for bound in segment for tensor in bound.writes}
    graph = min_cut.ForwardGraph(operators, with_inner(given.args), durable, writes)
    replaced = list(filter(policy.is_replaced, body))
    graph.hidden = {p for call in replaced for p in made_inside(call) - set(call.results)}
    # Backward could not give these the same bits again.
    unique = {p for op in (*replaced, *filter(repetition.is_unordered, operators)) for p in op.results}
    tangents = set(with_inner(tangent for s in backward.segments for tangent in s.tangents))
    own = tangents | {p for segment in segments for bound in segment for p in bound.results}
    used = dict.fromkeys(p for segment in segments for bound in _live(segment) for p in bound.operands)
    needed = [p for p in used if p not in own]

    def split(saved: set[Proxy]) -> Partition:
        builder = _BackwardBuilder(trace, graph, segments, tangents, saved)
        if policy.quantization:
            # A rounded element would no longer equal, say, the maximum of its row.
            matched = repetition.reaching(repetition.matches_elements, saved, build(builder), tangents)
            builder = _BackwardBuilder(trace, graph, segments, tangents, saved)
            builder.quantize(saved - matched, policy.quantization)
        return _assemble(trace, forward, build(builder), builder)

    def build(builder: _BackwardBuilder) -> list[Trace]:
        return [builder.build(bounds, s, trace) for bounds, s in zip(segments, backward.segments)]

    while True:
        saved = min_cut.choose_saved(graph, needed, policy.budget)
        result = split(saved)
        bases = {graph.base(p) for p in unique} & result.compared
        if bases <= graph.unrepeatable:
            break
        graph.unrepeatable |= bases
    if policy.agreement is None:
        return result
    return split(policy.agreement.choose(graph, needed, saved, lambda other: split(other).peak_memory()))


def _assemble(
    trace: Trace, forward: list[BoundSymbol], backwards: list[Trace], builder: _BackwardBuilder
) -> Partition:
    *body, given = forward
    saved = [[arg for arg in b.args if arg not in builder.tangents] for b in backwards]
    extra = list(
        dict.fromkeys(p for group in saved for p in group if p not in trace.args and p not in given.args)
    )
    body = [*_inserting(body, builder.before), *builder.packing, RETURN.bind((*given.args, *extra))]
    roles = (*["result"] * len(given.args), *["saved for backward"] * len(extra))
    origin = "Made by the minimum cut between forward and backward"
    mode = _MODE._replace(inference=bool(trace.mode and trace.mode.inference))
    needed = {*extra, *(p for bound in builder.packing for p in bound.operands)}
    closed = close_calls(body, trace.args, lambda call: _opened(call, needed))
    closed = [bound if bound.mode else bound.replace(mode=mode) for bound in closed]
    compared = repetition.reaching(repetition.jumps, builder.repeated, backwards, builder.tangents)
    forward_trace = dataclasses.replace(trace, bound_symbols=closed, origin=origin, result_roles=roles)
    return Partition(forward_trace, backwards, saved, compared)


def _opened(call: BoundSymbol, saved: set[Proxy]) -> Sequence[BoundSymbol]:
    """A call that is still under autocast is an executor's. It stays whole, beside the saved casts."""
    if not (call.mode and call.mode.autocast and call.is_pure):
        return call.subsymbols
    casts = live_bound_symbols(call.subsymbols, saved.difference(call.results))
    is_apart = all(set(bound.results).isdisjoint(call.results) for bound in casts)
    return [*casts, call.replace(subsymbols=())] if is_apart else call.subsymbols


def _joint_parts(
    trace: Trace, backward: Backward, outputs: Sequence[Proxy], durable: Collection[Proxy], policy: Policy
) -> list[list[BoundSymbol]]:
    """Forward and backward are functionalized as one trace, since backward reads what forward has written."""
    joint = [*trace.bound_symbols[:-1], _GIVE.bind(*outputs)]
    joint = random_ops.with_boolean_masks(joint) if policy.functionalize else joint
    for segment in backward.segments:
        joint += segment.bound_symbols
        wrappers = {p for p in segment.tangents if isinstance(p, SubclassTensorProxy)}
        gradients = [_copy(p, joint) if p in wrappers else p for p in segment.gradients]
        joint.append(_GIVE.bind(*gradients))
    joint = untracked(joint, keeps_autocast=policy.is_replaced)
    if policy.functionalize:
        joint = functionalize(
            trace.derive([*joint, trace.bound_symbols[-1].replace(args=((),))], "joint")
        ).bound_symbols[:-1]
    saves_less = policy.budget < 1 or policy.quantization is not None
    joint = with_chunked_logits(
        joint, trace, Wishes(policy.is_replaced, policy.is_fused, saves_less, durable)
    )
    end = next(position for position, bound in enumerate(joint) if bound.sym is _GIVE)
    joint[:end] = with_row_statistics(joint[:end], policy.is_fused, policy.is_replaced)
    joint = with_fused_statistics(joint, policy.is_fused, policy.is_replaced)
    joint = with_channels_last(joint, policy.is_fused, policy.is_replaced)
    ends = [position + 1 for position, bound in enumerate(joint) if bound.sym is _GIVE]
    return [joint[start:end] for start, end in zip([0, *ends], ends)]


def _copy(tensor: Any, lines: list[BoundSymbol]) -> Any:
    """Autograd keeps a wrapper that nobody else holds and adds to it, so that needs data of its own."""
    if isinstance(tensor, SubclassTensorProxy):
        inner = {name: _copy(part, lines) for name, part in tensor.inner.items()}
        lines.append(bind_ctor(SubclassTensorProxy(tensor.cls, tensor.layout, inner, tensor.attributes)))
    else:
        lines.append(prims.copy.bind(tensor, tensor.shape, tensor.strides))
    return lines[-1].output


def _inserting(
    bound_symbols: Iterable[BoundSymbol], before: dict[BoundSymbol, BoundSymbol]
) -> list[BoundSymbol]:
    result = []
    for bound in bound_symbols:
        if bound in before:
            result += [before[bound], bound]
        elif Effect.RANDOM in bound.effects and any(op in before for op in bound.operators()):
            result += _inserting(bound.subsymbols, before)
        else:
            result.append(bound)
    return result


class _BackwardBuilder:
    def __init__(
        self,
        trace: Trace,
        graph: min_cut.ForwardGraph,
        segments: list[list[BoundSymbol]],
        tangents: set[Proxy],
        saved: set[Proxy],
    ) -> None:
        self.before: dict[BoundSymbol, BoundSymbol] = {}  # what the forward trace must run before an operator
        self.packing: list[BoundSymbol] = []  # and at its end
        self.repeated: set[Proxy] = set()  # the forward values that backward computes again
        self.tangents = tangents
        self._graph, self._segments = graph, segments
        self._inputs = trace.args
        self._saved = set(saved)
        # A gradient of a subclass arrives as its plain tensors.
        self._recipes: dict[Proxy, list[BoundSymbol]] = {
            p: [bind_ctor(p)] for p in tangents if isinstance(p, SubclassTensorProxy)
        }
        # Functionalization may have one segment use a view that another has made.
        self._shared = {p: [bound] for segment in segments for bound in segment for p in bound.results}

    def quantize(self, candidates: set[Proxy], quantization: ActivationQuantization) -> None:
        written = {t.storage for segment in self._segments for bound in segment for t in bound.writes}
        for tensor in [p for p in (*self._inputs, *self._graph.producer) if p in candidates]:
            assert isinstance(tensor, TensorProxy)
            if quantization.applies_to(tensor) and tensor.storage not in written:
                packing, packed = quantization.pack(tensor)
                self.packing += packing
                self._saved = self._saved - {tensor} | set(packed)
                self._recipes[tensor] = quantization.unpack(packed, tensor)

    def _recipe(self, proxy: Proxy) -> list[BoundSymbol]:
        if proxy in self._shared or proxy in self._recipes:
            return self._recipes.get(proxy) or self._shared[proxy]
        op = self._graph.producer[proxy]
        again = op
        if Effect.RANDOM in op.effects:
            self.before[op], again = random_ops.replayable(op)
            self._saved.add(self.before[op].output)
        # Of several results, those that are saved must not be defined twice.
        spare = {p: TensorProxy(p.layout) for p in op.results if p in self._saved or p in self._recipes}  # type: ignore[attr-defined]
        recipe = [swap_proxies(again, lambda p: spare.get(p, p)).replace(effects=Effect.NONE)]
        self._recipes.update((p, recipe) for p in op.results if p not in spare)
        self.repeated.update(p for p in op.results if p not in spare)
        return recipe

    def build(self, bound_symbols: list[BoundSymbol], segment: Segment, forward: Trace) -> Trace:
        """Each forward value is computed again just before its first use, so that it is short-lived."""
        tangents = [p for p in with_inner(segment.tangents) if isinstance(p, TensorProxy)]
        saved: list[Proxy] = []
        defined: set[Proxy] = set(tangents)
        body: list[BoundSymbol] = []
        waiting = _live(bound_symbols)[::-1]
        while waiting:
            missing = next((p for p in waiting[-1].operands if p not in defined), None)
            if missing is None:
                body.append(waiting.pop())
                defined.update(body[-1].results)
            elif missing in self._saved:
                saved.append(missing)
                defined.add(missing)
            else:
                waiting += self._recipe(missing)[::-1]
        roles = {p: forward.roles.get(p, "saved activation") for p in saved}
        for output, tangent in zip(segment.outputs, segment.tangents):
            inside = "inner tensor of the " if isinstance(tangent, SubclassTensorProxy) else ""
            roles |= dict.fromkeys(with_inner([tangent]), f"{inside}gradient of {_name(output, forward)}")
        result_roles = tuple(f"gradient of {_name(proxy, forward)}" for proxy in segment.inputs)
        body[-1] = RETURN.bind(body[-1].args)
        origin = "Made from torch's gradient formulas, and the minimum cut"
        return Trace("backward", (*saved, *tangents), body, origin, _MODE, forward.names, roles, result_roles)


def _live(segment: list[BoundSymbol]) -> list[BoundSymbol]:
    """As operators, since the calls that a custom backward makes need not be self-contained."""
    *body, given = segment
    parts = [op for bound in body for op in (bound.operators() if bound.sym.level is Level.CALL else [bound])]
    return [*live_bound_symbols(parts, given.operands), given]


def _name(proxy: Proxy, forward: Trace) -> str:
    return "a value between segments" if isinstance(proxy, Bridge) else forward.names.assign(proxy)
