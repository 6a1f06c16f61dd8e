"""Keep a network's tensors channels-last between its convolutions, on the CPU.

An operator on such a path is applied to *twins* of its operands, which have the same values in another
layout, and gives a twin of its result. The tensor that eager would have made is a copy of its twin. So any
other reader finds eager's strides, and the copies that nobody reads are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.aten import layouts, operators, probing, views
from sferic.ir.layout import Layout, dense_strides, stride_order
from sferic.ir.passes.channel_paths import Kind, Paths, images_made, images_read, kind_of
from sferic.ir.private import torch_private
from sferic.ir.proxies import Proxy, TensorProxy
from sferic.ir.sizes import NoShape, Symbolic, are_same, hint, is_one, is_zero, simplified, surely
from sferic.ir.symbolic.conditions import Undecided, assuming_for
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves

aten = torch.ops.aten
Test = Callable[[BoundSymbol], bool]

# Torch has no channels-last kernels for these in one dimension, so they get images of one row.
_NEED_ROWS = {"convolution", "convolution_backward", "native_group_norm", "native_group_norm_backward"}
_ALONG_ROWS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
# Dropout calls these, and they need no copy of a tensor whose values they never read.
_ALLOCATIONS = (aten.empty_like.default, aten.new_empty.default)


class _CannotMove(Exception):
    """The operator keeps eager's layouts."""


def with_channels_last(lines: Sequence[BoundSymbol], is_fused: Test, is_replaced: Test) -> list[BoundSymbol]:
    """Nothing changes unless an executor fuses the copies that another layout takes."""
    convolutions = (op for line in lines for op in line.operators() if op.sym.name == "convolution")
    images = [op.output for op in convolutions if kind_of(op)]
    if not any(is_fused(prims.copy.bind(x, x.shape, x.strides)) for x in images):
        return list(lines)
    if any(line.differentiable for line in lines):
        return list(lines)
    parts = {line: _operators(line, is_replaced) for line in lines}
    mover = _Mover([op for line in lines for op in parts[line]], is_replaced)
    moved = {line: [new for op in parts[line] for new in mover.lines_for(op)] for line in lines}
    result: list[BoundSymbol] = []
    needed: set[Proxy] = set()
    for line in reversed(lines):
        kept = []
        for op in reversed(moved[line]):
            if op not in mover.optional or needed.intersection(op.results):
                needed.update(op.operands)
                kept.append(op)
        is_untouched = kept[::-1] == parts[line]
        needed.update(line.operands if is_untouched else ())
        result += [line] if is_untouched else kept
    return result[::-1]


def _operators(line: BoundSymbol, is_replaced: Test) -> list[BoundSymbol]:
    """Like `operators`, without looking into a call that an executor wants whole."""
    if next(line.operators()) is line or line.sym.executor is not None or is_replaced(line):
        return [line]
    return [op for part in line.subsymbols for op in _operators(part, is_replaced)]


def _without_operand(allocation: BoundSymbol) -> BoundSymbol:
    made = allocation.output
    args, kwargs = (made.shape, made.strides), {"dtype": made.dtype, "device": made.device}
    return allocation.replace(sym=operators.aten_symbol(aten.empty_strided.default), args=args, kwargs=kwargs)


def _channels_last(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def _lies_alike(a: Layout, b: Layout) -> bool:
    """Whether each element has the same place in both. The stride of a dimension of 1 does not count."""
    return all(is_one(size) or surely(s, "==", t) for size, s, t in zip(a.shape, a.strides, b.strides))


class _Mover:
    def __init__(self, ops: Sequence[BoundSymbol], is_replaced: Test) -> None:
        self._kinds = {op: kind for op in ops if (kind := kind_of(op)) and not is_replaced(op)}
        self._written = {tensor.storage for op in ops for tensor in op.writes}
        self._paths = Paths(self._kinds, self._written)
        self._convolved = {image for op in self._paths.convolutions for image in images_read(op)}
        self._twins: dict[Proxy, TensorProxy] = {}  # a tensor that is channels-last in eager is its own
        self.optional: set[BoundSymbol] = set()  # lines to drop if nothing reads their results
        self._op, self._lines = ops[0], list[BoundSymbol]()  # the operator at hand, and its lines so far

    def lines_for(self, op: BoundSymbol) -> list[BoundSymbol]:
        if op.sym.fn in _ALLOCATIONS and op.args[0] in self._twins and not op.kwargs:
            return [_without_operand(op)]
        self._op, self._lines = op, []
        try:
            with assuming_for(op):
                twins = self._move()
        except _CannotMove:
            return [op]
        self._twins.update((old, twin) for old, twin in twins.items() if old.storage not in self._written)
        return self._lines

    def _move(self) -> dict[TensorProxy, TensorProxy]:
        op, kind = self._op, self._kinds.get(self._op)
        if kind is None:
            raise _CannotMove
        # A padding stays next to its convolution, whose kernel may absorb it.
        pads_for_one = op.sym.fn is aten.constant_pad_nd.default and op.output in self._convolved
        if op in self._paths.convolutions or pads_for_one:
            return self._move_layer()
        moved = [image for image in images_read(op) if image in self._twins]
        if kind is Kind.CONVOLUTION or not moved:
            raise _CannotMove
        if kind is Kind.VIEW:
            return self._move_view()
        lead = max(moved, key=lambda image: hint(image.numel()))
        leads_on = bool(self._paths.before_convolutions.intersection(images_made(op)))
        grows = any(hint(image.numel()) > hint(lead.numel()) for image in images_made(op))
        # On the way to a result, the copy to eager's layout comes where the tensors are smallest.
        if grows and (kind is Kind.POINTWISE or not leads_on):
            raise _CannotMove
        if kind is Kind.LAYER:
            return self._move_layer()
        twin = self._twins[lead]
        has_order = leads_on and kind is not Kind.REDUCTION and not any(map(is_zero, twin.strides))
        return self._apply(self._twins, stride_order(twin.shape, twin.strides) if has_order else None)

    def _move_layer(self) -> dict[TensorProxy, TensorProxy]:
        images = images_read(self._op)
        order = _channels_last(images[0].ndim)
        swapped: dict[Proxy, TensorProxy] = {x: self._arranged(self._twins.get(x, x), order) for x in images}
        if self._op.sym.name == "native_group_norm_backward":
            # Torch's kernel trusts the two to lie alike, and only a copy is sure to have the stated layout.
            swapped = {x: self._add(prims.copy.bind(t, t.shape, t.strides)) for x, t in swapped.items()}
        leads_on = self._paths.before_convolutions.intersection(images_made(self._op))
        return self._apply(swapped, order if leads_on else None)

    def _move_view(self) -> dict[TensorProxy, TensorProxy]:
        op = self._op
        base, twin = op.operands[0], self._twins[op.operands[0]]
        self._lines.append(op)
        if twin is base:
            return {view: view for view in leaves(op.output, TensorProxy)}
        # Unlike `view`, this still works if torch gives the twin other strides at other sizes.
        is_reshape = op.sym.name in ("view", "_unsafe_view")
        found = self._view(
            op.sym.fn, twin, *op.args[1:], called=aten.reshape.default if is_reshape else None, **op.kwargs
        )
        self.optional.add(op)
        return dict(zip(leaves(op.output), leaves(found), strict=True))

    def _apply(
        self, swapped: dict[Proxy, TensorProxy], order: list[int] | None
    ) -> dict[TensorProxy, TensorProxy]:
        """Apply the operator to other operands. With an `order`, the twins of its images get that."""
        op = self._op
        args, kwargs = map_leaves(lambda p: swapped.get(p, p), (op.args, op.kwargs), Proxy)
        if order is not None:
            kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
        originals = [output for output in leaves(op.output) if output is not None]
        if not all(is_zero(x.numel()) or _fills_its_storage(x) for x in originals):
            raise _CannotMove
        if op.sym.name in _NEED_ROWS and op.args[0].ndim == 3:
            results = self._run_on_rows(args, kwargs)
        elif leaves((args, kwargs), Proxy) == op.operands and len(kwargs) == len(op.kwargs):
            self._lines.append(op)
            results = originals
        else:
            results = self._run(args, kwargs, op.output)
        twins = {}
        for original, result in zip(originals, results, strict=True):
            is_image = original in images_made(op)
            twin = (
                self._arranged(result, order) if is_image and order and len(order) == result.ndim else result
            )
            if result is not original:
                self._restore(original, twin)
            if is_image:
                twins[original] = twin
        return twins

    def _run(self, args: Any, kwargs: Any, like: Any) -> list[TensorProxy]:
        op, found = self._op, {}
        for original, layout in _observed(op.sym.fn, args, kwargs, like).items():
            # Which kernel torch picks for a convolution, and so the layout, may change with the sizes.
            is_steady = original.ndim < 3 or self._kinds.get(op) is not Kind.CONVOLUTION
            is_same = is_steady and layout.is_same(original.layout)
            storage = original.storage if _needs_no_copy(op, original, layout) else None
            found[original] = original if is_same else TensorProxy(layout, storage, original.hint)
        output = map_leaves(found.__getitem__, like, TensorProxy)
        self._lines.append(op.replace(args=args, kwargs=kwargs, output=output, subsymbols=()))
        return list(found.values())

    def _run_on_rows(self, args: Any, kwargs: Any) -> list[TensorProxy]:
        def operand(name: str, value: Any) -> Any:
            if name in _ALONG_ROWS:
                return [_ALONG_ROWS[name], *value]
            is_flat = isinstance(value, TensorProxy) and value.ndim == 3
            return self._view(aten.unsqueeze.default, value, 2) if is_flat else value

        def with_row(x: TensorProxy) -> TensorProxy:
            return TensorProxy(views.unsqueeze(x.layout, 2), x.storage) if x.ndim == 3 else x

        named = operators.named_arguments(self._op.sym.fn, args, kwargs)
        args = tuple(operand(name, value) for name, value in named.items())
        results = self._run(args, {}, map_leaves(with_row, self._op.output, TensorProxy))
        return [self._view(aten.squeeze.dim, x, 2) if x.ndim == 4 else x for x in results]

    def _restore(self, original: TensorProxy, twin: TensorProxy) -> None:
        if twin.storage is original.storage:
            self._add(prims.bind_view(twin, original))
        else:
            self._add(prims.copy.bind(twin, original.shape, original.strides).replace(output=original))

    def _arranged(self, x: TensorProxy, order: list[int]) -> TensorProxy:
        strides = dense_strides(x.shape, order)
        # Torch tells the layouts apart by the strides of all dimensions but the first, whatever their sizes.
        if are_same(x.strides[1:], strides[1:]) and _lies_alike(x.layout, x.layout._replace(strides=strides)):
            return x
        return self._add(prims.copy.bind(x, x.shape, strides))

    def _view(self, op: Any, base: TensorProxy, *args: Any, called: Any = None, **kwargs: Any) -> Any:
        rule = views.RULES.find(op)
        assert rule is not None
        try:
            found = rule(base.layout.evaluated(), *map_leaves(simplified, args, Symbolic), **kwargs)
        except (NoShape, Undecided):
            raise _CannotMove from None
        output = [TensorProxy(layout, base.storage) for layout in (found if type(found) is list else [found])]
        made = output if type(found) is list else output[0]
        return self._add(operators.bind_operator(called or op, (base, *args), kwargs, made))

    def _add(self, line: BoundSymbol) -> Any:
        self._lines.append(line.replace(mode=self._op.mode, location=self._op.location))
        self.optional.add(self._lines[-1])
        return line.output


def _needs_no_copy(op: BoundSymbol, original: TensorProxy, layout: Layout) -> bool:
    """The gradient of a weight with windows of one pixel is the same in both layouts, and may be large."""
    gradient = op.output[1] if op.sym.name == "convolution_backward" else None
    if gradient is None or gradient.storage is not original.storage:
        return False
    return all(map(is_one, original.shape[2:])) and _lies_alike(original.layout, layout)


def _fills_its_storage(x: TensorProxy) -> bool:
    is_whole = surely(x.numel() * x.dtype.itemsize, "==", x.storage.nbytes)
    return is_whole and x.layout.is_dense and is_zero(x.layout.offset)


def _observed(op: Any, args: Any, kwargs: Any, like: Any) -> dict[TensorProxy, Layout]:
    """For each tensor in `like`, the layout in which torch's own kernel gives it. This adds no guards."""
    example_args, example_kwargs, _ = layouts.concrete_call(args, kwargs, hint)
    try:
        with torch_private.below_autograd(torch_private.dispatch_keys()), torch_private.no_autocast():
            output = probing.infer(op, example_args, example_kwargs).output
    except RuntimeError:  # the kernel does not take this layout
        raise _CannotMove from None
    found = {}
    for original, result in zip(leaves(like), leaves(output), strict=True):
        if original is not None:
            seen, shape = result.layout, original.shape
            is_fresh = result.view_of is None and seen.is_dense and not seen.offset
            if not is_fresh or (seen.shape, seen.dtype) != (tuple(map(hint, shape)), original.dtype):
                raise _CannotMove
            is_static = all(type(simplified(size)) is not Symbolic for size in shape)
            strides = (
                seen.strides if is_static else dense_strides(shape, stride_order(seen.shape, seen.strides))
            )
            found[original] = original.layout._replace(strides=strides)
    return found
