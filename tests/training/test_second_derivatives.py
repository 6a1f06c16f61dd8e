"""`create_graph=True`, and what is done with the gradients that it gives."""

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_by, verify_traces
from torch import nn
from torch.autograd import functional, grad
from training_steps import leaf, same_as_eager

import sferic


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class CubeOnce(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


def pointwise(x, w):
    return (x * w).sin().softmax(1) * x


def masked(x, w):
    y = x * w
    y[x > 0] = y[x > 0].sin()
    y[x[:, 0] < 0] = w
    return y.cos()


def two_results(x, w):
    hidden = (x * w).tanh()
    return hidden, hidden.exp()


def normalized(x, w):
    return F.batch_norm(F.dropout(x * w, 0.3), None, None, w, training=True).tanh()


PROGRAMS = [pointwise, masked, two_results, lambda x, w: Cube.apply(x * w).tanh()]


def total(results):
    return sum(result.sin().sum() for result in torch.utils._pytree.tree_leaves(results))


def penalty(fn, x, w):
    loss = total(fn(x, w))
    (slope,) = grad(loss, x, create_graph=True)
    return slope, grad(loss + slope.square().sum(), (x, w))


def one_of_two(fn, x, w):
    return grad(grad(total(fn(x, w)), (x, w), create_graph=True)[0].cos().sum(), (x, w))


def hessian_by_vector(fn, x, w):
    """Torch finds this by a third derivative."""
    return functional.hvp(lambda x, w: total(fn(x, w)), (x, w), (torch.randn_like(x), torch.randn_like(w)))


def scenario_of(fn, use, rows=(6, 6, 6)):
    def scenario(wrap):
        wrapped, sizes = wrap(fn), iter(rows)
        return lambda: (use(wrapped, leaf(next(sizes), 16), leaf(16)), torch.rand(1))

    return scenario


def derivatives(jitted):
    return [derivative for _, derivative in jitted.last.unit.training.derivatives()]


@pytest.mark.parametrize(
    ("fn", "use"),
    [*((fn, penalty) for fn in PROGRAMS), (masked, one_of_two), (two_results, hessian_by_vector)],
)
def test_each_derivative_has_one_trace_for_all_sizes(fn, use):
    jitted = same_as_eager(scenario_of(fn, use, (5, 9, 40)), tolerance=1e-3, executors=[], dynamic=True)
    assert derivatives(jitted)
    for derivative in derivatives(jitted):
        assert not derivative.reaches_others and not sferic.stats(derivative.jitted).fallbacks
        assert sferic.stats(derivative.jitted).compiles == 1
        verify_traces(derivative.jitted)


@pytest.mark.parametrize("executor", ["c", "triton"])
def test_both_derivatives_run_in_kernels(executor):
    jitted = same_as_eager(scenario_of(pointwise, penalty), executors=[executor])
    (first,) = (derivative.jitted for derivative in derivatives(jitted))
    for trace in (sferic.last_traces(first)[-1], sferic.last_backward_traces(first)[-1]):
        assert ran_by(first, executor, trace) and not ran_by(first, "torch", trace)
    assert f"The {executor} executor runs for one of order 2" in sferic.explain(jitted)


def test_a_penalty_on_one_input_leaves_out_the_gradients_of_weights():
    jitted, x = sferic.jit(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), executors=[], strict=True), leaf(3, 4)
    grad(jitted(x).sum(), x, create_graph=True)
    account = sferic.explain(jitted).split("for a derivative of order ")[1]
    assert "1 x mm" in account


def hessian(fn, x, w):
    return functional.hessian(lambda w: total(fn(x, w)), w, vectorize=True)


@pytest.mark.parametrize("use", [penalty, hessian])
def test_dropout_draws_the_same_values_again(use):
    jitted = same_as_eager(scenario_of(normalized, use), tolerance=1e-3, executors=[])
    assert sferic.stats(derivatives(jitted)[0].jitted).hits == 2


def test_the_graph_is_freed_or_kept_as_asked():
    x, w = leaf(3, 16), leaf(16)
    (slope,) = grad(sferic.jit(pointwise, executors=[], strict=True)(x, w).sum(), x, create_graph=True)
    torch.testing.assert_close(grad(slope.sum(), w, retain_graph=True), grad(slope.sum(), w))
    with pytest.raises(RuntimeError, match="a second time"):
        grad(slope.sum(), w)


def test_a_weight_that_is_frozen_after_the_call():
    def use(fn, x, w):
        loss = total(fn(x, w))
        w.requires_grad_(False)
        return grad(grad(loss, x, create_graph=True)[0].square().sum(), x)

    same_as_eager(scenario_of(pointwise, use), executors=[])


def test_what_cannot_be_traced_stays_with_autograd():
    jitted, x = sferic.jit(lambda x: CubeOnce.apply(x).sin(), executors=[], strict=True), leaf(4)
    (slope,) = grad(jitted(x).sum(), x, create_graph=True)
    torch.testing.assert_close(slope, 3 * x**2 * (x**3).cos())
    assert "autograd runs a derivative of order 1 unfused" in sferic.explain(jitted)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_a_custom_backward_that_reads_another_parameter():
    scale = leaf(4)

    class Scaling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * scale)

    jitted, x = sferic.jit(lambda x: Scaling.apply(x).sin(), executors=[], strict=True), leaf(4)
    (slope,) = grad(jitted(x).sum(), x, create_graph=True)
    torch.testing.assert_close(grad(slope.sum(), scale)[0], x.cos())


def test_a_function_that_is_first_called_during_a_backward_pass():
    jitted, x = sferic.jit(lambda x: x.sin(), executors=[], strict=True), leaf(4)
    y = leaf(4) * 1
    y.register_hook(torch.enable_grad()(lambda gradient: grad(jitted(x).sum(), x)[0]))
    torch.testing.assert_close(grad(y.sum(), y)[0], x.cos())
