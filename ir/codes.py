"""Frozen codes of four bits that are stored a byte each, and their two forms with two in a byte.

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
    first_row = tensor[(0,) * (tensor.ndim - 1)]  # which rules out most weights of eight bits
    return _narrow_range(first_row) and _narrow_range(tensor)


def _narrow_range(tensor: torch.Tensor) -> Range | None:
    least, greatest = map(int, torch.aminmax(tensor))
    return next(
        ((low, high) for low, high in (ZERO, UNSIGNED, SIGNED) if low <= least <= greatest <= high), None
    )


def _check(codes: torch.Tensor, assumed: Range, zeros: tuple[torch.Tensor, ...]) -> None:
    least, greatest = map(int, torch.aminmax(codes))
    if least < assumed[0] or greatest > assumed[1] or any(map(torch.any, zeros)):
        raise CodesExit


# ----- In rows, for products that compute their weight


def _pack(codes: torch.Tensor, assumed: Range, *zeros: torch.Tensor) -> torch.Tensor:
    _check(codes, assumed, zeros)
    first, second = codes.reshape(-1, 2, RUN // 2).unbind(1)
    return (first & 15 | second << 4).view(torch.int8 if assumed == SIGNED else torch.uint8)


def _unpack(packed: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([packed << 4 >> 4, packed >> 4], 1).view(shape).to(dtype)


PACK = Symbol("pack_codes", _pack, Level.ATEN)
UNPACK = Symbol("unpack_codes", _unpack, Level.ATEN)


# ----- In panels, for products in integers
#
# A panel has 16 rows of the weight. For each run it has five lines, with four bytes for each row. The first
# four have the run's 16 bytes, with codes that are 8 too high. The last has the run's scale in float32.

_PANEL, _LINES, _WORD = 16, 5, 4


def shape_in_panels(rows: int, length: int) -> tuple[int, ...]:
    return -(-rows // _PANEL), length // RUN, _LINES, _PANEL, _WORD


def _pack_in_panels(codes: torch.Tensor, scales: torch.Tensor, *zeros: torch.Tensor) -> torch.Tensor:
    """`scales` has one for each run. One that is not finite gives NaN, as in eager for a code of zero."""
    _check(codes, SIGNED, zeros)
    rows, length = codes.shape
    first, second = (codes + 8).view(torch.uint8).reshape(rows, -1, 2, RUN // 2).unbind(2)
    scales = scales.where(scales.isfinite(), torch.nan).reshape(rows, -1, 1).view(torch.uint8)
    runs = torch.constant_pad_nd(torch.cat([first | second << 4, scales], 2), (0, 0, 0, 0, 0, -rows % _PANEL))
    return runs.view(-1, _PANEL, length // RUN, _LINES, _WORD).permute(0, 2, 3, 1, 4).contiguous()


def from_panels(packed: torch.Tensor) -> torch.Tensor:
    """The dequantized weight, with the rows that fill its last panel."""
    runs = packed.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(2)
    both, scales = runs[..., : RUN // 2], runs[..., RUN // 2 :].contiguous().view(torch.float32)
    return ((torch.cat([both & 15, both >> 4], 2).float() - 8) * scales).flatten(1)


PACK_IN_PANELS = Symbol("pack_in_panels", _pack_in_panels, Level.ATEN)
