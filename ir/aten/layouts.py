"""The layouts of an operator's results, where its arguments or their sizes are symbolic.

A rule or the meta kernel gives the sizes. The real kernel, run on an example, gives the rest and checks
them. If they disagree, or nothing can tell, the trace is restricted to the sizes that it has now.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir.aten import layer_shapes, probing, shapes, views  # noqa: F401
from sferic.ir.aten.probing import Observation, Result
from sferic.ir.layout import Layout, dense_strides, stride_order
from sferic.ir.private import shapes_private, torch_private
from sferic.ir.private.torch_private import OpOverload
from sferic.ir.proxies import Storage, TensorProxy
from sferic.ir.sizes import (
    NoShape,
    Shape,
    Symbolic,
    are_same,
    current_value,
    fixed,
    hint,
    is_static,
    simplified,
)
from sferic.ir.symbolic import nodes, scalars
from sferic.ir.symbols import numbers_in
from sferic.ir.tree import leaves, map_leaves

Valuation = Callable[[Any], Any]
Observe = Callable[[Any, Any, dict[TensorProxy, TensorProxy]], Observation]


def infer(op: OpOverload, args: Any, kwargs: Any, on_values: Observe | None = None) -> Observation:
    """`on_values` observes a call with concrete sizes, and is told which proxy each operand stands for."""
    if numbers := numbers_in((args, kwargs)):
        args, kwargs = scalars.with_plain_doubles(op, args, kwargs)
        numbers = numbers_in((args, kwargs))
    if not numbers:
        return probing.infer(op, args, kwargs) if on_values is None else on_values(args, kwargs, {})
    args, kwargs = map_leaves(simplified, (args, kwargs), Symbolic)
    memo, key = numbers[0].solver.observations, probing.key_of(op, args, kwargs)
    if key not in memo:
        operands = probing.tensor_operands(args, kwargs)

        def observe(valuation: Valuation) -> Observation:
            twin_args, twin_kwargs, originals = concrete_call(args, kwargs, valuation)
            if on_values is None or valuation is hint:
                return probing.infer(op, twin_args, twin_kwargs)
            return on_values(twin_args, twin_kwargs, originals)

        prefers_example = on_values is None or probing.zeros_are_safe(op, operands)
        observation = _lifted(op, args, kwargs, observe, prefers_example)
        if observation is None:
            _fix_sizes(args, kwargs)
            observation = _shifted(observe(current_value), operands)
        _guard_ranges(op, args, kwargs, observation, operands)
        memo[key] = observation
    return memo[key]


def _guard_ranges(
    op: OpOverload, args: Any, kwargs: Any, observation: Observation, operands: list[TensorProxy]
) -> None:
    """Asks now, since a pass cannot branch on data. A write to an input is torch's to run and to refuse."""
    first = next(iter(leaves(observation.output, Result)), None)
    if op.namespace != "aten" or first is None:
        return
    if first.same_as is None or not operands[first.same_as].storage.is_input:
        scalars.are_in_range(op, args, kwargs, first.layout.dtype)


def concrete_call(args: Any, kwargs: Any, valuation: Valuation) -> tuple[Any, Any, dict[Any, TensorProxy]]:
    """The arguments with plain numbers, and the proxy that each new one stands for."""
    twins = {proxy: _twin(proxy, valuation) for proxy in probing.tensor_operands(args, kwargs)}
    args, kwargs = map_leaves(
        lambda leaf: valuation(leaf) if type(leaf) is Symbolic else twins[leaf],
        (args, kwargs),
        (Symbolic, TensorProxy),
    )
    return args, kwargs, {twin: proxy for proxy, twin in twins.items()}


def _twin(proxy: TensorProxy, valuation: Valuation) -> TensorProxy:
    layout = proxy.layout.evaluated(valuation)
    nbytes = max(valuation(proxy.storage.nbytes), (layout.offset + layout.span) * layout.dtype.itemsize)
    return TensorProxy(layout, Storage(nbytes, proxy.storage.is_input))


def _fix_sizes(args: Any, kwargs: Any) -> None:
    for leaf in leaves((args, kwargs), (Symbolic, TensorProxy)):
        for number in [leaf] if type(leaf) is Symbolic else (*leaf.shape, *leaf.strides):
            fixed(number)


def _shifted(observation: Observation, operands: list[TensorProxy]) -> Observation:
    """Only offsets are still symbolic, and a view's moves with that of its base."""

    def shift(result: Result) -> Result:
        if result.view_of is None:
            return result
        base = operands[result.view_of].layout
        start = base.offset if base.dtype.itemsize == result.layout.dtype.itemsize else fixed(base.offset)
        return result.with_layout(
            result.layout._replace(offset=result.layout.offset + start - current_value(start))
        )

    return observation._replace(output=map_leaves(shift, observation.output, Result))


def _lifted(
    op: OpOverload, args: Any, kwargs: Any, observe: Any, prefers_example: bool
) -> Observation | None:
    operands = probing.tensor_operands(args, kwargs)
    if any(parameter.is_out for parameter in torch_private.schema(op).arguments):
        return None  # which may be resized
    try:
        predicted = _predict(op, args, kwargs)
    except NoShape:
        return None
    except Exception as error:
        observe(current_value)  # rules leave it to torch to refuse bad arguments, such as a missing dimension
        raise AssertionError(f"the shape rule of {op} raised {error!r}") from error
    valuation = hint if prefers_example else current_value
    try:
        observation = observe(valuation)
    except Exception:
        if valuation is current_value:
            raise
        observation = observe(valuation := current_value)
    results = leaves(observation.output)
    if predicted is None:
        is_done = all(result is None or getattr(result, "same_as", None) is not None for result in results)
        return observation if is_done and not observation.reshaped else None
    if len(predicted) != len(results) or observation.reshaped:
        return None
    lifted = {}
    for result, prediction in zip(results, predicted):
        if result is not None:
            if not isinstance(result, Result) or prediction is None:
                return None
            if (layout := _layout(result, prediction, operands, valuation)) is None:
                return None
            lifted[result] = result.with_layout(layout)
    return observation._replace(output=map_leaves(lifted.__getitem__, observation.output, Result))


def _predict(op: OpOverload, args: Any, kwargs: Any) -> list[Any] | None:
    """For each result a Layout or a shape. None if the operator only writes, and checks its own operands."""
    rule = views.RULES.find(op) or shapes.RULES.find(op)
    if rule is None and torch.Tag.pointwise in op.tags:
        rule = shapes.pointwise
    if rule is None:
        returns = torch_private.schema(op).returns
        only_writes = all(value.alias_info is not None and value.alias_info.is_write for value in returns)
        return None if only_writes else _predict_on_meta(op, args, kwargs)
    args, kwargs = map_leaves(
        lambda proxy: shapes.Operand(*proxy.layout.evaluated(simplified)), (args, kwargs), TensorProxy
    )
    predicted = rule(*args, **kwargs)
    return predicted if type(predicted) is list else [predicted]


def _predict_on_meta(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    def convert(leaf: Any) -> Any:
        if type(leaf) is Symbolic:
            return nodes.to_torch(leaf)
        layout = leaf.layout.evaluated(nodes.to_torch)
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return tensor.as_strided(layout.shape, layout.strides, layout.offset) if op.is_view else tensor

    args, kwargs = map_leaves(convert, (args, kwargs), (Symbolic, TensorProxy))
    kwargs |= (
        {"device": "meta"} if any(p.name == "device" for p in torch_private.schema(op).arguments) else {}
    )
    try:
        with shapes_private.python_meta_kernels():
            output = op(*args, **kwargs)
    except Exception as error:  # there is no meta kernel, or it needs plain sizes, or the program is wrong
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals is vars(nodes) for frame, _ in frames):  # our arithmetic has failed
            raise
        raise NoShape from error
    return [nodes.layout_of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves(output)]


def _layout(
    result: Result, prediction: Any, operands: list[TensorProxy], valuation: Valuation
) -> Layout | None:
    """The observed layout with the predicted sizes, if the two agree."""
    seen = result.layout
    if isinstance(prediction, shapes.OneOf):
        fitting = [shape for shape in prediction if tuple(map(valuation, shape)) == seen.shape]
        if not fitting or not all(are_same(shape, fitting[0]) for shape in fitting):
            return None
        prediction = fitting[0]
    shape: Shape = tuple(map(simplified, prediction.shape if isinstance(prediction, Layout) else prediction))
    if tuple(map(valuation, shape)) != seen.shape:
        return None
    if result.same_as is not None:
        shapes.expect_same(shape, operands[result.same_as].shape)
        return seen
    if result.view_of is not None:
        if not isinstance(prediction, Layout) or valuation(prediction.offset) != seen.offset:
            return None
        layout = seen._replace(shape=shape, strides=prediction.strides, offset=prediction.offset)
    elif all(map(is_static, shape)):
        return seen
    elif seen.offset:
        return None
    elif isinstance(prediction, shapes.Exactly):
        layout = seen._replace(shape=shape, strides=prediction.strides)
    elif not seen.is_dense:
        return None
    else:
        if not all(runs_in_order(operand.layout) for operand in operands):
            # With one element or none, a dimension does not show its place in memory.
            shape = tuple(fixed(size) if valuation(size) < 2 else size for size in shape)
        layout = seen._replace(
            shape=shape, strides=dense_strides(shape, stride_order(seen.shape, seen.strides))
        )
    pairs = zip(seen.shape, seen.strides, layout.strides)
    is_alike = not seen.numel or all(size == 1 or a == valuation(b) for size, a, b in pairs)
    return layout.evaluated(simplified) if is_alike else None


def runs_in_order(layout: Layout) -> bool:
    steps = [
        hint(stride)
        for size, stride in zip(layout.shape, layout.strides)
        if hint(size) != 1 or not is_static(size)
    ]
    return [step for step in steps if step] == sorted(filter(None, steps), reverse=True)
