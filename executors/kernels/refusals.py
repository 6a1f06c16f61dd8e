"""Why an executor that generates kernels leaves an operation to others, in words for its user."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sferic.ir import prims
from sferic.ir.decompositions import decompose
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import is_zero
from sferic.ir.symbols import BoundSymbol, Effect, Level

if TYPE_CHECKING:
    from sferic.executors.kernels.executor import KernelExecutor

aten = torch.ops.aten

_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)


def refusal(executor: KernelExecutor, op: BoundSymbol) -> str | None:
    """`op` is an ATen operator or a prim that cannot be fused. None if all is on another device."""
    tensors = [p for p in (*op.operands, *op.results) if isinstance(p, TensorProxy)]
    foreign = [tensor for tensor in tensors if not executor.accepts(tensor)]
    name = f"`{op.sym.name}`"
    if len(foreign) == len(tensors) and not any(t.dtype.is_complex for t in tensors):
        return None
    if getattr(op.sym.fn, "overloadpacket", None) in _ALLOCATIONS:  # which compute nothing
        return None
    if any(is_zero(tensor.numel()) for tensor in tensors):
        return "it has no kernels for empty tensors"
    if foreign:
        return f"it has no kernels for {foreign[0].device} tensors of {foreign[0].dtype}"
    if Effect.RANDOM in op.effects:
        return f"{name} draws random numbers, which must follow eager's stream"
    if op.effects & (Effect.OPAQUE | Effect.EXITS) or op.sym.level is Level.CALL:
        return f"it cannot see into {name}"
    parts = [op] if op.sym.level is Level.PRIM else decompose(op)
    if not parts:
        return f"{name} has no form as loops here, and is left to a library's kernel"
    for part in parts:
        if not isinstance(part.output, TensorProxy):
            return f"{name} gives a Python value"
        if part.sym.fn is prims.product:
            return f"a library's product is faster above {executor.most_product_rows} rows"
        if isinstance(part.sym.fn, prims.Contraction) and not executor.can_print(part):
            return f"{name} has no form as loops here, and is left to a library's kernel"
        if not part.is_view and not (executor.accepts(part.output) and executor.can_print(part)):
            return f"it leaves `{part.sym.name}` on {part.output.layout} to torch"
    return f"{name} takes or gives something other than tensors"
