"""Torch functions that do something other than call operators, by name."""

from __future__ import annotations

from sferic.ir.reasons import Reason

# These answer from the layout and from `requires_grad`, which are guarded.
QUERIES = frozenset(
    {
        *(
            "shape",
            "size",
            "dim",
            "ndim",
            "ndimension",
            "numel",
            "nelement",
            "__len__",
            "stride",
            "dim_order",
        ),
        *("dtype", "element_size", "itemsize", "nbytes", "type", "result_type", "can_cast", "promote_types"),
        *("device", "get_device", "layout", "names", "has_names", "requires_grad", "storage_offset"),
        *(
            "is_contiguous",
            "is_floating_point",
            "is_complex",
            "is_signed",
            "is_conj",
            "is_neg",
            "is_same_size",
        ),
        *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_mtia", "is_ipu", "is_maia"),
        *(
            "is_sparse",
            "is_sparse_csr",
            "is_nested",
            "is_quantized",
            "is_mkldnn",
            "is_vulkan",
            "is_inference",
        ),
        *("dense_dim", "sparse_dim", "is_leaf", "__hash__", "_parse_to", "_has_compatible_shallow_copy_type"),
        *("_set_grad_enabled", "_assert", "broadcast_shapes", "_is_zerotensor"),
        *("sym_min", "sym_max", "sym_int", "sym_float", "sym_not", "sym_ite", "sym_sum"),
    }
)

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
VALUE_READS = frozenset(
    {"item", "tolist", "__bool__", "is_nonzero", "__int__", "__float__", "__index__", "__complex__"}
)

# These copy nested lists, reading any tensor in them without an operator.
CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})

_REFUSALS = {
    Reason.HANDS_OUT_MEMORY: (
        *("numpy", "__array__", "data_ptr", "const_data_ptr", "storage", "untyped_storage", "_typed_storage"),
        *("__dlpack__", "__cuda_array_interface__", "__reduce_ex__", "__deepcopy__", "share_memory_"),
        *("apply_", "map_", "map2_", "is_shared", "is_pinned", "is_set_to", "_cdata"),
    ),
    Reason.FORMATS_TENSOR: ("__repr__", "__str__"),
    Reason.USES_GRAPH: (
        *(
            "backward",
            "grad",
            "grad_fn",
            "register_hook",
            "register_post_accumulate_grad_hook",
            "retain_grad",
        ),
        *("retains_grad", "_base", "_version", "_is_view", "output_nr", "_backward_hooks", "detach_"),
    ),
}
REFUSED = {name: reason for reason, names in _REFUSALS.items() for name in names}
