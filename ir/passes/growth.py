"""Let a loop's `cache = torch.cat([cache, new], dim)` write only what is new, into room that has been spared.

The room follows from the length, so the result's strides need no variable of their own.
`ir/runtime/spare_room.py` keeps the program from seeing them.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sferic.ir import prims
from sferic.ir.aten.operators import bind_operator, named_arguments
from sferic.ir.control import SIZE
from sferic.ir.layout import contiguous_strides
from sferic.ir.passes.rewriting import swap_proxies
from sferic.ir.private.torch_private import CPU_ATTENTION
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.runtime.spare_room import lengthened
from sferic.ir.sizes import Shape, Size, are_same, hint, is_one, is_static, is_zero, surely
from sferic.ir.symbols import RETURN, BoundSymbol, Effect, Symbol, variables_of
from sferic.ir.trace import Trace

aten = torch.ops.aten

LENGTHEN = Symbol("lengthened", lengthened, has_exact_layouts=True)

_BLOCK = 128  # the room is a multiple of this, so one step in so many still copies
_LEAST_BYTES_PER_STEP = 256  # less, as in a row of tokens, is quicker to copy than to keep track of

# Operators that take an operand with its new strides, and whose results keep the strides that they had.
_READERS: dict[Any, Callable[[BoundSymbol, Proxy, TensorProxy], bool]] = {
    aten.bmm.default: lambda op, old, new: True,
    aten.mm.default: lambda op, old, new: True,
    aten.clone.default: lambda op, old, new: op.kwargs.get("memory_format") is torch.contiguous_format,
    CPU_ATTENTION: lambda op, old, new: old is not op.args[0] and is_one(new.strides[-1]),
}


class _Growth(NamedTuple):
    cat: BoundSymbol
    dim: int
    moved: dict[Proxy, TensorProxy]  # the result and its views, with their new strides


def growing_in_place(
    trace: Trace, carried: Collection[Proxy], is_replaced: Callable[[BoundSymbol], bool]
) -> Trace | None:
    """`carried` are results that nobody looks at before the loop's next round. None if none of them grows."""
    has_effects = any(bound.effects & Effect.OPAQUE for bound in trace.bound_symbols)
    if not carried or has_effects or any(storage.is_input for storage in trace.written_storages()):
        return None
    if not (growths := list(_growths(trace, carried, is_replaced))):
        return None
    moved = {old: new for growth in growths for old, new in growth.moved.items()}
    by_cat, lines = {growth.cat: growth for growth in growths}, list[BoundSymbol]()
    for bound in trace.bound_symbols:
        touches = any(p in moved for op in bound.operators() for p in (*op.operands, *op.results))
        for op in bound.operators() if touches else [bound]:
            if op in by_cat:
                lines += _writing(by_cat[op])
            elif op.is_view and op.operands[0] in moved:
                lines += (_like(op, prims.bind_view(moved[op.operands[0]], moved[p])) for p in op.results)
            else:
                lines.append(swap_proxies(op, lambda p: moved.get(p, p), op.subsymbols) if touches else op)
    # All at once, so that no Python comes between the kernels, and after the exits that come first anyway.
    first = next(i for i, bound in enumerate(lines) if any(p in moved.values() for p in bound.operands))
    start = max(
        (i + 1 for i, bound in enumerate(lines[:first]) if bound.effects & (Effect.EXITS | Effect.NUMBERS)),
        default=0,
    )
    lines[start:start] = _lengthening(growths)
    return trace.derive(lines, "Made by growing tensors in place")


def lengthened_inputs(trace: Trace) -> list[TensorProxy]:
    return [old for bound in trace.bound_symbols if bound.sym.fn is lengthened for old in bound.args[0]]


def lookalikes(inputs: Sequence[Proxy], growing: Collection[TensorProxy]) -> list[int]:
    """The places of the other inputs whose guards a tensor that has grown in place might pass."""
    kinds = {(tensor.dtype, tensor.ndim) for tensor in growing}
    return [
        place
        for place, tensor in enumerate(inputs)
        if type(tensor) is TensorProxy and tensor not in growing and (tensor.dtype, tensor.ndim) in kinds
    ]


def _growths(
    trace: Trace, carried: Collection[Proxy], is_replaced: Callable[[BoundSymbol], bool]
) -> Iterator[_Growth]:
    readers = collections.defaultdict(list)  # of each storage, with the lines that they are part of
    for bound in trace.bound_symbols:
        for op in bound.operators():
            for storage in {p.storage for p in op.operands if isinstance(p, TensorProxy)}:
                readers[storage].append((op, bound))
    for old in (arg for arg in trace.args if type(arg) is TensorProxy):
        uses = [use for use in readers[old.storage] if use[0].sym.fn is not SIZE.fn]
        if len(uses) != 1 or (cat := uses[0][0]).sym.fn is not aten.cat.default or cat.output not in carried:
            continue
        dim = named_arguments(cat.sym.fn, cat.args, cat.kwargs)["dim"] % cat.output.ndim
        uses += readers[cat.output.storage]
        is_wanted_whole = any(is_replaced(line) for use in uses for line in use if line.sym is not RETURN)
        is_in_other_mode = cat.mode and trace.mode and cat.mode.inference != trace.mode.inference
        if is_wanted_whole or is_in_other_mode or not _appends_to(old, cat, dim):
            continue
        if moved := _moved(cat.output, dim, [op for op, _ in uses[1:]]):
            yield _Growth(cat, dim, moved)


def _appends_to(old: TensorProxy, cat: BoundSymbol, dim: int) -> bool:
    (first, *others), result = cat.args[0], cat.output
    step = math.prod(hint(size) for d, size in enumerate(result.shape) if d != dim) * result.dtype.itemsize
    return (
        first is old
        and old not in others
        and old.device.type == "cpu"
        and all(
            type(t) is TensorProxy and (t.dtype, t.ndim) == (result.dtype, result.ndim) for t in cat.args[0]
        )
        and all(are_same(t.strides, contiguous_strides(t.shape)) for t in (old, result))
        and not (old.layout.neg or old.layout.conj or is_static(old.shape[dim]))
        and not any(variable.is_from_data for variable in variables_of([cat]))
        and step >= _LEAST_BYTES_PER_STEP
    )


def _room(tensor: TensorProxy, dim: int) -> Shape:
    return tuple((n + _BLOCK - 1) // _BLOCK * _BLOCK if d == dim else n for d, n in enumerate(tensor.shape))


def _moved(result: TensorProxy, dim: int, readers: list[BoundSymbol]) -> dict[Proxy, TensorProxy] | None:
    """None if something could tell the difference, or would have to copy."""
    strides: Any = contiguous_strides(_room(result, dim))
    grown = TensorProxy(result.layout._replace(strides=strides), hint=result.hint)
    moved: dict[Proxy, TensorProxy] = {result: grown}
    for op in readers:
        own = [p for p in op.operands if p in moved]
        if op.is_view and op.sym.fn is not aten.as_strided.default:
            views: list[Any] = op.results
            for view in views:
                strides = [_stride_in(grown, result, *step) for step in zip(view.shape, view.strides)]
                if not is_zero(view.layout.offset) or any(stride is None for stride in strides):
                    return None
                moved[view] = TensorProxy(
                    view.layout._replace(strides=tuple(strides)), grown.storage, view.hint
                )
        elif op.sym is RETURN:
            if own != [result] * len(own):
                return None
        elif op.sym.fn not in _READERS or not all(_READERS[op.sym.fn](op, p, moved[p]) for p in own):
            return None
    return moved


def _stride_in(grown: TensorProxy, result: TensorProxy, size: Size, stride: Size) -> Any:
    """For a view's dimension that covers whole ones of the result, which are still next to each other."""
    if is_one(size) or is_zero(stride):
        return stride if is_static(stride) else 1
    dims = [d for d in reversed(range(result.ndim)) if not is_one(result.shape[d])]
    while dims and not surely(result.strides[dims[0]], "==", stride):
        dims.pop(0)
    covered: Size = 1
    for d in dims:
        if not surely(grown.strides[d], "==", grown.strides[dims[0]] * covered):
            break
        if surely(covered := covered * result.shape[d], "==", size):
            return grown.strides[dims[0]]
    return None


def _like(op: BoundSymbol, line: BoundSymbol) -> BoundSymbol:
    return line.replace(mode=op.mode, location=op.location)


def _writing(growth: _Growth) -> Iterator[BoundSymbol]:
    cat, dim, moved = growth
    (old, *others), grown = cat.args[0], moved[cat.output]
    start = old.shape[dim]
    for new in others:
        yield _like(cat, tail := prims.view.bind(grown, new.shape, grown.strides, start * grown.strides[dim]))
        yield _like(cat, bind_operator(aten.copy_.default, (tail.output, new), {}, tail.output))
        start += new.shape[dim]


def _lengthening(growths: list[_Growth]) -> Iterator[BoundSymbol]:
    """One line for all that have the same shape."""
    while growths:
        dim, like = growths[0].dim, growths[0].moved[growths[0].cat.output]
        alike = [each for each in growths if each.dim == dim and are_same(each.cat.output.shape, like.shape)]
        growths = [each for each in growths if each not in alike]
        olds, made = [each.cat.args[0][0] for each in alike], [each.moved[each.cat.output] for each in alike]
        yield LENGTHEN.bind(olds, like.shape, like.strides, _room(like, dim), output=made)
