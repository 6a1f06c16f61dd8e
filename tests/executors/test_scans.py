"""Running totals and the places of extremes fuse with their neighbours."""

import math

import pytest
import torch
from helpers import assert_same, ran_by

import sferic

R = torch.randn
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def gated_sum(x, gate):
    return (x * gate.sigmoid()).cumsum(1).tanh()


# Each function of two tensors, with the number of its kernels.
PROGRAMS = {
    "across rows": (gated_sum, 1),
    "along rows": (lambda x, y: (x.exp().cumsum(-1) + y).cumsum(2) / 100, 1),
    "shares": (lambda x, y: (s := x.softmax(-1).cumsum(-1)) / s.sum(-1, keepdim=True), 1),
    "across, then reduced": (lambda x, y: (s := x.cumsum(1)) - s.amax(1, keepdim=True), 1),
    "backwards": (lambda x, y: (x * y).flip(1).cumsum(1).flip(1) + y, 1),
    "both ways": (lambda x, y: x.cumsum(2) + x.flip(2).cumsum(2).flip(2), 2),
    "two dimensions": (lambda x, y: x.cumsum(1).cumsum(2), 2),
    "the last only": (lambda x, y: x.cumsum(2)[..., -1] * 2, 2),
    "joined": (lambda x, y: torch.cat([x, y], 1).cumsum(1), 2),
    "product": (lambda x, y: (1 + x / 9).cumprod(1) * y, 1),
    "logarithms": (lambda x, y: x.masked_fill(y > 0, -math.inf).logcumsumexp(2).exp(), 1),
    "counts": (lambda x, y: (x > y).cumsum(-1) - 1, 1),
    "in place": (lambda x, y: y.add_(x.cumsum(1)), 1),
    "argmax": (lambda x, y: (x + y).argmax(-1), 1),
    "argmin of all": (lambda x, y: x.mT.round().argmin(), 1),
    "max": (lambda x, y: tuple((x * y).round().half().max(1)), 1),
    "min of integers": (lambda x, y: tuple((x * 3).to(torch.int8).min(2, keepdim=True)), 1),
    "lookup at the best": (lambda x, y: y.gather(2, x.argmax(2, keepdim=True)), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_fuses(target, name):
    fn, count = PROGRAMS[name]
    launchers = target.check(fn, lambda: (R(3, 9, 70), R(3, 9, 70)), **CLOSE)
    assert len(launchers) == count
    if name in ("across rows", "logarithms", "max"):
        target.compile_for_gpu(launchers)


@pytest.mark.parametrize("name", ["across rows", "shares", "backwards", "logarithms", "max"])
def test_it_takes_symbolic_sizes(target, name):
    fn, _ = PROGRAMS[name]
    jitted = sferic.jit(fn, executors=[target.executor], strict=True, dynamic=True)
    for shape in ((2, 5, 7), (3, 40, 200)):
        x, y = target.randn(*shape), target.randn(*shape)
        assert_same(jitted(x, y), fn(x, y), **CLOSE)
    assert set(ran_by(jitted, "torch")) == {"size"}


def test_extremes_follow_eager_on_nans_zeros_and_ties(target):
    nan, inf = math.nan, math.inf
    rows = [[1, nan, inf, -nan], [-0.0, 0, -1, 0], [0, -0.0, 1, 1], [-inf] * 4, [-2, -1e-45, -1, -1e-45]]
    target.check(lambda x: (x.argmax(1), x.argmin(1), *x.max(1), *x.min(0)), lambda: [torch.tensor(rows)])


def test_a_long_total_keeps_eagers_precision(c):
    c.check(lambda x: (x + 1).cumsum(1), lambda: [torch.rand(4, 200_000)], atol=0, rtol=0)


@pytest.mark.parametrize("fn", [gated_sum, lambda x, y: (x * y).max(2).values.exp()], ids=["cumsum", "max"])
def test_the_gradients_fuse(fn):
    jitted, leaves = sferic.jit(fn, strict=True), [R(3, 9, 70, requires_grad=True) for _ in range(2)]
    assert_same(*(torch.autograd.grad(f(*leaves).sum(), leaves) for f in (jitted, fn)), **CLOSE)
    assert ran_by(jitted, "torch", sferic.last_backward_traces(jitted)[-1]) == []
