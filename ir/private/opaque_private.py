"""The private names of torch for sparse, quantized and nested tensors, and for packed sequences."""

from __future__ import annotations

import re

import torch

from sferic.ir.private.binding import watched

# Functions that make such a tensor from dense ones, or that only serve to.
MAKERS = re.compile(
    r"to_sparse|to_mkldnn|_?sparse_[a-z]+_tensor|quantize_per_|quantized_|_make_per_[a-z]+_quantized_tensor"
    r"|_empty_.*quantized|nested_tensor$|_nested_tensor_from_|_nested_from_padded$|_spdiags"
)
nested_tensor = watched("torch._C._nested.nested_tensor")  # which no function mode sees
PACK_SEQUENCE, PAD_SEQUENCE = "_pack_padded_sequence", "_pad_packed_sequence"
QUANTIZED_NAMESPACES = ("quantized", "_quantized")


def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Tensors that have a storage, and that hold all its data between them."""
    if tensor.layout is torch.strided:
        return [tensor]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []
