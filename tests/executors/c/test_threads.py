"""Kernels are built and run in whatever thread calls, however late it is and however small its stack."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import sferic
from sferic.executors.c import CExecutor, arrays
from sferic.executors.kernels.parallel import in_parallel

PRELUDE = """
import atexit, sys, threading
import torch, torch.nn.functional as F
import sferic

def check(fn, *args, **options):
    jitted = sferic.jit(fn, executors=["c"], strict=True, **options)
    torch.testing.assert_close(jitted(*args), fn(*args), atol=1e-2, rtol=1e-3)
    sources = [getattr(line.sym.fn, "source", "") for line in sferic.last_traces(jitted)[-1].bound_symbols]
    assert any(sources)
    return jitted, "".join(sources)
"""


def output_of(script, *args):
    command = [sys.executable, "-W", "error::UserWarning", "-c", PRELUDE + textwrap.dedent(script), *args]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.split()


def test_compiling_after_the_main_script_has_ended(tmp_path):
    script = """
    def two_kernels(x):
        return (x.sin() @ x.t()).softmax(-1)

    def work(name):
        x = torch.randn(5, 6, requires_grad=True)
        jitted, _ = check(two_kernels, x, dynamic=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x)[0, 1], x) for f in (jitted, two_kernels)))
        sferic.export(two_kernels, (x.detach(),), f"{sys.argv[1]}/{name}")
        assert sferic.load(f"{sys.argv[1]}/{name}").uses_kernels
        print(name)

    threading.Thread(target=lambda: (threading.main_thread().join(), work("thread"))).start()
    atexit.register(work, "handler")
    """
    assert output_of(script, tmp_path) == ["thread", "handler"]


def test_kernels_on_a_small_stack():
    """Each of these has more than 256 KB of local arrays."""
    script = """
    def kept_rows(x, y):
        parts = [(x * k + y).square() / (y.abs() + k) for k in (1, 2, 3, 4)]
        return sum(part / part.sum(-1, keepdim=True) for part in parts)

    def column_sums(x):
        return [(x + k).sum(0) for k in range(5)]

    def columns(x):
        y = x.amin(0)
        for k in range(30):
            y = y * 0.5 + k
        return (x * y).amax(0)

    def transposed(x):
        return x.t().contiguous() + 1

    def product(x, codes):
        return F.linear(x, codes.float() / 64)

    cases = {
        kept_rows: [torch.randn(3, 8192, dtype=torch.float64) for _ in range(2)],
        column_sums: [torch.randn(64, 16384)],
        columns: [torch.randn(3, 600, dtype=torch.float64)],
        transposed: [torch.randn(4096, 48)],
        product: [torch.randn(2, 30001), torch.randint(-8, 8, (16, 30001), dtype=torch.int8)],
    }

    def work():
        for fn, args in cases.items():
            print("aligned_alloc" in check(fn, *args)[1])
        check(kept_rows, *cases[kept_rows], dynamic=True)

    threading.stack_size(256 * 1024)
    threading.Thread(target=work).start()
    """
    assert output_of(script) == ["True"] * 5


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_kernel_that_gets_no_memory_says_so(is_linked, monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_STACK_BYTES", 0)
    monkeypatch.setattr(
        arrays, "_FUNCTIONS", "#define aligned_alloc(alignment, size) 0\n#define free(block)\n"
    )
    jitted = sferic.jit(
        lambda x: (x.softmax(1) * 2).softmax(0) if is_linked else x.softmax(1),
        executors=[CExecutor()],
        strict=True,
    )
    with pytest.raises(MemoryError, match="no memory for its buffers"):
        jitted(torch.randn(4, 40))


def test_work_is_shared_and_each_outcome_is_kept(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    everyone = threading.Barrier(3, timeout=60)

    def work(position):
        everyone.wait()
        return "ab"[position]

    first, missing, second = in_parallel(work, [0, 5, 1])
    assert (first.result(), second.result(), type(missing.exception())) == ("a", "b", IndexError)


def test_work_is_done_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert [outcome.result() for outcome in in_parallel(abs, [-1, -2, -3])] == [1, 2, 3]
