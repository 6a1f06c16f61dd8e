"""Let ranks whose inputs differ in size choose one plan of what to save for the backward pass.

Plans travel through the process group's store rather than through a collective. So they cannot fall between
the program's own collectives, and a rank that runs eagerly can say so without waiting for anyone.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from sferic.ir.autograd.min_cut import ForwardGraph
from sferic.ir.private import distributed_private
from sferic.ir.proxies import Proxy
from sferic.ir.symbols import BoundSymbol, Effect

Saved = set[Proxy]


class _Program:
    """A forward pass, in terms that hold at any size.

    Whether `reshape` makes a view or a copy depends on sizes, so both go by the name of their source.
    """

    def __init__(self, graph: ForwardGraph) -> None:
        self._graph = graph
        self._names: dict[Proxy, str] = {}
        self.steps: list[str] = []
        self.locations: list[str] = []
        inputs = (f"input {number}" for number in itertools.count())
        for op in graph.operators:
            if op.effects & (Effect.NUMBERS | Effect.EXITS):
                continue  # which only a rank with symbolic sizes may have
            self._names.update((p, next(inputs)) for p in op.operands if p not in self._names)
            if self._only_moves(op):
                self._names.update(dict.fromkeys(op.results, self._names[op.operands[0]]))
                continue
            self._names.update((p, f"{len(self.steps)}.{i}") for i, p in enumerate(op.results))
            self.steps.append(f"{op.sym.name}({', '.join(self._names[p] for p in op.operands)})")
            self.locations.append(str(op.location))

    def _only_moves(self, op: BoundSymbol) -> bool:
        return self._graph.is_alias(op) or op.sym.name == "clone"

    def plan(self, saved: Saved) -> list[str]:
        return sorted({self._names[proxy] for proxy in saved if proxy in self._names})

    def saved_by(self, plan: list[str], needed: Iterable[Proxy]) -> Saved:
        """What the plan names, and whatever else this rank cannot compute again."""
        graph, names = self._graph, set(plan)
        saved, seen, waiting = set(), set(), list(needed)
        while waiting:
            if (tensor := graph.base(waiting.pop())) not in seen:
                seen.add(tensor)
                op = graph.producer.get(tensor)
                is_named = self._names.get(tensor) in names and tensor not in graph.hidden
                if op is None or is_named or not graph.can_repeat(op):
                    saved.add(tensor)
                else:
                    waiting += op.operands
        return saved


class Agreement:
    """Ranks meet once, at a function's first call in grad mode. After that a rank may compile alone."""

    def __init__(self, group: Any) -> None:
        self._group = group  # None for the default one
        self._has_met = False
        self._agreed: tuple[list[str], list[str]] | None = None  # a program's steps, and the plan for it
        self.worst_peaks: dict[int, int] = {}  # the highest estimate over all ranks, by whose plan it is for

    @property
    def winner(self) -> int:
        return min(self.worst_peaks, key=self.worst_peaks.__getitem__)

    def choose(
        self, graph: ForwardGraph, needed: list[Proxy], own: Saved, peak: Callable[[Saved], int]
    ) -> Saved:
        program = _Program(graph)
        if (meeting := self._meet()) is not None:
            offer = {"steps": program.steps, "locations": program.locations, "plan": program.plan(own)}
            offers = meeting.exchange("offer", offer, range(meeting.size))
            offers = {rank: offer for rank, offer in offers.items() if offer is not None}
            _require_one_program(offers)
            peaks = [peak(program.saved_by(offer["plan"], needed)) for offer in offers.values()]
            by_plan = zip(*meeting.exchange("peaks", peaks, offers).values())
            self.worst_peaks = dict(zip(offers, map(max, by_plan)))
            self._agreed = program.steps, offers[self.winner]["plan"]
        is_agreed = self._agreed is not None and self._agreed[0] == program.steps
        return program.saved_by(self._agreed[1], needed) if self._agreed and is_agreed else own

    def abstain(self) -> None:
        """If the ranks have not met yet, tell them that this one has no plan."""
        if (meeting := self._meet()) is not None:
            meeting.exchange("offer", None, ())

    def _meet(self) -> _Meeting | None:
        if self._has_met or not (dist.is_available() and dist.is_initialized()):
            return None
        self._has_met = True
        return _Meeting(self._group or distributed_private.default_group())


class _Meeting:
    def __init__(self, group: Any) -> None:
        self._store, self._rank, self.size = distributed_private.store_of(group), group.rank(), group.size()
        self._number = self._store.add(f"sferic/meetings/{self._rank}", 1)

    def exchange(self, topic: str, value: Any, senders: Iterable[int]) -> dict[int, Any]:
        self._store.set(f"sferic/{self._number}/{topic}/{self._rank}", json.dumps(value))
        return {rank: self._receive(topic, rank) for rank in senders}

    def _receive(self, topic: str, rank: int) -> Any:
        try:
            return json.loads(self._store.get(f"sferic/{self._number}/{topic}/{rank}"))
        except RuntimeError as error:
            raise RuntimeError(
                f"agree_on_recomputation: rank {rank} did not answer. Every rank of the group must make "
                "its first calls to such functions in the same order"
            ) from error


def _require_one_program(offers: dict[int, Any]) -> None:
    (first, expected), *others = offers.items()
    for rank, offer in others:
        pairs = itertools.zip_longest(expected["steps"], offer["steps"])
        if (position := next((i for i, (a, b) in enumerate(pairs) if a != b), None)) is not None:
            raise RuntimeError(
                f"agree_on_recomputation: the ranks run different programs. Rank {first} "
                f"{_step(expected, position)}, where rank {rank} {_step(offer, position)}"
            )


def _step(offer: Any, position: int) -> str:
    if position >= len(offer["steps"]):
        return "has finished"
    return f"runs `{offer['steps'][position].partition('(')[0]}` at {offer['locations'][position]}"
