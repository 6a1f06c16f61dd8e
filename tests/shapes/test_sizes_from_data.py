"""Sizes and numbers that a trace reads from its tensors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces

import sferic

COUNTS = (5, 3, 0, 1, 12, 2, 7, 1, 0)


def with_positive(count):
    """Twelve rows, of which so many are positive."""
    signs = torch.where(torch.randperm(12) < count, 1, -1)
    return (torch.rand(12, 4) + 0.1) * signs[:, None]


def routed(x):
    (rows,) = torch.where(x[:, 0] > 0)
    hidden = F.silu(F.linear(x[rows], torch.eye(4) * 2)) * x[rows, 1, None]
    return torch.zeros_like(x).index_add(0, rows, hidden)


SELECTIONS = {
    "mask": lambda x: x[x > 0] * 2,
    "mask of rows": lambda x: (x[x[:, 0] > 0] * 2).softmax(-1),
    "mask of columns": lambda x: x.t().contiguous()[:, x[:, 0] > 0] + 1,
    "sum of the selected": lambda x: (x[x[:, 0] > 0] * 2).sum(0),
    "mean of the selected": lambda x: x[x > 0].exp().mean(),
    "masked_select": lambda x: x.masked_select(x > 0).sin(),
    "nonzero": lambda x: (x > 0).nonzero() + 1,
    "unique": lambda x: (x[:, 0] > 0).cumsum(0).unique() * 2,
    "unique with counts": lambda x: [t + 1 for t in (x[:, 0] > 0).cumsum(0).unique(True, True, True)],
    "bincount": lambda x: (x[:, 0] > 0).cumsum(0).bincount() * 2,
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] > 0).long(), dim=0) * 2,
    "cat": lambda x: torch.cat([x[x[:, 0] > 0] * 2, x[x[:, 0] < 0] * 3]),
    "count": lambda x: (x * len(x[x[:, 0] > 0]), x[x > 0].shape),
    "routed": routed,
    "item as a size": lambda x: torch.ones((x[:, 0] > 0).sum().item(), 3) * 2,
    "item as a bound": lambda x: x[: (x[:, 0] > 0).sum().item()] * 2,
    "tensor as a bound": lambda x: x[(x[:, 0] > 0).sum() :] * 2,
    "tensor as an index": lambda x: x[(x[:, 0] > 0).sum() // 2] * 2,
    "tensor as a size": lambda x: torch.arange((x[:, 0] > 0).sum()) * 2,
    "int and float": lambda x: (x * float(x.max()) + int((x > 0).sum()), int(x.abs().sum())),
    "tolist": lambda x: [
        t * 2 for t in x.split(torch.stack([(x[:, 0] > 0).sum(), (x[:, 0] < 0).sum()]).tolist())
    ],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_one_trace_serves_every_count(name):
    fn = SELECTIONS[name]
    jitted = sferic.jit(fn, strict=True)
    for count in COUNTS:
        x = with_positive(count)
        assert_same(jitted(x), fn(x))
    assert sferic.stats(jitted).compiles == 1
    assert ran_by(jitted, "c")
    verify_traces(jitted)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["mask of rows", "routed", "cat", "item as a bound", "nonzero"])
def test_a_trace_that_saw_none_or_one_serves_more(name, first):
    fn = SELECTIONS[name]
    jitted = sferic.jit(fn, strict=True)
    for count in (first, 6, 1 - first, 12):
        x = with_positive(count)
        assert_same(jitted(x), fn(x))
    assert sferic.stats(jitted).compiles <= 2


@pytest.mark.parametrize(
    "name", ["mask", "mask of rows", "routed", "item as a bound", "tensor as an index", "cat"]
)
def test_gradients_flow_through_selections(name):
    fn = SELECTIONS[name]
    jitted = sferic.jit(fn, strict=True)
    for count in COUNTS:
        x = with_positive(count).requires_grad_()
        actual, expected = jitted(x), fn(x)
        seed = torch.randn_like(expected)
        assert_same(*(torch.autograd.grad(y, x, seed) for y in (actual, expected)))
    assert sferic.stats(jitted).compiles == 1
    assert sferic.last_backward_traces(jitted)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x[:, 0] > 0].squeeze() + 1,
        lambda x: x[x[:, 0] > 0][:, 0] + x[:5, 0],
        lambda x: x[x[:, 0] > 0].amax(0) * 2,
        lambda x: x[x[:, 0] > 0][0] * 2,
        lambda x: x[x[:, 0] > 0].reshape(-1, 2).var(0),
    ],
)
@pytest.mark.filterwarnings("ignore:var")
def test_none_and_one_behave_as_in_eager(fn):
    jitted = sferic.jit(fn, strict=True)
    for count in (5, 1, 0, 5, 3, 1):
        x = with_positive(count)
        try:
            expected = fn(x)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                jitted(x)
        else:
            assert_same(jitted(x), expected)


def regroup(count):
    n = count.item()
    return torch.ones(n, 12).view(4, -1, 12) * 2, n % 4, n // 4 * 4 == n


def test_an_assertion_teaches_the_solver():
    jitted = sferic.jit(regroup, strict=True)
    for n in (8, 20, 4):
        assert_same(jitted(torch.tensor(n)), regroup(torch.tensor(n)))
    assert sferic.stats(jitted).compiles == 1
    trace = sferic.last_traces(jitted)[-1]
    assert "prims.runtime_assert(u0 % 4 == 0" in str(trace)
    assert trace.output[1:] == (0, True)
    assert "prims.branch" not in str(trace)


def test_a_failed_assertion_names_the_condition_the_values_and_the_line():
    jitted = sferic.jit(regroup, strict=True)
    jitted(torch.tensor(8))
    with pytest.raises(RuntimeError) as eager:
        regroup(torch.tensor(7))
    with pytest.raises(RuntimeError) as raised:
        jitted(torch.tensor(7))
    line = regroup.__code__.co_firstlineno + 2
    assert str(raised.value).startswith(str(eager.value))
    assert f"`u0 % 4 == 0` failed for u0 = 7 at {__file__}:{line}" in str(raised.value)
    assert_same(jitted(torch.tensor(12)), regroup(torch.tensor(12)))


def test_check_is_honoured():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 2, lambda: "too few")
        torch._check(n <= len(x))
        return x[:n] * 2 if n > 1 else x

    jitted, x = sferic.jit(fn, strict=True), torch.randn(6)
    for n in (3, 6, 2):
        assert_same(jitted(x, torch.tensor(n)), fn(x, torch.tensor(n)))
    assert "prims.branch" not in str(sferic.last_traces(jitted)[-1])
    with pytest.raises(RuntimeError, match=r"too few\n.*`u0 >= 2` failed for u0 = 1"):
        jitted(x, torch.tensor(1))
    assert sferic.stats(jitted).compiles == 1


def test_branches_on_numbers_grow_a_tree_and_repeat_nothing():
    log = []

    def fn(x, total):
        log.append("entered")
        total.add_(1)
        noise, level = torch.rand(3), x.sum().item()
        if level > 1:
            return noise + level
        return noise * level if level > -1 else noise - x

    jitted, totals = sferic.jit(fn, strict=True), [torch.zeros(()), torch.zeros(())]
    levels = [2.0, 0.5, -3.0, 7.0, -2.0, 0.25, 1.5, -9.0]
    for level in levels:
        x, results = torch.full((3,), level / 3), []
        for function, total in zip((jitted, fn), totals):
            torch.manual_seed(0)
            results.append((function(x, total), torch.rand(1)))
        assert_same(*results)
    assert len(log) == 2 * len(levels) == totals[0] * 2
    assert sferic.stats(jitted).compiles == 3
    assert "`u0 > 1`" in str(sferic.explain(jitted))


def test_a_loop_count_from_data_needs_no_trace_for_each_count():
    def fn(x, steps):
        for _ in range(steps.item()):
            x = x * 2 + 1
        return x

    jitted, x = sferic.jit(fn, strict=True), torch.randn(3)
    for steps in (1, 3, 1, 2, 3, 2, 0, *range(4, 20)):
        assert_same(jitted(x, torch.tensor(steps)), fn(x, torch.tensor(steps)))
    assert sferic.stats(jitted).compiles == 3


def test_sizes_that_torch_itself_reads_from_tensors():
    def fn(x, sizes):
        return F.interpolate(x, size=(sizes[0], sizes[1]), mode="bilinear", align_corners=True)

    jitted, x = sferic.jit(fn, strict=True, executors=[]), torch.randn(1, 2, 4, 4)
    for sizes in torch.tensor([[3, 5], [6, 2], [3, 5]]):
        assert_same(jitted(x, sizes), fn(x, sizes))
