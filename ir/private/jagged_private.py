"""The private names of torch's jagged nested tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_MODULE = "torch.nested._internal.nested_tensor"

VALUES, OFFSETS, LENGTHS, RAGGED_DIM = "_values", "_offsets", "_lengths", "_ragged_idx"
# Empty tensors, whose first size is the length of the shortest or the longest row.
EXTREMES = {"_min_seqlen_tensor": "min_seqlen", "_max_seqlen_tensor": "max_seqlen"}
MEMBERS = (VALUES, OFFSETS, LENGTHS, RAGGED_DIM, *EXTREMES)

# Names of ATen operators.
PAD_ROWS, JOIN_ROWS = "_jagged_to_padded_dense_forward", "_padded_dense_to_jagged_forward"

_ROLES = {"_nt_view_dummy": "dummy", "NestedTensor.offsets": OFFSETS, "NestedTensor.lengths": LENGTHS}

# What C++ asks of a class that keeps its own sizes.
_LAYOUT_QUERIES = {
    "dim",
    "numel",
    "layout",
    "sym_size",
    "sym_numel",
    "sym_stride",
    "sym_storage_offset",
    "is_contiguous",
    "sym_is_contiguous",
    "is_non_overlapping_and_dense",
}


def is_jagged_class(cls: type) -> bool:
    return cls.__name__ == "NestedTensor" and cls.__module__ == _MODULE


def is_jagged(value: Any) -> bool:
    return is_jagged_class(type(value))


def is_ragged_size(value: Any) -> bool:
    """Whether this is the `j1` in a jagged tensor's shape, which stands for one tensor of offsets."""
    return type(value) is torch.SymInt and value.node.is_nested_int()


def is_layout_query(op: Any) -> bool:
    return op.overloadpacket.__name__ in _LAYOUT_QUERIES


def _module() -> Any:
    import torch.nested._internal.nested_tensor

    return sys.modules[torch.nested._internal.nested_tensor.__name__]


def build(parts: dict[str, Any]) -> Any:
    """From values for `MEMBERS`, of which only the first two are needed."""
    cache = {key: parts[name] for name, key in EXTREMES.items() if parts.get(name) is not None}
    return _module().NestedTensor(
        parts[VALUES],
        parts[OFFSETS],
        lengths=parts.get(LENGTHS),
        _ragged_idx=parts.get(RAGGED_DIM, 1),
        _metadata_cache=cache,
    )


def dummy() -> Any:
    """Torch passes this to operators that make a jagged tensor from plain ones, to reach the class."""
    return _module()._nt_view_dummy()


def role_of(fn: Any) -> str | None:
    """For the few Python functions of the class's module that tracing has to know."""
    return _ROLES.get(fn.__qualname__) if fn.__module__ == _MODULE else None


def is_dummy(value: Any) -> bool:
    return is_jagged(value) and value is _module()._dummy_instance


def longest_row(tensor: Any) -> Any:
    """Without the cached length, a bound on it."""
    known = tensor._maybe_max_seqlen
    return tensor._values.shape[tensor._ragged_idx - 1] if known is None else known


def from_padded(padded: torch.Tensor, like: Any) -> Any:
    """For a `like` that is ragged in its second dimension."""
    extremes = like._maybe_min_seqlen, like._maybe_max_seqlen
    return _module().nested_from_padded(padded, like._offsets, 1, *extremes, like._values.shape[0])


def is_decomposed(op: Any) -> bool:
    """Whether the class has no rule for the operator, and falls back on its composite kernel."""
    from torch.nested._internal.ops import JAGGED_OPS_TABLE

    return op not in JAGGED_OPS_TABLE and torch.Tag.pointwise not in op.tags


@contextmanager
def taking_symbolic_sizes() -> Iterator[None]:
    """Adapt two of torch's functions. On real tensors they do the same, so other threads notice nothing."""
    module = _module()
    node = module.NestedIntNode
    find_extreme, multiply = module._get_sdpa_extreme_seqlen, node.mul
    # Torch's has an `int(...)`, which would fix a row's length.
    module._get_sdpa_extreme_seqlen = lambda reduce, lengths: reduce(lengths).item()
    # A ragged size can only be multiplied by a constant.
    node.mul = lambda j, n: multiply(j, n if n.is_constant() else j.wrap_int(n.guard_int("", 0)))
    try:
        yield
    finally:
        module._get_sdpa_extreme_seqlen, node.mul = find_extreme, multiply
