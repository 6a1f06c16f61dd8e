"""The private names of torch's flex attention. Its module is slow to import, so they are known by name."""

from __future__ import annotations

from typing import Any

from sferic.ir.private.binding import optional, watched

MODULE = "torch.nn.attention.flex_attention"
Operator = watched("torch._ops.HigherOrderOperator")
safe_softmax = optional("torch.ops.aten._safe_softmax.default", "flex attention runs eagerly")

# Functions of the module.
DENSE_BLOCKS, LISTS_OF_BLOCKS = "_ordered_to_dense", "_dense_to_ordered"
KIND_OF_FUNCTION, EMPTY_BLOCK_MASK = "_get_mod_type", "_create_empty_block_mask"
# Keys of the operator's options.
WANTS_LOGSUMEXP, WANTS_MAXIMUM = "OUTPUT_LOGSUMEXP", "OUTPUT_MAX"


def is_function(fn: Any, name: str) -> bool:
    return getattr(fn, "__module__", None) == MODULE and getattr(fn, "__qualname__", None) == name


def is_operator(fn: Any) -> bool:
    return fn.name() == "flex_attention"


def marks_static(fn: Any) -> bool:
    """Whether a Python function is the hint to torch.compile that a size does not change."""
    return fn.__name__ == "mark_static" and fn.__module__ == "torch._dynamo.decorators"


def takes_scores(kind: Any) -> bool:
    """For a result of `KIND_OF_FUNCTION`."""
    return kind.name == "SCORE_MOD"


def has_blocks_for_backward(block_mask: tuple[Any, ...]) -> bool:
    return block_mask[7] is not None
