"""As much of the path to a GPU as can be followed without one."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F

from sferic.executors import ExecutorUnavailableError
from sferic.executors.triton import TritonExecutor

triton = pytest.importorskip("triton")


def test_tritons_own_launcher_accepts_the_arguments_and_options(interpreted_triton, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from sferic.executors.triton import launching

    (launcher,) = interpreted_triton.check(
        lambda x, i, keep: F.embedding(i, x).masked_fill(keep, 0).softmax(-1),
        lambda: [torch.randn(9, 64).bfloat16(), torch.tensor([1, 8]), torch.rand(64) > 0.5],
    )
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        compiled.append(run(self, *args, **kwargs | {"warmup": True}))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    tensors = [torch.empty(proxy.shape, dtype=proxy.dtype) for proxy in launcher.kernel.names]
    launching.on_gpu(*launcher.functions)(*tensors, torch.zeros((), dtype=torch.int32))
    (kernel,) = compiled
    assert kernel.asm["cubin"] and not kernel.metadata.enable_fp_fusion


def test_pointwise_kernels_move_128_bits_at_a_time(interpreted_triton):
    launchers = interpreted_triton.check(
        lambda x, b: F.silu(x + b), lambda: [torch.randn(64, 256), torch.randn(256)]
    )
    (kernel,) = interpreted_triton.compile_for_gpu(launchers)
    assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the driver starts")
def test_a_driver_that_does_not_start_makes_the_executor_unavailable():
    on_gpu = functools.reduce(
        lambda inner, name: types.SimpleNamespace(**{name: inner}),
        ["outputs", "kernel", "fn", "sym"],
        [types.SimpleNamespace(device=torch.device("cuda"))],
    )
    with pytest.raises(ExecutorUnavailableError, match="did not start"):
        TritonExecutor(on_cpu=False).finish([on_gpu])
