"""A call that may be taken back, or run again, copies what it writes of a large input, and no more."""

import pytest
import torch
import torch.nn.functional as F
from fake_graphs import FakeCuda
from helpers import assert_same, ran_by, verify_traces
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir.runtime import snapshots

ROWS, WIDTH = 2048, 8


def rows_at(cache, i):
    return torch.arange(len(cache))[:, None] == i[0]


def assign(place):
    return lambda cache, x, i, n: cache.__setitem__(place(cache, i, n), x[0, 0])


# `x` has two rows, `i` has two row numbers, and `n` is a Python int.
WRITES = {
    "row": assign(lambda cache, i, n: 3),
    "moving slice": assign(lambda cache, i, n: slice(n, n + 2)),
    "views": lambda cache, x, i, n: cache.T[1::2, n : n + 4].mul_(x[0, 0]),
    "bits": lambda cache, x, i, n: cache.view(torch.int16)[n].add_(1),
    "expanded": lambda cache, x, i, n: cache[n].expand(3, WIDTH).fill_(2),
    "out": lambda cache, x, i, n: torch.add(x, 1, out=cache[4:6]),
    "index_copy": lambda cache, x, i, n: cache.index_copy_(0, i, x),
    "computed index": lambda cache, x, i, n: cache.index_copy_(0, (i + x[:, 0].argmax()) % len(cache), x),
    "index overwritten": lambda cache, x, i, n: (cache.index_copy_(0, j := i + 1, x), j.zero_()),
    "index_add": lambda cache, x, i, n: cache.index_add_(0, i[:1].expand(2), x),
    "index_fill": lambda cache, x, i, n: cache.T.index_fill_(-1, -i, 7),
    "index_put": assign(lambda cache, i, n: (i[:, None], i % WIDTH)),
    "accumulate": lambda cache, x, i, n: cache.index_put_((i,), x, accumulate=True),
    "scatter": lambda cache, x, i, n: cache.scatter_(0, i[:, None].expand(2, 5), x),
    "scatter_reduce": lambda cache, x, i, n: cache.scatter_reduce_(0, i[None], x, "amax"),
    "put": lambda cache, x, i, n: cache.put_(-i, x[:, 0]),
    "masked_fill": lambda cache, x, i, n: cache.masked_fill_(rows_at(cache, i), 5),
    "masked_scatter": lambda cache, x, i, n: cache.masked_scatter_(rows_at(cache, i), x),
    "mask as index": assign(lambda cache, i, n: rows_at(cache, i)[:, 0]),
    "max_norm": lambda cache, x, i, n: F.embedding(i, cache, max_norm=0.5),
    "twice": lambda cache, x, i, n: (cache[i[0]].add_(1), cache.index_add_(0, i, x), cache[:2].neg_()),
}


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each copy of old values."""
    sizes, make = [], snapshots.OldValues.__new__

    def noting(cls, target, values, indices=None):
        sizes.append(values.nbytes)
        return make(cls, target, values, indices)

    monkeypatch.setattr(snapshots.OldValues, "__new__", noting)
    return sizes


def arguments(call, rows=ROWS):
    torch.manual_seed(call)
    return torch.randn(rows, WIDTH), torch.randn(2, WIDTH), torch.randperm(rows - 9)[:2] + 1, 10 + call


@pytest.mark.parametrize("name", WRITES)
def test_a_write_before_a_branch_is_taken_back(name, copied):
    def fn(cache, x, i, n, flag):
        WRITES[name](cache, x, i, n)
        cache[-1] += 1  # which shows if it is done twice
        return x * 2 if flag else x * 3

    jitted = sferic.jit(fn, strict=True, executors=["torch"])
    for call, rows in enumerate([ROWS, ROWS, ROWS + 1, 8 * ROWS, 8 * ROWS, ROWS]):
        got, expected, flag = arguments(call, rows), arguments(call, rows), torch.tensor(call % 2 == 0)
        assert_same((jitted(*got, flag), got), (fn(*expected, flag), expected), rtol=0, atol=0)
    assert sferic.stats(jitted).hits and 0 < max(copied) <= 2 * WIDTH * 4
    verify_traces(jitted)


def test_a_kernels_write_is_taken_back(copied):
    def fn(cache, x, i):
        cache.index_add_(0, i, x.sin() * 2)
        return x + 1 if x[0, 0] > 0 else x - 1

    jitted = sferic.jit(fn, strict=True)
    got, expected = arguments(0)[0], arguments(0)[0]
    for call in range(4):
        _, x, i, _ = arguments(call)
        x[0, 0] = (-1) ** call
        assert_same((jitted(got, x, i), got), (fn(expected, x, i), expected))
    assert any(
        bound.writes and bound.sym.executor.name == "c"
        for bound in sferic.last_traces(jitted)[-1].bound_symbols
    )
    assert 0 < max(copied) <= 2 * WIDTH * 4


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bool, torch.complex64, torch.uint16])
def test_any_dtype_is_put_back(dtype):
    target = torch.arange(64).to(dtype)
    before, snapshot = target.clone(), snapshots.Snapshot(())
    snapshot.save(target, target, [torch.tensor([-1])])
    target[-1:].zero_()
    snapshot.restore()
    assert torch.equal(target.view(torch.uint8), before.view(torch.uint8))


def test_a_subclass_and_an_overlapping_input_are_taken_back(copied):
    def fn(pair, other, x):
        pair[3] += x
        other[1:4] *= 2
        return x + other[2] if x.sum() > 0 else x - other[2]

    def run(fn):
        torch.manual_seed(0)
        a, b = torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)
        return [fn(TwoTensor(a, b), a[1:], torch.full((WIDTH,), sign)) for sign in (1.0, -1.0, 1.0)], a, b

    assert_same(run(sferic.jit(fn, strict=True)), run(fn))
    assert 0 < max(copied) <= 3 * WIDTH * 4


def test_a_bad_index_is_left_to_the_programs_handler():
    def fn(cache, x, i):
        cache[0] += 1
        try:
            cache.scatter_(0, i[:, None], x)
        except RuntimeError:
            return x + 1
        return x

    jitted = sferic.jit(fn)
    for call, shift in enumerate([0, 0, ROWS, 0]):
        (got, x, i, _), expected = arguments(call), arguments(call)[0]
        with pytest.warns(match="eagerly") if shift else torch.no_grad():
            assert_same((jitted(got, x, i + shift), got), (fn(expected, x, i + shift), expected))
    assert "save_scattered" in ran_by(jitted, "torch")


def enqueue(bank, x, i, w):
    before = bank.sum(0)
    bank.index_add_(0, i, x)
    return ((x * w + before / 50) * bank[i]).tanh()


def penalized(fn, calls, between=lambda bank: None):
    """Second derivatives, taken after all of the calls."""
    bank, w = arguments(0)[0], torch.linspace(-1, 1, WIDTH).requires_grad_()
    total = sum(fn(bank, arguments(call)[1], arguments(call % 3)[2], w).sum() for call in range(calls))
    between(bank)
    (first,) = torch.autograd.grad(total, w, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), w), bank


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_second_run_sees_an_input_as_it_was_before_later_calls(has_graphs, copied, monkeypatch):
    FakeCuda(monkeypatch)
    jitted = sferic.jit(enqueue, strict=True, cuda_graphs=has_graphs, executors=["torch"])
    assert_same(penalized(jitted, 5), penalized(enqueue, 5))
    assert 0 < max(copied) <= 2 * WIDTH * 4
    assert has_graphs == ("1 captured" in sferic.explain(jitted))


def test_a_second_run_refuses_an_input_that_others_have_written():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalized(sferic.jit(enqueue, strict=True, executors=["torch"]), 1, lambda bank: bank[7].zero_())


def test_a_kept_graph_holds_a_bounded_share_of_later_writes():
    def fn(bank, w):
        result = (w * bank.mean(0)).sin()
        bank[: ROWS // 4] += 1
        return result

    def run(fn):
        bank, w = arguments(0)[0], torch.ones(WIDTH, requires_grad=True)
        kept = fn(bank, w)
        for _ in range(20):
            fn(bank, w).sum().backward()
        return kept, torch.autograd.grad(kept.sum(), w, create_graph=True)

    got = run(sferic.jit(fn, strict=True, executors=["torch"]))
    assert_same(got, run(fn))
    (history,), length = got[0].grad_fn.call.second_run._histories.values(), 0
    while (history := history._next) is not None:
        length += 1
    assert length == 4


def test_training_copies_nothing_of_an_input_that_it_only_writes(copied):
    def fn(bank, x, i, w):
        bank[3] = x[0]
        return (x * w).tanh()

    def overwrite(bank):
        bank[7].zero_()

    assert_same(penalized(sferic.jit(fn, strict=True), 2, overwrite), penalized(fn, 2, overwrite))
    assert not copied
