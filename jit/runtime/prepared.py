"""Keep what has been computed from frozen tensors, for as long as those stay as they are."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.c import tensor_memory
from sferic.executors.results import backed, conform
from sferic.ir.errors import Abort
from sferic.ir.passes.hoisting import part_for, recipes
from sferic.ir.passes.lifetimes import delete_after_last_use
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.reasons import Reason
from sferic.ir.recorded import Recorded
from sferic.ir.trace import Trace
from sferic.ir.tree import leaves


class CannotPrepare(Exception):
    """The call has not begun, and eager must make it. The argument is an Abort, or says what has raised."""


class _Record(NamedTuple):
    """The copies that one trace has for one set of tensors. It keeps none of those alive."""

    stamp: tuple[list[int], list[int]]  # the ids and the versions of the tensors that it watches
    copies: tuple[torch.Tensor, ...]
    recipes: list[str]
    storages: dict[int, weakref.ref[Any]]  # of those that it is made from, by identity
    states: dict[int, tuple[int | None, int]]  # by a watched tensor's id: its address and its version


class _LastFound(NamedTuple):
    """A shortcut to a record, for tensors that are in the same `states` as they were then."""

    states: bytes | None
    key: Any
    stamp: Any


class Copies:
    """The records of one jitted function, whose traces share the copies that they have in common.

    A record is found by its trace and the addresses of its tensors. It goes when one of their storages does,
    so an address never means another tensor.
    """

    def __init__(self) -> None:
        self.records: dict[Any, _Record] = {}
        self.lock = threading.RLock()  # for making a record; finding one needs none

    def by_recipe(self) -> dict[str, torch.Tensor]:
        return {r: copy for kept in list(self.records.values()) for r, copy in zip(kept.recipes, kept.copies)}

    def drop_made_from(self, storages: set[int]) -> None:
        for key, record in self.records.copy().items():
            if not record.storages.keys().isdisjoint(storages):
                self.records.pop(key, None)

    def drop_outdated(self, states: dict[int, Any]) -> None:
        for key, record in self.records.copy().items():
            if any(record.states.get(tensor, state) != state for tensor, state in states.items()):
                self.records.pop(key, None)

    def watch(self, key: Any, tensors: Iterable[torch.Tensor]) -> dict[int, weakref.ref[Any]]:
        """Storages are watched, since `torch.utils.swap_tensors` refuses a tensor with a weak reference."""
        owner = weakref.ref(self)

        def drop(_: object) -> None:
            if (copies := owner()) is not None:
                copies.records.pop(key, None)

        return {torch_private.storage_identity(t): weakref.ref(t.untyped_storage(), drop) for t in tensors}


class Preparation:
    """From what a prologue has loaded to the further arguments of one trace."""

    def __init__(self, final: Trace, recorded: Recorded, copies: Copies) -> None:
        assert recorded.frozen is not None
        self._trace, self._copies = final.preparation, copies
        self._name = object()  # stands for this in keys, which would make a ring of references otherwise
        position = {proxy: i for i, proxy in enumerate(recorded.loaded)}
        sources = () if self._trace is None else self._trace.args
        self._watchers = {source: [source, *recorded.frozen.witnesses[source]] for source in sources}
        self._watched = list(dict.fromkeys((*sources, *leaves(self._watchers))))
        self._positions = [position[proxy] for proxy in self._watched]
        written = final.written_storages()
        self._written = [i for p, i in position.items() if type(p) is TensorProxy and p.storage in written]
        self._last: _LastFound | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def __call__(self, loaded: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        written = {torch_private.storage_identity(loaded[position]) for position in self._written}
        if written:  # another trace may have frozen these, and torch does not count every write
            self._copies.drop_made_from(written)
        if self._trace is None:
            return ()
        watched = tuple(map(loaded.__getitem__, self._positions))
        # The first result waits for no further build.
        states = (
            tensor_memory.states(watched) if self._last and len(watched) >= tensor_memory.FEWEST else None
        )
        if states and self._last and (last := self._last).states == states:
            record = self._copies.records.get(last.key)
            if record is not None and record.stamp is last.stamp:
                return record.copies
        sources = watched[: len(self._watchers)]
        key = (self._name, *map(torch.Tensor.data_ptr, sources))
        stamp = list(map(id, watched)), torch_private.versions(watched)
        if (record := self._copies.records.get(key)) is not None and record.stamp == stamp:
            self._last = _LastFound(states, key, record.stamp)
            return record.copies
        if written and not written.isdisjoint(map(torch_private.storage_identity, sources)):
            raise CannotPrepare(Abort(Reason.FROZEN_MEMORY_WRITTEN))
        with self._copies.lock:
            return self._prepare(self._trace, key, stamp, dict(zip(self._watched, watched)))

    def _prepare(self, trace: Trace, key: Any, stamp: Any, tensors: dict[Proxy, Any]) -> tuple[Any, ...]:
        addresses: dict[Proxy, int] = {p: t.data_ptr() for p, t in tensors.items() if type(p) is TensorProxy}
        states = {id(t): (addresses.get(p), version) for (p, t), version in zip(tensors.items(), stamp[1])}
        contents = {
            source: [(id(tensors[p]), states[id(tensors[p])]) for p in watchers]
            for source, watchers in self._watchers.items()
        }
        wanted = recipes(trace, contents)
        found = {recipe: copy for recipe, copy in self._copies.by_recipe().items() if recipe in wanted}
        self._copies.drop_outdated(states)  # first, so that their memory can be used again
        if missing := {recipe: copy for recipe, copy in zip(wanted, trace.output) if recipe not in found}:
            found.update(zip(missing, _run(part_for(trace, list(missing.values())), tensors)))
        copies = tuple(found[recipe] for recipe in wanted)
        if _wait_for(copies):
            storages = self._copies.watch(key, map(tensors.__getitem__, trace.args))
            self._copies.records[key] = _Record(stamp, copies, wanted, storages, states)
        return copies


def _run(trace: Trace, tensors: dict[Proxy, Any]) -> list[torch.Tensor]:
    """The copies are parameters, which a CUDA graph reads where they lie."""
    program = delete_after_last_use(trace).compile()
    with torch.inference_mode(False), torch.no_grad(), torch_private.no_autocast():
        arguments = [backed(tensors[arg]) for arg in trace.args]
        try:
            results = program.function(*arguments)
        except (RuntimeError, IndexError, ValueError) as error:
            culprit = program.culprit(error.__traceback__)
            if culprit is None or not culprit.effects or isinstance(error, torch.OutOfMemoryError):
                raise
            raise CannotPrepare(
                f"{culprit.location}: `{culprit.sym.name}` raised {type(error).__name__}"
            ) from error
        layouts: list[Any] = [proxy.layout.evaluated() for proxy in trace.output]
        return [
            torch.nn.Parameter(conform(x, to, "the preparation").as_strided(to.shape, to.strides), False)
            for x, to in zip(results, layouts)
        ]


def _wait_for(copies: Sequence[torch.Tensor]) -> bool:
    """A later call may be on another stream. False while the caller captures a graph, when nothing runs."""
    devices = {copy.device for copy in copies if copy.is_cuda}
    if devices and torch.cuda.is_current_stream_capturing():
        return False
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return True
