"""Frozen codes of four bits that are stored a byte each, and their form with two in a byte.

A trace takes their range from the call that it was made for. Packing checks it, so other weights never get
a wrong result: they leave the trace, and get one of their own.
"""

from __future__ import annotations

import torch

from sferic.ir.runtime.exits import CodesExit
from sferic.ir.symbols import Level, Symbol

Range = tuple[int, int]  # the least value and the greatest

# A run of so many codes becomes half as many bytes. Those fill a vector, whose low bits are the first half.
RUN = 32
SIGNED, UNSIGNED, ZERO = (-8, 7), (0, 15), (0, 0)


def narrow_range(tensor: torch.Tensor) -> Range | None:
    """The first of the three that holds all of a tensor's bytes."""
    if tensor.dtype not in (torch.int8, torch.uint8) or tensor.device.type != "cpu" or not tensor.numel():
        return None
    least, greatest = map(int, torch.aminmax(tensor))
    return next(
        ((low, high) for low, high in (ZERO, UNSIGNED, SIGNED) if low <= least <= greatest <= high), None
    )


def _pack(codes: torch.Tensor, assumed: Range, *zeros: torch.Tensor) -> torch.Tensor:
    least, greatest = map(int, torch.aminmax(codes))
    if least < assumed[0] or greatest > assumed[1] or any(map(torch.any, zeros)):
        raise CodesExit
    first, second = codes.reshape(-1, 2, RUN // 2).unbind(1)
    return (first & 15 | second << 4).view(torch.int8 if assumed == SIGNED else torch.uint8)


def _unpack(packed: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([packed << 4 >> 4, packed >> 4], 1).view(shape).to(dtype)


PACK = Symbol("pack_codes", _pack, Level.ATEN)
UNPACK = Symbol("unpack_codes", _unpack, Level.ATEN)
