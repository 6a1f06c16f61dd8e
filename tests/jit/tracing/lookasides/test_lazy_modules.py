"""A lazy module gets eager's parameters from the first jitted call."""

import torch
from scenarios import falls_back, traces
from torch import nn


def three_calls(jit, *layers):
    model = nn.Sequential(*layers)
    jitted = jit(model)
    return [jitted(torch.randn(2, 3)) for _ in range(3)], [p.detach() for p in model.parameters()]


@traces
def test_lazy_modules(jit):
    return three_calls(jit, nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(2), nn.Dropout())


@falls_back("makes its parameters after a random draw")
def test_a_lazy_module_after_a_draw(jit):
    return three_calls(jit, nn.LazyLinear(4), nn.Dropout(), nn.LazyLinear(2))
