"""Translate prims to the Python that defines an nvFuser fusion. That text is what gets run, and shown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from sferic.executors.nvfuser.views import find_window, moving_dims
from sferic.executors.toolkit import Views
from sferic.ir import prims
from sferic.ir.decompositions.value import compute_dtype, number_as
from sferic.ir.layout import Layout
from sferic.ir.proxies import TensorProxy
from sferic.ir.sizes import (
    Size,
    Symbolic,
    are_same,
    hint,
    identity,
    is_one,
    is_static,
    is_zero,
    simplified,
    surely,
)
from sferic.ir.symbols import BoundSymbol
from sferic.ir.tree import leaves

TYPES = {
    torch.float64: "DataType.Double",
    torch.float32: "DataType.Float",
    torch.float16: "DataType.Half",
    torch.bfloat16: "DataType.BFloat16",
    torch.int64: "DataType.Int",
    torch.int32: "DataType.Int32",
    torch.bool: "DataType.Bool",
}

# Eager rounds the product in `a * b + c`. Contracted, `x * s - (x * s).max()` would not be 0 at the peak.
DISABLED_OPTIONS = ["fma"]

_SAME_NAME = (
    "neg abs exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh erf floor ceil trunc round "
    "add sub mul div fmod pow atan2 maximum minimum bitwise_not bitwise_and bitwise_or bitwise_xor "
    "eq ne lt le where"
)
_ON_FLOATS = {name: name for name in _SAME_NAME.split()}
_ON_INTEGERS = _ON_FLOATS | {
    "quotient": "div",
    "fmod": "mod",
    "shift_left": "bitwise_left_shift",
    "shift_right": "bitwise_right_shift",
}
_ON_BOOLS = {name: name for name in ("eq", "ne", "lt", "le", "where")} | {
    "bitwise_not": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "ne",
    "maximum": "logical_or",
    "minimum": "logical_and",
}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}
_MOVEMENTS = (prims.cast, prims.copy, prims.cat, prims.full, prims.iota)


class Untranslatable(Exception):
    """nvFuser has no way to say this."""


class View(NamedTuple):
    """Of a tensor from outside the fusion. Torch makes it, since nvFuser reads inputs with any strides."""

    base: TensorProxy
    layout: Layout


def _operand_dtype(prim: BoundSymbol) -> torch.dtype:
    return leaves(prim.args, TensorProxy)[-1].dtype


def _operations(dtype: torch.dtype) -> dict[str, str]:
    return _ON_FLOATS if dtype.is_floating_point else _ON_BOOLS if dtype is torch.bool else _ON_INTEGERS


def can_translate(prim: BoundSymbol) -> bool:
    """Lookups are missing since nvFuser does not check indices."""
    if prim.sym.fn is prims.view:
        view = prim.output
        length = view.storage.nbytes // view.dtype.itemsize
        return view.storage.is_input or find_window(view.layout, length) is not None
    if any(type(x) is int and x == -(2**63) for x in prim.args):  # CUDA reads that literal as unsigned
        return False
    if prim.sym.fn in (*_MOVEMENTS, prims.write) or isinstance(prim.sym.fn, prims.Reduction):
        return True
    return isinstance(prim.sym.fn, prims.Elementwise) and prim.sym.name in _operations(_operand_dtype(prim))


class Script:
    """The definition of a fusion that computes `outputs` with `parts`, and makes their writes."""

    def __init__(self, parts: Sequence[BoundSymbol], outputs: Sequence[TensorProxy]) -> None:
        self.inputs: list[View | Symbolic] = []
        self._lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._views = Views(part for part in parts if part.sym.fn is prims.view)
        self._producers: dict[TensorProxy, BoundSymbol] = {}
        for part in parts:
            if part not in self._views and not part.writes:
                self._producers[part.output] = part
                self._names[part.output] = self._translate(part)
        for output in outputs:
            order, name = _stride_order(output.layout), self._tensor(output)
            # Even the usual order must be said, or the result follows the order of the inputs.
            self._lines.append(f"fd.add_output({f'fd.ops.stride_order({name}, {order})' if order else name})")
        for target, value in (part.args for part in parts if part.writes):
            # An output that is given an input to lie in is not returned.
            self._lines.append(
                f"fd.add_output({self._op('set', self._tensor(value))}, {self._tensor(target)})"
            )
        self.definition = "def define(fd):\n" + "".join(f"    {line}\n" for line in self._lines)
        self.may_alias = self._may_alias(outputs)

    def standalone(self, device: torch.device) -> str:
        """A program that runs the fusion on random inputs, and needs only torch and nvFuser."""
        examples = [f"        {_example(x)},\n" for x in self.inputs]
        return (
            "import torch\n"
            "from nvfuser_direct import DataType, FusionDefinition\n"
            f"from torch.testing import make_tensor\n\n\n{self.definition}\n\n"
            f"def make_inputs(device):\n    return [\n{''.join(examples)}    ]\n\n\n"
            'if __name__ == "__main__":\n'
            "    with FusionDefinition() as fd:\n"
            "        define(fd)\n"
            f"    device = {str(device)!r}\n"
            "    inputs = make_inputs(device)\n"
            f"    print(fd.execute(inputs, device=device, _disable_options={DISABLED_OPTIONS}))\n"
        )

    def _may_alias(self, outputs: Sequence[TensorProxy]) -> bool:
        """nvFuser returns a view where it sees that nothing is computed, though eager makes a copy."""
        if any(self._producers[output].sym.fn in (prims.copy, prims.cat) for output in outputs):
            return True
        origins = [origin for output in outputs for origin in self._origins(output)]
        return len(set(origins)) < len(origins) or not all(origin in self._producers for origin in origins)

    def _origins(self, tensor: Any) -> set[Any]:
        part = self._producers.get(tensor := self._views.base(tensor))
        if part is None or part.sym.fn not in _MOVEMENTS or not part.operands:
            return {tensor}
        return {origin for operand in part.operands for origin in self._origins(operand)}

    def _assign(self, expression: str, prefix: str = "t") -> str:
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _op(self, operation: str, *args: Any) -> str:
        return self._assign(f"fd.ops.{operation}({', '.join(map(str, args))})")

    def _sizes(self, sizes: Iterable[Size]) -> str:
        return f"[{', '.join(map(self._size, sizes))}]"

    def _size(self, size: Size) -> str:
        """A symbolic number is an input of the fusion."""
        size = simplified(size)
        if type(size) is not Symbolic:
            return str(size)
        if identity(size) not in self._names:
            self.inputs.append(size)
            dtype = TYPES[_scalar_dtype(size)]
            self._names[identity(size)] = self._assign(f"fd.define_scalar(dtype={dtype})", "n")
        return self._names[identity(size)]

    def _number(self, number: Any, dtype: torch.dtype) -> str:
        if not is_static(number):
            return self._converted(self._size(number), _scalar_dtype(number), dtype)
        number = number_as(simplified(number), dtype)
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return f"fd.define_scalar({text}, {TYPES[dtype]})"

    def _tensor(self, tensor: TensorProxy) -> str:
        base, view = self._views.base(tensor), tensor.layout
        numbers = tuple(map(identity, (*view.shape, *view.strides, view.offset)))
        key = base if view.is_same(base.layout) else (base, numbers)
        if key not in self._names:
            self._names[key] = (self._view if base in self._producers else self._input)(base, view)
        return self._names[key]

    def _input(self, base: TensorProxy, view: Layout) -> str:
        self.inputs.append(View(base, view))
        order, follows, step = _memory_order(view), {}, 1
        for dim in reversed(moving_dims(view)):
            follows[dim], step = surely(view.strides[dim], "==", step), view.strides[dim] * view.shape[dim]
        options = [
            f"shape={[simplified(size) if is_static(size) else -1 for size in view.shape]}",
            f"contiguity={[follows.get(dim) for dim in order]}",
            f"dtype={TYPES[view.dtype]}",
            *([f"stride_order={_stride_order(view)}"] if order != sorted(order) else []),
        ]
        return self._assign(f"fd.define_tensor({', '.join(options)})")

    def _view(self, base: TensorProxy, view: Layout) -> str:
        window = find_window(view, base.numel())
        if window is None:
            raise Untranslatable(f"a view with strides {view.strides} of {base}")
        x, stored = self._names[base], moving_dims(base.layout)
        x = self._rearranged(x, base.ndim, stored)
        if not are_same(window.grid, (base.shape[dim] for dim in stored)):
            x = self._op("reshape", x, self._sizes(window.grid))
        if not all(map(is_zero, window.starts)) or not are_same(window.ends, window.grid):
            bounds = self._sizes(window.starts), self._sizes(window.ends)
            x = self._op("slice", x, *bounds, "manual_normalization=True")
        dims = sorted(dim for dim in window.dims if dim is not None)
        x = self._rearranged(x, len(window.grid), [window.dims.index(dim) for dim in dims])
        if len(dims) < len(view.shape):
            x = self._op("broadcast", x, [dim not in dims for dim in range(len(view.shape))])
        is_expanded = any(not is_one(size) and dim not in dims for dim, size in enumerate(view.shape))
        return self._op("expand", x, self._sizes(view.shape)) if is_expanded else x

    def _rearranged(self, x: str, rank: int, kept: list[int]) -> str:
        """The dimensions `kept`, in that order. The others have size 1."""
        if len(kept) < rank:
            x = self._op("squeeze", x, [dim for dim in range(rank) if dim not in kept])
        return x if kept == sorted(kept) else self._op("permute", x, [sorted(kept).index(d) for d in kept])

    def _broadcast(self, tensor: TensorProxy, rank: int) -> str:
        x, missing = self._tensor(tensor), rank - tensor.ndim
        return self._op("broadcast", x, [dim < missing for dim in range(rank)]) if missing else x

    def _converted(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        return x if source is target else self._op("cast", x, TYPES[target])

    def _translate(self, part: BoundSymbol) -> str:
        if part.sym.fn in _MOVEMENTS:
            return getattr(self, f"_{part.sym.name}")(part.output, *part.args)
        return self._reduction(part) if isinstance(part.sym.fn, prims.Reduction) else self._elementwise(part)

    def _elementwise(self, part: BoundSymbol) -> str:
        out, dtype = part.output, _operand_dtype(part)
        operands = [
            self._converted(self._broadcast(x, out.ndim), x.dtype, compute_dtype(x.dtype))
            if isinstance(x, TensorProxy)
            else self._number(x, compute_dtype(dtype))
            for x in part.args
        ]
        result = self._op(_operations(dtype)[part.sym.name], *operands)
        if part.sym.fn is prims.abs and dtype.is_floating_point:
            result = self._op("add", result, self._number(0, compute_dtype(dtype)))  # its abs(0.0) is -0.0
        return self._converted(result, compute_dtype(out.dtype), out.dtype)

    def _reduction(self, part: BoundSymbol) -> str:
        x, dims = part.args
        dtype = torch.int32 if x.dtype is torch.bool else compute_dtype(x.dtype)
        wide = self._converted(self._tensor(x), x.dtype, dtype)
        result = self._op(_REDUCTIONS[part.sym.name], wide, list(dims), "keepdim=True")
        is_promoted = part.sym.fn in (prims.sum, prims.prod) and not dtype.is_floating_point
        return self._converted(result, torch.int64 if is_promoted else dtype, x.dtype)

    def _cast(self, out: TensorProxy, x: TensorProxy, dtype: torch.dtype) -> str:
        return self._converted(self._tensor(x), x.dtype, dtype)

    def _copy(self, out: TensorProxy, x: TensorProxy, *shape_and_strides: Any) -> str:
        source = self._broadcast(x, out.ndim)
        is_expanded = not are_same((1,) * (out.ndim - x.ndim) + x.shape, out.shape)
        return self._op("expand", source, self._sizes(out.shape)) if is_expanded else self._op("set", source)

    def _cat(self, out: TensorProxy, tensors: Sequence[TensorProxy], dim: int) -> str:
        return self._op("cat", f"[{', '.join(map(self._tensor, tensors))}]", dim)

    def _full(self, out: TensorProxy, shape: Any, number: Any, *dtype_and_device: Any) -> str:
        dtype = compute_dtype(out.dtype)
        filled = self._op("full", self._sizes(shape), self._number(number, dtype), TYPES[dtype])
        return self._converted(filled, dtype, out.dtype)

    def _iota(self, out: TensorProxy, length: Size, device: torch.device) -> str:
        if is_one(length):  # only so does the result broadcast
            return self._full(out, out.shape, 0)
        return self._op("iota", *(self._number(n, torch.int64) for n in (length, 0, 1)), TYPES[torch.int64])


def _scalar_dtype(number: Symbolic) -> torch.dtype:
    return torch.float64 if number.is_float else torch.int64


def _memory_order(layout: Layout) -> list[int]:
    """All dimensions from the outermost to the innermost. Those that do not move keep their places."""
    moving = moving_dims(layout)
    ordered = iter(moving)
    return [next(ordered) if dim in moving else dim for dim in range(len(layout.shape))]


def _stride_order(layout: Layout) -> list[int]:
    """For each dimension its rank in memory, with 0 for the innermost."""
    inward = _memory_order(layout)[::-1]
    return [inward.index(dim) for dim in range(len(inward))]


def _example(x: View | Symbolic) -> str:
    if not isinstance(x, View):
        return repr(hint(x))
    view = x.layout.evaluated(hint)
    memory = f"make_tensor({view.span}, dtype={view.dtype}, device=device)"
    return f"{memory}.as_strided({list(view.shape)}, {list(view.strides)})"
