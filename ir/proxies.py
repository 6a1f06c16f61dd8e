"""The values of a trace. A proxy describes a value and is assigned once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from sferic.ir.layout import Layout
from sferic.ir.sizes import Shape, Size


class Proxy:
    """A value that exists when the trace runs. Proxies are compared by identity.

    `hint` is the user's name for the value, if any. The first trace to hold a proxy gives it its `name`.
    """

    __slots__ = ("hint", "name")
    prefix = "v"

    def __init__(self, hint: str | None = None) -> None:
        self.hint = hint
        self.name = ""

    def describe(self) -> str | None:
        """What a printed trace says about the value."""
        return None

    def __repr__(self) -> str:
        description = self.describe()
        return (self.name or self.hint or self.prefix) + (f': "{description}"' if description else "")


class NumberProxy(Proxy):
    """A variable: an int or a float that Symbolic numbers are made of.

    It is an input, a size of one, or read from a tensor's data. A line that needs it has it among its
    `variables`, and a nested trace among its arguments.
    """

    __slots__ = ("is_from_data",)
    prefix = "n"

    def __init__(self, hint: str, is_from_data: bool = False) -> None:
        super().__init__(hint)
        self.is_from_data = is_from_data


class Storage:
    """The identity of a block of memory. Tensors with the same Storage are views of each other.

    Inputs each have their own, yet may overlap when the trace runs: see `may_alias`.
    """

    __slots__ = ("is_input", "nbytes")

    def __init__(self, nbytes: Size, is_input: bool = False) -> None:
        self.nbytes = nbytes
        self.is_input = is_input

    def may_alias(self, others: set[Storage]) -> bool:
        return self in others or (self.is_input and any(other.is_input for other in others))


class TensorProxy(Proxy):
    """A tensor: its layout, and the storage that it lives in."""

    __slots__ = ("layout", "storage")
    prefix = "t"

    def __init__(self, layout: Layout, storage: Storage | None = None, hint: str | None = None) -> None:
        super().__init__(hint)
        self.layout = layout
        self.storage = storage or Storage((layout.offset + layout.span) * layout.dtype.itemsize)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    def numel(self) -> Size:
        return self.layout.numel

    def describe(self) -> str:
        return str(self.layout)


class OpaqueTensorProxy(TensorProxy):
    """A sparse, quantized or nested tensor, which only torch's own operators can read.

    Its layout tells only its device, and whether its dtype can have gradients. A trace asks it for its sizes.
    """

    __slots__ = ("kind",)

    def __init__(self, example: torch.Tensor, is_input: bool = False) -> None:
        dtype = torch.uint8 if example.is_quantized else example.dtype
        super().__init__(Layout.contiguous((), dtype, example.device), Storage(dtype.itemsize, is_input))
        self.kind = opaque_kind(example)

    def describe(self) -> str:
        return str(self.kind)


def opaque_kind(tensor: torch.Tensor) -> str | None:
    """All that a trace assumes about such a tensor, or None for a dense one."""
    if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized):
        return None
    form = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
    return f"{tensor.device} {form} {tensor.dtype}, {tensor.dim()} dimensions".replace("torch.", "")


class SubclassTensorProxy(Proxy):
    """An instance of a tensor wrapper subclass, whose data lives in its `inner` tensors.

    `attributes` are its other attributes. `construction` is the call that makes it when the trace runs,
    if the class has one that is known to give the same instance.
    """

    __slots__ = ("attributes", "cls", "construction", "inner", "layout")
    prefix = "t"

    def __init__(self, cls: type, layout: Layout, inner: dict[str, Any], attributes: dict[str, Any]) -> None:
        super().__init__()
        self.cls, self.layout, self.inner, self.attributes = cls, layout, inner, attributes
        self.construction: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device"):
            return getattr(self.layout, name)
        if name not in self.__slots__ and name in (members := self.attributes | self.inner):
            return members[name]
        raise AttributeError(name)

    def describe(self) -> str:
        return f"{self.cls.__name__} {self.layout}"


def with_inner(proxies: Iterable[Proxy]) -> list[Proxy]:
    """The proxies, each followed by those of its inner tensors, at any depth."""
    found = []
    for proxy in proxies:
        found.append(proxy)
        if isinstance(proxy, SubclassTensorProxy):
            found += with_inner(proxy.inner.values())
    return found
