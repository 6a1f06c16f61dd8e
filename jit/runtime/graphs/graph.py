"""One captured graph. It reads some arguments where they lie, and others from buffers of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import torch_private
from sferic.ir.runtime.snapshots import without_repeats
from sferic.ir.trace import Trace
from sferic.runtime.graphs.capture import capture
from sferic.runtime.graphs.old_values import CapturedOldValues
from sferic.runtime.graphs.results import Results, copy_each, is_lent


def addresses(args: Sequence[Any]) -> dict[int, int]:
    return {position: arg.data_ptr() for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)}


def _extent(tensor: torch.Tensor) -> int:
    return Layout.of(tensor).span * tensor.itemsize


class Graph:
    """It holds no argument. One that is read in place must only have the same address again."""

    def __init__(
        self,
        trace: Trace,
        run: Callable[[list[Any]], Any],
        args: Sequence[Any],
        device: torch.device,
        copied: Collection[int],
    ) -> None:
        self.addresses = addresses(args)
        self._in_place = [position for position in self.addresses if position not in copied]
        self._expected = [self.addresses[position] for position in self._in_place]
        self._copied = {position: _extent(args[position]) for position in copied}
        written = trace.written_storages()
        self._written = [i for i in self.addresses if getattr(trace.args[i], "storage", None) in written]
        self._written_bytes = [
            (args[i].data_ptr(), args[i].data_ptr() + _extent(args[i])) for i in self._written
        ]

        static, self._buffers = list(args), []
        for position in self._copied:
            arg = args[position]
            with torch.inference_mode(False):
                buffer = torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=arg.device)
            self._buffers.append(without_repeats(buffer))
            static[position] = buffer.detach().requires_grad_(arg.requires_grad)
        self._old_values = CapturedOldValues()
        with self._old_values.capturing(static):
            self._graph, output = capture(lambda: run(list(static)), device)
        self._results = Results(trace, static, output)
        self._device, self._stream = device, torch.cuda.current_stream(device)

    def fits(self, args: Sequence[Any]) -> bool:
        """Not if it would copy an argument that another graph now keeps in one place."""
        found = [args[position].data_ptr() for position in self._in_place]
        return found == self._expected and not any(is_lent(args[position]) for position in self._copied)

    def hindrance(self, args: Sequence[Any]) -> str | None:
        """Why this call, whose arguments fit, cannot be a replay."""
        if self._results.are_on_loan():
            return "an earlier call's backward pass or operator still needed what the graph had saved for it"
        if not self._written:
            return None
        for position, extent in self._copied.items():
            start = args[position].data_ptr()
            if any(start < end and first < start + extent for first, end in self._written_bytes):
                return "an argument overlapped one that the call writes"
        return None

    def replay(self, args: Sequence[Any]) -> Any:
        stream = torch.cuda.current_stream(self._device.index)
        if stream != self._stream:
            stream.wait_stream(self._stream)  # which may still be using the graph's memory
            self._stream = stream
            for buffer in self._buffers:
                buffer.record_stream(stream)
        with torch.no_grad():
            copy_each(self._buffers, (without_repeats(args[position]) for position in self._copied))
            self._graph.replay()
            self._old_values.hand_over(args)
            torch_private.increment_version([args[position] for position in self._written])
            return self._results.make(args)
