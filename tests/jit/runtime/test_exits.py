"""A branch on a tensor's value is traced, and taking another way repeats nothing."""

import pytest
import torch
from helpers import assert_same
from scenarios import traces

import sferic

SIGNS = (1.0, 1.0, -1.0, 1.0, -1.0, -1.0)


def signed(sign):
    return (torch.rand(4) + 2) * sign


def test_each_way_is_compiled_once():
    def f(x):
        return x.sin() if x.sum() > 0 else x.cos()

    jitted = sferic.jit(f, strict=True)
    for x in map(signed, SIGNS):
        assert_same(jitted(x), f(x))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits) == (2, 4)
    assert f"{__file__}:{f.__code__.co_firstlineno + 1}" in sferic.explain(jitted)


@pytest.mark.parametrize("executors", [["torch"], None])
def test_writes_draws_and_effects_before_the_branch_happen_once(executors):
    def run(jit):
        torch.manual_seed(0)
        log, total = [], torch.zeros(4)

        @jit
        def f(x):
            x[1:].add_(0.5)
            total.add_(torch.rand(4))
            log.append(x * 1)
            if x.sum() > 0:
                x.mul_(2)
                return x + torch.rand(4)
            log.append("negative")
            return total * 1

        inputs = list(map(signed, SIGNS))
        return list(map(f, inputs)), inputs, log, total, torch.rand(1)

    assert_same(run(sferic.jit(executors=executors, strict=True)), run(lambda fn: fn))


@traces
def test_draws_from_the_users_generator(jit):
    generator = torch.Generator().manual_seed(1)
    f = jit(lambda x: x + 1 if torch.rand((), generator=generator) > 0.5 else x - 1)
    return [f(torch.zeros(1)) for _ in range(8)], generator.get_state()


@traces
def test_loop_that_runs_until_a_value_is_small(jit):
    def f(x):
        steps = 0
        while x.abs().max() > 1:
            x, steps = x / 2, steps + 1
        return x, steps

    f = jit(f)
    return [f(torch.tensor([start])) for start in (5.0, 0.5, 20.0, 6.0, 1.5, 5.0)]


@traces
def test_every_way_to_read_a_value(jit):
    f = jit(lambda n: (n.item(), int(n), float(n), n.tolist(), [5, 6, 7][n], 2 in n[None], torch.ones(n)))
    return [f(torch.tensor(n)) for n in (1, 2, 1, 0)]


@traces
def test_shape_that_depends_on_values(jit):
    f = jit(lambda x: (x[x > 0] * 2, len(x.nonzero())))
    return [f(torch.tensor(values)) for values in ([1, -1, 0], [1, 2, 3], [0, 5, -2], [0, 0, 0])]


@traces
def test_assertion_on_a_value(jit):
    def f(x):
        x.add_(1)
        if not (x > 0).all():
            raise ValueError("negative")
        return x.log()

    f, seen = jit(f), []
    for x in map(signed, SIGNS):
        try:
            seen.append(f(x))
        except ValueError:
            seen.append(x)
    return seen


@traces
def test_branch_on_a_value_that_needs_gradients(jit):
    f, weight = jit(lambda x, w: (x * w).sum() if (x * w).sum() > 0 else (x * w * w).sum()), torch.ones(4)
    weight.requires_grad_()
    return [torch.autograd.grad(f(signed(sign), weight), weight) for sign in SIGNS]
