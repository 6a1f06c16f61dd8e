"""Sizes of inputs that change between calls."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn

import sferic

LENGTHS = (5, 7, 2, 3, 33, 64, 1, 0, 100, 8)


def rows(n):
    return (torch.randn(n, 8),)


def columns(n):
    return (torch.randn(3, n),)


def sequences(n):
    return (torch.randn(2, n, 8),)


def squares(n):
    return (torch.randn(n, n),)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1) * 2


def heads(x):
    batch, length, _ = x.shape
    return (x * 2).view(batch, length, 2, 4).transpose(1, 2).reshape(batch * 2, length, 4) + 1


def causal(x):
    positions = torch.arange(x.shape[1])
    scores = (x @ x.transpose(1, 2)) / math.sqrt(x.shape[-1])
    return scores.masked_fill(positions[:, None] < positions, -math.inf).softmax(-1) @ x


def shifted(x):
    return (x[:, 1:] - x[:, :-1]).abs()


def in_place(x):
    y = x * 2
    y += 1
    y[:, :1] = 3
    return y.tanh_()


FUSED = {
    "pointwise": (lambda x: F.gelu(x * 2 + 1), rows),
    "row sums": (lambda x: (x * x).sum(-1), columns),
    "column means": (lambda x: x.exp().mean(0), rows),
    "total": (lambda x: (x + 1).sum(), sequences),
    "softmax": (lambda x: (x * 3).softmax(-1), columns),
    "softmax across": (lambda x: (x * 3).log_softmax(0), rows),
    "layer norm": (lambda x: F.layer_norm(x, (8,)) + x, sequences),
    "transposed": (lambda x: x.t() * 2 + 1, rows),
    "plus its transpose": (lambda x: x + x.t(), squares),
    "flattened": (lambda x: (x + 1).flatten(0, 1) * 2, sequences),
    "cat": (lambda x: torch.cat([x + 1, x[:1] * 0, x * 2]), rows),
    "rotate half": (rotate_half, sequences),
    "heads": (heads, sequences),
    "causal": (causal, sequences),
    "shifted": (shifted, columns),
    "in place": (in_place, columns),
    "size as a number": (lambda x: x / (x.shape[0] + 1) + len(x) + x.numel() ** 0.5, rows),
    "arange": (lambda x: x * torch.arange(3, x.size(1) + 3), columns),
    "tril": (lambda x: x.tril() + torch.ones(x.shape).triu(1), squares),
    "flip and pad": (lambda x: F.pad(x.flip(1), (1, 2)) * 2, columns),
    "expanded": (lambda x: x.unsqueeze(1).expand(-1, 3, -1).reshape(-1, 8).sin(), rows),
    "repeat": (lambda x: x.repeat(2, 1) + 1, rows),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_trace_serves_every_length(name):
    fn, make = FUSED[name]
    jitted = sferic.jit(fn, strict=True)
    for n in LENGTHS:
        args = make(n)
        assert_same(jitted(*args), fn(*args))
    assert (
        sferic.stats(jitted).compiles <= 5
    )  # the first length, the others, 0, 1, and one that a guard parts
    assert "s0" in str(sferic.last_traces(jitted)[-1])
    assert ran_by(jitted, "c")
    verify_traces(jitted)


@pytest.mark.parametrize("name", FUSED)
def test_gradients_follow_the_length(name):
    fn, make = FUSED[name]
    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for n in (5, 7, 70, 3, 4):
        (x,) = make(n)
        actual, expected = jitted(x.requires_grad_()), fn(x)
        seed = torch.randn_like(expected)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, seed) for y in (actual, expected)), atol=1e-4, rtol=1e-4
        )
    assert sferic.stats(jitted).compiles == 1
    assert "s0" in str(sferic.last_backward_traces(jitted)[-1])


def images(batch, side):
    return torch.randn(batch, 4, side, side + 2)


LAYERS = {
    "residual block": lambda: nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    ),
    "pooling": lambda: nn.Sequential(
        nn.MaxPool2d((2, 3), (1, 2), dilation=(2, 1)), nn.AvgPool2d(2, ceil_mode=True)
    ),
    "batch norm in eval": lambda: nn.BatchNorm2d(4).eval(),
    "group and instance norm": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.AdaptiveAvgPool2d(2)
    ),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "resized to a size": lambda: (
        lambda x: F.interpolate(x, (x.shape[2] + 3, 7), mode="bicubic", align_corners=True)
    ),
    "losses": lambda: (
        lambda x: F.cross_entropy(x, x.argmax(1)) + F.binary_cross_entropy_with_logits(x, (x > 0).float())
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_images_of_any_size(name):
    layer = LAYERS[name]()
    twin, jitted = copy.deepcopy(layer), sferic.jit(layer, strict=True)
    for batch, side in ((2, 8), (3, 11), (5, 16), (4, 21)):
        x = images(batch, side).requires_grad_()
        actual, expected = jitted(x), twin(x)
        seed = torch.randn_like(expected)
        assert_same(*((y, torch.autograd.grad(y, x, seed)) for y in (actual, expected)), atol=1e-4, rtol=1e-4)
    assert sferic.stats(jitted).compiles == 2, sferic.explain(jitted)
