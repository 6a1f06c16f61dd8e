"""Put together the template for a product of factors in memory, and describe the product to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.c.compiler import header
from sferic.executors.c.epilogues import is_turned
from sferic.executors.kernels.form import Factor, Kernel, Product
from sferic.executors.toolkit import dtype_name
from sferic.ir import prims
from sferic.ir.sizes import is_one, is_static, simplified

MOST_DOT_ROWS, _MOST_STREAMED_ROWS = 16, 4  # as in few_rows.h
_NO_AXIS = (1, 0, 1, 1, 1, 0, 1)

# Each feature is a macro, and brings these headers. A template has no more than it needs, to build quickly.
_HEADERS = {
    "TURNS": (),
    "FEW_ROWS": ("few_rows.h",),
    "MANY_ROWS": ("packing.h", "panels.h"),
    "WINDOWS": ("windows.h", "panels.h"),
    "STENCILS": ("windows.h", "stencils.h"),
    "GATHERS": ("windows.h", "packing.h", "gathering.h", "panels.h"),
    "QUANTIZED": ("quantized.h",),
}
_FEATURES = {prims.convolution: "WINDOWS", prims.stencil: "STENCILS", prims.correlation: "GATHERS"}


class Template(NamedTuple):
    dtype: torch.dtype
    features: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join([dtype_name(self.dtype), *self.features]).lower()

    @property
    def has_rivals(self) -> bool:
        """Whether a matrix unit could do its work."""
        return not {"MANY_ROWS", "WINDOWS", "GATHERS"}.isdisjoint(self.features)

    @property
    def source(self) -> str:
        macros = [
            f"#define {macro}" for macro in (f"ELEMENT {dtype_name(self.dtype).upper()}", *self.features)
        ]
        own = [name for feature in self.features for name in _HEADERS[feature]]
        return "\n".join([*macros, *map(header, ["template.h", "words.h", "blocks.h", *own])])


def template_for(product: Product) -> Template:
    dtype = product.x.tensor.dtype
    if product.prim is prims.quantized_product:
        return Template(torch.float32, ("TURNS",) * is_turned(product) + ("QUANTIZED",))
    if (
        product.prim is not prims.matmul
    ):  # a network has both kinds of store, and one build is quicker than two
        return Template(dtype, ("TURNS", _FEATURES[product.prim]))
    x, weight, rows = product.x, product.weights[0], simplified(product.rows)
    is_dots = is_one(x.strides[2]) and is_one(weight.strides[1])
    is_streams = is_one(weight.strides[2]) and dtype.is_floating_point
    most_few = MOST_DOT_ROWS if is_dots else _MOST_STREAMED_ROWS if is_streams else 0
    wanted = {
        "TURNS": is_turned(product),
        "FEW_ROWS": most_few and (not is_static(rows) or rows <= most_few),
        "MANY_ROWS": not is_static(rows) or rows > most_few,
    }
    return Template(dtype, tuple(feature for feature, is_wanted in wanted.items() if is_wanted))


def problem(kernel: Kernel, product: Product) -> list[str]:
    """The fields of template.h's `Problem` that say what to multiply."""

    def address(factor: Factor) -> str:
        shift = factor.offset * factor.tensor.dtype.itemsize
        return f"(char *){kernel.names[factor.tensor]} + {kernel.spell(shift)}"

    def spelled(value: Any) -> str:
        if isinstance(value, Factor):
            return f"(void *)({address(value)})"
        is_group = isinstance(value, Sequence) and not isinstance(value, str)
        return f"{{{', '.join(map(spelled, value))}}}" if is_group else kernel.spell(value)

    fields = {
        "is_turned": int(is_turned(product)),
        "a": address(product.x),
        "b": [*map(address, product.weights)],
        "weights": len(product.weights),
        "batches": product.batches,
        "rows": product.rows,
        "columns": product.columns,
        "length": 1 if product.prim is prims.stencil else product.length,
        **_geometry(product),
    }
    return [f".{name} = {spelled(value)}," for name, value in fields.items()]


def _geometry(product: Product) -> dict[str, Any]:
    x, weight = product.x, product.weights[0]
    if product.prim is prims.matmul:
        return {"a_step": x.strides, "b_step": weight.strides}
    if product.prim is prims.quantized_product:
        zero = product.options[-1]
        return {"zero_points": zero, "zero_point_step": zero.strides[0]} if zero else {}
    if product.prim is prims.correlation:
        return {"a_step": (0, *x.strides), **_windows(weight, product.options[0], is_transposed=False)}
    steps = {"a_step": (x.strides[-2], x.strides[0], 1), "b_step": (weight.strides[0], 0, weight.strides[1])}
    return steps | _windows(x, *product.options[-2:])


def _windows(images: Factor, axes: Sequence[Any], is_transposed: bool) -> dict[str, Any]:
    (count, *sizes), (step, *steps) = images.shape, images.strides
    described = [(size, step, *axis) for size, step, axis in zip(sizes, steps, axes)]
    as_one_line = (count, step, count, 1, 1, 0, 1)  # the rows of a matrix are the places of a single tap
    return {
        "is_transposed": int(is_transposed),
        "image_step": step,
        "axes": [_NO_AXIS, _NO_AXIS, *(described or [as_one_line])][-3:],
    }
