"""Long programs: what tracing them costs grows no faster than they do."""

import sys

import pytest
import torch
from helpers import assert_same, ran_by, verify_traces
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir.recording.evaluation_so_far import EvaluationSoFar


def calls_to_compile(fn, *args):
    count = 0

    def counter(frame, event, argument):
        nonlocal count
        count += event == "call"

    jitted = sferic.jit(fn, strict=True, executors=["torch"])
    sys.setprofile(counter)
    try:
        jitted(*args)
    finally:
        sys.setprofile(None)
    return count


def segment_sums(x, lengths):
    start, sums = 0, []
    for n in lengths.tolist():
        sums.append(x[start : start + n].sum(0))
        start += n
    return torch.stack(sums)


def split_sums(x, lengths):
    return torch.stack([part.sum(0) for part in x[: lengths.sum()].split(lengths.tolist())])


def joined_heads(x, lengths):
    return torch.cat([x[:n] * 2 for n in lengths.tolist()])


SEGMENTED = [segment_sums, split_sums, joined_heads]


@pytest.mark.parametrize("fn", SEGMENTED)
def test_segments_compile_in_linear_time(fn):
    _warm_up, few, many = (
        calls_to_compile(fn, torch.randn(400, 4), torch.randint(2, 5, (count,))) for count in (2, 12, 48)
    )
    assert many < 6 * few


@pytest.mark.parametrize("fn", SEGMENTED)
def test_one_trace_serves_all_lengths_of_many_segments(fn):
    jitted = sferic.jit(fn, strict=True)
    for longest in (4, 1, 2, 100):
        args = torch.randn(3000, 4), torch.randint(0, longest + 1, (30,))
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 1
    verify_traces(jitted)


def test_segments_may_run_past_the_end_or_backwards():
    jitted = sferic.jit(segment_sums, strict=True)
    for place, length in ((0, 2), (13, 500), (15, -3), (3, -40), (0, 3)):
        x, lengths = torch.randn(100, 4), torch.randint(1, 5, (20,))
        lengths[place] = length
        assert_same(jitted(x, lengths), segment_sums(x, lengths))


@pytest.mark.parametrize("fn", SEGMENTED)
def test_many_segments_have_gradients_with_symbolic_sizes(fn):
    def loss(x, lengths):
        return fn(x.tanh(), lengths).square().sum()

    jitted = sferic.jit(loss, strict=True)
    for rows in (100, 120, 3000):
        x = torch.randn(rows, 4, dtype=torch.float64, requires_grad=True)
        lengths = torch.randint(0, rows // 20, (20,))
        assert_same(*(torch.autograd.grad(f(x, lengths), x) for f in (jitted, loss)))
    assert sferic.stats(jitted).compiles == 2
    verify_traces(jitted)


def test_many_segments_can_be_exported(tmp_path):
    x = torch.randn(100, 4)
    with pytest.warns(UserWarning, match="assumes that `u0"):
        sferic.export(segment_sums, (x, torch.randint(2, 5, (20,))), tmp_path / "sums")
    lengths = torch.randint(0, 5, (20,))
    assert_same(sferic.load(tmp_path / "sums")(x, lengths), segment_sums(x, lengths))


def test_many_segments_can_be_taken_from_a_subclass():
    jitted = sferic.jit(segment_sums, strict=True)
    for _ in range(3):
        x, lengths = TwoTensor(torch.randn(100, 4), torch.randn(100, 4)), torch.randint(0, 5, (12,))
        got, expected = jitted(x, lengths), segment_sums(x, lengths)
        assert_same((got.a, got.b), (expected.a, expected.b))
    assert sferic.stats(jitted).compiles == 1


def test_many_segments_can_be_written():
    def number_segments(x, lengths):
        start = 0
        for index, n in enumerate(lengths.tolist()):
            x[start : start + n] += index
            start += n
        return start

    jitted = sferic.jit(number_segments, strict=True)
    for _ in range(3):
        x, lengths = torch.zeros(100), torch.randint(0, 5, (20,))
        expected = x.clone()
        assert_same((jitted(x, lengths), x), (number_segments(expected, lengths), expected))
    assert sferic.stats(jitted).compiles == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_sum_of_many_items_compiles_once(dtype):
    def fn(x, values):
        total = sum(values[i].item() for i in range(400))
        return x * total + 1, total

    jitted = sferic.jit(fn, strict=True)
    for _ in range(3):
        args = torch.randn(8), (torch.randn(400) * 100).to(dtype)
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 1
    assert ran_by(jitted, "c")
    verify_traces(jitted)


def test_a_long_sum_decides_a_branch():
    def fn(x, values):
        total = 0.0
        for value in values.tolist():
            total = 0.9 * total + value
        return x * total if total > 0 else x - total

    jitted = sferic.jit(fn, strict=True)
    for sign in (1, -1, 1, -1):
        args = torch.randn(8), torch.rand(100) * sign
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 2


def test_a_long_calculation_on_an_argument_compiles_twice():
    def fn(x, rate):
        value = rate
        for _ in range(300):
            value = value * 0.99 + rate
        return (x * value).sin(), value

    jitted = sferic.jit(fn, strict=True)
    for rate in (0.1, 0.2, 0.3, 0.4):
        x = torch.randn(8, dtype=torch.float64, requires_grad=True)
        got, expected = jitted(x, rate), fn(x, rate)
        assert_same(got, expected)
        assert_same(*(torch.autograd.grad(result[0].sum(), x) for result in (got, expected)))
    assert sferic.stats(jitted).compiles == 2
    verify_traces(jitted)


WRITES = {
    "whole": lambda x, i: x.add_(1),
    "rows": lambda x, i: x[i].add_(1),
    "tails": lambda x, i: x[i:].add_(1),
    "columns": lambda x, i: x.T[: i + 1].mul_(2),
    "draws": lambda x, i: x.uniform_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_tracing_keeps_at_most_two_copies_of_a_written_input(name, monkeypatch):
    def fn(x):
        for i in range(30):
            WRITES[name](x, i)
        return x.sum().item()

    kept, undo = [], EvaluationSoFar.undo

    def measuring(evaluation):
        kept.append(sum(old.values.nbytes for old in evaluation._snapshot.contents))
        undo(evaluation)

    monkeypatch.setattr(EvaluationSoFar, "undo", measuring)
    x = torch.rand(32, 32, dtype=torch.float64)
    expected, state = x.clone(), torch.get_rng_state()
    got = sferic.jit(fn, strict=True)(x)
    torch.set_rng_state(state)
    assert got == pytest.approx(fn(expected))
    assert_same(x, expected)
    assert 0 < max(kept) <= 2 * x.nbytes


def test_writes_to_overlapping_inputs_are_taken_back():
    def fn(a, b):
        for i in range(6):
            a[i:].add_(1)
            b[: 8 - i].mul_(2)
        return (a.sum() + b.sum()).item()

    got, expected = torch.arange(20.0), torch.arange(20.0)
    assert sferic.jit(fn, strict=True)(got[:16:2], got[4:12]) == fn(expected[:16:2], expected[4:12])
    assert_same(got, expected)
