"""Backward passes through a subclass that no backward trace serves."""

import pytest
import torch
from helpers import assert_same, ran_by
from subclass_zoo import opened
from torch.testing._internal.two_tensor import TwoTensor

import sferic


def pair(*shape):
    return TwoTensor(*(torch.randn(shape, dtype=torch.float64) for _ in range(2)))


def second_derivative(x, y):
    (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    return first, *torch.autograd.grad((first * first).sum(), x)


def plain_gradient(x, y):
    return torch.autograd.grad(y, x, torch.randn(y.shape, dtype=y.dtype))


WRITES = {
    "slice": lambda y: y[:, 1:3].relu_(),
    "view_of_a_view": lambda y: y.t()[1:].mul_(3),
    "assignment": lambda y: y.__setitem__(0, (y[1] + 1).sin()) or y,
    "base_used_later": lambda y: y[0].add_((y[1] + 1).cos()) * y,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("differentiate", [second_derivative, plain_gradient])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_view(write, differentiate, dynamic):
    def fn(x):
        return WRITES[write](x.tanh() * 2)

    def observe(fn, rows):
        torch.manual_seed(rows)
        x = pair(rows, 4).requires_grad_()
        y = fn(x)
        return opened((y, *differentiate(x, y)))

    jitted = sferic.jit(fn, strict=True, dynamic=dynamic)
    for rows in (3, 3, 70):
        assert_same(observe(jitted, rows), observe(fn, rows))
    assert sferic.stats(jitted).hits
    assert ran_by(jitted, "c")


def test_a_refusal_names_sizes_from_data():
    x = torch.randn(3, 4)
    x = TwoTensor(x, x * 2).requires_grad_()
    y = sferic.jit(lambda x: x[x > 0], strict=True)(x)
    with pytest.raises(sferic.UnsupportedError, match="sizes or numbers from a subclass's data"):
        second_derivative(x, y)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x, other: x * other.add_(1), "writes to a subclass that it was given"),
        (lambda x, other: (x * other).t_(), "reshapes a subclass in place"),
    ],
    ids=["written input", "reshaped in place"],
)
def test_a_refusal_names_a_change_in_place(fn, cause):
    x = pair(3, 4).requires_grad_()
    y = sferic.jit(fn, strict=True)(x, pair(3, 4))
    with pytest.raises(sferic.UnsupportedError, match=cause):
        second_derivative(x, y)
