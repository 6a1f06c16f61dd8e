"""For a pointwise operator that writes its result, the one that returns it in a new tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch

from sferic.ir.aten import layouts, operators, probing
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.private import torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import TensorProxy
from sferic.ir.symbols import BoundSymbol

aten = torch.ops.aten


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`, and for `add.out`."""
    name, parameters = operators.operator_name(op), _parameters(op)
    packet = getattr(aten, name.removesuffix("_"), None) if op.namespace == "aten" else None
    if packet is None or name.endswith("_") == any(name == "out" for name, _ in parameters):
        return None
    for twin in (getattr(packet, overload) for overload in packet.overloads()):
        is_pointwise = Trait.POINTWISE in traits(op) | traits(twin)
        if is_pointwise and _parameters(twin) == [each for each in parameters if each[0] != "out"]:
            return twin
    return None


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(p.name, str(p.type)) for p in torch_private.schema(op).arguments]


def bind_functional(op: OpOverload, args: Any, kwargs: Any, like: BoundSymbol) -> BoundSymbol:
    """A new line in the place of `like`, whose result has the layout that torch would give it."""
    if op in (aten.copy.default, aten.zero.default, aten.fill.Scalar, aten.fill.Tensor):
        output = TensorProxy(args[0].layout.packed())
    else:
        with torch_private.below_autograd(torch_private.dispatch_keys()):
            output = layouts.infer(op, args, kwargs).proxies(probing.tensor_operands(args, kwargs))
    return operators.bind_operator(op, args, kwargs, output, mode=like.mode, location=like.location)
