"""Which elements of its target an operator overwrites, as indices that select them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.aten.operators import named_arguments
from sferic.ir.runtime.snapshots import Indices
from sferic.ir.symbols import BoundSymbol

# From the target and some of the operator's arguments. None stands for every element.
Footprint = Callable[..., Indices | None]


def view(target: torch.Tensor) -> None:
    return None


def slices(target: torch.Tensor, index: torch.Tensor, dim: int = 0) -> Indices | None:
    return [*[None] * (dim % target.ndim), index] if target.ndim else None


def scattered(target: torch.Tensor, index: torch.Tensor, dim: int) -> Indices | None:
    if not target.ndim or index.ndim != target.ndim:
        return None
    ranges = [torch.arange(size, device=index.device) for size in index.shape]
    indices = [places.view(-1, *[1] * (index.ndim - 1 - d)) for d, places in enumerate(ranges)]
    indices[dim] = index
    return indices


def numbered(target: torch.Tensor, index: torch.Tensor) -> Indices | None:
    return torch.unravel_index(index % target.numel(), target.shape) if target.numel() > 1 else None


def masked(target: torch.Tensor, mask: torch.Tensor) -> Indices | None:
    mask = mask[(None,) * (target.ndim - mask.ndim)]
    if mask.numel() <= 1 or (places := _where(mask, target)) is None:
        return None
    return [None if size == 1 else index for size, index in zip(mask.shape, places)]


def indexed(target: torch.Tensor, indices: Indices) -> Indices | None:
    found: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if (places := _where(index, target) if is_mask else [index]) is None:  # type: ignore[arg-type]
            return None
        found += places
    return found if any(index is not None for index in found) else None


def _where(mask: torch.Tensor, target: torch.Tensor) -> Sequence[torch.Tensor] | None:
    """None if the indices would outgrow the target, or need a wait for a GPU, where a copy is quicker."""
    if not mask.is_cpu or not mask.ndim or int(mask.count_nonzero()) * 8 * mask.ndim > target.nbytes:
        return None
    return mask.nonzero(as_tuple=True)


_ROWS: list[tuple[Footprint, tuple[str, ...], str]] = [
    (slices, ("index", "dim"), "index_copy_ index_add_ index_fill_ index_reduce_"),
    (slices, ("indices",), "embedding_renorm_"),
    (scattered, ("index", "dim"), "scatter_ scatter_add_ scatter_reduce_"),
    (numbered, ("index",), "put_"),
    (masked, ("mask",), "masked_fill_ masked_scatter_"),
    (indexed, ("indices",), "index_put_ _index_put_impl_"),
]
_TABLE = {name: (footprint, parameters) for footprint, parameters, names in _ROWS for name in names.split()}


def footprint_of(write: BoundSymbol) -> tuple[Footprint, list[Any]]:
    """With the arguments that it takes after the target."""
    op = write.sym.fn
    if getattr(op, "namespace", None) != "aten" or write.sym.name not in _TABLE:
        return view, []
    footprint, parameters = _TABLE[write.sym.name]
    arguments = named_arguments(op, write.args, write.kwargs)
    return footprint, [arguments[name] for name in parameters]
