"""Compare several steps of training with eager."""

import copy

import torch
from helpers import assert_same, verify_traces

import sferic


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def same_as_eager(scenario, compiles=1, tolerance=1e-4, **options):
    """`scenario(wrap)` sets something up and returns a function that uses it and returns what it saw."""
    jitted, observed = [], []

    def wrap(fn):
        jitted.append(sferic.jit(fn, strict=True, **options))
        return jitted[-1]

    for wrapper in (wrap, lambda fn: fn):
        torch.manual_seed(0)
        step = scenario(wrapper)
        observed.append(
            [
                copy.deepcopy(torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, step()))
                for _ in range(3)
            ]
        )
    assert_same(*observed, rtol=tolerance, atol=tolerance)
    verify_traces(jitted[0])
    assert sferic.stats(jitted[0]).compiles == compiles
    return jitted[0]


def assert_compiled(jitted):
    """All of the last call's gradients come from backward traces."""
    assert sferic.last_backward_traces(jitted)
    assert "torch's autograd" not in sferic.explain(jitted)
