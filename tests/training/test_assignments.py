"""Gradients through boolean masks, and of the values that are assigned under them."""

import pytest
import torch
from helpers import ran_by
from training_steps import assert_compiled, leaf, same_as_eager

import sferic


def assigning(key, value):
    def fn(x, v):
        y = x * 2
        y[key(y)] = value(y, v)
        return y.sin()

    return fn


def adding(x, v):
    y = x * 2
    y[y > 0] += v[0]
    return y.sin()


PROGRAMS = {
    "select": lambda x, v: x[x > 0].sin().sum() * v,
    "select rows": lambda x, v: (x[x[:, 0] > 0] * v).sin(),
    "masked_select": lambda x, v: (x * v).masked_select(x > 0).sin(),
    "masked_scatter": lambda x, v: x.masked_scatter(x > 0, (x * v).cos()).sin(),
    "a number": assigning(lambda y: y > 0, lambda y, v: v[0]),
    "a row": assigning(lambda y: y[:, 0] > 0, lambda y, v: v),
    "a column": assigning(lambda y: (slice(None), y[0] > 0), lambda y, v: y[:, :1] + v[0]),
    "each element": assigning(lambda y: y > 0, lambda y, v: (y + v)[y > 0]),
    "each row": assigning(lambda y: y[:, 0] > 0, lambda y, v: y[y[:, 0] > 0].sum(1, True) * v[0]),
    "in a view": assigning(lambda y: (y[:, 0] > 0, 1), lambda y, v: v[0]),
    "with positions": assigning(
        lambda y: (y[:, 0] > 0, torch.tensor([[0], [0], [2]])), lambda y, v: v[:3, None]
    ),
    "adding": adding,
    "index_put": lambda x, v: x.index_put((x[:, 0] > 0,), v, accumulate=True).sin(),
    "index_fill": lambda x, v: x.index_fill(1, torch.tensor([1, 3, 1]), v[0]).sin(),
}


def scenario_of(fn, rows):
    def scenario(wrap):
        wrapped, sizes = wrap(fn), iter(rows)

        def step():
            x, v = leaf(next(sizes), 16), leaf(16)
            result = wrapped(x, v)
            return result, torch.autograd.grad(result, (x, v), torch.randn_like(result))

        return step

    return scenario


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_backward_trace_serves_every_count_and_size(name):
    jitted = same_as_eager(scenario_of(PROGRAMS[name], (12, 19, 300)), executors=[], dynamic=True)
    assert_compiled(jitted)


def test_the_gradient_of_a_shared_value_fuses():
    jitted = same_as_eager(scenario_of(PROGRAMS["a row"], (12, 12, 12)), executors=["c"])
    backward = sferic.last_backward_traces(jitted)[-1]
    assert ran_by(jitted, "c", backward)
    assert "selected_sum" not in str(backward)


@pytest.mark.parametrize("name", ["a number", "each element"])
def test_a_mask_that_selects_nothing_or_one(name):
    jitted = sferic.jit(PROGRAMS[name], executors=[], strict=True)
    for count in (5, 0, 1):
        x, v = torch.where(torch.arange(16) < count, 1.0, -1.0).requires_grad_(), leaf(16)
        seed = torch.where(x > 0, 1.0, torch.inf)  # which must not reach the value
        got, expected = (torch.autograd.grad(fn(x, v), v, seed)[0] for fn in (jitted, PROGRAMS[name]))
        torch.testing.assert_close(got, expected)
        assert_compiled(jitted)
