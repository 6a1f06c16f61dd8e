"""Let the kernel that makes a sum round it too, where another kernel would do nothing else."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from sferic.executors.kernels.form import Kernel, Loop, Nest, Store
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import surely

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


def without_trailing_casts(kernels: list[Kernel], outputs: Collection[TensorProxy]) -> list[Kernel]:
    """For a back end whose stores cast their values, and which adds up no sum in its output."""
    kept: list[Kernel] = []
    for kernel in kernels:
        maker = {tensor: earlier for earlier in kept if not earlier.product for tensor in earlier.outputs}
        wanted = {*outputs, *(tensor for other in kernels if other is not kernel for tensor in other.inputs)}
        stores = kernel.stores
        casts: dict[Any, TensorProxy] = {_cast_by(store): store.tensor for store in stores}
        only_casts = len(casts) == len(stores) > 0 and not kernel.product and not kernel.writes
        if only_casts and casts.keys() <= maker.keys() - wanted:
            for wide, narrow in casts.items():
                _redirect(maker[wide], wide, narrow)
        else:
            kept.append(kernel)
    return kept


def _cast_by(store: Store) -> TensorProxy | None:
    """The float32 tensor that a store only copies or rounds to a half type, each element in its place."""
    load = store.value.args[0] if store.value.op == "cast" else store.value
    if (load.op, load.dtype, load.index) != ("load", torch.float32, store.index) or store.accumulates:
        return None
    is_whole = surely(load.detail.numel(), "==", store.tensor.numel())
    return load.detail if is_whole and store.tensor.dtype in _NARROW else None


def _redirect(kernel: Kernel, old: TensorProxy, new: TensorProxy) -> None:
    kernel.outputs = [new if tensor is old else tensor for tensor in kernel.outputs]
    blocks: list[Nest | Loop] = [*kernel.nests, *(loop for nest in kernel.nests for loop in nest.loops)]
    for block in blocks:
        for position, statement in enumerate(block.body):
            if isinstance(statement, Store) and statement.tensor is old:
                block.body[position] = dataclasses.replace(statement, tensor=new)
