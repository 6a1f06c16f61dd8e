"""Hold tensors to the layouts that the trace relies on: what enters native code, and what executors give."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch

from sferic.ir.errors import has_plain_message
from sferic.ir.layout import Layout
from sferic.ir.private import memory_private, torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.runtime import overlap
from sferic.ir.sizes import Shape, ints
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves


class KernelIndexError(Exception):
    """As the cause of an exception, says that it is the program's fault, such as a bad index.

    Sferic then makes the call eagerly, so that the program gets eager's exception at its own line.
    """


def conform(tensor: Any, layout: Layout, source: str) -> torch.Tensor:
    """The door of native code: a tensor whose memory holds its values where the layout says.

    It is copied if it has other strides or lazy bits, or is one of torch's zero tensors, which have no
    memory. Any other difference is an error, and so is a storage that has been freed or cut short.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        found = f"a {tensor.layout} tensor" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise RuntimeError(f"{source} gave {found}, where the trace expects {layout}")
    if (tensor.shape, tensor.dtype, tensor.device) != (layout.shape, layout.dtype, layout.device):
        raise RuntimeError(f"{source} gave {Layout.of(tensor)}, where the trace expects {layout}")
    strides = tensor.stride()
    if tensor.is_meta or _has_memory(tensor, overlap.extent(tensor)) or not tensor.numel():
        has_strides = strides == layout.strides or all(
            size == 1 or a == b for size, a, b in zip(layout.shape, strides, layout.strides)
        )
        if has_strides and tensor.is_neg() is layout.neg and tensor.is_conj() is layout.conj:
            return tensor
    elif not memory_private.is_computed_on_demand(tensor):
        raise RuntimeError(
            f"{source} gave {layout} with a storage of {tensor.untyped_storage().nbytes()} bytes, "
            "which has been freed or is too small for it"
        )
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
    with torch_private.no_torch_function():
        result = torch.empty_strided(
            ints(layout.shape), ints(layout.strides), dtype=layout.dtype, device=layout.device
        )
        torch_private.set_lazy_bits(result, layout.conj, layout.neg)
        result[distinct] = tensor[distinct]
    return result


# The two quick ways through that door, for launchers. Each leaves whatever is unusual to `conform`.


def restride(
    x: torch.Tensor, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    """An operator's result as a kernel expects it. A library may choose other strides than it did before."""
    is_alike = x.stride() == strides and x.shape == shape and x.dtype is dtype
    is_plain = not (x.is_neg() or x.is_conj()) and (device is None or x.device == device)
    if is_alike and is_plain and _has_memory(x, overlap.extent(x)):
        return x
    return conform(x, Layout(shape, strides, dtype, device or x.device), "an operator")


def backed(x: torch.Tensor, extent: int = 0) -> torch.Tensor:
    """An input, for whose layout the guards vouch. `extent` is its span in bytes, if that is known."""
    return x if _has_memory(x, extent or overlap.extent(x)) else conform(x, Layout.of(x), "the caller")


class AllBacked:
    """`backed` for several tensors with these layouts, without a line of Python for each."""

    def __init__(self, layouts: Collection[Layout]) -> None:
        self._itemsizes = [layout.dtype.itemsize for layout in layouts]
        self._extents = [int(layout.span) * layout.dtype.itemsize for layout in layouts]

    def __call__(self, *tensors: torch.Tensor) -> Iterable[torch.Tensor]:
        with contextlib.suppress(RuntimeError):  # a storage without an address
            storages = list(map(torch.Tensor.untyped_storage, tensors))
            starts = map(operator.mul, map(torch.Tensor.storage_offset, tensors), self._itemsizes)
            room = map(operator.sub, map(torch.UntypedStorage.nbytes, storages), starts)
            if all(map(torch.UntypedStorage.data_ptr, storages)) and all(
                map(operator.ge, room, self._extents)
            ):
                return tensors
        return map(backed, tensors, self._extents)


def _has_memory(x: torch.Tensor, extent: int) -> bool:
    try:
        storage = x.untyped_storage()
        return storage.data_ptr() != 0 and storage.nbytes() - x.storage_offset() * x.itemsize >= extent
    except RuntimeError:  # a storage without an address
        return False


def describe_work(*bound_symbols: BoundSymbol) -> str:
    """Such as "`add`, `gelu` at model.py:12"."""
    names = dict.fromkeys(f"`{bound.sym.name}`" for bound in bound_symbols)
    location = bound_symbols[-1].location
    return ", ".join(names) + (f" at {location}" if location else "")


def blame(error: Exception, culprit: str) -> None:
    """Put the culprit in the error's message, or in a note if the message is not plain text."""
    if vars(error).setdefault("sferic_culprit", culprit) is not culprit:
        return  # one that is closer to the cause has been named
    if has_plain_message(error):
        error.args = (f"{culprit} raised: {error}",)
    else:
        error.add_note(f"{culprit} raised this")


def with_checked_results(bound: BoundSymbol, source: str) -> BoundSymbol:
    """The bound symbol, with a function that makes sure of the layouts of its results. Errors name `source`.

    Sizes of theirs that are symbolic are passed to it by the keyword `_sizes`.
    """
    fn, is_sequence = bound.sym.fn, isinstance(bound.output, (tuple, list))
    expected = [
        p if isinstance(p, TensorProxy) and p in bound.results else None for p in leaves(bound.output)
    ]
    layouts = [None if p is None else p.layout._replace(offset=0).evaluated() for p in expected]
    symbolic = {id(size): size for layout in layouts if layout for size in layout.symbolic_parts()}

    @functools.wraps(fn)
    def checked(*args: Any, _sizes: tuple[int, ...] = (), **kwargs: Any) -> Any:
        try:
            output = fn(*args, **kwargs)
        except Exception as error:
            blame(error, source)
            raise
        if not any(layouts):
            return output
        values, wanted = leaves(output), layouts
        if len(values) != len(layouts):
            raise RuntimeError(f"{source} returned {len(values)} values, and eager gives {len(layouts)}")
        if _sizes:
            value_of = dict(zip(symbolic, _sizes))
            wanted = [lay and lay.evaluated(lambda size: value_of.get(id(size), size)) for lay in layouts]
        values = [conform(value, lay, source) if lay else value for value, lay in zip(values, wanted)]
        if not is_sequence:
            return values[0]
        remaining = iter(values)
        return map_leaves(lambda _: next(remaining), bound.output)

    sizes = {"_sizes": tuple(symbolic.values())} if symbolic else {}
    return bound.replace(sym=dataclasses.replace(bound.sym, fn=checked), kwargs={**bound.kwargs, **sizes})
