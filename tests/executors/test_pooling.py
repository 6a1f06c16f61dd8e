"""Pooling and resizing in generated kernels, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by, verify_traces

import sferic

SHAPES = {1: (2, 5, 12), 2: (2, 20, 12, 18), 3: (2, 3, 6, 4, 6)}
POOLS = [
    (1, "F.max_pool1d(x, 3, 2, 1, return_indices=True)"),
    (1, "F.avg_pool1d(x, 4, 3, 2, ceil_mode=True, count_include_pad=False)"),
    (1, "F.adaptive_avg_pool1d(x, 4)"),
    (2, "F.max_pool2d(x, 3, 2, 1, return_indices=True)"),
    (2, "F.max_pool2d(x, 2)"),
    (2, "F.max_pool2d(x, 3, 1, 1)"),
    (2, "F.max_pool2d(x, (2, 3), (3, 2), (1, 0), (2, 1), ceil_mode=True, return_indices=True)"),
    (2, "F.max_pool2d(x, 6, return_indices=True)"),
    (2, "F.max_pool2d(x[0], 3, 2, ceil_mode=True, return_indices=True)"),
    (2, "F.adaptive_max_pool2d(x, (6, 6), return_indices=True)"),
    (2, "F.adaptive_max_pool2d(x, 1, return_indices=True)"),
    (2, "F.avg_pool2d(x, 2)"),
    (2, "F.avg_pool2d(x, 2, 3)"),
    (2, "F.avg_pool2d(x, 3, 2, 1)"),
    (2, "F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)"),
    (2, "F.avg_pool2d(x, 3, 2, ceil_mode=True)"),
    (2, "F.avg_pool2d(x, 3, 2, 1, divisor_override=5)"),
    (2, "F.avg_pool2d(x, 6)"),
    (2, "F.adaptive_avg_pool2d(x, (3, 6))"),
    (3, "F.max_pool3d(x, (3, 2, 3), 2, (1, 0, 1), return_indices=True)"),
    (3, "F.avg_pool3d(x, 2)"),
    (3, "F.adaptive_avg_pool3d(x, (2, 2, 3))"),
    (2, "F.interpolate(x, scale_factor=2)"),
    (2, "F.interpolate(x, scale_factor=(3, 1))"),
    (3, "F.interpolate(x, scale_factor=2)"),
    (2, "F.pixel_shuffle(x, 2)"),
    (2, "F.pixel_unshuffle(x, 3)"),
]
ONLY_FORWARD = [
    (1, "F.interpolate(x, 17)"),
    (1, "F.interpolate(x, 17, mode='linear')"),
    (2, "F.interpolate(x, scale_factor=1.7)"),
    (2, "F.interpolate(x, (5, 40))"),
    (2, "F.interpolate(x[:1], scale_factor=2, mode='bilinear')"),
    (2, "F.interpolate(x, scale_factor=(0.6, 1.03), mode='bilinear')"),
    (2, "F.interpolate(x, (31, 1), mode='bilinear', align_corners=True)"),
    (3, "F.interpolate(x, (7, 5, 3), mode='trilinear')"),
    (2, "F.max_pool2d(x[..., :11, :17], 3, 2, 1, return_indices=True)"),
    (2, "F.max_pool2d(x[..., :2, :1], 3, 1, 1, return_indices=True)"),
]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])


def function(expression):
    return eval(f"lambda x: {expression}", {"F": F})


def first(result):
    return result[0] if isinstance(result, tuple) else result


def loops_in(launcher):
    return [loop for nest in launcher.kernel.nests for loop in nest.loops]


@LAYOUTS
@pytest.mark.parametrize(("sides", "expression"), POOLS + ONLY_FORWARD)
def test_one_kernel_gives_eagers_result(c, sides, expression, arrange):
    launchers = c.check(function(expression), lambda: (arrange(torch.randn(SHAPES[sides])),))
    assert len(launchers) == 1


@LAYOUTS
@pytest.mark.parametrize(("sides", "expression"), POOLS)
def test_gradients(sides, expression, arrange):
    fn = function(expression)
    jitted = sferic.jit(fn, executors=["c"], strict=True)
    for _ in range(2):
        x = arrange(torch.randn(SHAPES[sides]).round()).requires_grad_()  # with ties
        expected = first(fn(x))
        grad = torch.randn_like(expected)
        assert_same(torch.autograd.grad(first(jitted(x)), x, grad), torch.autograd.grad(expected, x, grad))
    assert set(ran_by(jitted, "torch", sferic.last_backward_traces(jitted)[-1])) <= {"select_backward"}
    verify_traces(jitted)


@LAYOUTS
@pytest.mark.parametrize("window", ["3, 2, 1", "6"])
def test_maxima_of_ties_infinities_and_nan(c, window, arrange):
    def make():
        values = torch.tensor([math.nan, math.inf, *[-math.inf] * 20, 0, 1, 1])
        x = values[torch.randint(len(values), SHAPES[2])]
        x[:, 0] = -math.inf
        return (arrange(x),)

    c.check(function(f"F.max_pool2d(x, {window}, return_indices=True)"), make)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(c, dtype):
    fn = function("(F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1), F.interpolate(x, scale_factor=2))")
    c.check(fn, lambda: (channels_last(torch.randn(SHAPES[2], dtype=dtype)),))


def test_a_padded_maximum_runs_along_the_channels_in_one_pass(c):
    fn = function("F.max_pool2d((x * 2).relu(), 3, 2, 1) + 1")
    (launcher,) = c.check(fn, lambda: (channels_last(torch.randn(2, 32, 14, 14)),))
    assert loops_in(launcher)
    for loop in loops_in(launcher):
        accesses = [statement.index for statement in loop.body if statement.index is not None]
        assert all(index.stride(loop.variables[-1]) == 1 for index in accesses)


@pytest.mark.parametrize(
    "expression",
    ["F.max_pool2d(x, 9, 1, 4)", "F.adaptive_avg_pool2d(x, 5)", "F.max_pool2d(x.long(), 2).float()"],
)
def test_torch_keeps_large_and_uneven_windows_and_integers(expression):
    jitted = check(function(expression), lambda: (torch.randn(SHAPES[2]),), ["c"])
    assert any("pool" in name for name in ran_by(jitted, "torch"))


@LAYOUTS
@pytest.mark.parametrize(
    "expression",
    [
        "F.max_pool2d(x, 2, return_indices=True)",
        "F.max_pool2d(x, 3, 1, 1)",
        "F.max_pool2d(x, 3, 2, 1, return_indices=True)",
        "F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)",
        "F.avg_pool2d(x, 3, 2)",
        "F.adaptive_max_pool2d(x, 1, return_indices=True)",
        "F.interpolate(x, scale_factor=2)",
        "F.interpolate(x, (9, 30))",
        "F.interpolate(x, scale_factor=2, mode='bilinear')",
        "F.interpolate(x, (20, 20), mode='bilinear', align_corners=True)",
    ],
)
def test_symbolic_sizes(expression, arrange):
    fn = function(expression)
    jitted = sferic.jit(fn, executors=["c"], strict=True, dynamic=True)
    large = (5, 3, 31, 16) if "bilinear" in expression else (5, 3, 101, 64)  # torch resizes larger images
    for shape in [(2, 3, 12, 14), (4, 3, 9, 11), large, (2, 3, 8, 7)]:
        x = arrange(torch.randn(shape))
        assert_same(jitted(x), fn(x))
        assert set(ran_by(jitted, "torch")) <= {"size"}
    assert sferic.stats(jitted).compiles == 1


def random_pooling(rng):
    width = [rng.randint(1, 4), rng.choice([1, 2, 3, 8])]
    step = rng.choice([width, [rng.randint(1, 3), rng.randint(1, 5)]])
    options = f"{width}, {step}, {[rng.randint(0, n // 2) for n in width]}, ceil_mode={rng.random() < 0.5}"
    if rng.random() < 0.5:
        return f"F.max_pool2d(x, {options}, dilation={rng.choice([1, 1, 2])}, return_indices=True)"
    return f"F.avg_pool2d(x, {options}, count_include_pad={rng.random() < 0.5})"


@pytest.mark.parametrize("seed", range(16))
def test_random_windows(seed):
    rng = random.Random(seed)
    fn, arrange = function(random_pooling(rng)), rng.choice([torch.Tensor.contiguous, channels_last])
    jitted = sferic.jit(fn, executors=["c"], strict=True, dynamic=bool(seed % 2))
    for sides in [(12, 60), (rng.randint(7, 11), rng.randint(15, 22)), (7, 15)][: 2 + seed % 2]:
        x = arrange(torch.randn(2, 3, *sides)).requires_grad_()
        got, expected = jitted(x), fn(x)
        assert_same(got, expected)
        grad = torch.randn_like(first(expected))
        assert_same(*(torch.autograd.grad(first(result), x, grad) for result in (got, expected)))
