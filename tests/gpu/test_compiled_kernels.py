"""The kernels of the GPU benchmark, at its full sizes, compiled for three generations of GPU."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from gpu_workloads import EPILOGUES, FULL, KERNELS, WITH_BACKWARD, WORKLOADS
from int8_weight import Int8Weight
from subclass_zoo import PackedInt4

pytest.importorskip("triton")
import gpu_report
from triton.backends.compiler import GPUTarget

from sferic.executors.triton import compiling
from sferic.executors.triton.function import Blocks

BY_NAME = {workload.name: workload for workload in WORKLOADS}


@functools.cache
def traces(name):
    return gpu_report.traces_of(BY_NAME[name], dataclasses.replace(FULL, layers=1))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def faults(functions):
    return [
        fault
        for function in gpu_report.distinct(functions)
        for capability in gpu_report.MOST_SHARED_BYTES
        for fault in gpu_report.faults(function, capability, gpu_report.inspect(function, capability))
    ]


@pytest.mark.parametrize("name", BY_NAME)
def test_wide_accesses_no_spills_and_shared_memory_within_the_limit(name):
    functions = gpu_report.functions_of(traces(name))
    assert functions and faults(functions) == []
    assert BY_NAME[name].group != EPILOGUES or {f.schedule for f in functions} >= {"tiled_product"}


@pytest.mark.parametrize("name", [w.name for w in WORKLOADS if w.group in (KERNELS, WITH_BACKWARD)])
def test_a_fused_kernel_moves_each_tensor_once(name):
    ratio = gpu_report.bytes_moved(traces(name)) / gpu_report.least_bytes(traces(name))
    assert 1 <= ratio < 1.03


@pytest.mark.parametrize("name", ["llama_decoding", "llama_decoding_int8"])
def test_the_launches_of_a_decoder_layer(name):
    """Four products with their norms and residuals, and attention with the rotation and the cache's rows."""
    assert gpu_report.launches_of_a_layer(BY_NAME[name]) == 5


WEIGHTS = {
    "int8": lambda: Int8Weight(empty(8192, 4096, dtype=torch.int8), empty(8192, 1)),
    "float8": lambda: Int8Weight(empty(8192, 4096, dtype=torch.float8_e4m3fn), empty(8192, 1)),
    "int4": lambda: PackedInt4(empty(8192, 2048, dtype=torch.uint8), empty(8192, 128, 1), False),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_quantized_weight_goes_straight_to_the_tensor_cores(name):
    planned = gpu_report.planned(lambda x, weight: F.linear(x, weight), (empty(8, 4096), WEIGHTS[name]()))
    product = gpu_report.functions_of(planned)[0]
    assert product.schedule == "product" and "ieee" not in product.source and faults([product]) == []
    assert gpu_report.bytes_moved(planned) < 1.1 * 8192 * 4096


OTHERS = {
    "transposed_tiles": (lambda x: x.t().contiguous(), (8192, 4096)),
    "columns": (lambda x: x.amax(0), (512, 65536)),
    "split_columns": (lambda x: x.amax(0), (65536, 512)),
    "split_rows": (lambda x: x.sum(1), (32, 2**16)),
}


@pytest.mark.parametrize("schedule", OTHERS)
def test_the_schedules_that_the_benchmark_lacks(schedule):
    fn, shape = OTHERS[schedule]
    function = gpu_report.functions_of(gpu_report.planned(fn, [empty(*shape)]))[0]
    assert function.schedule == schedule and faults([function]) == []


def test_rounding_compiles_for_rocm():
    (function,) = gpu_report.functions_of(gpu_report.planned(torch.round, [empty(4096, dtype=torch.float32)]))
    target = GPUTarget("hip", "gfx942", 64)
    request = compiling.Request(function, function.candidates[0], function.likely_variant, target)
    assert (
        "v_rndne_f32" in compiling.compile_all([request])[0].asm["amdgcn"]
        and "libdevice.rint" not in function.source
    )


def test_the_inspection_notices_narrow_accesses_and_spills():
    (odd,) = gpu_report.functions_of(gpu_report.planned(lambda x: x.softmax(1), [empty(4096, 4097)]))
    assert gpu_report.faults(odd, 90, gpu_report.inspect(odd, 90)) == [
        "held_rows on sm_90: accesses of 2 bytes"
    ]
    assert gpu_report.inspect(odd, 90, Blocks(rows=16, columns=1, warps=32)).spilled_bytes > 0
