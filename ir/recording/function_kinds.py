"""Torch functions that do something other than call operators, by name."""

from __future__ import annotations

from sferic.ir.private import torch_private
from sferic.ir.reasons import Reason


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These answer from the layout and from `requires_grad`, which are guarded.
QUERIES = torch_private.QUERIES | _names(
    """
    shape size dim ndim ndimension numel nelement __len__ stride dim_order storage_offset
    is_contiguous is_same_size broadcast_shapes dense_dim sparse_dim names has_names
    dtype element_size itemsize nbytes type result_type can_cast promote_types
    is_floating_point is_complex is_signed is_conj is_neg
    device get_device is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_ipu is_maia is_vulkan
    layout is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    requires_grad is_leaf is_inference __hash__
    sym_min sym_max sym_int sym_float sym_not sym_ite sym_sum
    """
)

# For an opaque tensor, its stand-in answers the first of these, and its kind settles the second.
ABOUT_AUTOGRAD = _names("requires_grad requires_grad_ detach_ is_leaf is_inference __hash__") | {
    torch_private.VERSION
}
FACTS = _names(
    """
    dim ndim ndimension dtype element_size itemsize is_floating_point is_complex device get_device
    is_cpu is_cuda is_meta layout is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    """
)
WRITING_OPERATORS = _names("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__")

# Reading one of these from an input makes the trace depend on more than its layout.
PROPERTY_GUARDS = {
    "storage_offset": "storage_offset",
    "as_strided": "storage_offset",
    "as_strided_": "storage_offset",
    "as_strided_copy": "storage_offset",
    "as_strided_scatter": "storage_offset",
    "is_leaf": "is_leaf",
    "is_inference": "is_inference",
}

# These turn a tensor into a Python value, and become guarded exits.
VALUE_READS = _names("item tolist __bool__ is_nonzero __int__ __float__ __index__ __complex__")

# These copy nested lists, reading any tensor in them without an operator.
CONSTRUCTORS = _names("tensor as_tensor asarray new_tensor new")

_HAND_OUT_MEMORY = torch_private.MEMORY_ACCESSORS | _names(
    """
    numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr const_data_ptr storage untyped_storage
    __reduce_ex__ __deepcopy__ share_memory_ apply_ map_ map2_ is_shared is_pinned is_set_to
    """
)
_USE_THE_GRAPH = torch_private.GRAPH_ACCESSORS | _names(
    """
    backward grad grad_fn output_nr
    register_hook register_post_accumulate_grad_hook retain_grad retains_grad
    """
)
REFUSED = (
    dict.fromkeys(_HAND_OUT_MEMORY, Reason.HANDS_OUT_MEMORY)
    | dict.fromkeys(("__repr__", "__str__"), Reason.FORMATS_TENSOR)
    | dict.fromkeys(_USE_THE_GRAPH, Reason.USES_GRAPH)
)
