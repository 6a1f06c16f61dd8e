"""Without `strict`, what would cost a call its second run is not traced, so `create_graph=True` works."""

import pytest
import torch
from helpers import assert_same
from scenarios import falls_back
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import sferic

LENGTHS = (3, 4, 5, 200)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def penalized(g, watch=lambda: None):
    """The second backward pass reaches both the call and its gradient."""
    seen = []
    for n in LENGTHS:
        loss = g(x := leaf(n, 2))
        (slope,) = grad(loss, x, create_graph=True)
        between = watch()
        (loss + slope.square().sum()).backward()
        seen.append((loss.detach(), slope.detach(), x.grad, between, watch()))
    return seen


def normalizing():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh())

    def f(x):
        x = checkpoint(net, x.sin(), use_reentrant=False)
        return x.exp().sum()

    return net, f


@falls_back("a checkpoint that updates buffers")
def test_buffers_in_a_checkpoint(jit):
    net, f = normalizing()
    return penalized(jit(f), lambda: [buffer.clone() for buffer in net.buffers()])


def test_the_lines_around_such_a_checkpoint_are_compiled():
    jitted = sferic.jit(normalizing()[1], executors=["torch"])
    with pytest.warns(UserWarning, match="for one line.*`strict=True` compiles it"):
        jitted(leaf(3, 2))
    assert sferic.stats(jitted).compiles == 2


def hooked(pack, unpack):
    def f(x):
        x = x.sin()
        with saved_tensors_hooks(pack, unpack):
            x = (x[:2] * 3).cos()
        return x.exp().sum()

    return f


@falls_back("`saved_tensors_hooks`, and could not")
def test_hooks_that_round(jit):
    return penalized(jit(hooked(torch.Tensor.bfloat16, torch.Tensor.float)))


@falls_back("`saved_tensors_hooks`, and could not")
def test_hooks_that_move_elements(jit):
    return penalized(jit(hooked(lambda t: t.t() if t.dim() else t, lambda t: t)))


@falls_back("`saved_tensors_hooks`, and could not")
def test_hooks_that_give_another_tensor(jit):
    other = torch.randn(2, 2)
    return penalized(jit(hooked(lambda t: t, lambda t: other if t.dim() else t)))


@falls_back("a change of a tensor's data")
def test_new_data_for_a_tensor_that_was_used(jit):
    w = leaf(2)

    def f(x):
        early = (x * w).sin()
        w.data = w.data.cos()
        return (early * w).sum()

    return penalized(jit(f), lambda: (w.detach().clone(), w.grad is None or w.grad.clone()))


@falls_back("a change of a tensor's data")
def test_a_new_flag_for_a_tensor_that_was_used(jit):
    w = torch.randn(2)

    def f(x):
        early = (x * w * w.exp()).sin()
        return (early * w.requires_grad_()).sum()

    g = jit(f)
    return penalized(lambda x: (w.requires_grad_(False), g(x))[1], lambda: w.grad is None or w.grad.clone())


class Steep(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].square()


@falls_back("a transform of torch.func")
def test_a_custom_function_under_vmap(jit):
    return penalized(jit(lambda x: torch.vmap(Steep.apply)(x.cos()).exp().sum()))


@falls_back("a transform of torch.func")
def test_an_inner_pass_under_vmap(jit):
    def f(x):
        y = x.sin()
        rows = torch.vmap(lambda seed: grad(y, x, seed, create_graph=True)[0])(torch.ones(2, *x.shape))
        return rows.exp().sum()

    return penalized(jit(f))


@falls_back("an input that is no leaf")
def test_an_inner_pass_that_cannot_be_repeated(jit):
    def f(x):
        y = x * 2
        (slope,) = grad((y @ ScaleTensorSubclass(torch.eye(2), torch.tensor(2.0))).sin().sum(), y)
        return Listed.apply(slope * x, range(2)).sum()

    g = jit(f)
    return penalized(lambda x: g(x.sin()))


class Listed(Function):
    @staticmethod
    def forward(ctx, x, anything):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos(), None


def stays_traced(make, run, reference=None):
    torch.manual_seed(0)
    expected = run(reference or make())
    torch.manual_seed(0)
    assert_same(run(jitted := sferic.jit(make(), executors=["torch"])), expected)
    assert sferic.stats(jitted).hits and not sferic.stats(jitted).fallbacks


def test_a_branch_with_a_subclass_is_traced_as_an_if():
    w = ScaleTensorSubclass(torch.randn(2, 2), torch.tensor(2.0))

    def taken(x):
        return (x @ w).sin()

    def f(x):
        return torch.cond(x.abs().sum() > 0, taken, torch.cos, (x,)).sum()

    stays_traced(lambda: f, penalized, reference=lambda x: taken(x).sum())  # torch's own takes no subclass


def test_what_can_be_run_again_stays_traced():
    def make():
        w = leaf(2)

        def f(x):
            w.data = w.data.cos()
            with save_on_cpu(pin_memory=True):
                x = (x * w).exp()
            return torch.vmap(torch.sin)(x).sum()

        return f

    stays_traced(make, penalized)


def test_a_whole_step_needs_no_second_run():
    def make():
        net, f = normalizing()

        def step(x):
            (loss := f(x)).backward()
            return loss, [buffer.clone() for buffer in net.buffers()]

        return step

    stays_traced(make, lambda step: [step(torch.randn(n, 2)) for n in LENGTHS])
