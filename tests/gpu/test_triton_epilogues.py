"""Products of several rows whose store is the work after them, and the contests that they must win."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from torch.testing._internal.two_tensor import TwoTensor
from triton_kernels import each_candidate, schedules

import sferic

pytest.importorskip("triton")
from fake_driver import OnFakeGpu

from sferic.executors.triton import blocks, contests, tuning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch, tmp_path):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    if DEVICE == "cuda":
        monkeypatch.setattr(contests, "winner", lambda *args: contests.KERNEL)


def small(*shape, dtype=BF16):
    """Their products' sums are exact in any order, and mostly in a half type too."""
    return torch.randint(-3, 4, shape).to(DEVICE, dtype) / 4


def tiled(jitted):
    return schedules(jitted).split().count("tiled_product")


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


CASES = {
    "bias and activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(2, 70, 72), (140, 72), (140,)]),
    "residual": (lambda x, w, r: x @ w + r, [(1100, 20), (20, 33), (1100, 33)]),
    "two bands of few columns": (lambda x, w: (x.t() @ w.t()).relu(), [(130, 1100), (3, 130)]),
    "gating": (gated, [(5, 130), (150, 130), (150, 130)]),
    "three weights": (lambda x, a, b, c: (x @ a).sigmoid() * (x @ b) + x @ c, [(66, 9), *[(9, 70)] * 3]),
    "several outputs": (lambda x, w: (y := x @ w, y.float() * 3, y > 0), [(40, 64), (64, 48)]),
    "slices": (lambda x, w: (x[1:, 3::2] @ w[2:, 5:]).abs(), [(30, 43), (22, 50)]),
    "heads": (lambda x, w: (x @ w).view(2, 9, 4, 8).transpose(1, 2).contiguous() * 2, [(18, 16), (16, 32)]),
}


@pytest.mark.parametrize("name", CASES)
def test_all_block_sizes_give_eagers_results(name):
    fn, shapes = CASES[name]
    jitted = check(fn, lambda: [small(*shape) for shape in shapes], ["triton"], calls=1)
    assert schedules(jitted) == "tiled_product" and not {"mm", "addmm", "matmul"} & {*ran_by(jitted, "torch")}
    for _ in each_candidate(jitted):
        assert_same(jitted(*(args := [small(*shape) for shape in shapes])), fn(*args))


STEPS = [
    lambda y, other: y + other,
    lambda y, other: y * other[0],
    lambda y, other: y.relu() - other[:, :1],
    lambda y, other: torch.where(other > 0, y, 0.5),
    lambda y, other: y.t().clamp(-1, 1).t(),
    lambda y, other: y * y.shape[0],
]


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_and_epilogues_with_symbolic_sizes(seed):
    def fn(x, weight, other):
        y = (x.t() if turned[0] else x) @ (weight.t() if turned[1] else weight)
        return y, second(first(y, other), other)

    drawn = random.Random(seed)
    turned, dtype = drawn.choices([False, True], k=2), drawn.choice([BF16, torch.float16])
    (first, second), jitted = drawn.sample(STEPS, 2), sferic.jit(fn, ["triton"], strict=True, dynamic=True)
    for rows, length, columns in (
        (5, 7, 11),
        (drawn.randint(500, 900), drawn.randint(65, 200), 19),
        (2, 64, 300),
    ):
        factors = zip([(rows, length), (length, columns)], turned)
        args = [small(*shape[:: -1 if is_turned else 1], dtype=dtype) for shape, is_turned in factors]
        args.append(small(rows, columns, dtype=dtype))
        assert_same(jitted(*args), fn(*args))
    assert sferic.stats(jitted).compiles == 1 and tiled(jitted) == 1


def test_symbolic_sizes_that_become_one_or_zero():
    def fn(x, weight):
        return (x @ weight + 1).relu()

    jitted = sferic.jit(fn, ["triton"], strict=True, dynamic=True)
    for step, (rows, length, columns) in enumerate([(5, 7, 9), (1, 7, 9), (0, 7, 9), (5, 0, 9), (5, 1, 1)]):
        assert_same(jitted(*(args := (small(rows, length), small(length, columns)))), fn(*args))
        assert step or tiled(jitted)


def test_an_infinity_stays_in_its_row_and_column():
    def arguments():
        x, weight = small(20, 70), small(70, 20)
        x[3, 69], weight[68, 5] = torch.inf, torch.nan
        return x, weight

    assert tiled(check(lambda x, weight: -(x @ weight), arguments, ["triton"], calls=1)) == 1


def test_both_passes_have_epilogues():
    def fn(x, first, second):
        return F.linear(F.linear(x, first).relu(), second)

    jitted = sferic.jit(fn, ["triton"], strict=True)
    for rows in 24, 40, 300:
        args = [small(*shape).requires_grad_() for shape in ((rows, 16), (32, 16), (8, 32))]
        grad = small(rows, 8)
        assert_same(*((y := each(*args), torch.autograd.grad(y, args, grad)) for each in (jitted, fn)))
    assert sferic.stats(jitted).compiles == 2 and tiled(jitted) == 2


def test_the_inner_tensors_of_a_subclass():
    def fn(x, weight):
        return (x @ weight).relu()

    jitted = sferic.jit(fn, ["triton"], strict=True)
    for _ in range(2):
        args = TwoTensor(small(20, 16), small(20, 16)), small(16, 24)
        assert_same(*((y.a, y.b) for y in (jitted(*args), fn(*args))))
    assert tiled(jitted) and "relu" not in ran_by(jitted, "torch")


def test_writes_to_the_factors_keep_their_place_and_their_kernel():
    def fn(x, weight):
        x.mul_(2)
        y = x @ weight
        weight.sub_((x.t() @ x) * 0.5)
        return y.relu()

    jitted = check(fn, lambda: (small(20, 16), small(16, 16)), ["triton"])
    assert not {"mul_", "sub_"} & {*ran_by(jitted, "torch")}


LEFT_TO_TORCH = {
    "alone": lambda x, w: x @ w,
    "a bias": lambda x, w: F.linear(x, w, w[0]),
    "a norm": lambda x, w: F.rms_norm(x @ w + x, (16,)),
    "a part": lambda x, w: (x @ w)[:, :8].relu(),
    "float32": lambda x, w: (x.float() @ w.float()).relu(),
    "a repeated row": lambda x, w: (x[0].expand(20, 16) @ w).relu(),
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_torch_keeps_a_product_without_an_epilogue(name):
    jitted = check(LEFT_TO_TORCH[name], lambda: (small(20, 16), small(16, 16)), ["triton"], calls=1)
    assert tiled(jitted) == 0 and len(schedules(jitted).split()) <= 3
    assert not {"relu", "rms_norm", "add"} & {*ran_by(jitted, "torch")}


@pytest.mark.parametrize("how", ["environment", "determinism"])
def test_torch_keeps_the_product_if_nothing_may_be_measured(monkeypatch, how):
    if how == "environment":
        monkeypatch.setenv("SFERIC_AUTOTUNE", "0")
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert schedules(check(gated, lambda: [small(16, 16) for _ in range(3)], ["triton"], calls=1)) == "tiles"


@pytest.mark.parametrize(("time", "kept"), [(0.9, "tiled_product"), (1.0, "tiles"), (None, "tiles")])
def test_a_kernel_must_beat_torchs_product_with_a_kernel_after_it(driver, monkeypatch, time, kept):
    """Without a `time`, the compilation happens during a capture."""

    def milliseconds(launches, device):
        driver.launches.clear()
        for launch in launches:
            launch()
        held.append([launch.request.function.schedule for launch in driver.launches])
        return [1.0, time]

    def kernels():
        jitted = check(lambda x, w: (x @ w).relu(), lambda: (small(16, 16), small(16, 16)), [OnFakeGpu()])
        assert ("torch's product is faster" in sferic.explain(jitted)) == (kept == "tiles")
        return schedules(jitted)

    held, driver.is_capturing = [], time is None
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    monkeypatch.setattr(tuning, "is_wanted", lambda function: False)
    assert [kernels(), kernels()] == [kept] * 2
    assert held == [["tiles", "tiled_product"]] * (time is not None)
