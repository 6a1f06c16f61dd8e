"""The tensor that a traced program holds in place of a proxy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.private import torch_private
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbolic.nodes import to_torch


class StandIn(torch.Tensor):
    """A real tensor object with no data.

    Torch's argument parsing, autograd and autocast treat it like any other, so none of them is
    modelled here. An operator that changes a tensor's shape in place points it at another proxy.
    To the program it passes for an instance of `sferic_class`, which has no `__torch_dispatch__`.
    """

    __slots__ = ("sferic_class", "sferic_proxy")
    sferic_proxy: TensorProxy
    sferic_class: type
    __torch_function__ = torch_private.disabled_torch_function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `super()` accepts it in the methods of that class."""
        cls = getattr(self, "sferic_class", torch.Tensor)
        return StandIn if cls in (torch.Tensor, torch.nn.Parameter) else cls

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a traced tensor outside its trace")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.sferic_proxy!r})"


def stand_in_for(proxy: TensorProxy) -> StandIn:
    layout, nbytes = proxy.layout, proxy.storage.nbytes
    if layout.symbolic_parts():
        layout = layout.evaluated(to_torch)
    tensor = torch_private.make_wrapper_subclass(
        StandIn,
        layout.shape,
        strides=layout.strides,
        storage_offset=layout.offset,
        dtype=layout.dtype,
        device=layout.device,
        storage_size=to_torch(nbytes),
    )
    if layout.conj or layout.neg:
        torch_private.set_lazy_bits(tensor, layout.conj, layout.neg)
    tensor.sferic_proxy, tensor.sferic_class = proxy, torch.Tensor
    return tensor


def is_ordinary(value: Any) -> bool:
    """Whether it is a stand-in that a new one for its proxy could replace."""
    if type(value) is not StandIn or vars(value):
        return False
    return value.sferic_class is torch.Tensor and type(value.sferic_proxy) is TensorProxy


def class_of(tensor: Any) -> type:
    """As the program sees it."""
    return tensor.sferic_class if type(tensor) is StandIn else type(tensor)


class _FromEarlierOperations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        return None, None


def like_input(make: Callable[[Any], Any], proxy: Any, real: torch.Tensor) -> Any:
    """`make(proxy)`, as a tensor that autograd regards as it does `real`."""
    with torch.inference_mode(real.is_inference()):
        if real.is_leaf:
            return make(proxy).requires_grad_(real.requires_grad)
        with torch.enable_grad():
            return _FromEarlierOperations.apply(torch.empty(0, requires_grad=True), lambda: make(proxy))


def retarget(tensor: StandIn, proxy: TensorProxy) -> None:
    """Give a stand-in another proxy and that proxy's shape. Call this below autograd."""
    layout = proxy.layout.evaluated(to_torch)
    memory = stand_in_for(proxy).untyped_storage()
    torch_private.set_metadata(tensor, memory, layout.offset, layout.shape, layout.strides)
    tensor.sferic_proxy = proxy
