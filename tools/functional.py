"""Small programs for the benchmark, each built on a transform of torch.func."""

import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jvp, vmap


def _network(x, first, second):
    return torch.tanh(x @ first) @ second


def per_sample_gradients(x, y, first, second):
    def loss(weights, x, y):
        return F.mse_loss(_network(x, *weights), y)

    return vmap(grad(loss), in_dims=(None, 0, 0))((first, second), x, y)


def directional_derivative(x, y, first, second):
    return jvp(lambda x: (_network(x, first, second) - y).sigmoid(), (x,), (x.cos(),))


def hessians(x, y, first, second):
    return vmap(hessian(lambda row: (row.sin() * row.roll(1)).square().sum()))(y)


def _builder(fn):
    def build(device, dtype):
        shapes = (512, 64), (512, 16), (64, 128), (128, 16)
        return fn, tuple(torch.randn(shape, device=device, dtype=dtype) / 4 for shape in shapes)

    return build


FUNCTIONAL = {fn.__name__: _builder(fn) for fn in (per_sample_gradients, directional_derivative, hessians)}
