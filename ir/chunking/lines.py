"""Write new lines with ATen's operators. The layouts are worked out here, so that no size gets a guard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.aten.operators import bind_operator
from sferic.ir.decompositions.value import compute_dtype
from sferic.ir.layout import Layout, contiguous_strides
from sferic.ir.passes.rewriting import Substitution, swap_proxies
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, are_same, identity, is_one, surely
from sferic.ir.symbols import BoundSymbol, Effect
from sferic.ir.tree import signature

aten = torch.ops.aten


def is_contiguous(x: TensorProxy) -> bool:
    strides = zip(x.shape, x.strides, contiguous_strides(x.shape))
    return all(is_one(size) or surely(stride, "==", expected) for size, stride, expected in strides)


def _bind_copy(x: TensorProxy, output: TensorProxy) -> BoundSymbol:
    return bind_operator(aten.clone.default, (x,), {"memory_format": torch.contiguous_format}, output)


class Lines:
    """They run in the mode of `like`. An operator that is asked for twice is written once.

    With `is_saved`, no later pass computes them again, or takes their results for those of other lines.
    """

    def __init__(self, like: BoundSymbol, is_saved: bool = False) -> None:
        self._lines: list[BoundSymbol] = []
        self.location = like.location
        self._mode = like.mode and like.mode._replace(grad=False, autocast=(), is_saved=is_saved)
        self._device = like.results[0].device  # type: ignore[attr-defined]
        self._known: dict[Any, Any] = {}
        self._makers: dict[TensorProxy, BoundSymbol] = {}
        self._renaming = Substitution()

    def finished(self) -> list[BoundSymbol]:
        return [*map(self._renaming.apply, self._lines)]

    def _write(self, line: BoundSymbol) -> None:
        self._lines.append(line.replace(mode=self._mode, location=self.location))

    def add(self, line: BoundSymbol) -> Any:
        key = line.sym, signature((line.args, line.kwargs), id)
        if key not in self._known:
            self._write(line)
            self._makers.update(dict.fromkeys(line.results, line))  # type: ignore[arg-type]
            self._known[key] = line.output
        return self._known[key]

    def call(self, op: Any, *args: Any, output: Any, **kwargs: Any) -> Any:
        return self.add(bind_operator(op, args, kwargs, output))

    def tensor(self, shape: Sequence[Size], dtype: torch.dtype) -> TensorProxy:
        return TensorProxy(Layout.contiguous(shape, dtype, self._device))

    def again(self, op: BoundSymbol, given: Mapping[Any, Any]) -> TensorProxy:
        """An operator with one result, on other operands of the same layouts."""
        storages = {p.storage: given.get(p, p).storage for p in op.operands}  # type: ignore[attr-defined]
        swapped = {**given, op.output: TensorProxy(op.output.layout, storages.get(op.output.storage))}
        return self.add(swap_proxies(op, lambda proxy: swapped.get(proxy, proxy)))

    def define(self, result: TensorProxy, value: TensorProxy) -> None:
        """Give a contiguous tensor of the trace a value that has as many elements."""
        value = self.reshape(self.to(value, result.dtype), result.shape)
        is_free = value in self._makers and self._renaming(value) is value and not self._makers[value].is_view
        # Sizes that are equal only by a guard would hide from a kernel what it knows about the chunks.
        is_alike = [*map(identity, value.shape)] == [*map(identity, result.shape)]
        if is_free and is_alike and value.layout.is_same(result.layout):
            self._renaming.replace(value, result)
        else:
            self._write(_bind_copy(value, result))

    # ----- New tensors, all contiguous

    def pointwise(self, op: Any, *args: Any, dtype: torch.dtype | None = None) -> TensorProxy:
        """The first tensor gives the shape, and by default the last one gives the dtype."""
        tensors = [arg for arg in args if isinstance(arg, TensorProxy)]
        return self.call(op, *args, output=self.tensor(tensors[0].shape, dtype or tensors[-1].dtype))

    def full(self, shape: Sequence[Size], value: Any, dtype: torch.dtype) -> TensorProxy:
        output = self.tensor(shape, dtype)
        return self.call(aten.full.default, [*shape], value, dtype=dtype, device=self._device, output=output)

    def to(self, x: TensorProxy, dtype: torch.dtype) -> TensorProxy:
        if x.dtype is dtype:
            return x
        x = x if x.layout.is_dense else self.contiguous(x)
        output = TensorProxy(x.layout.packed()._replace(dtype=dtype))
        return self.call(aten._to_copy.default, x, dtype=dtype, output=output)

    def copy(self, x: TensorProxy) -> TensorProxy:
        return self.add(_bind_copy(x, self.tensor(x.shape, x.dtype)))

    def contiguous(self, x: TensorProxy) -> TensorProxy:
        return x if is_contiguous(x) else self.copy(x)

    def sum(self, x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
        output = self.tensor(
            [size for dim, size in enumerate(x.shape) if dim not in dims], compute_dtype(x.dtype)
        )
        return self.call(aten.sum.dim_IntList, x, [*dims], dtype=output.dtype, output=output)

    def mm(self, a: TensorProxy, b: TensorProxy) -> TensorProxy:
        return self.call(aten.mm.default, a, b, output=self.tensor((a.shape[0], b.shape[1]), a.dtype))

    # ----- Views

    def _view(self, op: Any, x: TensorProxy, *args: Any, **layout: Any) -> TensorProxy:
        return self.call(op, x, *args, output=TensorProxy(x.layout._replace(**layout), x.storage))

    def rows(self, x: TensorProxy, start: Size, count: Size) -> TensorProxy:
        """Marked so that no kernel reads through it. With `start` built in, each chunk would need its own."""
        layout = x.layout._replace(shape=(count, *x.shape[1:]), offset=x.layout.offset + start * x.strides[0])
        line = bind_operator(
            aten.slice.Tensor, (x, 0, start, start + count), {}, TensorProxy(layout, x.storage)
        )
        return self.add(line.replace(effects=Effect.RAISES))

    def reshape(self, x: TensorProxy, shape: Sequence[Size]) -> TensorProxy:
        if are_same(x.shape, shape):
            return x
        x = self.contiguous(x)
        return self._view(aten.view.default, x, [*shape], shape=(*shape,), strides=contiguous_strides(shape))

    def permute(self, x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
        if [*dims] == sorted(dims):
            return x
        shape, strides = (tuple(numbers[dim] for dim in dims) for numbers in (x.shape, x.strides))
        return self._view(aten.permute.default, x, [*dims], shape=shape, strides=strides)

    def t(self, x: TensorProxy) -> TensorProxy:
        return self._view(aten.t.default, x, shape=x.shape[::-1], strides=x.strides[::-1])

    def expand(self, x: TensorProxy, shape: Sequence[Size]) -> TensorProxy:
        if are_same(x.shape, shape):
            return x
        own = [0 if is_one(size) else stride for size, stride in zip(x.shape, x.strides)]
        strides = (*[0] * (len(shape) - x.ndim), *own)
        return self._view(aten.expand.default, x, [*shape], shape=(*shape,), strides=strides)

    def narrow(self, x: TensorProxy, dim: int, start: Size, length: Size, step: Size = 1) -> TensorProxy:
        shape, strides = [*x.shape], [*x.strides]
        shape[dim], strides[dim] = length, strides[dim] * step
        layout = {
            "shape": (*shape,),
            "strides": (*strides,),
            "offset": x.layout.offset + start * x.strides[dim],
        }
        return self._view(aten.slice.Tensor, x, dim, start, start + length * step, step, **layout)

    def matrix(self, x: TensorProxy) -> TensorProxy:
        """Of a batch in which all are the same."""
        return x if x.ndim == 2 else self.add(prims.view.bind(x, x.shape[1:], x.strides[1:], 0))
