"""Tensor wrapper subclasses: making one, and checking that a class keeps the flatten protocol."""

from __future__ import annotations

from typing import Any

import torch

from sferic.ir.adapters.registry import adapter_of
from sferic.ir.errors import BrokenSubclassError
from sferic.ir.layout import Layout
from sferic.ir.printer import Printer, is_plain_name
from sferic.ir.private import distributed_private, torch_private
from sferic.ir.proxies import SubclassTensorProxy
from sferic.ir.symbols import BoundSymbol, Level, Symbol
from sferic.ir.tree import slots

PROTOCOL = ("__tensor_flatten__", "__tensor_unflatten__")


def is_plain_class(cls: type) -> bool:
    """Whether instances behave as plain tensors, as those of nn.Parameter do."""
    return not has_function_handler(cls) and not torch_private.has_dispatch_handler(cls)


def has_function_handler(cls: Any) -> bool:
    return cls is not torch.Tensor and cls.__torch_function__ is not torch_private.disabled_torch_function


def as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """How a trace takes an instance that has its own data. Gradients and writes reach the instance."""
    with torch.enable_grad():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def missing_methods(cls: type) -> list[str]:
    """What the class lacks to be traced as a wrapper."""
    missing = [name for name in PROTOCOL if not hasattr(cls, name)]
    return missing if torch_private.has_dispatch_handler(cls) else [*missing, "__torch_dispatch__"]


def tensor_subclass_ctor(
    cls: type,
    shape: Any,
    strides: Any,
    offset: int,
    dtype: torch.dtype,
    device: Any,
    attributes: dict[str, Any],
) -> Any:
    """An instance of a wrapper subclass with these attributes. No code of a user's class runs."""
    if (adapter := adapter_of(cls)).keeps_own_sizes:
        return adapter.construct(attributes)
    wrapper = torch_private.make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )
    set_members(wrapper, attributes)
    return wrapper


def members(wrapper: Any) -> dict[str, Any]:
    """An instance's own attributes, those in `__slots__` included."""
    return adapter_of(type(wrapper)).members(wrapper)


def set_members(wrapper: Any, attributes: dict[str, Any]) -> None:
    descriptors = slots(type(wrapper))
    for name, value in attributes.items():
        if name in descriptors:
            descriptors[name].__set__(wrapper, value)
        else:
            vars(wrapper)[name] = value


def bind_ctor(proxy: SubclassTensorProxy) -> BoundSymbol:
    layout = proxy.layout
    geometry = layout.shape, layout.strides, layout.offset, layout.dtype, layout.device
    return CTOR.bind(proxy.cls, *geometry, proxy.inner | proxy.attributes, output=proxy)


def _attribute_syntax(printer: Printer, bound: BoundSymbol) -> str:
    wrapper, name = bound.args
    return (
        f"{printer.value(wrapper)}.{name}"
        if is_plain_name(name)
        else f"getattr({printer.arguments(bound.args)})"
    )


def _unflatten_syntax(printer: Printer, bound: BoundSymbol) -> str:
    return f"{printer.value(bound.args[0])}.__tensor_unflatten__({printer.arguments(bound.args[1:])})"


CTOR = Symbol("tensor_subclass_ctor", tensor_subclass_ctor, Level.PRIM, "prims.tensor_subclass_ctor")
INNER = Symbol("getattr", getattr, Level.PRIM, syntax=_attribute_syntax)
UNFLATTEN = Symbol("unflatten", lambda cls, *args: cls.__tensor_unflatten__(*args), syntax=_unflatten_syntax)


def flatten(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The inner tensors by name, and the context."""
    return checked_parts(wrapper, wrapper.__tensor_flatten__())


def checked_parts(wrapper: Any, flattened: Any) -> tuple[dict[str, torch.Tensor], Any]:
    method = f"{type(wrapper).__name__}.__tensor_flatten__"
    is_pair = isinstance(flattened, (tuple, list)) and len(flattened) == 2
    if (
        not is_pair
        or not isinstance(flattened[0], (tuple, list))
        or not all(type(n) is str for n in flattened[0])
    ):
        came = (
            f"({', '.join(type(part).__name__ for part in flattened)})"
            if is_pair
            else type(flattened).__name__
        )
        raise BrokenSubclassError(f"{method}: expected a list of attribute names and a context, got {came}")
    for name in flattened[0]:
        part = getattr(wrapper, name, None)
        if not isinstance(part, torch.Tensor) and not distributed_private.is_description(type(part)):
            known = [key for key, value in members(wrapper).items() if isinstance(value, torch.Tensor)]
            came = type(getattr(wrapper, name)).__name__ if hasattr(wrapper, name) else "no such attribute"
            raise BrokenSubclassError(
                f"{method} names the attribute {name!r}: expected a tensor, got {came}"
                f" (its tensors are {known})"
            )
    return {name: getattr(wrapper, name) for name in flattened[0]}, flattened[1]


def check_rebuilt(original: Any, rebuilt: Any, inner: dict[str, torch.Tensor]) -> None:
    """Raise unless `__tensor_unflatten__` gave back what `__tensor_flatten__` took apart."""
    cls = type(original)

    def require(what: str, expected: Any, came: Any) -> None:
        if expected != came:
            raise BrokenSubclassError(
                f"{cls.__name__}.__tensor_unflatten__ gave a wrong {what}: expected {expected}, got {came}"
            )

    require("class", cls.__name__, cls.__name__ if isinstance(rebuilt, cls) else type(rebuilt).__name__)
    with torch_private.no_torch_function():
        before, after = Layout.of(original), Layout.of(rebuilt)
        require("size (shape)", before.shape, after.shape)
        require("dtype", before.dtype, after.dtype)
        if any(size > 1 and a != b for size, a, b in zip(before.shape, before.strides, after.strides)):
            require("stride", before.strides, after.strides)
        for name, tensor in inner.items():
            came = getattr(rebuilt, name, None)
            require(
                f"attribute {name!r}",
                _summary(tensor),
                _summary(came) if hasattr(rebuilt, name) else "nothing",
            )


def _summary(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    return f"a tensor of size {tuple(value.shape)} and dtype {value.dtype}"


def check_round_trip(wrapper: Any) -> None:
    inner, context = flatten(wrapper)
    with torch_private.no_torch_function():
        size, stride = wrapper.shape, wrapper.stride()
    check_rebuilt(wrapper, type(wrapper).__tensor_unflatten__(dict(inner), context, size, stride), inner)
