"""`requires_grad_`, `detach_`, `.data = ...`, `_version` and the old constructors."""

import pytest
import torch
from scenarios import falls_back, traces
from torch import nn
from torch.autograd import Variable, grad

import sferic

LENGTHS = (3, 5, 6, 300)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def copy(tensor):
    return None if tensor is None else tensor.detach().clone()


@traces
def test_an_input_comes_to_need_gradients(jit):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def residual(x):
        before = net(x).sum()  # through which `x` gets no gradient
        (slope,) = grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        return before + slope.square().sum(), x[0]

    f, seen = jit(residual), []
    for n in LENGTHS:
        loss, first = f(x := torch.randn(n, 2))
        (loss + first.sum()).backward()
        seen.append((loss, x.requires_grad, x.is_leaf, x.grad, copy(net[0].weight.grad)))
    return seen


@traces
def test_second_derivatives_follow_each_change_of_the_flag(jit):
    def f(x, w):
        before = (x.exp() * w).sin()
        w.requires_grad = False
        during = x.requires_grad_().cos() * w.exp()
        w.requires_grad = True
        return (before + during + (x * w).tanh()).sum()

    g, seen = jit(f), []
    for n in LENGTHS[:2] * 2:
        x, w = torch.randn(n), leaf(n)
        first = grad(g(x, w), (x, w), create_graph=True)
        seen.append((first, grad((first[0] * first[1]).sum(), (x, w))))
    return seen


@traces
def test_a_module_is_frozen_for_a_part_of_a_whole_step(jit):
    maker, critic = nn.Linear(3, 3), nn.Linear(3, 1)

    def step(z):
        critic.requires_grad_(False)
        critic(maker(z)).mean().backward()
        critic.requires_grad_(True)
        critic(z).square().mean().backward()

    f = jit(step)
    return [(f(torch.randn(n, 3)), copy(maker.weight.grad), copy(critic.weight.grad)) for n in LENGTHS]


@traces
def test_a_leaf_gets_its_gradient_only_if_it_needs_one_by_then(jit):
    def f(w):
        y = w.sin().sum()
        w.requires_grad_(False)
        return y

    g, seen = jit(f), []
    for again in (False, True, False):
        y = g(w := leaf(3))
        seen.append(w.requires_grad)
        w.requires_grad_(again)
        y.backward()
        seen.append(w.grad)
    return seen


@traces
def test_one_tensor_as_two_arguments_has_one_flag(jit):
    f = jit(lambda a, b: (a.requires_grad_() * 2).detach() + b)
    pairs = [(torch.ones(2), torch.ones(2)) for _ in range(2)] + [(torch.ones(2),) * 2]
    return [f(*pair) for pair in pairs]


@falls_back("`requires_grad` is changed in place")
def test_a_view_needs_gradients_once_its_base_does(jit):
    f = jit(lambda a, b: (a.requires_grad_().sum().detach(), b * 2))
    return [f(a := torch.ones(2), torch.ones(1)), f(a := torch.ones(2), a[:1])]


@traces
def test_history_is_cut_in_place(jit):
    def f(state, w):
        before = (state * 3).sin()
        state.detach_()
        side = state * w
        side.detach_()
        return before + (state * w).tanh() + side, side

    g, w, seen = jit(f), leaf(1), []
    for n in LENGTHS:
        state = w * torch.randn(n)
        y, side = g(state, w)
        (slope,) = grad(y.sum(), w, create_graph=n == 6, retain_graph=True)
        seen.append((slope, side, state.requires_grad, state.is_leaf, grad(slope, w) if n == 6 else None))
    return seen


@falls_back("`grad_fn` is changed in place")
def test_a_tracked_write_after_the_cut(jit):
    f, w = jit(lambda state, w: state.detach_().mul_(w).sin()), leaf(3)
    (f(state := w * 2, w) + state).sum().backward()
    return w.grad


@falls_back("`grad_fn` is changed in place")
def test_a_view_cannot_be_detached_in_place(jit):
    f = jit(lambda x: x.detach_() * 2)
    seen = [f(leaf(3) * 1), f(leaf(3) * 1)]
    try:
        f((leaf(4) * 1)[1:])
    except RuntimeError as error:
        seen.append(str(error))
    return seen


@traces
def test_data_is_replaced_and_the_old_memory_stays(jit):
    p = nn.Parameter(torch.ones(4))

    def update(g):
        p.data = p.data - g
        p.data.mul_(0.5)
        return p.detach() * 2

    f, seen = jit(update), []
    for _ in range(3):
        old = p.data
        seen.append((f(torch.randn(4)), old.clone(), copy(p), p.requires_grad))
    return seen


@traces
def test_gradients_pass_straight_through_new_data(jit):
    def f(x, w):
        early = (x * w).sin()  # whose formula finds the new data
        w.data = w.data.sign()
        y = x * 2
        y.data = y.data.round()
        return early + (y * w).square(), w.view(1, -1)

    g, seen = jit(f), []
    for n in LENGTHS:
        y, view = g(x := leaf(n), w := leaf(n))
        (y + view).sum().backward()
        seen.append((y, view, x.grad, w.grad, copy(w)))
    return seen


@traces
def test_second_derivatives_after_a_power_iteration(jit):
    w, u = leaf(3, 3), torch.randn(3)

    def f(x):
        u.data = nn.functional.normalize(w.data @ u, dim=0)
        w.data = w.data.clamp(-1, 1)
        return (x @ w / (u @ w).norm()).tanh().sum()

    g, seen = jit(f), []
    for _ in range(2):
        (slope,) = grad(g(x := leaf(2, 3)), x, create_graph=True)
        seen.append((grad(slope.square().sum(), w), u.clone()))
    return seen


@traces
def test_a_buffer_grows_through_its_data(jit):
    kept = torch.zeros(2, 2)

    def f(x):
        kept.data = torch.cat([kept, x]).double()
        return kept.sum(0)

    g = jit(f)
    return [(g(torch.randn(2, 2)), kept.clone()) for _ in range(5)]


@traces
def test_versions(jit):
    def f(x):
        before, y = x._version, x + 1
        x.mul_(2)[0].add_(1)
        y.relu_()
        return before, x._version, x[1:]._version, x.data._version, y._version, y

    g, x = jit(f), torch.randn(3)
    return [(g(x), x._version) for _ in range(4)]


@traces
def test_a_cache_that_goes_by_the_version(jit):
    w, cache = torch.randn(3), {"version": -1}

    def f(x):
        if cache["version"] != w._version:
            cache.update(version=w._version, value=w.exp())
        return x * cache["value"]

    g = jit(f)
    return [(i % 3 or w.add_(1).clone(), g(torch.randn(3))) for i in range(9)]


@falls_back("_version")
def test_a_write_to_a_view_counts_for_its_base(jit):
    f = jit(lambda a, b: (b.add_(1), a._version))
    return [f(torch.zeros(2), torch.zeros(1)), f(a := torch.zeros(2), a[:1])]


@traces
def test_old_constructors(jit):
    def f(x):
        own = Variable(x, requires_grad=True)
        sized = torch.Tensor(*x.shape).fill_(1) + torch.DoubleTensor(x.size()).zero_() + x.new(len(x)).zero_()
        listed = torch.LongTensor([1, len(x) > 0]), torch.Tensor([[1, 2]]), x.new([0.5]), torch.Tensor()
        same = torch.Tensor(x) * 2 + torch.FloatTensor(x)
        return own, own.sin() + same, sized, listed, Variable(x).requires_grad, isinstance(x, Variable)

    g, seen = jit(f), []
    for n in LENGTHS:
        own, y, *rest = g(x := leaf(n))
        y.sum().backward()
        seen.append((y, rest, own.grad, x.grad))
    return seen


@traces
def test_a_loop_that_replaces_data_is_not_rolled(jit):
    def f(x, count):
        y = x * 1
        for _ in range(count):
            y.data = y.data * 0.5
        return y

    g = jit(f)
    return [g(torch.ones(2), count) for count in (3, 5, 6, 7)]


@traces
def test_an_old_fashioned_step(jit):
    layer = nn.Linear(2, 2)

    def step(x):
        layer(x).square().sum().backward()
        for p in layer.parameters():
            p.data = p.data - 0.1 * p.grad.data
            p.grad.detach_().zero_()
        return layer(x)

    f = jit(step)
    return [(y := f(torch.randn(2)), grad(y.sum(), layer.weight)) for _ in range(3)]


WEIGHT = torch.ones(2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.requires_grad_() * 2,
        lambda x: setattr(WEIGHT, "data", x) or x * WEIGHT,
        lambda x: x * x._version,
    ],
)
def test_an_export_has_no_epilogue_for_them(fn, tmp_path):
    with pytest.raises(sferic.UnsupportedError, match="of an input cannot be part of an export"):
        sferic.export(fn, (torch.ones(2),), tmp_path / "out")


@falls_back("_version")
def test_a_version_after_several_writes_in_a_call_with_gradients(jit):
    f = jit(lambda x, w: (x.add_(1).mul_(2) * w).sum() * x._version)
    return grad(f(x := torch.ones(2), w := leaf(2)), w), x._version
