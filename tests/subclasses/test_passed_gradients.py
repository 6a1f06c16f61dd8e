"""A gradient of a subclass that backward hands on as it came."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import sferic


def pair():
    return TwoTensor(torch.randn(3, 4), torch.randn(3, 4))


def shifted_leaf(x):
    return x + 1, x.detach() * 2


def shifted_intermediate(x):
    y = x.sin()
    return y + 1, y * 2


@pytest.mark.parametrize("fn", [shifted_leaf, shifted_intermediate])
def test_accumulated_gradients_leave_the_given_one_alone(fn):
    def observe(fn):
        torch.manual_seed(0)
        x, seed = pair().requires_grad_(), pair()
        for _ in range(3):
            fn(x)[0].backward(seed)
        return x.grad.a, x.grad.b, seed.a, seed.b

    jitted = sferic.jit(fn, strict=True)
    torch.testing.assert_close(observe(jitted), observe(fn))
    assert sferic.stats(jitted).hits
