"""How a launcher checks each tensor before native code gets its address."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from sferic.executors.toolkit import backed, restride
from sferic.ir import TensorProxy
from sferic.ir.sizes import Size, is_static


def through_door(name: str, tensor: TensorProxy, spell: Callable[[Size], str], is_guarded: bool) -> str:
    """What a launcher evaluates to check the tensor called `name`, with the globals of `door_names`."""
    if is_guarded:
        extent = tensor.layout.span * tensor.dtype.itemsize
        return f"backed({name}, {spell(extent)})" if is_static(extent) else f"backed({name})"
    shape, strides = ("".join(f"{spell(n)}, " for n in sizes) for sizes in (tensor.shape, tensor.strides))
    return f"restride({name}, ({shape}), ({strides}), {tensor.dtype})"


def door_names(device: torch.device) -> dict[str, Any]:
    return {"torch": torch, "backed": backed, "restride": functools.partial(restride, device=device)}
