"""Spell a pointwise write as its functional twin, and then `prims.write`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.ir import prims
from sferic.ir.aten.twins import bind_functional, functional_twin
from sferic.ir.decompositions.value import Value, apply, require
from sferic.ir.layout import Layout, stride_order
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Size, are_same, is_one, is_zero, surely
from sferic.ir.symbols import BoundSymbol


def spell_write(bound: BoundSymbol, decompose: Callable[..., Any]) -> tuple[BoundSymbol, ...]:
    twin, target = functional_twin(bound.sym.fn), bound.writes[0]
    require(twin is not None and not bound.effects and is_writable(bound, target.layout))
    kwargs = {name: value for name, value in bound.kwargs.items() if name != "out"}
    functional = bind_functional(twin, bound.args, kwargs, bound)  # type: ignore[arg-type]
    result, packed = functional.output, target.layout.packed()
    require(are_same(result.shape, target.shape) and (result.dtype is target.dtype or kwargs == bound.kwargs))
    require(computing := decompose(functional))
    with prims.collect() as storing:
        value = Value(result).to(target.dtype)
        if not value.proxy.layout.is_same(packed):
            value = apply(prims.copy, value, packed.shape, packed.strides)
        prims.write(target, value.proxy)
    return (*computing, *(part.replace(location=bound.location) for part in storing))


def is_writable(bound: BoundSymbol, may_read: Layout | None = None) -> bool:
    """Whether eager's result is defined. It is not if the target overlaps itself, or an operand in part."""
    target = bound.writes[0]
    sharing = [p for p in bound.operands if isinstance(p, TensorProxy) and p.storage is target.storage]
    is_alone = len(sharing) == 1 if may_read is None else all(p.layout.is_same(may_read) for p in sharing)
    return (
        len(bound.writes) == 1
        and is_alone
        and not (target.layout.neg or is_zero(target.numel()))
        and has_distinct_elements(target.layout)
    )


def has_distinct_elements(layout: Layout) -> bool:
    span: Size = 1
    for dim in stride_order(layout.shape, layout.strides):
        if not is_one(layout.shape[dim]):
            if not surely(layout.strides[dim], ">=", span):
                return layout.is_dense
            span += (layout.shape[dim] - 1) * layout.strides[dim]
    return True
