"""Divide autograd's nodes into groups that either all get gradients in a backward pass, or none does.

In eager, an unused result costs nothing and sends no gradient, and a hook on one result sees what flows
back from another. Zeros cannot stand in for an absent gradient: they become NaN at an infinite slope, and
an optimizer decays a weight whose gradient is zero.

An origin is a node at which only the running backward pass can tell whether a gradient arrives: that of a
result, or one behind a node that may give None. Nodes with the same nearest origins form a group.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from torch.autograd.function import BackwardCFunction

from sferic.ir.autograd import engine
from sferic.ir.autograd.engine import Edge, Node
from sferic.ir.autograd.reentrant import ends_checkpoint
from sferic.ir.private import torch_private

# Torch's formulas for these put zeros in place of absent gradients themselves.
_FILLING = ("Split", "UnsafeSplit", "Unbind", "MkldnnRnn", "CudnnRnn", "MiopenRnn", "ThnnFusedLstm")


@dataclasses.dataclass
class Group:
    nodes: list[Node]
    has_one_start: bool = False  # every gradient passes the first node
    is_opaque: bool = False  # one node, whose backward runs as it is
    only_slot: int | None = None  # one node, for the gradient of one of its results

    def slots(self) -> list[Edge]:
        edges = (Edge(node, slot) for node in self.nodes for slot in range(torch_private.slot_count(node)))
        return [edge for edge in edges if self.only_slot in (None, edge.slot)]


def groups(
    nodes: list[Node], results: Iterable[Edge], uncertain: set[Node], opaque_backwards: Collection[Any]
) -> list[Group]:
    """In the order of the backward pass. `uncertain` are nodes that are known to be given None at times."""
    origins, behind_none = {edge.node for edge in results} | uncertain, set(uncertain)
    # For each node, by slot: the origins on which it depends whether a gradient arrives there.
    feeds: dict[Node, dict[int, frozenset[Any]]] = collections.defaultdict(dict)
    for edge in results:
        feeds[edge.node][edge.slot] = frozenset([edge])
    apart: dict[Node, list[Group]] = {}
    for node in nodes:
        custom, slots = engine.custom_backward(node), feeds[node]
        may_lack_some = len(slots) > 1 and (node in behind_none or len({*slots.values()}) > 1)
        if custom is not None:
            if node in behind_none or ends_checkpoint(node):
                origins.add(node)
            sees_none = not custom.wants_zeros and (may_lack_some or node in behind_none)
            if sees_none or custom.key in opaque_backwards:
                apart[node] = [Group([node], has_one_start=True, is_opaque=True)]
        elif may_lack_some and not _fills_in_zeros(node):  # torch's formulas are sums of a term for each slot
            apart[node] = [Group([node], only_slot=slot) for slot in sorted(slots)]
        if node in apart:
            origins.add(node)
        nearest = frozenset([node]) if node in origins else frozenset().union(*slots.values())
        for edge in engine.next_edges(node):
            feeds[edge.node][edge.slot] = feeds[edge.node].get(edge.slot, frozenset()) | nearest
            if node in apart:
                origins.add(edge.node)
            if node in apart or node in behind_none:
                behind_none.add(edge.node)
    return [
        part for group in by_nearest_origins(nodes, origins) for part in apart.get(group.nodes[0], [group])
    ]


def by_nearest_origins(nodes: list[Node], origins: set[Node]) -> list[Group]:
    nearest = {node: frozenset([node]) for node in origins}
    members: dict[frozenset[Node], list[Node]] = collections.defaultdict(list)
    for node in nodes:
        members[nearest[node]].append(node)
        for edge in engine.next_edges(node):
            if edge.node not in origins:
                nearest[edge.node] = nearest.get(edge.node, frozenset()) | nearest[node]
    position = {node: i for i, node in enumerate(nodes)}

    def rank(sources: frozenset[Node]) -> tuple[int, int]:
        """Gradients flow to the group of an earlier origin, or to a group with more origins."""
        return max(position[node] for node in sources), len(sources)

    return [Group(members[sources], len(sources) == 1) for sources in sorted(members, key=rank)]


def _fills_in_zeros(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) or type(node).__name__.startswith(_FILLING)
