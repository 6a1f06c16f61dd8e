"""The names that crossed programs use."""

import functools
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan as torch_scan
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torchao import quantization

from sferic.interpreter.lookasides.table import tracing_lookaside

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from subclass_zoo import PackedInt4, ScaleTensorSubclass

__all__ = [
    "F",
    "Steeper",
    "again",
    "as_image",
    "attend",
    "attend_by_hand",
    "band",
    "checkpoint",
    "cond",
    "convolved",
    "copying_saved",
    "decode",
    "descend",
    "gated",
    "json",
    "math",
    "neighbours",
    "normalized",
    "own_noise",
    "positions_of",
    "remembering",
    "repacked",
    "rows_of",
    "running_mean",
    "saving_products",
    "scan",
    "seeded",
    "slope",
    "spans",
    "stacked",
    "tagged",
    "torch",
    "tower",
    "untraced",
    "weight",
    "while_loop",
]


class Steeper(torch.autograd.Function):
    """Its gradient is not its derivative, so it shows if the forward is differentiated."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * 2


def slope(fn, x):
    """A backward pass of the program's own. Its result is a constant to the one that follows the call."""
    leaf = x.detach().clone().requires_grad_()
    y = fn(leaf)
    return x + torch.autograd.grad(y, leaf, y.detach().cos())[0]


class _Layer(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x, fn, sums):
        kept = _keep(sums, x.mT, self.index)
        return (x + fn(x).mean((1, 2), True).tanh() / 4) * kept.mT.cos()


def _keep(sums, x, index):
    sums.append(x.mean() * index)
    return x / (index + 2)


_LAYERS = [_Layer(index) for index in range(4)]


def stacked(fn, x):
    """Layers that differ only in an index, which they pass on."""
    sums = []
    for layer in _LAYERS:
        x = layer(x, fn, sums)
    return x + sum(sums) / 8


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.bmm.default])


def copying_saved(fn, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
        return fn(x)


def seeded(seed, width):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.randint(3, (width,))


def own_noise(seed, width):
    return torch.randint(3, (width,), generator=torch.Generator().manual_seed(seed))


_DRAWS = np.random.RandomState()


def spans(seed, shape):
    _DRAWS.seed(seed)
    mask = np.zeros(shape, dtype=bool)
    mask[:, _DRAWS.choice(shape[1], int(_DRAWS.rand(1).item() * shape[1]), replace=False)] = True
    return mask


@functools.lru_cache(1)
def running_mean(x):
    return x.cumsum(1) / x.shape[1]


class Tagged(torch.Tensor):
    pass


def tagged(fn, x):
    result = fn(x.as_subclass(Tagged))
    return result.as_subclass(torch.Tensor) * (2 if type(result) is Tagged else 1)


def neighbours(x, ids):
    """Each row gets the one that `ids` name for it."""
    rows = torch.arange(x.shape[1])
    edges, flat = torch.stack([rows, (rows + ids[0, 0]) % len(rows)]), x.transpose(0, 1).flatten(1)
    graph = torch.sparse_coo_tensor(edges, flat.new_ones(len(rows)), (len(rows),) * 2, check_invariants=False)
    return torch.sparse.mm(graph, flat).view(len(rows), len(x), -1).transpose(0, 1)


def repacked(x, ids):
    lengths = ids[0, 0].expand(len(x)) % x.shape[1] + 1
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
    return torch.nn.utils.rnn.pad_packed_sequence(packed, True, total_length=x.shape[1])[0]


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
    "dynamic int4": _by_torchao(
        quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(32))
    ),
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


def rows_of(x, ids):
    """A position along the length for each one there, of which some may be equal."""
    return torch.arange(x.shape[1]) * ids[0, 0] % x.shape[1]


def again(fn, x, count):
    """The loop is in another frame than the program, and `fn` is traced in its body."""
    while count > 0:
        x, count = (x + fn(x).mean(-1, True)).tanh(), count - 1
    return x


def _traced_as(operator):
    """In eager each call of torch's operator would start Dynamo, so plain Python stands in for it there."""

    def register(fn):
        tracing_lookaside(fn)(lambda m, *args: m.call(m.outside(operator), args, {}))
        return fn

    return register


@_traced_as(torch.cond)
def cond(pred, if_true, if_false, operands):
    return (if_true if pred else if_false)(*operands)


@_traced_as(torch.while_loop)
def while_loop(goes_on, step, carries):
    while goes_on(*carries):
        carries = step(*carries)
    return carries


@_traced_as(torch_scan)
def scan(step, carry, xs):
    rows = []
    for x in xs:
        carry, row = step(carry, x)
        rows.append(row)
    return carry, torch.stack(rows)


@torch.compiler.disable
def untraced(x, change=lambda x: None):
    """Gives 1."""
    os.getppid()
    change(x)
    return 1


def tower(x, weights):
    for layer in weights.unbind():
        x = x + F.linear(x, layer).relu()
    return x


def decode(x, memory, weights):
    for layer in weights.unbind():
        x = attend(F.linear(x, layer), memory)
    return x


def remembering(x, square, bias):
    """One layer of an LSTM along the length, whose four gates share their weights."""
    state, biases = x.new_zeros(1, len(x), len(bias)), bias.repeat(4)
    weights = [square.repeat(4, 1), square.T.repeat(4, 1), biases, -biases / 2]
    output, _, cell = torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, True)
    return output + cell.transpose(0, 1)


def gated(x, square, bias):
    """Likewise for a GRU."""
    weights = [square.repeat(3, 1), square.T.repeat(3, 1), bias.repeat(3), -bias.repeat(3)]
    return torch.gru(x, x.new_zeros(1, len(x), len(bias)), weights, True, 1, 0.0, True, False, True)[0]


@torch.library.custom_op("crossed::positions_of", mutates_args=())
def positions_of(mask: torch.Tensor) -> torch.Tensor:
    return mask.nonzero()[:, 0].clone()


@positions_of.register_fake
def _(mask):
    return mask.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def convolved(between, x, filters):
    """Along the length, before and after a function. Eager has the channels first."""
    hidden = F.conv1d(x.mT.contiguous(), filters, padding=1, groups=8)
    return F.conv1d(between(hidden.mT).mT, filters, padding=1, groups=8).mT


def as_image(between, x, filters):
    """Like `convolved`, for a function of images that are four pixels wide."""
    image = torch.stack([x.mT, x.mT.sin(), -x.mT, x.mT * 0.5], -1).contiguous()
    hidden = F.conv2d(image, filters[..., None], padding=(1, 0), groups=8)
    return F.conv2d(between(hidden), filters[:, :, None], padding=(0, 1), groups=8).mean(-1).mT


def normalized(image):
    """As in training. The result also depends on the updated statistics."""
    mean, variance = image.new_zeros(image.shape[1]), image.new_ones(image.shape[1])
    return F.batch_norm(image, mean, variance, training=True) + (mean + variance)[:, None, None]


def descend(param, grad, count, rate):
    """A step of torch's fused Adam, from a fresh state."""
    grad = torch.empty_like(param).copy_(grad)  # it trusts that the layouts match
    lists = [[x] for x in (param, grad, grad * 0.5, grad * grad + 1)]
    options = {
        "beta1": 0.5,
        "beta2": 0.75,
        "weight_decay": 0.1,
        "eps": 0.1,
        "amsgrad": False,
        "maximize": False,
    }
    torch._fused_adamw_(*lists, [], [count.add_(1)], lr=rate, **options)
