"""Replace subclass parameters by plain ones, for exporters that take only plain tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from sferic.ir import subclasses
from sferic.ir.errors import BrokenSubclassError
from sferic.ir.private import torch_private

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclasses.dataclass(eq=False)
class _Recipe:
    """How to rebuild a subclass instance. An inner tensor that is plain has None for a recipe."""

    cls: Any
    context: Any
    size: torch.Size
    stride: tuple[int, ...]
    inner: dict[str, _Recipe | None]

    def rebuild(self, plain: Iterator[torch.Tensor]) -> torch.Tensor:
        parts = tuple(recipe.rebuild(plain) if recipe else next(plain) for recipe in self.inner.values())
        rebuilt = self._unflatten(*parts)
        # Export sees through a `__torch_function__`. A class without one must be a value in its graph.
        if (
            torch.compiler.is_exporting()
            and self.cls.__torch_function__ is torch_private.disabled_torch_function
        ):
            torch_private.tell_export_of_call(self._unflatten, parts, rebuilt, f"rebuild_{id(self)}")
        return rebuilt

    def _unflatten(self, *parts: torch.Tensor) -> torch.Tensor:
        return self.cls.__tensor_unflatten__(
            dict(zip(self.inner, parts)), self.context, self.size, self.stride
        )


def _take_apart(tensor: torch.Tensor, plain: list[torch.Tensor]) -> _Recipe | None:
    if subclasses.is_plain_class(type(tensor)):
        plain.append(tensor.detach())
        return None
    inner, context = subclasses.flatten(tensor)
    recipes = {name: _take_apart(part, plain) for name, part in inner.items()}
    return _Recipe(type(tensor), context, tensor.shape, tensor.stride(), recipes)


class RebuildSubclass(torch.nn.Module):
    """The parametrization: from the plain tensors to the subclass, and back."""

    def forward(self, *plain: torch.Tensor) -> torch.Tensor:
        return self.recipe.rebuild(iter(plain))

    def right_inverse(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        plain: list[torch.Tensor] = []
        recipe = _take_apart(tensor, plain)
        if recipe is None:
            raise TypeError("this parameter holds a tensor subclass, and cannot be set to a plain tensor")
        self.recipe = recipe
        return plain


def unwrap_subclasses(module: Module) -> Module:
    """Put each subclass parameter or buffer behind a parametrization whose own tensors are plain. In place.

    The new parameters share memory with the inner tensors. They need no gradients: this is for inference.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"unwrap_subclasses takes an nn.Module, got {type(module).__name__}")
    found = [
        (f"{path}.{name}".lstrip("."), owner, name, tensor)
        for path, owner in module.named_modules()
        for members in (owner.named_parameters, owner.named_buffers)
        for name, tensor in members(recurse=False, remove_duplicate=False)
        if not subclasses.is_plain_class(type(tensor))
    ]
    for path, _, _, tensor in found:  # all are checked before any is changed
        if missing := subclasses.missing_methods(type(tensor)):
            raise BrokenSubclassError(
                f"{path} is a {type(tensor).__name__}, which lacks {' and '.join(missing)}"
            )
        subclasses.check_round_trip(tensor)
    for _, owner, name, tensor in found:
        needed_gradients = tensor.requires_grad
        tensor.requires_grad_(False)  # torch would pass the flag on to inner tensors, also to integer ones
        try:
            parametrize.register_parametrization(owner, name, RebuildSubclass(), unsafe=True)
        finally:
            tensor.requires_grad_(needed_gradients)
    return module
