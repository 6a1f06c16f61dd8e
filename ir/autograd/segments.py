"""Trace the backward pass of a call, in as many segments as eager's behaviour takes.

A segment is a group of nodes that either all get gradients in a backward pass, or none does; `grouping.py`
finds them. Each becomes one node of the real graph. Most functions with one result have one segment.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from sferic.ir import subclasses
from sferic.ir.adapters.registry import adapter_of, adapter_of_size, payload_of
from sferic.ir.autograd import engine, grouping, opaque
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.autograd.grouping import Group
from sferic.ir.autograd.reentrant import ends_checkpoint
from sferic.ir.errors import Abort
from sferic.ir.layout import Layout
from sferic.ir.mode import current_autocast
from sferic.ir.passes.flatten_subclasses import flattened
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, Storage, SubclassTensorProxy, TensorProxy, with_inner
from sferic.ir.reasons import Reason
from sferic.ir.recording.recorder import Recorder
from sferic.ir.recording.tensors import is_wrapper, lift
from sferic.ir.stopwatch import stage
from sferic.ir.symbolic.nodes import from_torch
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves

_SPENT = "Trying to backward through the graph a second time: the jitted function has done so"


class Bridge(Proxy):
    """A tensor without data, there to carry a gradient from one segment to the next."""

    __slots__ = ("framed", "layout")

    def __init__(self, layout: Layout, framed: SubclassTensorProxy | None = None) -> None:
        super().__init__()
        self.layout = layout
        self.framed = framed  # the gradient, if autograd accepts it only in its own frame; see `Adapter`

    def frame(self) -> dict[str, Any]:
        """The inner tensors that the forward pass must give, for this one to be made."""
        return {} if self.framed is None else adapter_of(self.framed.cls).frame(self.framed.inner)


@dataclasses.dataclass
class Segment:
    """From a `tangent` for each of `outputs` to a gradient for each of `inputs`, unless it raises `error`."""

    outputs: list[Any]
    tangents: list[Any]
    inputs: list[Proxy] = dataclasses.field(default_factory=list)
    gradients: list[Proxy | None] = dataclasses.field(default_factory=list)
    bound_symbols: list[BoundSymbol] = dataclasses.field(default_factory=list)
    error: str | None = None
    untraced: str | None = None  # why it has no trace, and runs the call again under autograd instead
    # By tangent: what to tell of a gradient that does not fit it, so that the next trace expects that one.
    note_unexpected: dict[Any, Callable[[Any], None]] = dataclasses.field(default_factory=dict)
    # The states of autocast in the backward pass for which it was traced. Neighbours in the list of segments
    # that have the same outputs are alternatives, for different states.
    autocasts: list[Any] = dataclasses.field(default_factory=lambda: [()])
    is_opaque: bool = False  # it calls a user's backward as it is, which may give None
    takes_none: bool = False  # for an absent gradient, where the others take zeros
    starts_with_custom: bool = False  # then it runs even if every gradient is absent
    has_custom: bool = False  # a backward that the user wrote
    is_reentrant: bool = False  # it starts at the end of a reentrant checkpoint
    turns: list[int] = dataclasses.field(default_factory=list)  # the order in which eager serves `inputs`


@dataclasses.dataclass
class Backward:
    segments: list[Segment]  # in the order of the backward pass
    leaves: list[Proxy]  # results that were made with `requires_grad`
    views: dict[TensorProxy, TensorProxy]  # results to be made afterwards, from another result or an input
    # Each input to which autograd has recorded a write, by the output that stands for what it becomes.
    rewritten: dict[Proxy, Proxy]

    @property
    def results(self) -> list[Proxy]:
        """The call's results that get gradients, and what its rewritten inputs become."""
        return [p for segment in self.segments for p in segment.outputs if not isinstance(p, Bridge)]

    @property
    def bridges(self) -> list[Bridge]:
        return [p for segment in self.segments for p in segment.outputs if isinstance(p, Bridge)]


@stage("tracing gradients")
def trace_backward(
    recorder: Recorder, results: Sequence[torch.Tensor], spent: set[Node], untraced: str | None = None
) -> Backward | None:
    """None if no result needs gradients. `spent` are nodes whose saved tensors the program has freed.

    With a reason in `untraced`, this finds the segments and leaves them empty.
    """
    tensors = recorder.tensors
    results = [tensors.stand_in(t) if tensors.is_made_here(t) else t for t in results]
    with torch_private.no_torch_function():
        everything = {id(t): t for t in _with_inner(list(results)) if tensors.is_made_here(t)}
        tracked = [t for t in everything.values() if t.requires_grad]
        fresh_leaves = [t for t in tracked if t.is_leaf and torch_private.view_base(t) is None]
        roots = [t for t in tracked if not t.is_leaf]
        bases = _aliased_bases(recorder, roots, everything)
    rewritten = tensors.rewritten_inputs()
    if not (roots or fresh_leaves or rewritten):
        return None
    views = {tensors.proxy(view): tensors.proxy(bases[id(view)]) for view in roots if id(view) in bases}
    roots = [t for t in (bases.get(id(root), root) for root in roots) if not tensors.is_input(t)]
    ends: dict[Edge, Any] = {
        _first_edge(recorder, t): tensors.tracked_argument(t) for t in tensors.tracked_inputs()
    }
    ends |= {engine.edge_of(leaf): tensors.proxy(leaf) for leaf in fresh_leaves}
    afterwards = {TensorProxy(tensors.proxy(t).layout): t for t in rewritten}
    visible = {engine.edge_of(root): root for root in roots}
    visible |= {engine.edge_of(tensor): lift(proxy) for proxy, tensor in afterwards.items()}
    has_values, recorder.has_values = recorder.has_values, False
    segments, uncertain = None, set()  # type: ignore[var-annotated]
    try:
        with tensors.unsealed():
            while segments is None:
                segments = _SegmentTracer(recorder, visible, ends, spent, untraced).trace(uncertain)
    finally:
        recorder.has_values = has_values
    inputs: dict[Proxy, Proxy] = {proxy: tensors.proxy(tensor) for proxy, tensor in afterwards.items()}
    return Backward(segments, [tensors.proxy(leaf) for leaf in fresh_leaves], views, inputs)


def _first_edge(recorder: Recorder, stand_in: Any) -> Edge:
    node = recorder.tensors.first_node(stand_in)
    return engine.edge_of(stand_in) if node is None else Edge(node, 0)


def _with_inner(tensors: list[Any]) -> list[Any]:
    inner = [
        t
        for tensor in tensors
        if is_wrapper(tensor)
        for t in leaves(subclasses.members(tensor), torch.Tensor)
    ]
    return [*tensors, *_with_inner(inner)] if tensors else []


def _aliased_bases(recorder: Recorder, roots: list[Any], results: dict[int, Any]) -> dict[int, Any]:
    """For each result whose memory the caller can reach in another way too, the tensor that it is a view of.

    Autograd has to know of such views, or a later write to one would not show in the other's gradient.
    """
    views = collections.defaultdict(list)
    for root in roots:
        base = torch_private.view_base(root)
        is_plain = base is not None and not is_wrapper(base) and not is_wrapper(root)
        if is_plain and _has_first_data(recorder, base) and _is_plain_view(root, base):
            views[id(base)].append(root)
    bases = {}
    for group in views.values():
        base = torch_private.view_base(group[0])
        are_disjoint = len({view.grad_fn for view in group}) == 1  # as the results of `split` are
        if id(base) in results or recorder.tensors.is_input(base) or not are_disjoint:  # type: ignore[arg-type]
            bases.update({id(view): base for view in group})
    return bases


def _has_first_data(recorder: Recorder, base: Any) -> bool:
    """Whether it needs gradients and, if it is an input, is still the argument that gets them."""
    return base.requires_grad and recorder.tensors.tracked_argument(base) in (None, base.sferic_proxy)


def _is_plain_view(view: Any, base: Any) -> bool:
    if view.sferic_proxy.storage is not base.sferic_proxy.storage:  # one has been given other `data`
        return False
    if (view.dtype, view.is_conj(), view.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
        return False
    edge, end = engine.edge_of(view), engine.edge_of(base)
    while edge != end:
        if isinstance(edge.node, BackwardCFunction) or len(engine.next_edges(edge.node)) != 1:
            return False
        (edge,) = engine.next_edges(edge.node)
    return base.sferic_proxy.layout.is_dense


class _SegmentTracer:
    def __init__(
        self,
        recorder: Recorder,
        visible: dict[Edge, Any],
        ends: dict[Edge, Proxy],
        spent: set[Node],
        untraced: str | None,
    ) -> None:
        self._recorder, self._visible, self._spent = recorder, visible, spent
        self._carriers: dict[Edge, Any] = ends | {edge: recorder.proxy(t) for edge, t in visible.items()}
        self._examples: dict[Edge, Any] = {}  # a gradient that flows along each edge between segments
        self._framed = {edge: tensor for edge, tensor in visible.items() if adapter_of(type(tensor)).payload}
        self._note_unexpected: dict[Any, Callable[[Any], None]] = {}
        self._untraced = untraced
        self._ends = {edge.node for edge in ends}
        self._order = {node: turn for turn, node in enumerate(engine.eager_order(visible, self._is_end))}
        self._left_empty: set[Node] = set()  # nodes that one segment gives no gradient, and another may

    def _is_end(self, node: Node) -> bool:
        return node in self._ends or engine.is_accumulator(node)

    def trace(self, uncertain: set[Node]) -> list[Segment] | None:
        """None if it has found more `uncertain` nodes, for which the groups must be made again."""
        nodes = [node for node in self._order if not self._is_end(node)]
        if self._untraced is None:
            groups = grouping.groups(nodes, self._visible, uncertain, self._recorder.host.opaque_backwards)
        else:
            groups = grouping.by_nearest_origins(nodes, {edge.node for edge in self._visible})
        segments = [segment for group in groups for segment in self._alternatives(group)]
        if self._left_empty <= uncertain:
            return segments
        uncertain |= self._left_empty
        return None

    def _alternatives(self, group: Group) -> list[Segment]:
        """The backward pass of a call under autocast may be started inside that block, or after it."""
        plain, autocast = self._trace_segment(group, ()), current_autocast()
        if not autocast or plain.error or plain.untraced or plain.is_opaque:
            return [plain]
        if _writes_forward_values(plain):  # passes see one sequence, in which another would read those writes
            return [plain]
        cast = self._trace_segment(group, autocast)
        if _outline(cast) != _outline(plain):
            return [plain, cast]
        plain.autocasts.append(autocast)
        return [plain]

    def _trace_segment(self, group: Group, autocast: Any) -> Segment:
        nodes, own, tensors = group.nodes, set(group.nodes), self._recorder.tensors
        entries = [edge for edge in group.slots() if edge in self._carriers]
        segment = Segment(
            [self._carriers[edge] for edge in entries],
            [self._tangent(edge) for edge in entries],
            untraced=self._untraced,
            note_unexpected=self._note_unexpected,
            autocasts=[autocast],
        )
        _describe(segment, group)
        gradients = {edge: self._stand_in(edge, tangent) for edge, tangent in zip(entries, segment.tangents)}
        exits = [edge for node in nodes for edge in engine.next_edges(node) if edge.node not in own]
        with self._recorder.collecting(keep=False) as recorded, _contexts_restored(nodes):
            given = self._differentiate(group, gradients, segment, exits, entries)
            for edge, gradient in given:
                if edge not in self._carriers and not engine.is_accumulator(edge.node):
                    self._carriers[edge] = self._bridge(edge, gradient, segment.tangents[0].device)
                if edge in self._carriers:
                    segment.inputs.append(self._carriers[edge])
                    segment.turns.append(self._order[edge.node])
                    segment.gradients.append(tensors.proxies(gradient))
                    tensors.prepare_to_leave(gradient)
                    self._examples[edge] = self._examples.get(edge) or segment.gradients[-1]
        segment.bound_symbols = [] if segment.error else list(flattened(recorded))
        return segment

    def _differentiate(
        self,
        group: Group,
        gradients: dict[Edge, Any],
        segment: Segment,
        exits: list[Edge],
        entries: list[Edge],
    ) -> list[tuple[Edge, Any]]:
        """Each edge that leaves the group, with its gradient."""
        if not self._spent.isdisjoint(group.nodes):
            segment.error = _SPENT
        elif self._untraced is None:
            try:
                with engine.backward_mode(create_graph=False, keep_autocast=segment.autocasts != [()]):
                    if group.is_opaque:
                        return list(zip(exits, opaque.record(self._recorder, group.nodes[0], gradients)))
                    empty = engine.propagate(group.nodes, gradients, self._recorder)
            except Exception as error:
                if "modified by an inplace operation" not in str(error):
                    raise Abort(Reason.BACKWARD_RAISED, type(error).__name__, error) from error
                segment.error = str(error)  # which eager too raises only in backward
            else:
                borders = {edge.node for edge in (*exits, *entries) if not self._is_end(edge.node)}
                self._left_empty |= borders & {edge.node for edge in empty}
        return [(edge, None if segment.error else gradients.get(edge)) for edge in dict.fromkeys(exits)]

    def _bridge(self, edge: Edge, gradient: Any, default_device: torch.device) -> Bridge:
        shape, dtype, device = torch_private.gradient_slot(*edge)
        if (adapter := adapter_of_size(shape)) is None:
            return Bridge(Layout.contiguous([*map(from_torch, shape)], dtype, device or default_device))
        if gradient is None:
            raise Abort(Reason.UNKNOWN_SHARED_GRADIENT, adapter.noun)
        self._framed[edge], proxy = gradient, self._recorder.proxy(gradient)
        return Bridge(proxy.layout, proxy)

    def _tangent(self, edge: Edge) -> Any:
        """A guess at the gradient that will arrive. Another layout is copied; another class is slow."""
        carrier, example = self._carriers[edge], self._examples.get(edge)
        if edge in self._framed:  # it shares all else with the result
            return _incoming(self._recorder.proxy(payload_of(self._framed[edge])).layout)
        is_subclass = isinstance(carrier, SubclassTensorProxy)
        if is_subclass and (guess := adapter_of(carrier.cls).guess_gradient(carrier)) is not None:
            seen, key = self._recorder.host.seen_gradients(), (list(self._visible).index(edge), carrier.shape)
            tangent = _like(seen.expected(key, guess))
            self._note_unexpected[tangent] = functools.partial(seen.note, key)
            return tangent
        if isinstance(example, SubclassTensorProxy):
            return _like(example)
        if is_subclass and _holds_its_own_gradient(carrier):
            return _like(carrier)
        is_bridge = isinstance(carrier, Bridge) and example is not None
        return _incoming(example.layout if is_bridge else carrier.layout)  # type: ignore[union-attr]

    def _stand_in(self, edge: Edge, tangent: Any) -> Any:
        tensor = lift(tangent)
        if edge in self._framed:
            return self._recorder.tensors.with_payload(self._framed[edge], tensor)
        return self._recorder.tensors.add_wrapper(tensor, tangent) if is_wrapper(tensor) else tensor


@contextmanager
def _contexts_restored(nodes: list[Node]) -> Iterator[None]:
    """A backward may be traced several times, and may use up what its forward has left on `ctx`."""
    kept = [vars(node) for node in nodes if engine.custom_backward(node)]
    containers: list[Any] = [*kept, *(v for own in kept for v in own.values() if type(v) in (list, dict))]
    copies = [container.copy() for container in containers]
    yield
    for container, contents in zip(containers, copies):
        if type(container) is list:
            container[:] = contents
            continue
        for name in container.keys() - contents.keys():
            del container[name]
        container.update(contents)


def _describe(segment: Segment, group: Group) -> None:
    first = engine.custom_backward(group.nodes[0])
    segment.is_opaque = group.is_opaque
    segment.has_custom = any(engine.custom_backward(n) and not ends_checkpoint(n) for n in group.nodes)
    if first is not None and group.has_one_start:
        segment.takes_none = group.is_opaque and not first.wants_zeros
        segment.starts_with_custom = group.is_opaque or first.wants_zeros
        segment.is_reentrant = ends_checkpoint(group.nodes[0])


def _outline(segment: Segment) -> list[Any]:
    """Equal for two segments that compute the same."""
    numbers = {proxy: position for position, proxy in enumerate(with_inner(segment.tangents))}
    lines = []
    for op in (op for bound in segment.bound_symbols for op in bound.operators()):
        for result in op.results:
            numbers.setdefault(result, len(numbers))
        lines.append((op.sym.name, op.args, op.kwargs))
    return [
        (Proxy, numbers.get(leaf, id(leaf))) if isinstance(leaf, Proxy) else repr(leaf)
        for leaf in leaves((lines, list(with_inner(filter(None, segment.gradients)))))
    ]


def _writes_forward_values(segment: Segment) -> bool:
    operators = [op for bound in segment.bound_symbols for op in bound.operators()]
    made = {result for op in operators for result in op.results}
    earlier = {getattr(p, "storage", None) for op in operators for p in op.operands if p not in made}
    return any(tensor.storage in earlier for op in operators for tensor in op.writes)


def _holds_its_own_gradient(wrapper: SubclassTensorProxy) -> bool:
    """A quantized tensor's gradient is plain; that of a mere container of floats is another container."""
    return all(
        (inner.shape, inner.dtype) == (wrapper.shape, wrapper.dtype) for inner in wrapper.inner.values()
    )


def _incoming(like: Layout) -> TensorProxy:
    layout = like.packed()
    return TensorProxy(layout, Storage(layout.numel * layout.dtype.itemsize, is_input=True), "grad")


def _like(proxy: Any) -> Any:
    if isinstance(proxy, TensorProxy):
        return _incoming(proxy.layout)
    inner = {name: _like(tensor) for name, tensor in proxy.inner.items()}
    return SubclassTensorProxy(proxy.cls, proxy.layout.packed(), inner, proxy.attributes)
