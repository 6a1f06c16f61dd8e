"""The least time that a CPU could take over some work, from two probes that do nothing else."""

import ctypes
import functools
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from sferic.executors.c.compiler import find_compiler, header
from sferic.executors.kernels.cache import cache_folder

PROBES = r"""
static volatile float sink;
const int lanes = VECTOR_LANES;
enum { PER_PAGE = 4096 / sizeof(integers) };

static int multiply(void *const *arguments, i64 part, i64 parts) {
    vector sums[12], x = {sink}, y = x + 1.0f;
    for (int i = 0; i < 12; i++) sums[i] = x + (float)i;
    for (i64 step = 0; step < (i64)arguments[0]; step++)
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = held(VECTOR_FMA(x, y, sums[i]));
    for (int i = 0; i < 12; i++) sink = total(sums[i]);
    return 0;
}

/* Reads one buffer and writes another, a page of each at a time. */
static int pass_over(void *const *arguments, i64 part, i64 parts) {
    const integers *from = arguments[0];
    integers *to = arguments[1], seen = {0};
    i64 reads = (i64)arguments[2] / 4096, writes = (i64)arguments[3] / 4096, written = writes * part / parts;
    for (i64 page = reads * part / parts; page < reads * (part + 1) / parts; page++) {
        for (int i = 0; i < PER_PAGE; i++)
            __builtin_prefetch(from + PER_PAGE * (page + 1) + i), seen |= from[PER_PAGE * page + i];
        for (; written < writes * (page + 1) / reads; written++)
            for (int i = 0; i < PER_PAGE; i++) to[PER_PAGE * written + i] = seen;
    }
    sink = seen[0];
    return 0;
}

int probe(i64 is_stream, void *a, void *b, void *c, void *d, int threads) {
    void *const arguments[] = {a, b, c, d};
    return run(is_stream ? pass_over : multiply, arguments, threads, threads);
}
"""
STEPS, FLOPS_PER_STEP_AND_LANE = 10**6, 12 * 2


@functools.cache
def _library():
    source = f"#define MAY_BE_WIDE\n{header('product.h')}{PROBES}"
    library = find_compiler().load(source, cache_folder("c"))
    library.probe.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_int]
    return library


def _fastest(*arguments):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        _library().probe(*arguments, torch.get_num_threads())
        times.append(time.perf_counter() - start)
    return min(times)


def flops_per_second():
    """Of fused multiply-adds in float32, on the widest vectors."""
    lanes = ctypes.c_int.in_dll(_library(), "lanes").value * torch.get_num_threads()
    return STEPS * FLOPS_PER_STEP_AND_LANE * lanes / _fastest(0, STEPS, 0, 0, 0)


def seconds_to_stream(read, written):
    source, target = torch.ones(read + 4096, dtype=torch.uint8), torch.ones(written + 1, dtype=torch.uint8)
    return _fastest(1, source.data_ptr(), target.data_ptr(), read, written)


def least_seconds(call, read):
    """The longer of two: `call`'s products at the peak rate, or reading bytes and writing its results."""
    with FlopCounterMode(display=False) as counter:
        results = call()
    written = sum(result.nbytes for result in (results if isinstance(results, tuple) else [results]))
    times = {
        "arithmetic": counter.get_total_flops() / flops_per_second(),
        "memory": seconds_to_stream(read, written),
    }
    return max(times.items(), key=lambda item: item[1])
