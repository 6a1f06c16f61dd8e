"""A tensor that only counts is read by the prologue, so the trace has no exit that would need a snapshot."""

import collections

import pytest
import torch
from helpers import assert_same

import sferic
from sferic.ir.symbols import Effect


def exits(jitted):
    return [bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if Effect.EXITS in bound.effects]


def corrected(x, step):
    x.mul_(0.5)
    step += 1
    return x / (1 - 0.9 ** step.item()) ** 0.5


def compare(fn, make, calls=4, **options):
    """Both sides keep their arguments from call to call."""
    jitted = sferic.jit(fn, strict=True, **options)
    torch.manual_seed(0)
    ours = make()
    torch.manual_seed(0)
    eagers = make()
    for _ in range(calls):
        assert_same((jitted(*ours), ours), (fn(*eagers), eagers))
    return jitted


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_one_trace_serves_all_counts(dtype, dynamic):
    jitted = compare(corrected, lambda: (torch.rand(8), torch.zeros((), dtype=dtype)), dynamic=dynamic)
    assert sferic.stats(jitted).compiles == 1 and not exits(jitted)


@pytest.mark.parametrize("start", [2.0**24 - 2, 0.1, -1e8, torch.nan])
def test_a_count_that_the_tensor_would_round_is_read_from_it(start):
    def fn(step):
        step += 1
        return torch.full((), step.item(), dtype=torch.float64)

    jitted, step = sferic.jit(fn, strict=True), torch.zeros(())
    jitted(step)
    step.fill_(start)
    for _ in range(4):
        assert_same(jitted(step), step.double(), rtol=0, atol=0)


def both(first, second):
    first += 1
    second.sub_(1, alpha=-2)
    return torch.tensor([first.item(), second.item()])


def test_equal_counters_may_part():
    jitted = compare(both, lambda: (torch.zeros(()), torch.zeros(())))
    assert sferic.stats(jitted).compiles == 2


@pytest.mark.parametrize("alias", [lambda x: x, torch.Tensor.detach])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("fn", [both, corrected])
def test_a_write_through_another_input_is_seen(fn, is_cached, alias):
    jitted = sferic.jit(fn, strict=True)
    if is_cached:
        jitted(torch.tensor(1.0), torch.tensor(5.0))
    ours, eagers = torch.tensor(4.0), torch.tensor(4.0)
    assert_same(jitted(alias(ours), ours), fn(alias(eagers), eagers))


def test_other_writes_end_the_counting():
    def fn(step):
        step += 1
        before, copy = step.item(), step + 2
        step.view(1).mul_(3)
        step += 1
        return torch.tensor([before, step.item(), copy.item()])

    assert sferic.stats(compare(fn, lambda: (torch.zeros(()),))).compiles == 1


def test_a_custom_operator_may_change_a_counter():
    step = torch.zeros(())

    @torch.library.custom_op("counters::skip", mutates_args=())
    def skip(x: torch.Tensor) -> torch.Tensor:
        step.add_(10)
        return x + 1

    skip.register_fake(torch.empty_like)
    jitted = sferic.jit(lambda x: skip(x) * step.add_(1).item(), strict=True)
    for _ in range(3):
        assert_same(jitted(torch.zeros(())), step)


def test_a_branch_on_a_counter_after_a_write_is_a_guard():
    def fn(x, seen):
        x.add_(1)
        y = x * 2 if seen >= 2 else x * 3
        seen += 1
        return y

    jitted = compare(fn, lambda: (torch.rand(4), torch.tensor(0)), calls=6)
    assert sferic.stats(jitted).compiles == 2 and not exits(jitted)


def test_a_counter_with_gradients_and_symbolic_sizes():
    def fn(x, step):
        step += 1
        return (x.sin() / step.item()).sum()

    jitted, ours, eagers = sferic.jit(fn, strict=True), torch.zeros(()), torch.zeros(())
    for n in (2, 3, 4, 3000):
        x = torch.rand(n, requires_grad=True)
        assert_same(torch.autograd.grad(jitted(x, ours), x), torch.autograd.grad(fn(x, eagers), x))
    assert sferic.stats(jitted).compiles == 2


def test_min_and_max_of_floats_need_no_branch():
    def fn(x, limit):
        return x / max(1.0, x.sum().item()) * min(limit, 0.5), x * max(x[0].item(), 0.0)

    jitted = sferic.jit(fn, strict=True, dynamic=True)
    for value, limit in [(0.1, 0.2), (5.0, 0.9), (torch.nan, torch.nan), (-torch.inf, -1.0)]:
        assert_same(jitted(torch.full((3,), value), limit), fn(torch.full((3,), value), limit))
    assert sferic.stats(jitted).compiles == 1 and not exits(jitted)


def test_numbers_that_miss_a_few_keys_share_a_trace():
    milestones = collections.Counter([3, 50])
    jitted, x = sferic.jit(lambda x, n: x * 2 if n in milestones else x + n, strict=True), torch.ones(2)
    for n in range(12):
        assert_same(jitted(x, n), x * 2 if n == 3 else x + n)
    assert sferic.stats(jitted).compiles == 3
    milestones[20] = 1
    assert_same(jitted(x, 20), x * 2)
