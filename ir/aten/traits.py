"""What is known about each ATen operator beyond its schema and its tags: one row for each.

An operator without a row, unless it is a view or is tagged pointwise, gets the cautious answers. It may raise
on some values, so it runs even if its result is unused, and it is never given made-up integers.
"""

from __future__ import annotations

import enum
import functools

import torch

from sferic.ir.private.torch_private import OpOverload, overload_name


class Trait(enum.Flag):
    NONE = 0
    NEVER_RAISES = enum.auto()  # if it accepts some tensors, it accepts any others with the same layouts
    SAFE_ON_ZEROS = enum.auto()  # it does not trust integer operands to be valid pivots, offsets or lengths
    VIEW = enum.auto()  # its results are other looks at its operand's memory
    POINTWISE = enum.auto()  # an element of its result depends on its operands at that place alone
    PRODUCT = enum.auto()  # multiplies its last two operands as matrices
    DIVIDES = enum.auto()  # raises on an integer divisor of zero, and on nothing else
    FILLS = enum.auto()  # raises if its dtype cannot hold the number in its last operand, and on nothing else
    CHECKS_INDICES = enum.auto()  # raises on a bad index, and on no other values
    SHAPE_FROM_DATA = enum.auto()
    UPDATES_STATISTICS = enum.auto()  # writes its running mean and variance, whatever its schema says
    ASSERTS_ON_ZEROS = enum.auto()  # after which a process can no longer use its GPU


_TOTAL = Trait.NEVER_RAISES | Trait.SAFE_ON_ZEROS

# A name covers all overloads and the form that works in place. A `*` in front stands for any beginning.
_ROWS: list[tuple[Trait, str]] = [
    (_TOTAL | Trait.VIEW, "_unsafe_view"),
    (_TOTAL | Trait.POINTWISE, "copy zero rsub tril triu gelu hardswish"),
    (_TOTAL | Trait.POINTWISE | Trait.FILLS, "fill masked_fill"),
    (_TOTAL | Trait.POINTWISE | Trait.DIVIDES, "div floor_divide remainder fmod"),
    (Trait.SAFE_ON_ZEROS | Trait.POINTWISE, "mvlgamma"),
    (Trait.SAFE_ON_ZEROS, "linspace logspace"),
    (Trait.NEVER_RAISES | Trait.PRODUCT, "mm addmm bmm baddbmm"),
    # Making and moving
    (
        _TOTAL,
        "arange linspace.default logspace.default eye full ones zeros scalar_tensor "
        "empty empty_strided empty_permuted "
        "new_full new_ones new_zeros new_empty new_empty_strided full_like ones_like zeros_like empty_like "
        "_efficientzerotensor lift_fresh_copy _to_copy cat stack repeat flip roll constant_pad_nd "
        "unsafe_split unsafe_split_with_sizes split_with_sizes_copy slice_scatter select_scatter",
    ),
    (
        Trait.NEVER_RAISES,
        "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
        "replication_pad3d pixel_shuffle pixel_unshuffle im2col col2im diag_embed complex polar",
    ),
    # Reductions and scans
    (_TOTAL, "sum cumsum any all max min amax amin isin sort _int_mm"),
    (
        Trait.NEVER_RAISES,
        "aminmax argmax argmin prod cumprod mean var var_mean std std_mean logsumexp linalg_vector_norm topk "
        "logcumsumexp _logcumsumexp _softmax _safe_softmax _log_softmax mv addmv dot",
    ),
    # Layers
    (
        Trait.NEVER_RAISES,
        "convolution native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface "
        "_native_batch_norm_legit _native_batch_norm_legit_no_training "
        "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d "
        "_adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d "
        "upsample_nearest3d upsample_trilinear3d "
        "upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d "
        "glu _prelu_kernel log_sigmoid_forward mse_loss huber_loss smooth_l1_loss "
        "binary_cross_entropy_with_logits _scaled_mm "
        "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    ),
    (Trait.NEVER_RAISES | Trait.UPDATES_STATISTICS, "native_batch_norm cudnn_batch_norm miopen_batch_norm"),
    (Trait.NEVER_RAISES | Trait.UPDATES_STATISTICS, "batch_norm_update_stats"),
    (
        Trait.UPDATES_STATISTICS,
        "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    ),
    # Random numbers whose parameters are not tensors
    (
        Trait.NEVER_RAISES,
        "rand rand_like randn randn_like randint randint_like randperm random uniform exponential "
        "native_dropout bernoulli.float bernoulli.p",
    ),
    (
        Trait.SAFE_ON_ZEROS | Trait.CHECKS_INDICES,
        "embedding index index_select gather take nll_loss_forward nll_loss2d_forward index_put "
        "_index_put_impl index_copy index_add index_fill index_reduce scatter scatter_add scatter_reduce put",
    ),
    (
        Trait.SHAPE_FROM_DATA,
        "_unique unique_dim_consecutive _pack_padded_sequence segment_reduce linalg_lstsq",
    ),
    (Trait.ASSERTS_ON_ZEROS, "multinomial _assert_async _functional_assert_async"),
    # A gradient formula's operands have passed the checks of the forward operator.
    (Trait.NEVER_RAISES, "*_backward *_backward_data"),
]

TABLE = {name: row for row, names in _ROWS for name in names.split()}


@functools.cache
def operator_name(op: OpOverload) -> str:
    return op.name().partition("::")[2].partition(".")[0]


@functools.cache
def table_keys(op: OpOverload) -> tuple[str, ...]:
    """The names under which a table may list an operator, the more exact first. None outside ATen."""
    name = operator_name(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    return (f"{name}.{overload_name(op)}", name) if op.namespace == "aten" else ()


@functools.cache
def traits(op: object) -> Trait:
    """No traits for anything but an operator of torch's dispatcher."""
    if not isinstance(op, OpOverload):
        return Trait.NONE
    found = _TOTAL | Trait.VIEW if op.is_view else Trait.NONE
    if torch.Tag.dynamic_output_shape in op.tags:
        found |= Trait.SHAPE_FROM_DATA
    if op.namespace != "aten":
        return found | Trait.SAFE_ON_ZEROS  # it is tried on meta tensors
    keys = table_keys(op)
    endings = (key for key in TABLE if key[0] == "*" and keys[-1].endswith(key[1:]))
    if torch.Tag.pointwise in (*op.tags, *_tags_of_functional_form(op, keys[-1])):
        return found | next((TABLE[key] for key in keys if key in TABLE), _TOTAL) | Trait.POINTWISE
    return found | next((TABLE[key] for key in (*keys, *endings) if key in TABLE), Trait.NONE)


def _tags_of_functional_form(op: OpOverload, name: str) -> list[torch.Tag]:
    """Torch tags `gt`, and not `gt_`."""
    packet = getattr(torch.ops.aten, name, None)
    return getattr(getattr(packet, overload_name(op), None), "tags", [])
