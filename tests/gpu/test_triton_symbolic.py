"""One Triton kernel serves every size, whatever size it was planned for."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from int8_weight import quantize

import sferic

pytest.importorskip("triton")
from sferic.executors.triton import compiling, launcher

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(DEVICE, dtype)


def functions(jitted):
    traces = [*sferic.last_traces(jitted)[-1:], *sferic.last_backward_traces(jitted)[-1:]]
    return [f for trace in traces for b in trace.bound_symbols for f in getattr(b.sym.fn, "functions", ())]


def check_once_compiled(fn, calls, chosen="triton", **tolerance):
    jitted = sferic.jit(fn, executors=[chosen], dynamic=True, strict=True)
    for args in calls:
        assert_same(jitted(*args), fn(*args), **tolerance)
    assert sferic.stats(jitted).compiles == 1 and set(ran_by(jitted, "torch")) <= {"size"}
    assert any(function.sizes or function.values for function in functions(jitted))
    for function in functions(jitted):
        assert compiling.compile_for(function, 90).asm["cubin"]
    return jitted


SMALL_FIRST, LARGE_FIRST = [(5, 7), (2, 9001), (300, 48)], [(3, 40000), (2, 3), (70, 1025)]
PROGRAMS = {
    "tiles": (lambda x: x * x[0] + x[:, :1], SMALL_FIRST),
    "transposed_tiles": (lambda x: (x + 1).t().contiguous(), SMALL_FIRST),
    "tiles of pieces": (lambda x: torch.cat([x, x[:, :1], x.flip(1)], 1), SMALL_FIRST),
    "looped_rows": (lambda x: x.softmax(1) + x.mean(1, keepdim=True), SMALL_FIRST),
    "looped_rows planned for long ones": (lambda x: x.log_softmax(1), LARGE_FIRST),
    "columns": (lambda x: x.amax(0), SMALL_FIRST),
    "split_rows": (lambda x: x.sum(), LARGE_FIRST),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_both_dimensions_vary(name):
    fn, shapes = PROGRAMS[name]
    jitted = check_once_compiled(fn, [[whole(*shape)] for shape in shapes])
    assert functions(jitted)[0].schedule == name.split()[0]


def test_a_norm_and_its_gradients_for_any_number_of_rows():
    norm = torch.nn.LayerNorm(96).to(DEVICE)
    jitted = sferic.jit(norm, executors=["triton"], dynamic=True, strict=True)
    for rows in 130, 2, 700:
        x, seed = torch.randn(rows, 96, device=DEVICE, requires_grad=True), whole(rows, 96)
        got, expected = (torch.autograd.grad(f(x), [x, *norm.parameters()], seed) for f in (jitted, norm))
        assert_same(got, expected, rtol=1e-4, atol=1e-4)
    assert sferic.stats(jitted).compiles == 1
    assert {"held_rows", "rows_with_column_sums"} <= {function.schedule for function in functions(jitted)}


def test_numbers_are_parameters():
    def fn(x, start, rate, large):
        return x[start : start + 3] * rate + x.long()[:3].add(large).remainder(7)

    check_once_compiled(fn, [[whole(9, 5), n, n / 3, -(2**38) * n] for n in (2, 5, 3)])


def test_a_product_for_any_number_of_tokens():
    layer = torch.nn.Linear(64, 40, bias=False, device=DEVICE, dtype=torch.float16).requires_grad_(False)
    layer.weight = torch.nn.Parameter(quantize(whole(40, 64, dtype=torch.float16)), requires_grad=False)
    calls = [[whole(tokens, 64, dtype=torch.float16)] for tokens in (3, 17, 50)]
    jitted = check_once_compiled(lambda x: layer(x), calls, rtol=2e-3, atol=2e-3)
    assert functions(jitted)[0].schedule == "product"


def test_a_size_from_data_may_be_nothing():
    def fn(x):
        picked = x[x[:, 0] > 0] * 2
        return picked.softmax(0), picked.sum(0)

    jitted = sferic.jit(fn, executors=["triton"], strict=True)
    for count in 3, 0, 1, 6:
        x = torch.randn(6, 4, device=DEVICE).abs()
        x[count:] *= -1
        assert_same(jitted(x), fn(x))
    assert any(function.sizes for function in functions(jitted))


def test_a_launch_picks_its_code_by_the_alignment_and_the_width_of_its_sizes(driver, monkeypatch):
    from fake_driver import OnFakeGpu

    monkeypatch.setattr(launcher, "MOST_NARROW_EXTENT", 1000)
    calls = [[whole(*shape)] for shape in ((4, 32), (5, 33), (40, 32), (6, 64))]
    check_once_compiled(lambda x: F.softmax(x * 0.5, 1), calls, OnFakeGpu())
    variants = [launch.request.variant for launch in driver.launches]
    assert [variant.is_wide for variant in variants] == [False, False, True, False]
    assert variants[0] == variants[3] != variants[1]
    vectorized = {
        request.variant for request, compiled in driver.compiled if "ld.global.v" in compiled.asm["ptx"]
    }
    assert vectorized == {variants[0], variants[2]}
