"""What the GPU benchmark runs, and the report compiles. It needs nothing but torch."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import workloads
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import int8_weight


@dataclasses.dataclass(frozen=True)
class Sizes:
    rows: int  # of the fused kernels
    width: int
    model_width: int
    layers: int
    vocabulary: int
    tokens: tuple[int, int]  # of a training step
    context: int  # of decoding


# Each kernel's tensors, and the decoder's weights, are several times as large as an H100's cache.
FULL = Sizes(16384, 4096, model_width=2048, layers=4, vocabulary=32000, tokens=(4, 2048), context=512)
SMALL = Sizes(128, 128, model_width=128, layers=1, vocabulary=256, tokens=(2, 32), context=16)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    build: Callable  # (sizes, device, dtype) -> (fn, args)
    needs_grad: bool = False


def assert_near(got, expected, tolerance):
    """A result, or a result and its gradients: each error's norm, over the norm of what was expected.

    Some gradients are nothing but rounding, so none counts as smaller than a hundredth of the largest.
    """
    got, expected = (each if isinstance(each, tuple) else (each,) for each in (got, expected))
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]
    errors = torch.stack([(a.float() - b.float()).norm() for a, b in zip(got, expected)])
    norms = torch.stack([tensor.float().norm() for tensor in expected])
    norms[1:].clamp_(min=norms[min(1, len(norms) - 1) :].max() / 100)
    torch.testing.assert_close(errors / norms, torch.zeros_like(errors), rtol=0, atol=tolerance)


def _kernel(fn, needs_grad, sizes, device, dtype):
    rows, width = sizes.rows, sizes.width
    randn = functools.partial(torch.randn, device=device, dtype=dtype)
    length = width // 4  # of a sequence
    args = {
        workloads.bias_gelu: lambda: (randn(rows, width), randn(width)),
        workloads.residual_rms_norm: lambda: (randn(rows, width), randn(rows, width), randn(width)),
        workloads.layer_norm: lambda: (randn(rows, width), randn(width), randn(width)),
        workloads.swiglu: lambda: (randn(rows, width), randn(rows, width)),
        workloads.rotary: lambda: (randn(rows // 32, length, 128), randn(length, 128), randn(length, 128)),
        workloads.masked_softmax: lambda: (
            randn(4 * rows // length, length, length),
            torch.ones(length, length, dtype=torch.bool, device=device).tril(),
        ),
        workloads.cross_entropy: lambda: (
            randn(rows // 4, sizes.vocabulary),
            torch.randint(sizes.vocabulary, (rows // 4,), device=device),
        ),
    }[fn]()
    learned = args[:1] if fn is workloads.rotary else args
    if needs_grad:
        for arg in learned:
            arg.requires_grad_(arg.is_floating_point())
    return fn, args


def attention(q, k, v, mask):
    if q.is_meta and mask is None:  # torch would spell it out, though on a GPU it is one call of a library
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)[0]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Layer(nn.Module):
    HEAD = 64

    def __init__(self, width, context):
        super().__init__()
        hidden = width * 11 // 4
        self.before_attention, self.before_mlp = Norm(width), Norm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.keys, self.values = (
            nn.Buffer(torch.randn(1, width // self.HEAD, context, self.HEAD)) for _ in range(2)
        )

    def forward(self, x, cos, sin, position, mask):
        normal = self.before_attention(x)
        q, k, v = (p(normal).unflatten(-1, (-1, self.HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        q, k = workloads.rotary(q, cos, sin), workloads.rotary(k, cos, sin)
        if position is not None:
            k, v = self.keys.index_copy_(2, position, k), self.values.index_copy_(2, position, v)
        x = x + self.out(attention(q, k, v, mask).transpose(1, 2).flatten(2))
        normal = self.before_mlp(x)
        return x + self.down(workloads.swiglu(self.gate(normal), self.up(normal)))


class Llama(nn.Module):
    """With a position, the logits of one token, using the layers' caches. Else the loss of a batch."""

    def __init__(self, sizes):
        super().__init__()
        width, self.context = sizes.model_width, sizes.context
        self.embedding = nn.Embedding(sizes.vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, sizes.context) for _ in range(sizes.layers))
        self.norm, self.head = Norm(width), nn.Linear(width, sizes.vocabulary, bias=False)
        speeds = 10000 ** -(torch.arange(0, Layer.HEAD, 2) / Layer.HEAD).repeat(2)
        angles = torch.arange(max(sizes.context, sizes.tokens[1]))[:, None] * speeds
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, ids, position=None):
        at = slice(ids.shape[1]) if position is None else position
        mask = None if position is None else (torch.arange(self.context, device=ids.device) <= position)[None]
        x, cos, sin = self.embedding(ids), self.cos[at], self.sin[at]
        for layer in self.layers:
            x = layer(x, cos, sin, position, mask)
        logits = self.head(self.norm(x))
        if position is None:
            return F.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten())
        return logits


def _llama(sizes, device, dtype):
    with torch.device(device):
        return Llama(sizes).to(dtype)


def llama_training(sizes, device, dtype):
    return _llama(sizes, device, dtype), (torch.randint(sizes.vocabulary, sizes.tokens, device=device),)


def llama_decoding(sizes, device, dtype, quantize=None):
    model = _llama(sizes, device, dtype).requires_grad_(False)
    for linear in (module for module in model.modules() if quantize and isinstance(module, nn.Linear)):
        linear.weight = nn.Parameter(quantize(linear.weight), requires_grad=False)
    token, position = torch.full((1, 1), 7, device=device), torch.full((1,), sizes.context - 2, device=device)
    return model, (token, position)


def _int8_product(tokens, sizes, device, dtype):
    weight = torch.randn(4 * sizes.width, sizes.width, device=device, dtype=dtype) / sizes.width**0.5
    x = torch.randn(tokens, sizes.width, device=device, dtype=dtype)
    return (lambda x, weight: F.linear(x, weight)), (x, int8_weight.quantize(weight))


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def linear_residual(x, weight, residual):
    return x @ weight + residual


def gated_linears(x, gate, up):
    return workloads.swiglu(F.linear(x, gate), F.linear(x, up))


def _product(fn, needs_grad, sizes, device, dtype):
    rows, width = sizes.rows // 4, sizes.width
    last = {linear_gelu: (width,), linear_residual: (rows, width), gated_linears: (width, width)}[fn]
    x, weight, other = (
        torch.randn(shape, device=device, dtype=dtype) for shape in ((rows, width), (width, width), last)
    )
    return fn, tuple(each.requires_grad_(needs_grad) for each in (x / width**0.5, weight, other))


KERNELS, WITH_BACKWARD = "fused kernels, forward", "fused kernels, forward and backward"
EPILOGUES = "products with epilogues"

WORKLOADS = [
    *(Workload(fn.__name__, KERNELS, functools.partial(_kernel, fn, False)) for fn in workloads.KERNELS),
    *(
        Workload(f"{fn.__name__}_backward", WITH_BACKWARD, functools.partial(_kernel, fn, True), True)
        for fn in workloads.KERNELS
    ),
    Workload("int8_product_1_token", "products", functools.partial(_int8_product, 1)),
    Workload("int8_product_16_tokens", "products", functools.partial(_int8_product, 16)),
    Workload("linear_gelu", EPILOGUES, functools.partial(_product, linear_gelu, False)),
    Workload("linear_residual", EPILOGUES, functools.partial(_product, linear_residual, False)),
    Workload("gated_linears_backward", EPILOGUES, functools.partial(_product, gated_linears, True), True),
    Workload("llama_training", "models", llama_training, needs_grad=True),
    Workload("llama_decoding", "models", llama_decoding),
    Workload(
        "llama_decoding_int8", "models", functools.partial(llama_decoding, quantize=int8_weight.quantize)
    ),
]
