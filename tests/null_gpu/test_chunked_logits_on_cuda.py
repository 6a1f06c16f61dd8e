"""Logits in chunks at a real size, with cuBLAS's operators and torch's allocator."""

import gc

import null_gpu
import pytest
import torch
import torch.nn.functional as F

import sferic

ROWS, WIDTH, CLASSES = 8192, 256, 8192


def loss(h, w, b, y):
    return F.cross_entropy(F.linear(h, w, b), y)


def inputs(dtype):
    shapes = (ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    learned = [torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
    return learned, torch.zeros(ROWS, dtype=torch.int64, device="cuda")


@pytest.mark.parametrize(("dtype", "products"), [(torch.bfloat16, 3), (torch.float16, 4)])
def test_a_step_under_autocast_holds_less_than_its_logits(dtype, products):
    jitted, (learned, labels) = sferic.jit(loss, strict=True), inputs(torch.float32)
    for _ in range(2):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", dtype):
            result = jitted(*learned, labels)
        torch.autograd.grad(result * 1024, learned)
    assert torch.cuda.max_memory_allocated() - before < ROWS * CLASSES * dtype.itemsize / 2
    traces = sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]
    assert sum("mm" in line.sym.name for trace in traces for line in trace.bound_symbols) == 8 * products


def test_each_pass_is_one_graph():
    jitted = sferic.jit(loss, executors=["torch"], strict=True, cuda_graphs=True)
    learned, labels = inputs(torch.bfloat16)
    for _ in range(4):
        with null_gpu.counting() as counts:
            torch.autograd.grad(jitted(*learned, labels), learned)
    assert (counts.replays, counts.captures, counts.waits) == (2, 0, 0)
    assert "addmm.dtype_out" in str(sferic.last_traces(jitted)[-1])
