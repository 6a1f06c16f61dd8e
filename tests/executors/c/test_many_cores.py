"""What a machine with many cores needs, counted on any machine: steady threads, and enough tasks for them."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import assert_same, need, ran_by

import sferic
from sferic.executors.c import streaming

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or preloads a library")

# Its kernels have work for 2, 5 and 16 threads, and a product of torch's follows each.
SCRIPT = """
import ctypes, os, torch, sferic

def layers(xs, weight):
    return [(x * 2 + 1).tanh() @ weight for x in xs]

torch.set_num_threads(16)
xs, weight = [torch.randn(rows, 64) for rows in (200, 500, 4000)], torch.randn(64, 4)
jitted = sferic.jit(layers, executors=["c"], strict=True)
for _ in range(3):
    torch.testing.assert_close(jitted(xs, weight), layers(xs, weight), atol=1e-4, rtol=1e-4)
"""

COUNTING_RUNTIME = """
#define _GNU_SOURCE
#include <dlfcn.h>
typedef void Parallel(void (*)(void *), void *, unsigned, unsigned);
int teams;
void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    teams++;
    ((Parallel *)dlsym(RTLD_NEXT, "GOMP_parallel"))(work, data, threads, flags);
}
"""


def output_of(script, **env):
    command = [sys.executable, "-c", SCRIPT + script]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@on_linux
def test_a_call_neither_starts_nor_ends_a_thread():
    script = """
alone = sferic.jit(lambda xs: [(x * 2 + 1).tanh() for x in xs], executors=["c"], strict=True)
alone(xs), alone(xs)
before = set(os.listdir("/proc/self/task"))
for _ in range(3):
    alone(xs)
print(len(before) >= 16, len(set(os.listdir("/proc/self/task")) - before))
"""
    assert output_of(script) == "True 0"


@on_linux
@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer must be preloaded first")
def test_kernels_use_a_preloaded_openmp_runtime_as_torch_does(tmp_path):
    need("cc")
    library = str(tmp_path / "runtime.so")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=COUNTING_RUNTIME, text=True, check=True)
    script = """
teams, alone = ctypes.c_int.in_dll(ctypes.CDLL(None), "teams"), sferic.jit(torch.tanh, executors=["c"])
alone(xs[2])
for fn in (torch.neg, alone):
    teams.value = 0
    fn(xs[2])
    print(teams.value)
"""
    assert output_of(script, LD_PRELOAD=library).split() == ["1", "1"]


def task_counts(jitted):
    sources = (getattr(bound.sym.fn, "source", "") for bound in sferic.last_traces(jitted)[-1].bound_symbols)
    found = re.findall(r"task = (\d+) \* part|draw\(queues \+ \d+\)\) < (\d+)", "".join(sources))
    return [int(tasks or bands) for tasks, bands in found]


@pytest.mark.parametrize("reduction", [torch.sum, torch.amax, torch.var, torch.any])
@pytest.mark.parametrize("shape", [(2**21,), (2_000_003,), (1009, 1013), (1009, 1024)], ids=str)
def test_one_long_reduction_has_many_tasks_and_the_same_bits_with_any_threads(reduction, shape):
    def fn(x):
        return reduction(x > 4 if reduction is torch.any else x * 2)

    jitted, before = sferic.jit(fn, executors=["c"], strict=True), torch.get_num_threads()
    for place in 0, -1:  # the first piece, and what the pieces leave over
        x = torch.rand(shape)
        x.view(-1)[place] = 1000
        results = []
        for threads in 1, 7, before:
            torch.set_num_threads(threads)
            results.append(jitted(x))
        assert_same(results[0], fn(x.double()).to(results[0].dtype))
        assert all(torch.equal(result, results[0]) for result in results)
    assert max(task_counts(jitted)) >= 32 and not ran_by(jitted, "torch")


def test_a_reduction_of_prime_length_has_eagers_gradient_and_follows_its_size():
    def fn(x):
        return (x * x).mean() + x.amax()

    jitted = sferic.jit(fn, executors=["c"], strict=True)
    for length in 131_101, 131_101, 131_111, 7, 2_000_003:
        x = torch.randn(length, requires_grad=True)
        ours, eagers = jitted(x), fn(x)
        assert_same([ours, *torch.autograd.grad(ours, x)], [eagers, *torch.autograd.grad(eagers, x)])


def test_column_sums_have_many_tasks():
    jitted, x = sferic.jit(lambda x: x.tanh().sum(0), executors=["c"], strict=True), torch.rand(2048, 1024)
    assert_same(jitted(x), x.tanh().sum(0), rtol=1e-5, atol=0)
    assert max(task_counts(jitted)) >= 64


@pytest.mark.parametrize(
    ("caches", "mebibytes"),
    [
        ([(0, 2, "0", 1), (0, 3, "0-1", 32), (1, 3, "0-1", 32), (2, 3, "2-3", 96)], 128),
        ([(0, 2, "0-1", 4), (1, 2, "0-1", 4)], 4),
        ([], 32),
    ],
    ids=["two chiplets", "no third level", "unknown"],
)
def test_each_cache_of_the_last_level_counts_once(tmp_path, caches, mebibytes):
    for processor, level, users, size in caches:
        folder = tmp_path / f"cpu{processor}/cache/index{level}"
        folder.mkdir(parents=True)
        for name, text in {"level": level, "shared_cpu_list": users, "size": f"{size * 1024}K"}.items():
            (folder / name).write_text(f"{text}\n")
    assert streaming.last_level_cache_bytes(tmp_path) == mebibytes * 2**20
