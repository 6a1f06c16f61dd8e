"""Programs that between them use every translation."""

import math

import torch
import torch.nn.functional as F


def ints(*shape, dtype=torch.int64):
    return torch.randint(-50, 50, shape, dtype=dtype)


def awkward(dtype):
    return torch.cat(
        [torch.tensor([0.0, -0.0, 0.5, 2.5, math.inf, -math.inf, math.nan]), torch.randn(25)]
    ).to(dtype)


def unary(x):
    x = x.clone()
    return (
        *(-x, x.abs(), x.exp(), x.exp2(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p(), x.sqrt()),
        *(x.sin(), x.cos(), x.tanh(), x.erf(), x.floor(), x.ceil(), x.trunc(), x.round()),
    )


def binary(x, y):
    x = x.clone()
    return (
        *(x + y, x - y, x * y, x / y, x.fmod(y), x**y, x.atan2(y), x.maximum(y), x.minimum(y)),
        *(x == y, x != y, x < y, x >= y, torch.where(x > 0, x, y), x.masked_fill(x < 0, -math.inf)),
        *(2 - x, 3 / x, 1.5**x, x.clamp(-0.5, 0.5), x.nan_to_num()),
    )


def on_integers(x, y):
    x = x.clone()
    return (
        *(-x, x.abs(), x + y, x - 3, x * y, x // 7, x % -7, x.fmod(7), x.div(7, rounding_mode="trunc")),
        *(~x, x & y, x | y, x ^ 5, x << 2, x >> 2, x.maximum(y), x.minimum(y), x < y, x == 3, x / 4),
    )


def on_bools(x, y):
    x = x.clone()
    return (
        ~x,
        x & y,
        x | y,
        x ^ y,
        x ^ True,
        x | False,
        x == y,
        x.maximum(y),
        x.minimum(y),
        x.where(y, ~x),
        x * y,
    )


def arange(length, beside):
    return torch.arange(length, device=beside.device)


PROGRAMS = {
    "sums": (lambda x: ((y := x.exp()).sum(), y.sum(0), y.mean((1, 2), keepdim=True)), (4, 6, 8)),
    "extremes": (lambda x: ((y := x * 2).amax(1), y.amin(1), y.prod(1)), (5, 7)),
    "integer reductions": (
        lambda x: ((i := (x * 3).int()).sum(1), i.amax(1), i.sum(1, dtype=i.dtype), i.prod(1)),
        (5, 7),
    ),
    "any and all": (lambda x: ((y := x > 1).any(1), y.all(1), y.sum(1)), (5, 3)),
    "long sum": (lambda x: x.abs().mean(), (2**18,)),
    "variance": (lambda x: torch.std_mean(x, 1), (6, 40)),
    "softmax": (lambda x, y: (x * 0.125 + y).softmax(-1), (2, 4, 16, 16), (16, 16)),
    "log softmax of columns": (lambda x: x.log_softmax(0), (20, 12)),
    "layer norm": (lambda x, w, b: F.gelu(F.layer_norm(x, [64], w, b)), (3, 5, 64), (64,), (64,)),
    "rms norm": (lambda x, w: F.rms_norm(x, [64], w), (15, 64), (64,)),
    "group norm": (lambda x, w: F.silu(F.group_norm(x, 2, w, w)), (3, 8, 4, 4), (8,)),
    "batch norm": (
        lambda x, w: torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5),
        (6, 8, 4),
        (8,),
    ),
    "rotary": (lambda x, c: x * c + torch.cat([-x[..., 4:], x[..., :4]], -1) * c.sin(), (2, 3, 5, 8), (5, 8)),
    "stack and pad": (lambda x: F.pad(torch.stack([x, x.exp()], 1), (1, 2), value=3.0), (4, 6)),
    "roll and repeat": (lambda x: x.exp().roll(2, 1).repeat(2, 3), (4, 6)),
    "factories": (lambda x: (x.tril() + arange(6, x) + x.new_full((4, 1), 2.5)) * arange(1, x), (4, 6)),
    "no inputs": (lambda x: torch.zeros_like(x) + arange(6, x).exp(), (4, 6)),
    "no dimensions": (lambda x, y: (x.exp() * y).sum() + x, (), (5,)),
    "broadcast sum": (lambda x: x.exp().expand(7, 5).sum(0), (1, 5)),
    "one element": (lambda x: x.exp().reshape(1, 1).squeeze() + 1, (1,)),
}


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "reshaped": lambda x: x.reshape(8, 3, 8),
    "split and transposed": lambda x: x.view(4, 6, 2, 4).transpose(1, 2),
    "sliced": lambda x: x[1:3, :, 2:],
    "stepped": lambda x: x[:, 1::2, ::4],
    "selected": lambda x: x[:, 2, None, 3],
    "one element": lambda x: x[3, 2, 1],
    "expanded": lambda x: x[:, None, :1].expand(4, 3, 5, 8),
}
