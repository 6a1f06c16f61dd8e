"""Small programs for the benchmark, each around an operator that is neither pointwise nor a reduction."""

import torch
import torch.nn.functional as F


def message_passing(x, source, destination, weight):
    """One layer of a graph network: each node takes the weighted mean of its neighbours."""
    total = torch.zeros_like(x).index_add_(0, destination, x[source] * weight[:, None])
    degree = x.new_zeros(len(x)).index_add_(0, destination, weight)
    return (total / degree.clamp(min=1)[:, None]).relu() + x


def gated_running_sum(x, gate):
    """Along the time of [batch, time, width]."""
    weight = gate.sigmoid()
    return (weight * x).cumsum(1) / (weight.cumsum(1) + 1)


def activation_with_pooling(x, bias):
    return F.max_pool2d(F.gelu(x + bias), 2)


def best_class(scores, prior):
    return tuple((scores.sigmoid() * prior).max(-1))


def _graph(randn, device, nodes=20_000, edges=200_000):
    return randn(nodes, 64), *torch.randint(nodes, (2, edges), device=device), randn(edges).abs()


_ARGUMENTS = {
    message_passing: _graph,
    gated_running_sum: lambda randn, _: (randn(8, 1024, 256), randn(8, 1024, 256)),
    activation_with_pooling: lambda randn, _: (randn(16, 32, 64, 64), randn(32, 1, 1)),
    best_class: lambda randn, _: (randn(2048, 1000), randn(1000).abs()),
}


def _builder(fn):
    def build(device, dtype):
        return fn, _ARGUMENTS[fn](lambda *shape: torch.randn(shape, device=device, dtype=dtype), device)

    return build


IRREGULAR = {fn.__name__: _builder(fn) for fn in _ARGUMENTS}
