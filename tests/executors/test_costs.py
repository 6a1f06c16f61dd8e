"""What the cost model has kernels compute, counted and never timed. tools/speed_sweep.py does the timing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from speeds import cliffs
from speeds.cliffs import Picks
from speeds.timing import Case, Trial

import sferic
from sferic.executors.c.columns import can_fold
from sferic.executors.c.lanes import runs_by_columns
from sferic.executors.kernels.form import Expr
from sferic.ir.sizes import hint


def evaluations(launchers, op):
    """How often the kernels do an operation, at the sizes that they were planned for."""
    nests = [nest for launcher in launchers for nest in launcher.kernel.nests]
    blocks = [(nest.rows, nest.body) for nest in nests]
    blocks += [(nest.rows * loop.length, loop.body) for nest in nests for loop in nest.loops]
    return sum(hint(runs) for runs, body in blocks for s in body if isinstance(s, Expr) and s.op == op)


def making(*shapes, dtype=torch.float32):
    return lambda: cliffs.arguments(shapes, dtype)


# The function, its arguments, an operation, and how often eager does that.
REPEATING = {
    "a lookup of sums": (lambda x, i: (x * x).sum(-1)[i], [(20, 512), Picks((20, 2000))], "mul", 20 * 512),
    "a lookup in a table": (lambda x, i: x.sin()[i], [(50,), Picks((50, 40_000))], "sin", 50),
    "a chain under a broadcast": (cliffs.newton, [(256,), (128, 256)], "div", 12 * 256),
    "windows": (lambda x: x.tanh().unfold(0, 32, 1).amax(-1), [(4096,)], "tanh", 4096),
}
SMALL = dict(zip(REPEATING, [Picks((20, 3)), Picks((50, 3)), (2, 256), (41,)]))  # last arguments


@pytest.mark.parametrize("name", REPEATING)
def test_work_that_would_repeat_is_done_once(target, name):
    fn, shapes, op, in_eager = REPEATING[name]
    assert evaluations(target.check(fn, making(*shapes)), op) == in_eager


@pytest.mark.parametrize("name", REPEATING)
def test_nor_does_it_repeat_after_small_calls(c, name):
    fn, shapes, op, in_eager = REPEATING[name]
    jitted = sferic.jit(fn, ["c"], strict=True, dynamic=True)
    for last in SMALL[name], shapes[-1]:
        args = making(*shapes[:-1], last)()
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles <= 2
    assert evaluations(c.launchers(jitted), op) <= in_eager
    assert len(c.launchers(jitted)) > 1


def test_what_is_little_or_read_in_part_stays_in_one_kernel(c):
    def fn(table, picks, v):
        return table.sin()[picks] * (1 + v) * v[:1].exp()

    assert len(c.check(fn, making((9000, 64), Picks((9000, 4000)), (64,)))) == 1


def test_a_long_stencil_is_cut_into_short_ones(c):
    launchers = c.check(lambda u: cliffs.stencil(u, 16, torch.neg), making((2**14,)))
    assert evaluations(launchers, "add") <= 5 * 16 * 2**14
    assert 1 < len(launchers) < 16


@pytest.mark.parametrize(("layout", "kernels"), [(torch.contiguous_format, 2), (torch.channels_last, 1)])
def test_a_softmax_is_fused_with_pooling_only_if_a_loop_runs_along_memory(c, layout, kernels):
    def make():
        return (torch.randn(2, 16, 64, 64).contiguous(memory_format=layout),)

    assert len(c.check(lambda x: F.max_pool2d(x.softmax(1), 2), make)) == kernels


def test_the_cut_serves_gradients_and_writes(c):
    def fn(v, x, total):
        total.add_(cliffs.newton(v.detach(), x))
        return cliffs.newton(v, x).sum()

    jitted = sferic.jit(fn, ["c"], strict=True)
    for _ in range(2):
        v, x, total = making((256,), (128, 256), (128, 256))()
        calls = [(each, total.clone()) for each in (jitted, fn)]
        assert_same(
            *((torch.autograd.grad(f(v.requires_grad_(), x, t), v), t) for f, t in calls),
            rtol=1e-4,
            atol=1e-4,
        )
    assert evaluations(c.launchers(jitted), "div") <= 2 * 12 * 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_a_few_columns_are_folded_into_long_rows(c, dtype):
    def fn(x, y):
        return x - x.amax(0), (y * y[0]).sum(0)

    launchers = c.check(fn, lambda: [torch.randint(-3, 4, (1003, n)).to(dtype) for n in (3, 12)])
    assert [can_fold(nest) for launcher in launchers for nest in launcher.kernel.nests] == [True, True]


def test_folded_columns_at_other_sizes(c):
    def fn(x):
        return x.sum(0), x.amin(0)

    jitted = sferic.jit(fn, ["c"], strict=True, dynamic=True)
    for shape in (500, 3), (2, 5), (7777, 31), (100, 33), (9, 600):
        x = torch.randint(-9, 9, shape).float()
        assert_same(jitted(x), fn(x))
        assert ("span" in c.launchers(jitted)[0].source) == (shape[1] <= 32)


def test_lanes_run_across_short_rows(c):
    def fn(x, weight, table, picks):
        return (x * weight).sigmoid(), x[:, 1:].softmax(-1), table[picks].tanh()

    launchers = c.check(fn, making((1100, 5), (5,), (9,), Picks((9, 100)), dtype=torch.bfloat16))
    assert all(runs_by_columns(nest) for launcher in launchers for nest in launcher.kernel.nests)
    assert any("run0[lane]" in launcher.source for launcher in launchers)


def test_a_bad_index_raises_where_a_lookup_has_a_loop_of_its_own(c):
    jitted = sferic.jit(lambda x, i: x[i].tanh(), ["c"], strict=True)
    picks = torch.zeros(100, dtype=torch.int64)
    jitted(torch.ones(9), picks)
    assert "run0[lane]" in c.launchers(jitted)[0].source
    with pytest.raises(IndexError):
        jitted(torch.ones(9), picks.index_fill(0, torch.tensor(40), 2**40))


def test_float16_is_converted_in_runs_with_the_bits_of_eager(c):
    def fn(x, y):
        y.mul_(x).add_(0.3)
        return x + x * 3, torch.cat([x, y])

    every = torch.arange(-(2**15), 2**15 - 5, dtype=torch.int16).view(torch.float16)
    jitted = check(fn, lambda: [every.clone(), every.roll(999)], ["c"], rtol=0, atol=0)
    assert any("narrow_f16_run" in launcher.source for launcher in c.launchers(jitted))
    assert not ran_by(jitted, "torch")


def test_the_last_chunk_of_a_reduction_counts_no_element_twice(c):
    def fn(x, y):
        return (
            x.sum(-1),
            x.prod(-1),
            (x > 1).all(-1),
            y.sum(-1),
            y.long().sum(-1),
            F.elu(y - y.amax(-1, True)),
        )

    c.check(fn, lambda: [torch.randint(1, 3, (3, 19)).double(), torch.randint(9, (3, 77)).half()])


def test_a_long_reduction_is_cut_into_long_runs(c):
    first, _ = c.check(torch.max, making((81, 81, 81)))
    assert [len(loop.variables) for loop in first.kernel.nests[0].loops] == [1]


def test_a_reduction_that_grows_long_is_shared_out(c):
    jitted = sferic.jit(torch.max, ["c"], strict=True, dynamic=True)
    for length, kernels in (10, 1), (2**18, 0):
        assert_same(jitted(x := torch.randn(length)), x.max())
        assert len(c.launchers(jitted)) == kernels  # torch can share out a length that is symbolic


def channels_last_doubles(rows):
    return torch.randn(rows, 32, 4, 4, dtype=torch.float64).contiguous(memory_format=torch.channels_last)


LEFT_TO_TORCH = {
    "calls to libm": (lambda x: x.sin() % 1.5, lambda rows: torch.randn(rows, 16, dtype=torch.float64)),
    "resizing": (cliffs.resized, lambda rows: torch.randn(rows, 2, 8, 8)),
    "scattered groups": (lambda x: F.group_norm(x, 8), channels_last_doubles),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_torch_takes_over_when_sizes_grow(name):
    fn, make = LEFT_TO_TORCH[name]
    jitted = sferic.jit(fn, ["c"], strict=True)
    for rows in 2, 4, 512:
        assert_same(jitted(x := make(rows)), fn(x))
        assert bool(ran_by(jitted, "c")) == (rows < 512)


def test_products_with_short_sums_stay_with_torch():
    for rows, length in (16, 15), (1, 8):
        assert not ran_by(check(F.linear, making((rows, length), (60_000, length)), ["c"], calls=1), "c")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_last_vector_of_a_dot_product_counts_no_element_twice(dtype):
    def make_args():
        x, weight = (torch.randint(-2, 3, (rows, 101)).to(dtype) for rows in (4, 4000))
        x[0, 90], weight[:9, 90] = torch.inf, torch.inf
        return x, weight

    jitted = check(F.linear, make_args, ["c"], calls=2)
    if not ran_by(jitted, "c"):
        pytest.skip("this processor has no template")


def test_the_sweep_tells_a_slow_program_from_a_fast_one():
    def timing(*durations):
        ticks = itertools.accumulate(itertools.chain([0] * 4, itertools.cycle(durations)))
        return Trial(Case("sine", torch.sin, making((9,))), lambda: next(ticks) * 1e-6)()

    assert timing(*[0, 100] * 3, *[0, 160] * 3).is_slow
    assert not timing(*[0, 100] * 3, *[0, 150] * 3).is_slow
    assert timing(0, 1).work == ("c_sin",)
