"""Under tools/sanitized.py, a kernel that strays by one element is reported."""

import subprocess
import sys

import pytest
import sanitized
import torch

import sferic
from sferic.executors.c import CExecutor, sanitizer

# Each fault is planted in a fork, so that torch is imported once.
PROGRAM = """
import os, sys, torch, sferic
from unittest import mock
from sferic.executors.c import CExecutor, executor
from sferic.runtime.linking import linked

def several_kernels(x):
    return (x - x.sum(0)).flip(0).t().softmax(-1).sum(0).exp() * x.amax()

def run(planted, kernel_number, width):
    emit, sources = executor.emit, []
    def faulty(kernel):
        sources.append(str(emit(kernel)))
        statement = planted.format(count=kernel.outputs[0].numel()) * (len(sources) - 1 == kernel_number)
        return sources[-1].replace("int error = 0;", "int error = 0; " + statement)
    jitted, x = sferic.jit(several_kernels, [CExecutor()], strict=True), torch.randn(16, width)
    with mock.patch.object(executor, "emit", faulty):
        torch.testing.assert_close(jitted(x), several_kernels(x))
    (launch,) = (b for b in linked(sferic.last_traces(jitted)[-1]).bound_symbols if b.sym.name == "c_run")
    assert len(launch.subsymbols) > 1 and len(launch.results) == 1  # so the first result is in the buffer

sferic.jit(torch.neg)(torch.ones(1))
for case in eval(sys.argv[1]):
    print("CASE", file=sys.stderr, flush=True)
    if not os.fork():
        run(*case)
        print("no report", file=sys.stderr, flush=True)
        os._exit(0)
    os.wait()
"""
READ = "volatile float stray = "
CASES = {
    "nothing is wrong": ("", 0, 16, "no report"),
    "the last element of an input": (READ + "in0[16 * 16 - 1];", 0, 16, "no report"),
    "a read past an input": (READ + "in0[16 * 16];", 0, 16, "heap-buffer-overflow"),
    "a read before an input": (READ + "in0[-1];", 0, 16, "heap-buffer-overflow"),
    "the last element in a run's buffer": ("out0[{count} - 1] = 0;", 0, 5, "no report"),
    "a write past a tensor in a run's buffer": ("out0[{count}] = 0;", 0, 16, "use-after-poison"),
    "the same, where rounding up leaves room": ("out0[{count}] = 0;", 0, 5, "use-after-poison"),
    "a write before a tensor in a run's buffer": ("out0[-1] = 0;", 1, 16, "use-after-poison"),
    "undefined behaviour": ("volatile int zero = 0; error = 7 / zero;", 0, 16, "division by zero"),
}


def test_planted_faults_are_reported():
    if (environment := sanitized.environment()) is None:
        pytest.skip("needs gcc's sanitizers")
    command = [sys.executable, "-c", PROGRAM, repr([case[:3] for case in CASES.values()])]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    reports = printed.split("CASE\n")[1:]
    assert len(reports) == len(CASES), printed
    for (name, case), report in zip(CASES.items(), reports):
        assert case[-1] in report, f"{name}: {report}"


def test_the_mode_says_what_it_lacks(monkeypatch):
    monkeypatch.setenv("SFERIC_SANITIZE", "1")
    monkeypatch.setattr(sanitizer, "has_runtime", lambda: False)
    with pytest.warns(UserWarning, match="LD_PRELOAD does not name libasan"):
        sferic.jit(lambda x: x.sin() + 1, [CExecutor()])(torch.ones(3))
