"""How each operation of the kernel form is spelled in C."""

from __future__ import annotations

import math
from typing import Any

import torch

from sferic.executors.kernels.form import TRANSCENDENTAL, Expr
from sferic.ir.layout import dtype_name
from sferic.ir.sizes import is_static

# The types of a dtype in a variable and in memory. Booleans are as wide as floats, so that both share lanes.
TYPES = {
    torch.float64: ("double", "double"),
    torch.float32: ("float", "float"),
    torch.float16: ("float", "u16"),
    torch.bfloat16: ("float", "u16"),
    torch.float8_e4m3fn: ("float", "u8"),
    torch.float8_e5m2: ("float", "u8"),
    torch.int64: ("i64", "i64"),
    torch.int32: ("i32", "i32"),
    torch.int16: ("i16", "i16"),
    torch.int8: ("i8", "i8"),
    torch.uint8: ("u8", "u8"),
    torch.bool: ("i32", "u8"),
}

_ANY_TYPE = {
    "neg": "-{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "after": "{0}",
}
_INTEGER = _ANY_TYPE | {
    "where": "{2} ^ (({1} ^ {2}) & -({0}))",  # a compiler would move loads into the branches of ?:
    "abs": "{0} < 0 ? -{0} : {0}",
    "quotient": "{0} / {1}",
    "fmod": "{0} % {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "bitwise_not": "~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "shift_left": "(u64){0} << {1}",
    "shift_right": "{0} >> {1}",
}
_BOOL = _INTEGER | {"bitwise_not": "{0} ^ 1", "maximum": "{0} | {1}", "minimum": "{0} & {1}"}

_INSTRUCTIONS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "rint",
}
_BINARY = ("pow", "atan2", "fmod")
_DOUBLE_LIBRARY_CALLS = ("log10", "sin", "cos", "erf", *_BINARY)

_DOUBLE = _ANY_TYPE | {
    "logaddexp": "choose64({0} > {1}, {0}, {1}) + "
    "log1p_f64(exp_f64(choose64({0} == {1}, 0, -__builtin_fabs({0} - {1}))))",  # infinities may be equal
    "where": "choose64({0}, {1}, {2})",
    "maximum": "choose64({0} != {0}, {0}, {0} > {1} ? {0} : {1})",
    "minimum": "choose64({0} != {0}, {0}, {0} < {1} ? {0} : {1})",
    **{op: f"__builtin_{name}({{0}})" for op, name in _INSTRUCTIONS.items()},
    **{
        op: f"__builtin_{op}({{0}})" if op in _DOUBLE_LIBRARY_CALLS else f"{op}_f64({{0}})"
        for op in TRANSCENDENTAL
    },
    **{op: f"__builtin_{op}({{0}}, {{1}})" for op in _BINARY},
}
_FLOAT = _ANY_TYPE | {
    "bits": "(i32)bits({0})",
    "where": "choose({0}, {1}, {2})",
    "maximum": "choose({0} != {0}, {0}, {0} > {1} ? {0} : {1})",
    "minimum": "choose({0} != {0}, {0}, {0} < {1} ? {0} : {1})",
    **{op: f"__builtin_{name}f({{0}})" for op, name in _INSTRUCTIONS.items()},
    **{op: f"{op}_f32({{0}})" for op in TRANSCENDENTAL},
    **{op: f"{op}_f32({{0}}, {{1}})" for op in _BINARY},
}


def calls_library(op: str, dtype: torch.dtype) -> bool:
    """Whether the operation takes a call to libm for each element."""
    return dtype is torch.float64 and op in _DOUBLE_LIBRARY_CALLS


def operation(op: str, dtype: torch.dtype, *operands: str) -> str:
    """`dtype` is that of the operands."""
    if dtype.is_floating_point:
        return (_DOUBLE if dtype is torch.float64 else _FLOAT)[op].format(*operands)
    return (_BOOL if dtype is torch.bool else _INTEGER)[op].format(*operands)


def literal(number: Any, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        if number == -(2**63):
            return "(-9223372036854775807 - 1)"
        text = f"({int(number)})" if number < 0 else str(int(number))
        return f"(i64){text}" if dtype is torch.int64 else text
    if dtype is not torch.float64:
        number = torch.tensor(number, dtype=torch.float64, device="cpu").float().item()
    text = repr(abs(float(number))) + ("" if dtype is torch.float64 else "f")
    text = "NAN" if math.isnan(number) else "INF" if math.isinf(number) else text
    return f"(-{text})" if math.copysign(1, number) < 0 else text


_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "tanh", "erf")
_PASSING_NANS_ON = (*_ARITHMETIC, "cast", "where", "maximum", "minimum", "reduce")


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def is_rounding(cast: Expr) -> bool:
    """Whether a cast leads to a narrow float that may lack the value. Every 8-bit number fits in 16 bits."""
    origin = cast.args[0].args[0] if cast.args[0].op == "cast" else cast.args[0]
    is_round_trip = origin.dtype is cast.dtype and cast.args[0].dtype is torch.float32
    return (
        _is_narrow(cast.dtype)
        and (cast.dtype.itemsize, origin.dtype.itemsize) != (2, 1)
        and not is_round_trip
    )


def _has_short_nans(value: Expr) -> bool:
    """Whether a NaN here has nothing in its low 16 bits, as those of bfloat16 and of the processor do."""
    waiting, seen = [value], {value}
    while waiting:
        expr = waiting.pop()
        if expr.dtype is torch.bfloat16 or not expr.dtype.is_floating_point:
            continue
        is_plain = is_static(expr.detail) if expr.op == "const" else expr.op in _PASSING_NANS_ON
        if expr.dtype is not torch.float32 or not is_plain:
            return False
        waiting += set(expr.args) - seen
        seen.update(expr.args)
    return True


def cast(expr: Expr, operand: str) -> str:
    source, target = expr.args[0].dtype, expr.dtype
    if target is torch.bool:
        return f"{operand} != 0"
    if target is torch.float8_e4m3fn:
        # It has no infinity. Some releases of torch give NaN instead, and others the largest number.
        overflow = torch.tensor(math.inf, dtype=torch.float32, device="cpu").to(target).item()
        return f"round_f8_e4m3fn({operand}, {literal(overflow, target)})"
    if target is torch.bfloat16 and is_rounding(expr) and _has_short_nans(expr.args[0]):
        return f"round_bf16_quickly({operand})"
    if _is_narrow(target):
        return f"round_{dtype_name(target)}({operand})" if is_rounding(expr) else operand
    if source.is_floating_point and target.itemsize < 4:
        return f"({TYPES[target][0]})(i32){operand}"  # wraps, as it does in eager
    return f"({TYPES[target][0]}){operand}"


def from_memory(element: str, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return f"{element} != 0"
    return f"from_{dtype_name(dtype)}({element})" if _is_narrow(dtype) else element


def to_memory(value: str, dtype: torch.dtype) -> str:
    return f"to_{dtype_name(dtype)}({value})" if _is_narrow(dtype) else value
