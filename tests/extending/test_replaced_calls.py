"""Operators under autocast and for a module's forward, and the manual's recipe for fusing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn

import sferic


def trained(fn, module, x, order=1):
    module.zero_grad()
    x = x.clone().requires_grad_()
    y = fn(x)
    if order == 2:
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    y.float().square().sum().backward()
    return y, x.grad, [p.grad for p in module.parameters()]


def compare(module, executor, program=lambda m, x: m(x), rows=(3, 3, 200), order=1, **tolerance):
    twin = copy.deepcopy(module)
    jitted = sferic.jit(lambda x: program(module, x), [executor], strict=True)
    for count in rows:
        x = torch.randn(count, 8)
        expected = trained(lambda x: program(twin, x), twin, x, order)
        assert_same(trained(jitted, module, x, order), expected, **tolerance)
        with torch.no_grad():
            for ours, eagers in zip(module.parameters(), twin.parameters()):
                eagers.copy_(ours.mul_(0.9))
    verify_traces(jitted)
    return jitted


def executor_with(**operator):
    executor = sferic.OperatorExecutor("mine")
    executor.register_operator("fast", **operator)
    return executor


def linear_gradient(grad, x, weight, bias=None):
    return grad @ weight, grad.T @ x, grad.sum(0)


@pytest.mark.parametrize("grad", [None, linear_gradient])
def test_both_directions_are_replaced_under_autocast(grad):
    def twice(m, x):
        with torch.autocast("cpu"):
            return m(m(x).tanh())

    executor = executor_with(fn=lambda *args: F.linear(*args), replaces=F.linear, grad=grad)
    jitted = compare(nn.Linear(8, 8), executor, twice, atol=0.05, rtol=0.05)
    assert ran_by(jitted, "mine") == ["fast"] * 2
    backward = sferic.last_backward_traces(jitted)[-1]
    assert ran_by(jitted, "mine", backward) == ["fast_backward"] * (2 if grad else 0)


def test_a_replacement_leaves_no_cast_without_a_gradient_in_autocasts_cache():
    m, x = nn.Linear(8, 8), torch.randn(3, 8)
    jitted = sferic.jit(m, [executor_with(fn=lambda *args: F.linear(*args), replaces=F.linear)], strict=True)
    with torch.autocast("cpu"):
        jitted(x)
        m(x).sum().backward()
    assert m.weight.grad is not None and ran_by(jitted, "mine") == ["fast"]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(8)), 0.1
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        return x * self.weight / (1 + self.eps) + self.shift


def fast_norm(module, x):
    return torch.addcmul(module.shift, x, module.weight / (1 + module.eps))


def norm_gradient(grad, module, x):
    grad = grad / (1 + module.eps)
    return ((grad * x).sum(0), None), grad * module.weight


def model():
    return nn.Sequential(Norm(), nn.Tanh(), Norm())


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "extras", [{}, {"grad": norm_gradient}, {"grad": norm_gradient, "meta": lambda m, x: torch.empty_like(x)}]
)
def test_the_forward_of_a_class(extras, order):
    if order == 2 and "meta" in extras:
        extras = {"checker": lambda module, x: module.eps > 0}
    executor = executor_with(fn=fast_norm, replaces=Norm.forward, **extras)
    jitted = compare(model(), executor, order=order, atol=1e-3, rtol=1e-4)
    assert ran_by(jitted, "mine") == ["fast"] * 2
    if "grad" in extras:
        assert ran_by(jitted, "mine", sferic.last_backward_traces(jitted)[-1]) == ["fast_backward"] * 2


def test_the_forward_of_one_module():
    m = model()
    executor = executor_with(fn=lambda x: fast_norm(m[2], x), replaces=m[2].forward)
    assert ran_by(compare(m, executor, atol=1e-3, rtol=1e-4), "mine") == ["fast"]
    with pytest.raises(TypeError, match="of its class"):
        executor_with(fn=abs, replaces=m[2].forward, grad=abs)


@torch.no_grad()
def test_another_module_or_parameter_is_noticed():
    jitted = sferic.jit(lambda m, x: m(x), [executor_with(fn=fast_norm, replaces=Norm.forward)], strict=True)
    first, second, x = Norm(), Norm(), torch.randn(3, 8)
    second.eps = 0.5
    for m in first, second, first:
        m.weight = nn.Parameter(torch.randn(8))
        assert_same(jitted(m, x), m(x))
        assert ran_by(jitted, "mine") == ["fast"]


def test_a_module_that_the_call_changes_is_not_replaced():
    def program(m, x):
        m.eps = 3.0
        y = m(x)
        m.eps = 0.1
        return y

    jitted = compare(
        Norm(), executor_with(fn=fast_norm, replaces=Norm.forward), program, atol=1e-3, rtol=1e-4
    )
    assert not ran_by(jitted, "mine")


class Recipe(sferic.FusionExecutor):
    def can_fuse(self, bound):
        return bound.sym.name in ("mul", "add", "pow", "rsqrt", "addmm")

    def fuse(self, region):
        return [region.bind(sferic.Symbol("fused", self.kernel(region), executor=self))]

    def kernel(self, region):
        return region.as_trace().python_callable()


@pytest.mark.parametrize("autocast", [False, True])
def test_the_recipe_takes_operators_from_inside_calls_at_any_size(autocast):
    def program(m, x):
        with torch.autocast("cpu", enabled=autocast):
            return m(x) * 2

    m = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8))
    jitted = compare(m, Recipe("mine"), program, rows=(3, 5, 6, 200), atol=1e-3, rtol=1e-4)
    assert ran_by(jitted, "mine") and sferic.stats(jitted).compiles == 2


class Formatting(Recipe):
    def kernel(self, region):
        shape, run = eval(f"{region.outputs[0].shape}"), super().kernel(region)
        return lambda *inputs: tuple(result.view(shape) for result in run(*inputs))


class Holding(Recipe):
    def kernel(self, region):
        run = super().kernel(region)
        return lambda *inputs: (torch.empty(region.outputs[0].shape).copy_(run(*inputs)[0]),)


@pytest.mark.parametrize("cls", [Formatting, Holding])
def test_a_size_that_an_executor_reads_is_fixed(cls):
    jitted = sferic.jit(lambda x: x * x + 1, [cls("mine")], strict=True)
    for rows in 3, 5, 6, 1, 5:
        x = torch.randn(rows, 8)
        assert_same(jitted(x), x * x + 1)
        assert ran_by(jitted, "mine")
