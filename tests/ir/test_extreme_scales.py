"""Rules keep eager's range and eager's steps of rounding, where values are very large or very small."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by

import sferic

SPREADS = {
    "standardized": lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    "columns": lambda x: x.std(0, correction=0) * 2,
    "std_mean": lambda x: torch.std_mean(x * 2)[0],
    "var": lambda x: (x * 2).var(-1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SPREADS)
def test_a_spread_does_not_depend_on_the_unit(name, dtype):
    fn = SPREADS[name]
    jitted = sferic.jit(fn, strict=True)
    for length, unit in ((40, 1), (41, 1e-12), (40, 1e-24), (4000, 1e18), (50, 1e21), (60, 1e30)):
        x = (torch.randn(3, length) * unit).to(dtype)
        expected = fn(x)
        size = expected.nan_to_num(posinf=0).abs().max().item()
        assert_same(jitted(x), expected, rtol=0, atol=8 * torch.finfo(dtype).eps * size)
        assert ran_by(jitted, "c") and set(ran_by(jitted, "torch")) <= {"size"}
    assert sferic.stats(jitted).hits >= 3  # a long row may get another kernel


@pytest.mark.parametrize("unit", [1e-24, 1e21])
def test_the_gradient_of_a_spread_does_not_depend_on_the_unit(unit):
    def fn(x):
        return (x * 2).std(-1).sum()

    x = (torch.randn(3, 40) * unit).requires_grad_()
    assert_same(*(torch.autograd.grad(f(x), x) for f in (sferic.jit(fn, strict=True), fn)))


def test_an_epsilon_below_the_range_of_floats_counts():
    def fn(x):
        return F.instance_norm(x * 2, eps=1e-50)

    x = torch.ones(1, 2, 8)
    assert_same(sferic.jit(fn, strict=True)(x), fn(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_moves_weights_of_half_types(optimizer, dtype):
    weights = [torch.nn.Parameter(torch.zeros(64, dtype=dtype)) for _ in range(2)]
    ours, eager = (optimizer([w], lr=2e-5, eps=1e-3) for w in weights)
    step = sferic.jit(lambda: ours.step(), strict=True)
    for _ in range(4):
        weights[0].grad = weights[1].grad = (torch.rand(64) * 1e-3 + 2e-4).to(dtype)
        step(), eager.step()
        assert weights[0].all()
        assert_same(*weights, rtol=0, atol=0)
    assert sferic.stats(step).compiles == 2


STEPS = {
    "addcdiv_": lambda a, b, c, value: a.addcdiv_(b, c, value=value),
    "addcdiv": lambda a, b, c, value: a.addcdiv(b, c, value=value),
    "addcmul_": lambda a, b, c, value: (a * 1).addcmul_(b, 1 / c, value=value),
    "lerp": lambda a, b, c, value: a.lerp(b / c, value),
}


@pytest.mark.parametrize("as_value", [float, torch.tensor])
@pytest.mark.parametrize("shape", [(), (40,)])
@pytest.mark.parametrize("name", STEPS)
def test_a_scaled_step_leaves_the_range_of_float16_only_on_the_way(name, shape, as_value):
    fn = STEPS[name]
    jitted = sferic.jit(fn, strict=True)
    for value, unit in ((2e-4, 1e-4), (3e-4, 1e-4), (300.0, 1e4)):
        b, c = ((torch.rand(2, *shape) + 1) * unit).half()
        got, expected = (f(torch.zeros_like(b), b, c, as_value(value)) for f in (jitted, fn))
        assert_same(got, expected, rtol=1e-3, atol=0)


LOSSES = {
    "mse": lambda x, t: F.mse_loss(x, t),
    "mse_sum": lambda x, t: F.mse_loss(x, t, reduction="sum"),
    "huber": lambda x, t: F.huber_loss(x, t, delta=300.0),
    "nll": lambda x, t: F.nll_loss(x * 1, t.argmax(1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_in_float16_overflows_where_eager_does(name):
    fn = LOSSES[name]
    jitted = sferic.jit(fn, strict=True)
    for outlier in (1.0, 400.0, 4e4):
        x, target = torch.rand(2, 64, 2).half()
        x[:2] = outlier
        got, expected = jitted(x.requires_grad_(), target), fn(x, target)
        assert_same(got, expected, rtol=2e-3, atol=0)
        assert_same(*(torch.autograd.grad(loss, x) for loss in (got, expected)))
        assert ran_by(jitted, "c")
