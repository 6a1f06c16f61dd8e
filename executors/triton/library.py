"""What compiled kernels call besides Triton's language. `interpreting.py` has the same names."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Triton reads the annotations of its functions as types of its own, so these have none.
# mypy: allow-untyped-defs


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(block, axis: tl.constexpr):
    """tl.max passes over NaN, and torch does not."""
    return tl.reduce(block, axis, _larger)


@triton.jit
def smallest(block, axis: tl.constexpr):
    return tl.reduce(block, axis, _smaller)


@triton.jit
def log_add_exp(a, b):
    """Two equal infinities have no difference."""
    return _larger(a, b) + tl.log(1 + tl.exp(-tl.abs(tl.where(a == b, 0, a - b))))


@triton.jit
def log_cumsum_exp(block, axis: tl.constexpr):
    return tl.associative_scan(block, axis, log_add_exp)


@triton.jit
def check_index(is_fine, error: tl.constexpr):
    """As in eager, an assertion on the device, for which nobody has to wait."""
    tl.device_assert(is_fine, "index out of range")


@triton.jit
def from_e5m2(byte):
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e4m3(byte):
    """Moves the bits to their places in a float16, for GPUs that lack the type."""
    scaled = ((byte.to(tl.uint16) + (byte & 128)) << 7).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where((byte & 127) == 127, float("nan"), 256.0 * scaled)


@triton.jit
def _convert_e4m3(byte):
    return byte.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)


@triton.jit
def to_float8(x, fraction_bits: tl.constexpr, bias: tl.constexpr, overflow: tl.constexpr):
    """The byte nearest to a float32, with ties to even. `overflow` is the byte for what is too large."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    dropped: tl.constexpr = 23 - fraction_bits
    normal = ((size + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped) - (
        (127 - bias) << fraction_bits
    )
    # Floats of this size are as far apart as the subnormal bytes, so adding one does the rounding.
    large = tl.full([1, 1], (151 - bias - fraction_bits) << 23, tl.int32)
    subnormal = (tl.abs(x) + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
    byte = tl.where(size < ((128 - bias) << 23), subnormal, tl.minimum(normal, overflow))
    return (tl.where(size > 0x7F800000, 127, byte) | ((bits >> 24) & 128)).to(tl.uint8)


@triton.jit
def exp_for_sum(x):
    """Only results far below 1 are off by more than rounding, and those vanish in a sum that holds a 1."""
    return tl.exp(x)


@triton.jit
def _exp_without_subnormals(x):
    return tl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=r,r", [x * 1.4426950408889634], tl.float32, is_pure=True, pack=1
    )


PORTABLE = {
    "tl": tl,
    "libdevice": libdevice,
    "largest": largest,
    "smallest": smallest,
    "log_add_exp": log_add_exp,
    "log_cumsum_exp": log_cumsum_exp,
    "check_index": check_index,
    "exp_for_sum": exp_for_sum,
    "from_e5m2": from_e5m2,
    "from_e4m3": from_e4m3,
    "to_float8": to_float8,
}


def for_target(target: Any) -> dict[str, Any]:
    if target.backend != "cuda":
        return PORTABLE
    own = {"exp_for_sum": _exp_without_subnormals}
    return PORTABLE | own | ({"from_e4m3": _convert_e4m3} if target.arch >= 89 else {})
