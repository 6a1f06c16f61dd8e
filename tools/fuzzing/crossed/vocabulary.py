"""The names that crossed programs use."""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torchao import quantization

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from subclass_zoo import PackedInt4, ScaleTensorSubclass

__all__ = ["F", "attend", "attend_by_hand", "band", "checkpoint", "decode", "torch", "tower", "weight"]


def _by_torchao(config):
    def quantize(values):
        layer = torch.nn.Linear(*values.shape[::-1], bias=False, device="meta")
        layer.weight = torch.nn.Parameter(values)
        quantization.quantize_(layer, config)
        return layer.weight

    return quantize


_KINDS = {
    "plain": torch.nn.Parameter,
    "int8": _by_torchao(quantization.Int8WeightOnlyConfig()),
    "int4": _by_torchao(quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32))),
    "float8": _by_torchao(quantization.Float8WeightOnlyConfig()),
    "dynamic int8": _by_torchao(quantization.Int8DynamicActivationInt8WeightConfig()),
    "packed int4": lambda values: PackedInt4.quantize(values, interleaved=True),
    "scaled": lambda values: ScaleTensorSubclass(values, torch.tensor(0.5, dtype=values.dtype)),
}


def weight(kind, *shape, seed, dtype=torch.float32):
    """Scaled so that a product with it keeps values near 1."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return _KINDS[kind]((values / math.sqrt(math.prod(shape[1:][-1:]))).to(dtype))


def attend(queries, memory, **options):
    """With two heads."""
    query, key = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in (queries, memory))
    return F.scaled_dot_product_attention(query, key, key, **options).transpose(1, 2).flatten(2)


def attend_by_hand(queries, memory, modify=lambda scores: scores):
    """With two heads for the queries, which share one for the keys."""
    query = queries.unflatten(-1, (2, -1)).transpose(1, 2)
    key, value = memory[:, None].chunk(2, -1)
    return (modify(query @ key.mT / 8).softmax(-1) @ value).transpose(1, 2).flatten(2)


def band(queries, keys, reach):
    """Which keys each query sees: the first, and those within reach."""
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    return ((row - column).abs() < reach) | (column == 0)


def tower(x, weights):
    for layer in weights.unbind():
        x = x + F.linear(x, layer).relu()
    return x


def decode(x, memory, weights):
    for layer in weights.unbind():
        x = attend(F.linear(x, layer), memory)
    return x
