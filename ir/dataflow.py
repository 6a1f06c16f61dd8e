"""A trace as a graph, in which an edge says that one line must run before another."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sferic.ir.proxies import Proxy, Storage, TensorProxy, with_inner
from sferic.ir.symbols import DELETE, RETURN, BoundSymbol

if TYPE_CHECKING:
    import networkx


def dataflow(bound_symbols: Sequence[BoundSymbol]) -> networkx.DiGraph:
    import networkx  # slow to import

    graph = networkx.DiGraph()
    graph.add_nodes_from(bound_symbols)
    graph.add_edges_from((*pair, {"values": []}) for pair in _orderings(bound_symbols))
    for producer, bound, proxy in _uses(bound_symbols):
        graph.add_edge(producer, bound)
        graph.edges[producer, bound].setdefault("values", []).append(proxy)
    return graph


def prerequisites(bound_symbols: Sequence[BoundSymbol]) -> dict[BoundSymbol, list[BoundSymbol]]:
    """For each line, those from which the graph has an edge to it."""
    found: dict[BoundSymbol, list[BoundSymbol]] = {bound: [] for bound in bound_symbols}
    for earlier, bound in (*_orderings(bound_symbols), *(use[:2] for use in _uses(bound_symbols))):
        found[bound].append(earlier)
    return found


def _uses(bound_symbols: Sequence[BoundSymbol]) -> Iterator[tuple[BoundSymbol, BoundSymbol, Proxy]]:
    producers: dict[Proxy, BoundSymbol] = {}
    for bound in bound_symbols:
        for proxy in dict.fromkeys((*bound.operands, *bound.variables)):
            if proxy in producers:
                yield producers[proxy], bound, proxy
        producers.update(dict.fromkeys(bound.results, bound))


def _orderings(bound_symbols: Sequence[BoundSymbol]) -> Iterator[tuple[BoundSymbol, BoundSymbol]]:
    """Pairs that pass no value and yet cannot change places: around a write, an effect or a `del`."""
    writer: dict[object, BoundSymbol] = {}
    readers: dict[object, list[BoundSymbol]] = collections.defaultdict(list)
    for bound in bound_symbols:
        read, changed = _touched(bound)
        earlier = [writer[thing] for thing in (*read, *changed) if thing in writer]
        earlier += [reader for thing in changed for reader in readers.pop(thing, ())]
        yield from ((other, bound) for other in earlier)
        writer.update(dict.fromkeys(changed, bound))
        for thing in read:
            readers[thing].append(bound)


def _touched(bound: BoundSymbol) -> tuple[list[object], list[object]]:
    """What a line reads, and what it changes: variables, memory, and the world that effects act on."""
    if bound.sym is DELETE:
        return [], [*bound.operands]
    tensors = [proxy for proxy in with_inner(bound.operands) if isinstance(proxy, TensorProxy)]
    read: list[object] = [*bound.operands, *(_memory(tensor.storage) for tensor in tensors)]
    changed: list[object] = [_memory(tensor.storage) for tensor in bound.writes]
    if bound.sym is RETURN or not bound.is_pure:
        return read, [*changed, "the world"]
    return read, changed


def _memory(storage: Storage) -> object:
    return "the inputs" if storage.is_input else storage  # inputs may overlap
