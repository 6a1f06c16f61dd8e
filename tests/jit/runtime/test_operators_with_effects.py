"""A custom operator runs as often as in eager, however many times a call begins again."""

import pytest
import torch
from helpers import assert_same

import sferic

runs = []


@torch.library.custom_op("sferic_effects::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    runs.append("noisy")
    return torch.empty_strided(x.shape, (1, len(x))).copy_(x + torch.rand_like(x))


noisy.register_fake(lambda x: x.new_empty(x.shape[::-1]).t())
noisy.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("sferic_effects::advance", mutates_args=["x"])
def advance(x: torch.Tensor) -> None:
    runs.append("advance")
    x.add_(len(runs))
    if x.max() > 1000:
        raise ValueError("too large")


@torch.library.custom_op("sferic_effects::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    runs.append("positives")
    return x[x + torch.rand_like(x) > 0.5]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def observed(fn, x):
    runs.clear()
    torch.manual_seed(1)
    x = x.detach().clone().requires_grad_(x.requires_grad)
    return fn(x), x, list(runs), torch.rand(1)


def compare(fn, jitted, values, requires_grad=False):
    for value in values:
        x = torch.full((3, 4), float(value), requires_grad=requires_grad)
        assert_same(observed(jitted, x), observed(fn, x))


def two_branches(x):
    y = noisy(x)
    advance(y[0])
    advance(x[1])
    y = y.mul_(2) if x[0, 0] > 0 else y.sub_(1)
    z = noisy(y) + torch.rand(3, 4)
    return noisy(z) if x[0, 0].abs() > 5 else z


def test_another_branch_repeats_no_effect_and_no_draw():
    jitted = sferic.jit(two_branches, strict=True)
    compare(two_branches, jitted, [1, -1, 9, -9, 1, -9, -1, 9])
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (4, 4)


def test_a_loop_on_values_runs_each_turn_once():
    def fn(x):
        while x.sum() < 50:
            advance(x)
        return x + 1

    compare(fn, sferic.jit(fn, strict=True), [0, 2, -5, 0, 9, -5])


def test_a_value_that_tracing_needs_without_a_guard():
    def fn(x):
        return torch.linalg.cholesky(noisy(x) @ noisy(x).t() + 99 * torch.eye(3))  # which rejects zeros

    compare(fn, sferic.jit(fn, strict=True), [1, 2])


def test_an_operator_whose_size_depends_on_data():
    def fn(x):
        return positives(noisy(x)).sum() + positives(-x).sum()

    compare(fn, sferic.jit(fn, strict=True), [1, 0, 1, -3])


@pytest.mark.parametrize("values", [[1, -1, 1], [-1, 1, 1]])
def test_a_fallback_repeats_no_effect(values):
    inner = sferic.jit(lambda x: noisy(x) * 2, strict=True)

    def fn(x):
        y = inner(x)
        advance(x)
        return torch.from_numpy(noisy(y).numpy()) if x.sum() > 30 else y

    def eager(x):
        y = noisy(x) * 2
        advance(x)
        return noisy(y) if x.sum() > 30 else y

    with pytest.warns(UserWarning, match="numpy"):
        compare(eager, sferic.jit(fn), values)


def test_an_error_that_the_function_handles_is_raised_once():
    def fn(x):
        y = noisy(x)
        try:
            advance(x)
        except ValueError:
            return y - x
        return y

    with pytest.warns(UserWarning, match="handled"):
        compare(fn, sferic.jit(fn, strict=True), [1, 5000, 2])


def test_an_error_in_python_after_a_branch_repeats_no_effect():
    def fn(x):
        if noisy(x).sum() > 0:
            raise KeyError("positive")

    runs.clear()
    with pytest.raises(KeyError):
        sferic.jit(fn, strict=True)(torch.ones(3, 4))
    assert runs == ["noisy"]


def test_a_second_derivative_repeats_no_effect():
    def fn(x):
        y = noisy(x.sin())
        return y, noisy(x).mul_(3).cos() * y.exp()

    def differentiated(f):
        def run(x):
            (gradient,) = torch.autograd.grad(f(x)[1].sum(), x, create_graph=True)
            return torch.autograd.grad(gradient.sum(), x)

        return run

    compare(differentiated(fn), differentiated(sferic.jit(fn, strict=True)), [1, 2], requires_grad=True)


def test_gradients_that_stay_with_autograd():
    def fn(x):
        y = noisy(x).sin()
        return y * 2 if x.sum() > 0 else y * 3

    def gradient(f):
        return lambda x: torch.autograd.grad(f(x).sum(), x)

    def hide_sine(trace):
        opaque = {"sym": sferic.Symbol("sine", lambda x: x.sin()), "effects": sferic.ir.Effect.OPAQUE}
        return trace.derive(
            (b.replace(**opaque) if b.sym.name == "sin" else b for b in trace.bound_symbols), ""
        )

    jitted = sferic.jit(fn, strict=True, transforms=[hide_sine])
    compare(gradient(fn), gradient(jitted), [1, -1, 1], requires_grad=True)


@pytest.mark.parametrize("replaces", [torch.ops.sferic_effects.noisy, torch.ops.sferic_effects.noisy.default])
def test_an_executors_replacement_counts_as_the_operator(replaces):
    def fn(x):
        y = noisy(x)
        return y + 1 if y.sum() > 0 else y

    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("my_noisy", fn=lambda x: noisy(x), replaces=replaces)
    jitted = sferic.jit(fn, executors=[mine], strict=True)
    compare(fn, jitted, [1, -5, 1])
    assert "my_noisy" in str(sferic.last_traces(jitted)[-1])
