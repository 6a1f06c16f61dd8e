"""Make the views and copies that bring a template's factors into shape, as operators of the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.aten.operators import bind_operator
from sferic.ir.decompositions.registry import decompose_with
from sferic.ir.decompositions.value import NoDecomposition
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape
from sferic.ir.symbols import BoundSymbol, Symbol

aten = torch.ops.aten


class Look(NamedTuple):
    """A view that is yet to be made."""

    tensor: TensorProxy
    shape: Shape
    strides: Shape

    @classmethod
    def at(cls, tensor: TensorProxy) -> Look:
        return cls(tensor, tensor.shape, tensor.strides)

    @classmethod
    def channels_last(cls, images: TensorProxy) -> Look:
        return cls.at(images).permuted(0, *range(2, images.ndim), 1)

    def permuted(self, *dims: int) -> Look:
        return Look(self.tensor, tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims))

    def split(self, dim: int, outer: int, inner: int) -> Look:
        shape = (*self.shape[:dim], outer, inner, *self.shape[dim + 1 :])
        return Look(self.tensor, shape, (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:]))


class Lines:
    """Collects operators, which take their mode and place from the one that they stand for."""

    def __init__(self, like: BoundSymbol) -> None:
        self.made: list[BoundSymbol] = []
        self._context: dict[str, Any] = {"mode": like.mode, "location": like.location}

    def add(self, bound: BoundSymbol) -> Any:
        self.made.append(bound.replace(**self._context))
        return bound.output

    def view(self, look: Look) -> TensorProxy:
        return self.add(prims.view.bind(look.tensor, look.shape, look.strides, 0))

    def copy(self, look: Look, dtype: torch.dtype, widths: Sequence[int] = ()) -> Look:
        """Contiguous, with zeros around it. `widths` are as `pad` takes them."""
        x, shape = self.view(look), list(look.shape)
        for position, width in enumerate(widths):
            shape[-1 - position // 2] += width
        if any(widths):
            padded = TensorProxy(Layout.contiguous(shape, x.dtype, x.device))
            x = self.add(bind_operator(aten.constant_pad_nd.default, (x, list(widths), 0), {}, padded))
        copied = TensorProxy(Layout.contiguous(shape, dtype, x.device))
        options = {"dtype": dtype, "memory_format": torch.contiguous_format}
        return Look.at(self.add(bind_operator(aten._to_copy.default, (x,), options, copied)))

    def multiply(self, symbol: Symbol, rule: Any, args: Sequence[Any], result: TensorProxy) -> None:
        """The symbol's function also takes the result's outline. The rule spells it in prims."""
        outline = {"shape": result.shape, "strides": result.strides, "dtype": result.dtype}
        bound = BoundSymbol(symbol, tuple(args), outline, result, **self._context)
        if not (parts := decompose_with(rule, bound)):
            raise NoDecomposition
        self.made.append(bound.replace(subsymbols=parts))
