"""Find the paths between convolutions, along which a tensor's layout is free to change."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.ir.aten.traits import Trait, table_keys, traits
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.sizes import Symbolic, is_zero
from sferic.ir.symbols import BoundSymbol, Effect, Level
from sferic.ir.tree import leaves


class Kind(enum.Enum):
    """How an operator treats layouts. The values that it computes never depend on them."""

    CONVOLUTION = enum.auto()
    LAYER = enum.auto()  # has its channels in dimension 1, and wants all its images alike
    POINTWISE = enum.auto()
    RESHAPING = enum.auto()  # takes any layout, and keeps each dimension in its place
    REDUCTION = enum.auto()  # takes any layout, and its result needs no particular one
    VIEW = enum.auto()


_POOLS = "avg_pool2d avg_pool3d _adaptive_avg_pool2d adaptive_max_pool2d"
_POOLS += " max_pool2d_with_indices max_pool3d_with_indices"
_RESIZES = "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d"
_PADS = (
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)


def _with_backward(names: str, prefix: str = "") -> str:
    return " ".join(f"{prefix}{name} {prefix}{name}_backward" for name in names.split())


_ROWS = [
    (Kind.CONVOLUTION, _with_backward("convolution")),
    (Kind.LAYER, _with_backward(f"native_batch_norm native_group_norm {_POOLS} {_PADS}")),
    (Kind.LAYER, _with_backward(_RESIZES, "upsample_")),
    (Kind.LAYER, "batch_norm_update_stats pixel_shuffle pixel_unshuffle"),
    (Kind.POINTWISE, "_to_copy clone _prelu_kernel"),
    (Kind.POINTWISE, "hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward"),
    (Kind.POINTWISE, "elu_backward gelu_backward silu_backward mish_backward softplus_backward"),
    (Kind.RESHAPING, "cat constant_pad_nd flip roll glu slice_backward _softmax _softmax_backward_data"),
    (Kind.RESHAPING, _with_backward("native_layer_norm _fused_rms_norm")),
    (Kind.REDUCTION, "sum mean amax amin var std var_mean std_mean linalg_vector_norm"),
    (Kind.VIEW, "permute transpose.int slice select.int split.Tensor split_with_sizes unsqueeze squeeze"),
    (Kind.VIEW, "expand alias detach view.default _unsafe_view"),
]
_KINDS = {name: kind for kind, names in _ROWS for name in names.split()}


@functools.cache
def _listed_kind(op: Any) -> Kind | None:
    listed = next((_KINDS[key] for key in table_keys(op) if key in _KINDS), None)
    return listed or (Kind.POINTWISE if op.namespace == "aten" and Trait.POINTWISE in traits(op) else None)


def kind_of(op: BoundSymbol) -> Kind | None:
    """None for an operator that must get eager's strides."""
    if op.sym.level is not Level.ATEN or op.sym.executor is not None or op.effects & ~Effect.RAISES:
        return None
    if op.writes and Trait.UPDATES_STATISTICS not in traits(op.sym.fn):
        return None
    kind = _listed_kind(op.sym.fn)
    is_plain = kind and all(map(_is_plain, (*op.operands, *op.results)))
    return kind if is_plain and not _rounds_by_layout(op) else None


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, TensorProxy) or tensor.device.type != "cpu":
        return False
    return not (tensor.layout.conj or tensor.layout.neg or (tensor.ndim > 1 and is_zero(tensor.numel())))


def _rounds_by_layout(op: BoundSymbol) -> bool:
    """Torch's kernels for the two layouts may disagree on which pixel is the nearest."""
    if not op.sym.name.startswith("upsample_nearest"):
        return False
    scales = leaves(op.args[2:], (float, Symbolic))
    is_whole = all(type(scale) is float and scale.is_integer() for scale in scales)
    return not is_whole or (op.args[0].dtype is torch.float64 and not scales)


def images_among(proxies: Iterable[Any]) -> list[TensorProxy]:
    return [p for p in proxies if isinstance(p, TensorProxy) and p.ndim >= 3]


def images_read(op: BoundSymbol) -> list[TensorProxy]:
    """A convolution's weight is not among them."""
    count = {"convolution": 1, "convolution_backward": 2}.get(op.sym.name)
    return images_among(op.operands if count is None else op.args[:count])


def images_made(op: BoundSymbol) -> list[TensorProxy]:
    return images_among(op.output[:1] if op.sym.name == "convolution_backward" else op.results)


class Paths:
    """A path ends at memory that is written to, since there can be no second copy of that."""

    def __init__(self, kinds: dict[BoundSymbol, Kind], written: Collection[Storage]) -> None:
        self._kinds, self._written = kinds, written
        operators = list(kinds)
        after = self._reached(operators, images_read, images_made)
        self.before_convolutions = self._reached(operators[::-1], images_made, images_read)
        self.convolutions = {
            op
            for op, kind in kinds.items()
            if kind is Kind.CONVOLUTION
            if after.intersection(images_read(op)) or self.before_convolutions.intersection(images_made(op))
        }

    def _reached(
        self,
        operators: Sequence[BoundSymbol],
        entries: Callable[[BoundSymbol], list[TensorProxy]],
        exits: Callable[[BoundSymbol], list[TensorProxy]],
    ) -> set[TensorProxy]:
        reached: set[TensorProxy] = set()
        for op in operators:
            if self._kinds[op] is Kind.CONVOLUTION or reached.intersection(entries(op)):
                reached.update(image for image in exits(op) if image.storage not in self._written)
        return reached
