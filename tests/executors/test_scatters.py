"""Operators that store at looked-up places fuse with what computes their values."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by

import sferic

R = torch.randn


def picks(limit, *shape):
    return torch.randint(limit, shape)


def messages(x, source, destination, weight):
    sent = x[source] * weight[:, None].sigmoid()
    return sent.new_zeros(x.shape).index_add_(0, destination, sent).relu()


def graph(nodes=12, edges=50, width=32):
    return R(nodes, width), picks(nodes, edges), picks(nodes, edges), R(edges)


def cache_write(cache, position, x):
    cache.index_copy_(2, position, x.cos())


def cache_assignment(cache, rows, position, x):
    cache[rows, :, position] = x * 2


def two_indices(x, i, j, y):
    return x.index_put((i, j - 5), y.sin(), accumulate=True)


def by_elements():
    return R(6, 7), picks(6, 9, 5), R(9, 7)


def by_rows(width=20):
    return R(6, width), picks(6, 30), R(30, width)


# The function, its arguments, and whether a GPU's eager kernel also lets its stores meet in any order.
PROGRAMS = {
    "messages": (messages, graph, True),
    "narrow messages": (messages, lambda: graph(width=3), True),
    "one position": (cache_write, lambda: (R(2, 3, 9, 16), picks(9, 1), R(2, 3, 1, 16)), True),
    "positions": (
        cache_write,
        lambda: (R(2, 9, 9, 16).half(), torch.randperm(9)[:4], R(2, 9, 4, 16).half()),
        True,
    ),
    "assignment": (cache_assignment, lambda: (R(2, 3, 9, 4), torch.arange(2), picks(9, 2), R(2, 3, 4)), True),
    "scatter_add": (lambda x, i, y: x.scatter_add(0, i, y * 2) + 1, by_elements, True),
    "scatter a number": (lambda x, i, y: x.t().scatter(1, i.t(), 2.5), by_elements, True),
    "mean": (lambda x, i, y: x.index_reduce(0, i, y + 1, "mean", include_self=False), by_rows, True),
    "histogram": (lambda i: i.new_zeros(6).scatter_add_(0, i // 2, i), lambda: (picks(12, 99),), True),
    "index_fill": (lambda x, i, y: (x + 1).index_fill(1, i - 6, 2), by_rows, True),
    "alpha": (lambda x, i, y: x.t().index_add(1, i.int(), y.t(), alpha=3), by_rows, True),
    "amax": (lambda x, i, y: x.scatter_reduce(0, i, y.log(), "amax", include_self=False), by_elements, False),
    "prod": (lambda x, i, y: x.scatter_reduce(0, i, y, "prod"), by_elements, False),
    "two indices": (two_indices, lambda: (R(4, 5, 3), picks(4, 6, 1), picks(5, 7), R(7, 3)), False),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_scatter_fuses(target, name):
    fn, make_args, is_atomic_in_eager = PROGRAMS[name]
    if target.executor == "triton" and not is_atomic_in_eager:
        pytest.skip("torch's own kernel keeps this on a GPU")
    launchers = target.check(fn, make_args)
    assert any(launcher.kernel.written for launcher in launchers)
    if name == "messages":
        assert [len(launcher.kernel.outputs) for launcher in launchers] == [1, 0, 1]  # no message is stored
        target.compile_for_gpu(launchers)


def test_of_equal_indices_the_last_wins(c):
    c.check(lambda x, i, y: x.scatter(0, i, y.flatten().view(7, 9).t() + 1), by_elements)
    c.check(lambda x, i, y: x.index_copy(0, i, y + 1), by_rows)


def test_sums_do_not_depend_on_the_threads():
    jitted, args, before = sferic.jit(messages, strict=True), graph(500, 20000, 64), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or jitted(*args) for count in (1, 2, 7)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
    assert_same(results[0], messages(*args), atol=1e-4, rtol=1e-4)


def test_scatters_take_symbolic_sizes_and_gradients():
    jitted = sferic.jit(messages, strict=True, dynamic=True)
    for sizes in ((12, 50, 32), (13, 61, 32), (300, 4000, 32)):
        x, source, destination, weight = graph(*sizes)
        leaves = x.requires_grad_(), weight.requires_grad_()
        outputs = [f(x, source, destination, weight) for f in (jitted, messages)]
        got, expected = ([y, torch.autograd.grad(y.square().sum(), leaves)] for y in outputs)
        assert_same(got, expected, atol=1e-3, rtol=1e-4)
    assert sferic.stats(jitted).compiles == 1
    assert set(ran_by(jitted, "torch")) == {"size"}
    assert ran_by(jitted, "torch", sferic.last_backward_traces(jitted)[-1]) == []


def test_an_embeddings_gradient_fuses():
    def fn(table, index):
        return F.embedding(index, table, padding_idx=2).tanh()

    jitted, table, index = sferic.jit(fn, strict=True), R(9, 16, requires_grad=True), picks(9, 4, 20)
    assert_same(*(torch.autograd.grad(f(table, index).sum(), table) for f in (jitted, fn)))
    assert ran_by(jitted, "torch", sferic.last_backward_traces(jitted)[-1]) == []


@pytest.mark.parametrize("bad", [9, -1])
def test_a_bad_position_spoils_no_cache(bad):
    jitted = check(cache_write, PROGRAMS["one position"][1])
    cache = torch.zeros(2, 3, 9, 16)
    with pytest.raises(IndexError):
        jitted(cache, torch.tensor([bad]), R(2, 3, 1, 16))
    assert not cache.any()


def test_deterministic_mode_has_no_atomics(interpreted_triton):
    torch.use_deterministic_algorithms(True)
    try:
        jitted = check(messages, graph, ["triton"])
    finally:
        torch.use_deterministic_algorithms(False)
    assert "index_add_" in ran_by(jitted, "torch")
