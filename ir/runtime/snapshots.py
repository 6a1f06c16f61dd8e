"""Take back what a run has done to its inputs and to random number generators."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from sferic.ir.layout import Layout
from sferic.ir.private import torch_private

aten = torch.ops.aten

Indices = Sequence[torch.Tensor | None]  # of integers, as `aten.index` takes them

# Torch cannot index every dtype, and to move elements it is enough to know their size.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEXABLE = {*_INTEGERS.values(), torch.bfloat16, torch.half, torch.float, torch.double}


class OldValues(NamedTuple):
    """What `target[indices]` held, or all of `target`."""

    target: torch.Tensor
    values: torch.Tensor
    indices: Indices | None = None

    def put_back(self) -> None:
        """Autograd sees nothing of this."""
        if self.indices is None:
            self.target.data.copy_(self.values)
        else:
            aten.index_put_.default(self.target.data, self.indices, self.values)


class Snapshot:
    """The states of some generators and the contents of some tensors, and then what `save` is given."""

    __slots__ = ("_saved_bytes", "_saved_whole", "contents", "states")

    def __init__(self, generators: Iterable[torch.Generator], tensors: Iterable[torch.Tensor] = ()) -> None:
        self.states: list[tuple[torch.Generator, torch.Tensor]] = []
        self.contents = [OldValues(tensor, tensor.detach().clone()) for tensor in tensors]
        self._saved_bytes: dict[int, int] = {}  # by the id of an input
        self._saved_whole: dict[int, range] = {}
        self.save_states(generators)

    def save_states(self, generators: Iterable[torch.Generator]) -> None:
        for generator in generators:
            # While a CUDA graph is captured, a GPU's generator refuses to be read, and nothing is drawn.
            if generator.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
                self.states.append((generator, generator.get_state()))

    def save(self, source: torch.Tensor, target: torch.Tensor, indices: Indices | None = None) -> None:
        """Before a write to a view of the input `source`. Once the parts outgrow it, all of it is saved."""
        key, target = id(source), target.detach()
        if not target.numel() or (key in self._saved_whole and _lies_in(target, self._saved_whole[key])):
            return
        size = target.nbytes if indices is None else min(target.nbytes, _size_of_part(target, indices))
        self._saved_bytes[key] = total = self._saved_bytes.get(key, 0) + size
        if total > source.nbytes and key not in self._saved_whole:
            self._saved_whole[key] = _byte_range(source)
            self.contents.append(_all_of(source.detach().as_strided((int(Layout.of(source).span),), (1,))))
            self.save(source, target, indices)  # `as_strided` can write outside the input
        elif indices is None or size == target.nbytes or 0 in target.stride():
            self.contents.append(_all_of(target))
        elif size:
            self.contents.append(_part_of(target, indices))

    def restore(self) -> None:
        for old in reversed(self.contents):
            old.put_back()
        self.restore_generators()

    def restore_generators(self) -> None:
        for generator, state in self.states:
            generator.set_state(state)


# That of the call which is running, for the lines of its trace that save old values.
current_snapshot: contextvars.ContextVar[Snapshot | None] = contextvars.ContextVar("snapshot", default=None)


def _all_of(target: torch.Tensor) -> OldValues:
    target = without_repeats(target)
    return OldValues(target, target.clone())


def _part_of(target: torch.Tensor, indices: Indices) -> OldValues:
    if target.dtype not in _INDEXABLE and not target.is_complex():
        target = target.view(_INTEGERS[target.itemsize])
    try:
        values = aten.index.Tensor(target, indices)
    except IndexError:  # the write will raise too, but with its own message, and maybe halfway
        return _all_of(target)
    return OldValues(target, values, [None if index is None else index.clone() for index in indices])


def _size_of_part(target: torch.Tensor, indices: Indices) -> int:
    """In bytes, with the indices."""
    tensors = [index for index in indices if index is not None]
    places = (tensors if len(tensors) == 1 else torch.broadcast_tensors(*tensors))[0].numel()
    whole = (size for dim, size in enumerate(target.shape) if dim >= len(indices) or indices[dim] is None)
    return places and places * math.prod(whole) * target.itemsize + sum(index.nbytes for index in tensors)


def _byte_range(tensor: torch.Tensor) -> range:
    layout = Layout.of(tensor)
    return range(layout.offset * tensor.itemsize, (layout.offset + layout.span) * tensor.itemsize)


def _lies_in(tensor: torch.Tensor, covered: range) -> bool:
    reach = _byte_range(tensor)
    return reach[0] in covered and reach[-1] in covered


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Nothing can be copied into a tensor that is expanded."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def placed_in(memory: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    flat = torch.empty(0, dtype=layout.dtype, device=layout.device).set_(memory)
    return layout.over(flat)


def shares_memory(old: OldValues, tensor: torch.Tensor) -> bool:
    return torch_private.storage_identity(old.target) == torch_private.storage_identity(tensor)
