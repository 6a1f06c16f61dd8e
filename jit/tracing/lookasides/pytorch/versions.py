"""A tensor's `_version`: what an input had before the call, plus the writes to its stand-in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sferic.ir.errors import UntraceableBackward
from sferic.ir.private import autograd_private, torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.reasons import Reason
from sferic.tracing.ambient import Tracker
from sferic.tracing.sources import Source

if TYPE_CHECKING:
    from sferic.tracing.tracer import Tracer


def count_writes(tensor: torch.Tensor, version: int) -> None:
    """A kernel counts several writes as one, and the program has seen eager's count."""
    with torch_private.no_torch_function():
        if torch_private.version(tensor) < version:
            autograd_private.set_version(tensor, version)


def shares_no_memory(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    return torch_private.storage_identity(tensor) not in map(torch_private.storage_identity, others)


class Versions(Tracker):
    def __init__(self, m: Tracer) -> None:
        super().__init__(m)
        self._recorder, self._tensors = m.recorder, m.recorder.tensors
        self._first_versions: dict[int, Any] = {}  # by the ids of real inputs
        self._has_counted_writes = False

    def read(self, tensor: Any) -> Any:
        """A stand-in counts from zero, so the input that it shares its counter with says where it began."""
        count, real = autograd_private.version_or_raise(tensor), self._input_with_same_counter(tensor)
        version = count if real is None else self._first_version(real) + count
        if real is not None and (Versions in self.m.opaque_backwards or not self._is_alone(real)):
            self._recorder.abort(Reason.USES_GRAPH, torch_private.VERSION)
        if real is not None and count > 1:
            self._has_counted_writes = True
            self.m.journal.record(count_writes, real, version)
        return version

    def _input_with_same_counter(self, tensor: Any) -> torch.Tensor | None:
        reals, count = list(self._tensors.inputs.values()), torch_private.version(tensor)
        before = torch_private.versions(stand_ins := self._tensors.stand_ins(reals))
        autograd_private.set_version(tensor, count + 1)
        after = torch_private.versions(stand_ins)
        autograd_private.set_version(tensor, count)
        return next((real for real, old, new in zip(reals, before, after) if old != new), None)

    def _is_alone(self, real: torch.Tensor) -> bool:
        """Whether no write to another input has counted for this one."""
        plain = [r for p, r in self._tensors.inputs.items() if type(p) is TensorProxy and r is not real]
        written = [r for r in plain if torch_private.version(self._tensors.stand_in(r))]
        with self._recorder.paused():
            return not written or self.m.provenance.poll(shares_no_memory, (real, *written), {})

    def _first_version(self, real: torch.Tensor) -> Any:
        if id(real) not in self._first_versions:
            source = Source(f"{{}}.{torch_private.VERSION}", self.m.source_of(real), key="version")
            with self._recorder.paused():
                self._first_versions[id(real)] = self.m.provenance.adopt_varying(
                    torch_private.version(real), source
                )
        return self._first_versions[id(real)]

    def finish(self) -> None:
        """A backward pass would take the epilogue's count for a later write."""
        if self._has_counted_writes and any(line.differentiable for line in self._recorder.bound_symbols):
            raise UntraceableBackward(Versions)  # the next attempt gives up at the read
