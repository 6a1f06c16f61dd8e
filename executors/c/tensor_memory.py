"""Ask about the memory of many tensors in one native call, where Python would make several for each."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Collection, Sequence
from typing import Any

import torch

from sferic.executors.c.compiler import CompilerError, find_compiler, header
from sferic.executors.kernels.cache import cache_folder
from sferic.executors.toolkit import backed, tensor_places
from sferic.ir.proxies import TensorProxy

Tensors = tuple[torch.Tensor, ...]

FEWEST = 8  # for fewer tensors, Python is as quick
MOST_DIMS = 5  # torch keeps the sizes of a tensor that has more elsewhere

_FIND_ADDRESSES = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_int64, *[ctypes.c_char_p] * 2)
_FIND_STATES = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.c_char_p)


@functools.cache
def _functions() -> tuple[Any, Any] | None:
    if (found := tensor_places()) is None:
        return None
    try:
        library = find_compiler().load(header("tensor_memory.h"), cache_folder("c"))
    except CompilerError:
        return None
    places = [tuple.__basicsize__ // 8, *found]
    library.set_places((ctypes.c_uint64 * len(places))(*places))
    return _FIND_ADDRESSES(("find_addresses", library)), _FIND_STATES(("find_states", library))


class Addresses:
    """Gives a caller's tensors' addresses as words, and the tensors, which `backed` may have replaced."""

    def __init__(self, tensors: Sequence[TensorProxy], written: Collection[TensorProxy]) -> None:
        self._kinds = bytes(fact for t in tensors for fact in (t.dtype.itemsize, t in written))
        self._has_run = False  # the first result waits for no further build

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_has_run": False}

    def __call__(self, *tensors: torch.Tensor) -> tuple[bytes, Tensors]:
        if self._has_run and (functions := _functions()):
            words = ctypes.create_string_buffer(8 * len(tensors))
            if not functions[0](tensors, len(tensors), self._kinds, words):
                return words.raw, tensors
        self._has_run, tensors = True, tuple(map(backed, tensors))
        return struct.pack(f"{len(tensors)}q", *map(torch.Tensor.data_ptr, tensors)), tensors


def states(tensors: Tensors) -> bytes | None:
    """The same only for the same objects, with the same addresses and versions. None without a C compiler."""
    if (functions := _functions()) is None:
        return None
    words = ctypes.create_string_buffer(32 * len(tensors))
    functions[1](tensors, len(tensors), words)
    return words.raw
