"""Give a tensor that a loop grows room to spare, for as long as only that loop's traces can look at it.

Such a tensor always has the right values. But it has other strides than eager's, and shares its memory with
its earlier selves. `settle` ends both, and must come before any other code runs.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.private.memory_private import empty_on_cpu, reinterpret

Sizes = tuple[int, ...]


class _Unsettled:
    def __init__(self) -> None:
        self.tensors: dict[int, weakref.ref[torch.Tensor]] = {}  # by identity
        self.rooms: dict[int, Sizes] = {}  # their buffers' shapes. Only the longest tensor in each has one.

    def __contains__(self, tensor: Any) -> bool:
        return (reference := self.tensors.get(id(tensor))) is not None and reference() is tensor


_current: contextvars.ContextVar[_Unsettled | None] = contextvars.ContextVar("unsettled", default=None)


@contextlib.contextmanager
def settling() -> Iterator[None]:
    """Around the pieces of one call."""
    token = _current.set(_Unsettled())
    try:
        yield
    finally:
        try:
            settle()
        finally:
            _current.reset(token)


def is_unsettled(tensor: Any) -> bool:
    """Such a tensor stands for a contiguous one."""
    return (unsettled := _current.get()) is not None and tensor in unsettled


def lengthened(olds: Iterable[Any], shape: Sizes, strides: Sizes, room: Sizes) -> list[torch.Tensor]:
    """For each tensor, a longer one that begins with its values, in a buffer whose shape is `room`."""
    unsettled, made = _current.get() or _Unsettled(), []
    tensors, rooms = unsettled.tensors, unsettled.rooms
    for old in olds:
        if rooms.pop(id(old), None) != room or tensors[id(old)]() is not old:
            buffer = empty_on_cpu(room, strides, old.dtype)
            old = reinterpret(buffer, tuple(old.shape), strides).copy_(old)
        made.append(new := reinterpret(old, shape, strides))
        tensors[id(new)], rooms[id(new)] = weakref.ref(new), room
    return made


def settle() -> bool:
    """Gives each tensor eager's strides and memory of its own. Tells whether there was any."""
    if (unsettled := _current.get()) is None or not unsettled.tensors:
        return False
    unsettled.rooms.clear()
    for key, reference in list(unsettled.tensors.items()):
        if (tensor := reference()) is not None:
            with torch_private.no_torch_function(), torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.clone(memory_format=torch.contiguous_format)
        del unsettled.tensors[key]
    return True


def settle_before(loaded: Sequence[Any], lookalikes: Collection[int] | None) -> bool:
    """Settles, unless the trace that is about to run only lengthens such tensors, or passes them on.

    `lookalikes` are the places of its other inputs that could be one, or None if it lengthens nothing.
    """
    if (unsettled := _current.get()) is None or not unsettled.tensors:
        return False
    if lookalikes is None or any(loaded[place] in unsettled for place in lookalikes):
        return settle()
    for key in [key for key, reference in unsettled.tensors.items() if reference() is None]:
        del unsettled.tensors[key]
        unsettled.rooms.pop(key, None)
    return False
