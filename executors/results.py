"""Hold an executor's functions to the layouts that eager gives, which the rest of the trace relies on."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from sferic.ir import torch_private
from sferic.ir.errors import has_plain_message
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import Shape
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves, map_leaves


class KernelIndexError(Exception):
    """As the cause of an exception, says that it is the program's fault, such as a bad index.

    Sferic then makes the call eagerly, so that the program gets eager's exception at its own line.
    """


def conform(tensor: Any, layout: Layout, source: str) -> torch.Tensor:
    """The tensor with the layout's strides, copied if need be. Any other difference is an error."""
    is_tensor = isinstance(tensor, torch.Tensor)
    if not is_tensor or (tensor.shape, tensor.dtype, tensor.device) != (
        layout.shape,
        layout.dtype,
        layout.device,
    ):
        found = Layout.of(tensor) if is_tensor else type(tensor).__name__
        raise RuntimeError(f"{source} gave {found}, where the trace expects {layout}")
    strides = tensor.stride()
    if strides == layout.strides or all(
        size == 1 or a == b for size, a, b in zip(layout.shape, strides, layout.strides)
    ):
        return tensor
    result = tensor.new_empty_strided(layout.shape, layout.strides)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
    with torch_private.no_torch_function():
        result[distinct] = tensor[distinct]
    return result


def restride(x: torch.Tensor, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    """An operator's result as a kernel expects it. A library may choose other strides than it did before."""
    if x.stride() == strides and x.shape == shape and x.dtype is dtype:
        return x
    return conform(x, Layout(shape, strides, dtype, x.device), "an operator")


def describe_work(*bound_symbols: BoundSymbol) -> str:
    """Such as "`add`, `gelu` at model.py:12"."""
    names = dict.fromkeys(f"`{bound.sym.name}`" for bound in bound_symbols)
    location = bound_symbols[-1].location
    return ", ".join(names) + (f" at {location}" if location else "")


def blame(error: Exception, culprit: str) -> None:
    """Put the culprit in the error's message, or in a note if the message is not plain text."""
    if vars(error).setdefault("sferic_culprit", culprit) is not culprit:
        return  # one that is closer to the cause has been named
    if has_plain_message(error):
        error.args = (f"{culprit} raised: {error}",)
    else:
        error.add_note(f"{culprit} raised this")


def with_checked_results(bound: BoundSymbol, source: str) -> BoundSymbol:
    """The bound symbol, with a function that makes sure of the layouts of its results. Errors name `source`.

    Sizes of theirs that are symbolic are passed to it by the keyword `_sizes`.
    """
    fn, is_sequence = bound.sym.fn, isinstance(bound.output, (tuple, list))
    expected = [
        p if isinstance(p, TensorProxy) and p in bound.results else None for p in leaves(bound.output)
    ]
    layouts = [None if p is None else p.layout._replace(offset=0).evaluated() for p in expected]
    symbolic = {id(size): size for layout in layouts if layout for size in layout.symbolic_parts()}

    @functools.wraps(fn)
    def checked(*args: Any, _sizes: tuple[int, ...] = (), **kwargs: Any) -> Any:
        try:
            output = fn(*args, **kwargs)
        except Exception as error:
            blame(error, source)
            raise
        if not any(layouts):
            return output
        values, wanted = leaves(output), layouts
        if len(values) != len(layouts):
            raise RuntimeError(f"{source} returned {len(values)} values, and eager gives {len(layouts)}")
        if _sizes:
            value_of = dict(zip(symbolic, _sizes))
            wanted = [lay and lay.evaluated(lambda size: value_of.get(id(size), size)) for lay in layouts]
        values = [conform(value, lay, source) if lay else value for value, lay in zip(values, wanted)]
        if not is_sequence:
            return values[0]
        remaining = iter(values)
        return map_leaves(lambda _: next(remaining), bound.output)

    sizes = {"_sizes": tuple(symbolic.values())} if symbolic else {}
    return bound.replace(sym=dataclasses.replace(bound.sym, fn=checked), kwargs={**bound.kwargs, **sizes})
