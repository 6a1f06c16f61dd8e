"""Where torch's C++ keeps a tensor's layout and memory. Samples show that, since releases move it."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from sferic.ir.private import torch_private

_Places = TypeVar("_Places")

_INLINE_DIMS = 5  # torch keeps the sizes of a tensor that has more elsewhere
_SHAPE, _STRIDES = (3, 5, 7, 2, 4), (10007, 1009, 101, 13, 1)
_STORAGE_SIZE, _OFFSET = 10009, 4243
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_POLICIES: tuple[dict[str, Any], ...] = (
    {"dispatch_sizes_strides_policy": "sizes"},
    {"dispatch_sizes_strides_policy": "strides"},
    {"dispatch_device": True},
    {"dispatch_layout": True},
)


class LayoutPlaces(NamedTuple):
    """Places count words of 64 bits. The first is in the Python object, and the others in the C++ one."""

    implementation: int
    ndim: int  # the sizes follow it
    strides: int
    traits: int  # dtype, device and flags. The dispatch keys follow it, and with them the lazy bits.
    custom_flags: int  # the bits of `traits` that say that code is asked for the layout
    requires_grad: int  # the address of the C++ method


class MemoryPlaces(NamedTuple):
    """The first three are in the tensor's C++ object, and the next three in its storage's."""

    storage: int
    offset: int
    counter: int  # of versions
    data: int
    owner: int  # what is freed with the storage. Torch's own allocator gives the data itself.
    size: int
    version: int  # in the counter, in words of 32 bits


class _Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.cache
def layout_places() -> LayoutPlaces | None:
    return _found_by(_search_layout)


def tensor_places() -> tuple[int, ...] | None:
    """For native code: the fields of `LayoutPlaces` and then those of `MemoryPlaces`."""
    layout = layout_places()
    memory = None if layout is None else _found_by(functools.partial(_search_memory, layout.traits))
    return None if layout is None or memory is None else (*layout, *memory)


def _found_by(search: Callable[[], _Places | None]) -> _Places | None:
    """None if tensors are not built as this expects."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch(), torch.inference_mode(False):
        try:
            return search()
        except (ValueError, AttributeError, OSError):  # a word or a symbol is missing
            return None


def _search_layout() -> LayoutPlaces | None:
    sample = torch.empty_strided(_SHAPE, _STRIDES, dtype=torch.uint8, device="cpu")
    implementation = _words(id(sample), torch_private.TensorBase.__basicsize__ // 8).index(sample._cdata)
    ndim = _find(sample, _SHAPE[0]) - 1
    traits = _find(sample, torch._C._dispatch_keys(sample).raw_repr()) - 1

    def traits_of(dtype: torch.dtype = torch.uint8, device: str = "cpu", **policy: Any) -> int:
        wrapper = torch_private.make_wrapper_subclass(_Wrapper, (2,), dtype=dtype, device=device, **policy)
        return _words(wrapper._cdata, traits + 1)[traits]

    usual = traits_of()
    custom = [traits_of(**policy) & ~usual for policy in _POLICIES]
    differing = {usual, traits_of(dtype=torch.int8), traits_of(device="meta"), traits_of(device="cpu:1")}
    has_sizes = _words(sample._cdata, traits)[ndim:][: 1 + 2 * _INLINE_DIMS] == [5, *_SHAPE, *_STRIDES]
    if not (has_sizes and all(custom) and len(differing) == 4):
        return None
    method: Any = ctypes.cast(ctypes.CDLL(torch._C.__file__)[_REQUIRES_GRAD], ctypes.c_void_p).value
    flags = functools.reduce(operator.or_, custom)
    return LayoutPlaces(implementation, ndim, ndim + 1 + _INLINE_DIMS, traits, flags, method)


def _search_memory(word_count: int) -> MemoryPlaces | None:
    whole = torch.empty(_STORAGE_SIZE, dtype=torch.uint8, device="cpu")
    sample, storage = whole[_OFFSET:], whole.untyped_storage()
    # Of these, only the last has a version counter of its own.
    columns = enumerate(zip(*(_words(t._cdata, word_count) for t in (sample, whole[_OFFSET:], sample.data))))
    # The first two words are C++'s table of methods and the count of references.
    (counter,) = (place for place, (a, b, c) in columns if place > 1 and a == b != c and a and c)
    halves = (ctypes.c_uint32 * 6).from_address(_words(sample._cdata, word_count)[counter])
    before = list(halves)
    torch.autograd.graph.increment_version(sample)
    (version,) = (place for place, (old, new) in enumerate(zip(before, halves)) if new == old + 1)
    in_storage = _words(storage._cdata, 8)
    data, owner = (place for place, word in enumerate(in_storage) if word == storage.data_ptr())
    in_tensor = _find(sample, storage._cdata), _find(sample, _OFFSET), counter
    return MemoryPlaces(*in_tensor, data, owner, in_storage.index(_STORAGE_SIZE), version)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _find(tensor: torch.Tensor, word: int) -> int:
    """It reads no further than it must, since the object's size is unknown."""
    return operator.indexOf((ctypes.c_uint64 * 32).from_address(tensor._cdata), word)
