"""How each operation of the kernel form is spelled in Triton, with torch's semantics."""

from __future__ import annotations

import math
from typing import Any

import torch

from sferic.executors.kernels.form import TRANSCENDENTAL, Expr, reachable

# The types of a dtype in a kernel's text and in its signature.
TYPES = {
    torch.float64: ("tl.float64", "fp64"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float16: ("tl.float16", "fp16"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.int64: ("tl.int64", "i64"),
    torch.int32: ("tl.int32", "i32"),
    torch.int16: ("tl.int16", "i16"),
    torch.int8: ("tl.int8", "i8"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.bool: ("tl.int1", "i1"),
    torch.float8_e4m3fn: ("tl.uint8", "u8"),
    torch.float8_e5m2: ("tl.uint8", "u8"),
}

# Not every GPU has these types, so kernels get their bytes, and the library widens them.
FROM_BYTES = {torch.float8_e5m2: "from_e5m2", torch.float8_e4m3fn: "from_e4m3"}

ATOMICS = {"add": "tl.atomic_add", "maximum": "tl.atomic_max", "minimum": "tl.atomic_min"}

_ANY_TYPE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "tl.where({0}, {1}, {2})",
    "after": "{0}",
}
_INTEGER = _ANY_TYPE | {
    "neg": "-{0}",
    "quotient": "{0} // {1}",  # Triton's // and % truncate, as in C
    "fmod": "{0} % {1}",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "bitwise_not": "{0} ^ ({0} - {0} - 1)",  # the interpreter's ~ fails on unsigned types
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "{0} >> {1}",
}
_BOOL = _INTEGER | {
    "bitwise_not": "{0} == 0",
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "lt": "({0} == 0) & {1}",
    "le": "({0} == 0) | {1}",
}
_DOUBLE = _ANY_TYPE | {
    "neg": "{0} * -1.0",  # Triton 3.6 negates by subtracting from zero, which loses the sign of zero
    "div": "{0} / {1}",
    "sqrt": "libdevice.sqrt({0})",
    "round": "libdevice.nearbyint({0})",  # Triton 3.6 has no `rint` for ROCm
    "logaddexp": "log_add_exp({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    **{op: f"tl.{op}({{0}})" for op in ("floor", "ceil")},
    **{op: f"libdevice.{op}({{0}})" for op in (*TRANSCENDENTAL, "trunc")},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in ("pow", "atan2", "fmod")},
}
# The plain forms of these are approximate.
_FLOAT = _DOUBLE | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_FLOAT["bits"] = "{0}.to(tl.int32, bitcast=True)"

SCANS = {"add": "tl.cumsum({0}, 1)", "mul": "tl.cumprod({0}, 1)", "logaddexp": "log_cumsum_exp({0}, 1)"}


def variable_type(dtype: torch.dtype) -> str:
    """Narrow floats are held as float32 between a load and a store."""
    return "tl.float32" if dtype.is_floating_point and dtype.itemsize < 4 else TYPES[dtype][0]


def operation(op: str, dtype: torch.dtype, *operands: str) -> str:
    """`dtype` is that of the operands."""
    if dtype.is_floating_point:
        return (_DOUBLE if dtype is torch.float64 else _FLOAT)[op].format(*operands)
    return (_BOOL if dtype is torch.bool else _INTEGER)[op].format(*operands)


def quick_form(expr: Expr) -> str | None:
    """A spelling that is a few bits of float32 off, for what no two libraries round alike anyway."""
    if expr.dtype is not torch.float32:
        return None
    if expr.op == "exp":
        return "tl.exp({0})"
    is_inexact = expr.op == "div" and any(part.op == "exp" for part in reachable(expr.args[1:]))
    return "{0} / {1}" if is_inexact else None


def constant(number: Any, dtype: torch.dtype, shape: str = "[1, 1]") -> str:
    kind = variable_type(dtype)
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(number)}, {kind})"
    if dtype is not torch.float64:
        number = torch.tensor(number, dtype=torch.float64, device="cpu").float().item()
    if number == 0 and math.copysign(1, number) < 0:
        return f"tl.full({shape}, 0.0, {kind}) * -1.0"
    text = repr(float(number)) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {kind})"


def exact_reciprocal(divisor: Expr) -> float | None:
    """Multiplying by it is the same as dividing by a constant power of two, and far cheaper."""
    if divisor.op != "const" or not isinstance(divisor.detail, (int, float)):
        return None
    fraction, exponent = math.frexp(divisor.detail)
    return 1 / divisor.detail if abs(fraction) == 0.5 and abs(exponent) < 100 else None


def cast(operand: str, source: torch.dtype, target: torch.dtype) -> str:
    if target is torch.bool:
        return f"{operand} != 0"
    if TYPES[target][0] == variable_type(source):
        return operand
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        operand += ".to(tl.int32)"  # wraps, as it does in eager
    return widened(narrowed(operand, target), target)


def narrowed(value: str, dtype: torch.dtype) -> str:
    """A variable as memory has it."""
    if dtype not in FROM_BYTES:
        return f"{value}.to({TYPES[dtype][0]})"
    # The type without an infinity overflows to NaN in some releases of torch, and saturates in others.
    overflow = torch.tensor(math.inf, dtype=torch.float32, device="cpu").to(dtype).view(torch.uint8).item()
    fraction_bits, bias = (3, 7) if dtype is torch.float8_e4m3fn else (2, 15)
    return f"to_float8({value}.to(tl.float32), {fraction_bits}, {bias}, {overflow})"


def widened(stored: str, dtype: torch.dtype) -> str:
    """A value as memory has it, in the type of a variable."""
    if dtype in FROM_BYTES:
        return f"{FROM_BYTES[dtype]}({stored})"
    if dtype is torch.bool:
        return f"{stored} != 0"
    return stored if variable_type(dtype) == TYPES[dtype][0] else f"{stored}.to(tl.float32)"


def reduction(combine: str, dtype: torch.dtype, block: str) -> str:
    """Reduce each row of a block to one column."""
    if dtype.is_floating_point:
        function = {"add": "tl.sum", "maximum": "largest", "minimum": "smallest"}[combine]
        return f"{function}({block}, 1)[:, None]"
    function = {"add": "tl.sum", "maximum": "tl.max", "minimum": "tl.min"}[combine]
    if dtype is torch.bool:
        return f"({function}({block}.to(tl.int32), 1)[:, None] != 0)"
    return f"{function}({block}, 1)[:, None].to({TYPES[dtype][0]})"
