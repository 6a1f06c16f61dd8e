"""Rules for elementwise operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from sferic.ir import prims
from sferic.ir.decompositions.registry import rule
from sferic.ir.decompositions.value import Value, compute_dtype, elementwise, full, number_as, require, where
from sferic.ir.layout import Layout
from sferic.ir.sizes import hint, is_static, surely

Formula = Callable[..., Value]

SQRT_HALF = math.sqrt(0.5)
SQRT_TWO_OVER_PI = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _promoted(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype).widened() if isinstance(x, Value) else x


def pointwise(names: str, on_bool: bool = False) -> Callable[[Formula], Formula]:
    """Register a formula whose tensors all have the dtype in which the result is computed."""

    def register(formula: Formula) -> Formula:
        @rule(names)
        def promoting(out: Layout, *args: Any, **kwargs: Any) -> Value:
            require(on_bool or out.dtype is not torch.bool)
            return formula(*(_promoted(arg, out.dtype) for arg in args), **kwargs)

        return formula

    return register


def binary(
    names: str, precise_on_cpu: bool = False, precise_on_gpu: bool = False
) -> Callable[[Formula], Formula]:
    """Like `pointwise`, for two operands of which either may be a number.

    In half precision eager rounds such a number first, except in the operators marked as precise: on a
    GPU for either operand, and on the CPU for the second, be it a number or a tensor of no dimensions.
    """

    def operand(x: Any, out: Layout, is_second: bool) -> Any:
        on_cpu = out.device.type == "cpu"
        is_precise = precise_on_cpu and is_second if on_cpu else precise_on_gpu
        if isinstance(x, Value):
            return _promoted(
                x, compute_dtype(out.dtype) if is_precise and on_cpu and not x.ndim else out.dtype
            )
        return x if is_precise or compute_dtype(out.dtype) is out.dtype else number_as(x, out.dtype)

    def register(formula: Formula) -> Formula:
        @rule(names)
        def promoting(out: Layout, a: Any, b: Any, *args: Any, **kwargs: Any) -> Value:
            require(isinstance(a, Value) or isinstance(b, Value))
            if "alpha" in kwargs:
                kwargs["alpha"] = operand(kwargs["alpha"], out, False)
            return formula(operand(a, out, False), operand(b, out, True), *args, **kwargs)

        return formula

    return register


def _dtype(*operands: Any) -> torch.dtype:
    return next(operand.dtype for operand in operands if isinstance(operand, Value))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if surely(alpha, "==", 1) else x * alpha


def _scaled_operand(x: Any, alpha: Any, other: Any) -> Any:
    """Eager multiplies even two numbers in the dtype of the tensor, where they may overflow."""
    if isinstance(x, Value) or surely(alpha, "==", 1):
        return _scaled(x, alpha)
    return full((), x, other.dtype, other.device) * alpha


@binary("add.Tensor add.Scalar", precise_on_gpu=True)
def add(a: Any, b: Any, alpha: Any = 1) -> Value:
    if _dtype(a, b) is torch.bool:
        require(alpha)
        return elementwise(prims.bitwise_or, a, b)
    return a + _scaled_operand(b, alpha, a)


@binary("mul.Tensor mul.Scalar", precise_on_cpu=True, precise_on_gpu=True)
def multiply(a: Any, b: Any) -> Value:
    return elementwise(prims.bitwise_and if _dtype(a, b) is torch.bool else prims.mul, a, b)


binary("sub.Tensor sub.Scalar", precise_on_gpu=True)(lambda a, b, alpha=1: a - _scaled_operand(b, alpha, a))
binary("rsub.Tensor rsub.Scalar", precise_on_gpu=True)(lambda a, b, alpha=1: b - _scaled(a, alpha))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).exp())


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    def compares(bound: Any) -> bool:
        """That leaves the sign of a zero alone, as eager does except on a GPU, but passes over NaN."""
        return x.device.type != "cuda" and not isinstance(bound, Value) and bound == bound

    if min is not None:
        x = where(x < min, min, x) if compares(min) else x.maximum(min)
    if max is not None:
        x = where(x > max, max, x) if compares(max) else x.minimum(max)
    return x


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    if not is_static(weight):  # the kernel chooses the side, so that one trace serves both
        weight = full((), weight, start.dtype, start.device)
    near_start, near_end = start + weight * (end - start), end - (end - start) * (1 - weight)
    if isinstance(weight, Value):
        return where(weight.abs() < 0.5, near_start, near_end)
    return near_start if abs(weight) < 0.5 else near_end


def _on_floats(prim: prims.Prim) -> Formula:
    return lambda x: elementwise(prim, x) if x.dtype.is_floating_point else x


def _sinh(x: Value) -> Value:
    # Halving the exponent first reaches results close to the largest float.
    grown, root = x.abs().expm1(), (x.abs() * 0.5).exp()
    size = where(x.abs() < 20, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root)
    return where(x.eq(0), x, where(x < 0, -size, size))


def _cosh(x: Value) -> Value:
    root = (x.abs() * 0.5).exp()
    return root * 0.5 * root + 0.5 / (root * root)


def log_sigmoid(x: Value) -> Value:
    return x.minimum(0) - (-x.abs()).exp().log1p()


def _logaddexp(a: Value, b: Value) -> Value:
    return where(a.eq(b) & a.abs().eq(math.inf), a, a.maximum(b) + (-(a - b).abs()).exp().log1p())


_SAME_AS_PRIM = "neg abs exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh erf atan2"

for _name in _SAME_AS_PRIM.split():
    pointwise(f"{_name}.default")(functools.partial(elementwise, getattr(prims, _name)))
for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(f"{_name}.default")(_on_floats(getattr(prims, _name)))

_FORMULAS: dict[str, Formula] = {
    "addcmul.default": lambda a, b, c, value=1: a + _scaled(b, value) * c,
    "addcdiv.default": lambda a, b, c, value=1: a + _scaled(b, value) / c,
    "lerp.Scalar lerp.Tensor": _lerp,
    "reciprocal.default": lambda x: 1 / x,
    "rsqrt.default": lambda x: 1 / x.sqrt(),
    "sinh.default": _sinh,
    "cosh.default": _cosh,
    "logaddexp.default": _logaddexp,
    "xlogy.Tensor": lambda a, b: where(a.eq(0) & b.eq(b), 0, a * b.log()),
    "fmax.default": lambda a, b: where((a > b) | b.ne(b), a, b),
    "fmin.default": lambda a, b: where((a < b) | b.ne(b), a, b),
    "frac.default": lambda x: x - x.trunc(),
    "sign.default sgn.default": sign,
    "clamp.default clamp.Tensor": clamp,
    "hardtanh.default": lambda x, low=-1, high=1: clamp(x, low, high),
    "clamp_min.default clamp_min.Tensor": clamp,
    "clamp_max.default clamp_max.Tensor": lambda x, high: clamp(x, None, high),
    "sigmoid.default": sigmoid,
    "silu.default": lambda x: x / (1 + (-x).exp()),
    "mish.default": lambda x: x * x.exp().log1p().tanh(),
    "relu.default": lambda x: clamp(x, 0),
    "leaky_relu.default": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "_prelu_kernel.default": lambda x, slope: where(x > 0, x, x * slope),
    "threshold.default": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardsigmoid.default": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish.default": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "softplus.default": softplus,
    "elu.default": elu,
    "celu.default": lambda x, alpha=1.0: elu(x, alpha, 1, 1 / alpha),
}

_ON_BOOL_TOO: dict[str, Formula] = {
    "maximum.default": lambda a, b: a.maximum(b),
    "minimum.default": lambda a, b: a.minimum(b),
    "bitwise_not.default": lambda x: ~x,
    "bitwise_and.Tensor bitwise_and.Scalar": lambda a, b: a & b,
    "bitwise_or.Tensor bitwise_or.Scalar": lambda a, b: a | b,
    "bitwise_xor.Tensor bitwise_xor.Scalar": lambda a, b: a ^ b,
}

for _table in (_FORMULAS, _ON_BOOL_TOO):
    for _names, _formula in _table.items():
        pointwise(_names, on_bool=_table is _ON_BOOL_TOO)(_formula)


@pointwise("gelu.default")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
        return x / (1 + (x * (x * x * (-2 * SQRT_TWO_OVER_PI * GELU_CUBIC) - 2 * SQRT_TWO_OVER_PI)).exp())
    return x * 0.5 * (1 + (x * SQRT_HALF).erf())


@rule("glu.default")
def glu(out: Layout, x: Value, dim: int = -1) -> Value:
    value, gate = (x.narrow(dim, start, out.shape[dim]).widened() for start in (0, out.shape[dim]))
    return value / (1 + (-gate).exp())


@rule("log_sigmoid_forward.default")
def log_sigmoid_and_buffer(out: Layout, x: Value) -> Any:
    x = x.widened()
    return log_sigmoid(x), (-x.abs()).exp() if x.device.type == "cpu" else None


_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: _POWERS[2](x * x),
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@binary("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(base: Any, exponent: Any) -> Value:
    require(_dtype(base, exponent) is not torch.bool)
    if not isinstance(exponent, Value):
        for known, formula in _POWERS.items():  # not a lookup, since the exponent may be symbolic
            if exponent == known:
                return formula(base)
    if not isinstance(base, Value) and base == 2 and exponent.dtype.is_floating_point:
        return elementwise(prims.exp2, exponent)
    require(_dtype(base, exponent).is_floating_point)
    return elementwise(prims.pow, base, exponent)


def _truncating_remainder(a: Value, b: Any) -> Value:
    # An integer divisor that is not known here could be 0 or -1, on which the processor traps.
    require(isinstance(a, Value) and a.dtype is not torch.bool)
    require(a.dtype.is_floating_point or (type(b) is int and b not in (0, -1)))
    return elementwise(prims.fmod, a, b)


def _has_wrong_sign(remainder: Value, divisor: Any) -> Value:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


binary("fmod.Tensor fmod.Scalar")(_truncating_remainder)


@binary("remainder.Tensor remainder.Scalar")
def remainder(a: Value, b: Any) -> Value:
    rest = _truncating_remainder(a, b)
    return where(_has_wrong_sign(rest, b), rest + b, rest)


@binary("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", precise_on_cpu=True, precise_on_gpu=True)
def divide(a: Value, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        # On a GPU, eager multiplies by a number's reciprocal.
        return a * (1 / b) if type(b) in (int, float) and b and a.device.type == "cuda" else a / b
    require(isinstance(a, Value) and not a.dtype.is_floating_point)
    rest, quotient = _truncating_remainder(a, b), elementwise(prims.quotient, a, b)
    return quotient if rounding_mode == "trunc" else where(_has_wrong_sign(rest, b), quotient - 1, quotient)


binary("floor_divide.default floor_divide.Scalar")(lambda a, b: divide(a, b, "floor"))


def _shift(prim: prims.Prim, x: Value, distance: Any) -> Value:
    require(type(distance) is int and 0 <= distance < 8 * x.dtype.itemsize)
    return elementwise(prim, x, distance)


for _name, _alias, _prim in (
    ("left", "__lshift__", prims.shift_left),
    ("right", "__rshift__", prims.shift_right),
):
    pointwise(f"bitwise_{_name}_shift.Tensor_Scalar {_alias}.Scalar")(functools.partial(_shift, _prim))


def _compare(relation: Formula, out: Layout, a: Value, b: Any) -> Value:
    examples: list[Any] = [
        torch.empty([1][: x.ndim], dtype=x.dtype, device="meta") if isinstance(x, Value) else hint(x)
        for x in (a, b)
    ]
    dtype = torch.result_type(*examples)
    require(not dtype.is_complex)
    return relation(*(x.to(dtype).widened() if isinstance(x, Value) else number_as(x, dtype) for x in (a, b)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _relation = getattr(Value, _name if _name in ("eq", "ne") else f"__{_name}__")
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _relation))

rule("logical_not.default")(lambda out, x: ~x.to(torch.bool))
rule("logical_and.default")(lambda out, a, b: a.to(torch.bool) & b.to(torch.bool))
rule("logical_or.default")(lambda out, a, b: a.to(torch.bool) | b.to(torch.bool))
rule("logical_xor.default")(lambda out, a, b: a.to(torch.bool) ^ b.to(torch.bool))
rule("isnan.default")(lambda out, x: x.widened().ne(x.widened()))
rule("where.self")(
    lambda out, condition, a, b: where(condition.to(torch.bool), a.to(out.dtype), b.to(out.dtype))
)


@rule("isinf.default")
def isinf(out: Layout, x: Value) -> Value:
    return (
        x.widened().abs().eq(math.inf)
        if x.dtype.is_floating_point
        else full((), False, out.dtype, out.device)
    )


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(out: Layout, x: Value, mask: Value, value: Any) -> Value:
    require(not isinstance(value, Value) or value.dtype == x.dtype)  # torch checks that the number fits
    return where(mask, value, x)


@rule("nan_to_num.default")
def nan_to_num(out: Layout, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits, wide = torch.finfo(x.dtype), x.widened()
    x = where(wide.eq(math.inf), limits.max if posinf is None else posinf, x)
    x = where(wide.eq(-math.inf), limits.min if neginf is None else neginf, x)
    return where(wide.ne(wide), nan or 0, x)
