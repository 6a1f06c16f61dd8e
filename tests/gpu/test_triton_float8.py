"""Casts to float8 fuse with their scales, and give torch's bytes."""

import math

import pytest
import torch
from helpers import assert_same, ran_by

import sferic

pytest.importorskip("triton")
import gpu_report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_tie_its_neighbours_and_the_extremes(dtype):
    def fn(x):
        rounded = x.to(dtype)
        return rounded, rounded.float() * 2, torch.cat([rounded, x.half().to(dtype)])

    # Each float32 with seven bits of fraction, which covers the ties, and the floats on either side.
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().to(DEVICE)
    x = torch.cat([x, *(x.nextafter(torch.full_like(x, end)) for end in (math.inf, -math.inf))])
    jitted = sferic.jit(fn, ["triton"], strict=True)
    for got, expected in zip(jitted(x), fn(x)):
        is_number = ~expected.float().isnan()
        assert torch.equal(~got.float().isnan(), is_number)
        bits = torch.uint8 if got.itemsize == 1 else torch.int32
        assert torch.equal(got.view(bits)[is_number], expected.view(bits)[is_number])
    assert not ran_by(jitted, "torch")


def quantized(x, dtype):
    scale = x.abs().amax().float().clamp(min=1e-12) / torch.finfo(dtype).max
    return (x.float() / scale).to(dtype), scale


def scaled_product(a, b, dtype):
    (a, a_scale), (b, b_scale) = quantized(a, dtype), quantized(b, E4M3)
    return torch._scaled_mm(a.contiguous(), b.contiguous().t(), a_scale, b_scale, out_dtype=torch.float32)


class Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return scaled_product(x, weight, E4M3)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return scaled_product(gradient, weight.t(), E5M2), scaled_product(gradient.t(), x.t(), E5M2)


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs float8")
@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.13", reason="needs float8 products on the CPU")
def test_training_leaves_torch_only_the_products():
    def fn(x, weight):
        return Float8Linear.apply(x, weight).relu()

    jitted = sferic.jit(fn, ["triton"], strict=True)
    for rows in 16, 48, 320:
        args = [torch.randn(n, 32, device=DEVICE, requires_grad=True) for n in (rows, 16)]
        assert_same(*((y := each(*args), torch.autograd.grad(y.sum(), args)) for each in (jitted, fn)))
    for trace in sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]:
        assert set(ran_by(jitted, "torch", trace)) - {"size", "stride"} == {"_scaled_mm"}


def test_a_cast_and_its_transpose_compile_for_gpus():
    def fn(x):
        rounded, scale = quantized(x, E4M3)
        return rounded, rounded.t().contiguous(), scale

    traces = gpu_report.planned(fn, [torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")])
    for function in gpu_report.functions_of(traces):
        for capability in gpu_report.MOST_SHARED_BYTES:
            assert not gpu_report.faults(function, capability, gpu_report.inspect(function, capability))
