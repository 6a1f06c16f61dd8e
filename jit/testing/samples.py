"""Calls to try an executor on: a function, followed by its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

Sample = tuple[Any, ...]
Make = Callable[..., torch.Tensor]  # from sizes to a random tensor

_UNARY = (
    torch.abs, torch.neg, torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt,
    torch.sin, torch.cos, torch.tanh, torch.erf, torch.sigmoid, torch.floor, torch.reciprocal,
    F.relu, F.gelu, F.silu, F.leaky_relu, F.softplus, F.elu, F.mish, torch.sum, torch.mean,
)  # fmt: skip
_BINARY = (torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.lt, F.mse_loss)
_ALONG = (torch.sum, torch.mean, torch.amax, torch.var, torch.cumsum, torch.argmax, F.softmax, F.log_softmax)


def _chain(x: torch.Tensor, y: torch.Tensor) -> Any:
    """For fusion: a broadcast, a view, a value with two readers, and two results."""
    hidden = torch.add(x, y[0]).mul(0.5).sin()
    return (hidden.t() * 2).tanh(), (hidden - hidden.cos() * y).exp().sum(-1)


def common_calls(make: Make) -> Iterator[Sample]:
    """Sizes are odd, and one is longer than a vector register, so that remainders of loops are tried."""
    yield from ((fn, make(5, 37)) for fn in _UNARY)
    yield from ((fn, make(5, 37), make(5, 37)) for fn in (*_BINARY, _chain))
    yield from ((fn, make(3, 5, 37), make(37)) for fn in _BINARY[:4])
    yield from ((fn, make(5, 37), 2) for fn in (*_BINARY[:4], torch.pow))
    yield from ((fn, make(5, 37), dim) for fn in _ALONG for dim in (0, -1))
    labels = torch.arange(5, device=make().device) * 7
    yield torch.clamp, make(5, 37), -0.5, 0.5
    yield torch.where, make(5, 37) > 0, make(5, 37), make(37)
    yield torch.cat, [make(5, 37), make(2, 37)]
    yield torch.matmul, make(5, 37), make(37, 9)
    yield torch.matmul, make(3, 5, 37), make(3, 37, 9)
    yield F.linear, make(5, 37), make(9, 37), make(9)
    yield F.embedding, labels, make(37, 9)
    yield F.cross_entropy, make(5, 37), labels
    yield F.layer_norm, make(5, 37), (37,), make(37), make(37)
    yield F.rms_norm, make(5, 37), (37,), make(37)
    yield F.conv2d, make(2, 3, 9, 9), make(5, 3, 3, 3)
    yield F.scaled_dot_product_attention, make(2, 3, 5, 16), make(2, 3, 7, 16), make(2, 3, 7, 16)


_GUESSES: Sequence[Sequence[tuple[int, ...]]] = (
    [(37,)], [(5, 37)], [(3, 5, 37)], [(16, 64)],
    [(5, 37), (5, 37)], [(5, 37), (37,)], [(5, 37), (37, 9)], [(5, 37), (9, 37)],
    [(5, 37)] * 3, [(5, 37), (37,), (37,)],
)  # fmt: skip


def guessed_calls(fn: Any, make: Make) -> Iterator[Sample]:
    """For a function of one to three tensors. It may well refuse some of these."""
    yield from ((fn, *(make(*shape) for shape in shapes)) for shapes in _GUESSES)


def makers(dtype: torch.dtype, device: Any, generator: torch.Generator) -> Iterator[Make]:
    """Of tensors that are contiguous, in the reverse order of dimensions, and with gaps and an offset."""

    def contiguous(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    yield contiguous
    yield lambda *shape: contiguous(*shape[::-1]).permute(tuple(reversed(range(len(shape)))))
    yield lambda *shape: contiguous(*shape, 2)[..., 1]
