"""What fuses into how many kernels, and that they give eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F
import workloads
from helpers import assert_same, check, ran_by

import sferic


def softmax(x, y, weight):
    return (x * 0.125 + y).softmax(-1) * weight


def layer_norm(x, y, weight):
    return F.layer_norm(x + y, weight.shape, weight, weight).relu()


def rms_norm(x, y, weight):
    return F.silu(F.rms_norm(x + y, weight.shape, weight, 1e-6))


def handwritten_rms_norm(x, y, weight):
    hidden = x + y
    wide = hidden.float()
    return hidden, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fn", [softmax, layer_norm, rms_norm, handwritten_rms_norm])
def test_a_normalization_and_its_neighbours_are_one_kernel(target, fn, dtype):
    shapes = (3, 5, 200), (3, 5, 200), (200,)
    launchers = target.check(fn, lambda: [torch.randn(shape).to(dtype) for shape in shapes])
    assert [len(launcher.kernel.nests) for launcher in launchers] == [1]
    target.compile_for_gpu(launchers)


@pytest.mark.parametrize("fn", workloads.KERNELS)
def test_the_benchmarks_kernels(target, fn):
    launchers = target.check(fn, workloads.kernel_arguments("cpu", torch.float32, scale=0.01)[fn])
    assert len(launchers) == (2 if fn is workloads.cross_entropy else 1)
    target.compile_for_gpu(launchers)


MOVES = {
    "a maximum over padding": lambda x: F.pad(x, [0, 2, 2, 1], value=1)[1:, :-1].max(),
    "a sum over swapped halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)[:, 1:].abs().sum(),
    "reductions over different rows": lambda x: F.cosine_similarity(x[None], x[:, None], -1),
    "a softmax across rows": lambda x: x.t().softmax(0) + x.softmax(0).t(),
    "a reshape of a transpose": lambda x: (x + 1).t().reshape(-1, 4).flip(0) * 2,
    "a stencil": lambda x: (lambda y: y[1:] - y[:-1])((x * x)[:, 1:] + (x * x)[:, :-1]),
    "a lookup by booleans": lambda x: (x > 0).flatten()[::2][(x > 1).flatten()[::2].long()],
    "rolls and repeats": lambda x: x.roll((1, -2), (0, 1)).repeat(2, 1, 2),
}


@pytest.mark.parametrize("name", MOVES)
def test_index_arithmetic(target, name):
    target.compile_for_gpu(target.check(MOVES[name], lambda: [torch.randn(6, 22)]))


@pytest.mark.parametrize(("shape", "dim"), [((2, 9001), 1), ((9001, 3), 0), ((2**18,), 0)], ids=str)
def test_long_reductions(target, shape, dim):
    def fn(x):
        return x - x.amax(dim, keepdim=True), (x > 0).sum(dim), x.double().mean(dim)

    target.compile_for_gpu(target.check(fn, lambda: [torch.randn(shape)]))


def test_special_values(target):
    def fn(x, y):
        extremes = x.maximum(y), (x + y).amax(1), (x * y).amin(0), (x + y).softmax(1)
        return *extremes, 1 / -x, 1 / (x * y), x.clamp(-1, 1), x.sigmoid(), x.tanh(), x.relu(), x.sinh()

    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -200.0, 1e-40])
    target.check(fn, lambda: [values[:, None].clone(), values[1:].clone()])


def test_logarithms_and_powers_are_exact_on_powers(target):
    def fn(n, tens):
        return n.exp2(), 2**n, n.exp2().log2(), tens.log10()

    tens = torch.tensor([10.0**n for n in range(11)])
    target.check(fn, lambda: [torch.arange(-126.0, 128.0), tens], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_numbers_round_as_in_eager_in_half_precision(target, dtype):
    def fn(x):
        return x + 0.3, 0.3 - x, x * 0.3, torch.mul(0.3, x), x % 0.3, x.fmod(0.3), x > 0.3

    target.check(fn, lambda: [torch.randn(256).to(dtype)], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8_loads(target, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    launchers = target.check(lambda x: (x.float() * 2, 1 / x.float()), lambda: [codes], rtol=0, atol=0)
    target.compile_for_gpu(launchers[:1], capability=80)


def test_empty_results_of_an_operator_that_is_not_empty(c):
    def fn(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 1e-5)

    c.check(fn, lambda: [torch.randn(4, 3), torch.randn(3), torch.rand(3)])


def test_a_write_to_an_input_is_seen_by_later_operations_only(target):
    def fn(x, y):
        before = x * 2
        x.add_(y)
        return before + x

    assert len(target.check(fn, lambda: (torch.randn(9), torch.randn(9)))) == 1


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x) + 1,
    "index": lambda x, i: x[:, i] * 2,
    "gather": lambda x, i: x.gather(1, i[None]).sum(),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select of columns": lambda x, i: x.index_select(1, i),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "partly used": lambda x, i: F.embedding(i, x)[:1] + 1,
    "used for its shape": lambda x, i: torch.zeros_like(F.embedding(i, x)),
    "unused": lambda x, i: (F.embedding(i, x), x + 1)[1],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_raises_as_in_eager(target, name):
    if target.device == "cuda":
        pytest.skip("on a GPU, as in eager, a bad index ends the process's use of the device")
    fn, x, good = LOOKUPS[name], torch.randn(4, 4), torch.tensor([0, 3, 1, 2])
    jitted = sferic.jit(fn, executors=[target.executor], strict=True)
    torch.testing.assert_close(jitted(x, good), fn(x, good))
    assert target.launchers(jitted)
    target.compile_for_gpu(target.launchers(jitted))
    for bad in (4, -5, 2**40):
        indices = torch.tensor([0, 3, 1, bad])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            fn(x, indices)
        with pytest.raises(eager.type):
            jitted(x, indices)
    torch.testing.assert_close(jitted(x, good), fn(x, good))


CHAINS = {
    "deep": lambda x: F.mish(x.half()).sinh().cosh().log().float().clamp(0, 1) + 0.25,
    "alternating reductions": lambda x: x.softmax(0).softmax(1),
    "stencil": lambda x: (x.roll(1, 0) + x.roll(-1, 1)) / 2,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_cut_into_kernels(interpreted_triton, name):
    def fn(x):
        for _ in range(12):
            x = CHAINS[name](x)
        return x

    assert len(interpreted_triton.check(fn, lambda: [torch.randn(16, 16)])) > 1


def test_operations_that_only_share_an_input_are_one_kernel(target):
    def fn(x, y, z):
        return x * y, F.silu(x) - z

    assert len(target.check(fn, lambda: [torch.randn(9, 32) for _ in range(3)])) == 1


def test_a_sibling_that_can_still_fuse_is_not_written_early(target):
    def fn(x):
        waiting = x + 1
        return waiting * ((x * 2) @ x)

    jitted = check(fn, lambda: [target.randn(8, 8)], [target.executor])
    assert [len(launcher.kernel.outputs) for launcher in target.launchers(jitted)] == [1, 1]


def test_a_product_that_is_only_returned_does_not_cut_a_region_in_two():
    def fn(x, w):
        y = x.sin()
        return y @ w, (y + 1).cos()

    jitted = check(fn, lambda: (torch.randn(8, 8), torch.randn(8, 8)), ["c"])
    assert len(ran_by(jitted, "c")) == 1 and len(ran_by(jitted, "torch")) == 1


def test_a_product_that_waits_for_its_region_runs_before_its_operand_is_written():
    def fn(x, w):
        y = x.sin()
        product = y @ w
        w.add_(1)
        return product, (y + 1).cos()

    assert ran_by(check(fn, lambda: (torch.randn(8, 8), torch.randn(8, 8)), ["c"]), "c")


def test_the_backward_pass_of_cross_entropy_is_one_pass_over_the_logits():
    jitted = sferic.jit(F.cross_entropy, executors=["c"], strict=True)
    for _ in range(2):
        logits, targets = torch.randn(6, 200, requires_grad=True), torch.randint(200, (6,))
        losses = jitted(logits, targets), F.cross_entropy(logits, targets)
        assert_same(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))
    backward = sferic.last_backward_traces(jitted)[-1]
    assert len(ran_by(jitted, "c", backward)) == 1 and not ran_by(jitted, "torch", backward)
    assert sum(arg.numel() == 1200 for arg in backward.args) == 1
