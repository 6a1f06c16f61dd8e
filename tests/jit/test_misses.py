"""No function compiles for ever: branches are cut, and a guard that keeps failing is given up."""

import pytest
import torch

import sferic
from sferic.tracing.session import trace_call

OPTIONS = {"executors": ["torch"]}


def in_a_loop(x):
    for i in range(8):
        x = x * 1.1 if x[i] > 0 else x * 0.9
    return x


def in_a_row(x):
    x = x * 1.1 if x[0] > 0 else x * 0.9
    x = x * 1.2 if x[1].item() > 0 else x * 0.8
    x = x * 1.3 if (x[2] > 0).item() else x * 0.7
    x = x * 1.4 if not x[3] > 0 else x * 0.6
    x = x * 1.5 if x[4] > 0 else x * 0.5
    return x * 1.6 if x[5] > 0 else x * 0.4


def in_helpers(x):
    def gate(t, value):
        return t.sin() if value > 0 else t.cos()

    y = x
    for value in x:
        y = gate(y, value)
    return y


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize(("fn", "most"), [(in_a_loop, 14), (in_a_row, 18), (in_helpers, 24)])
def test_independent_branches_do_not_multiply(fn, most, needs_gradients):
    f = sferic.jit(fn, strict=True, **OPTIONS)
    for x in torch.randn(80, 8).requires_grad_(needs_gradients):
        x = x * 1
        torch.testing.assert_close(got := f(x), expected := fn(x))
        if needs_gradients:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
    assert sferic.stats(f).compiles <= most, sferic.explain(f)


def test_the_work_before_a_branch_is_not_done_again():
    def fn(x, total):
        total += 1
        y = (x @ x).tanh() + torch.rand(())
        return y * 2 if y[0, 0].item() > 0.5 else y - total

    f, totals, inputs = sferic.jit(fn, strict=True, **OPTIONS), torch.zeros(2), torch.randn(12, 512, 512)
    for seed, x in enumerate(inputs):
        results = [(torch.manual_seed(seed), each(x, total))[1] for each, total in zip((f, fn), totals)]
        torch.testing.assert_close(*results)
    with torch.profiler.profile() as profile:
        for x in inputs:
            f(x, totals[0])
    assert sum(event.name == "aten::mm" for event in profile.events()) == len(inputs)
    assert sferic.stats(f).compiles == 4  # whole, up to the branch, and its two sides


def scaled(x, text):
    return x * sum(map(ord, text))


def test_a_guard_that_keeps_failing_is_named_and_given_up():
    f, x = sferic.jit(scaled, **OPTIONS), torch.randn(3)
    with pytest.warns(UserWarning, match=r"in 8 calls, for one reason.*args\[1\].*recompile_limit") as caught:
        for n in range(40):
            torch.testing.assert_close(f(x, f"text {n}"), scaled(x, f"text {n}"))
    assert len(caught) == 1 and sferic.stats(f).compiles == 8
    f(x, "text 3")
    assert sferic.stats(f).hits == 1
    for _ in range(10):
        torch.testing.assert_close(f(x, "common"), scaled(x, "common"))
    assert (sferic.stats(f).compiles, sferic.stats(f).hits) == (9, 3)


def test_a_value_of_a_tensor_that_keeps_changing():
    def fn(x):
        return x * len(bin(x.long().item()))

    f = sferic.jit(fn, recompile_limit=3, **OPTIONS)
    with pytest.warns(UserWarning, match="test_misses.py:.*in 3 calls, for one reason"):
        for x in torch.arange(20.0):
            torch.testing.assert_close(f(x), fn(x))
    assert sferic.stats(f).compiles <= 5
    f(torch.tensor(1.0))
    assert sferic.stats(f).hits == 1


def test_strict_raises_only_at_a_limit_that_is_given():
    patient, brief = (sferic.jit(scaled, strict=True, recompile_limit=n, **OPTIONS) for n in (None, 2))
    for n in range(12):
        patient(torch.ones(1), str(n))
    with pytest.raises(sferic.UnsupportedError, match="in 2 calls, for one reason"):
        for n in range(4):
            brief(torch.ones(1), str(n))


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_a_bad_limit(limit, error):
    with pytest.raises(error, match="recompile_limit must be"):
        sferic.jit(scaled, recompile_limit=limit)


@pytest.mark.parametrize("varies", ["size", "text"])
def test_an_untraceable_call_is_not_traced_again_and_again(varies, monkeypatch):
    def fn(x, text):
        y = scaled(x, text)
        return y * len(open(__file__).name)

    attempts = []
    monkeypatch.setattr(
        sferic.function, "trace_call", lambda *a, **k: attempts.append(1) or trace_call(*a, **k)
    )
    f = sferic.jit(fn, transforms=[lambda trace: trace], **OPTIONS)  # which keep the call whole
    with pytest.warns(UserWarning, match="eagerly") as caught:
        for n in range(2, 14):
            call = (torch.ones(n), "a") if varies == "size" else (torch.ones(2), str(n))
            torch.testing.assert_close(f(*call), fn(*call))
    assert len(attempts) == 2 and [w.category for w in caught].count(UserWarning) == 1
