"""Every size, stride, offset and number that native code takes is that of the call, not of the first one."""

import gc
import subprocess
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import need, ran_by

import sferic
from sferic.executors.c import CExecutor, choosing
from sferic.executors.c.compiler import header
from sferic.executors.toolkit import Launcher

# One for each way to print a nest. Each gets rows that start at a symbolic offset, and are a symbolic number.
NESTS = {
    "elementwise": (lambda x: x.exp() + 1, 64),
    "rows": (lambda x: x.softmax(-1), 64),
    "columns": (lambda x: x.amax(0), 64),
    "column_sums": (lambda x: (x * x).sum(0), 64),
    "transposed": (lambda x: x.t().contiguous() * 2, 1024),
    "lookup": (lambda x: x[x[:, 0].gt(0).long()], 64),
}


def assert_no_name_hides_another(jitted):
    need("gcc")
    lines = sferic.last_traces(jitted)[-1].bound_symbols
    sources = [line.sym.fn.source for line in lines if isinstance(line.sym.fn, Launcher)]
    assert sources
    for source in sources:
        command = ["gcc", "-fsyntax-only", "-Werror=shadow=local", "-x", "c", "-"]
        subprocess.run(command, input=header("prelude.h") + source, text=True, check=True)


@pytest.mark.parametrize("name", NESTS)
def test_nests_over_a_slice_that_moves(name, target):
    body, width = NESTS[name]

    def fn(x):
        return body((x * 2)[len(x) // 3 :, 1:])

    jitted = sferic.jit(fn, executors=[target.executor], strict=True, dynamic=True)
    for rows in (120, 121, 131, 12000 if target.executor == "c" and width == 64 else 300):
        x = target.randn(rows, width + 1)
        torch.testing.assert_close(jitted(x), fn(x), atol=1e-4, rtol=1e-4)
    assert ran_by(jitted, target.executor) and sferic.stats(jitted).hits >= 2
    if target.executor == "c":
        assert_no_name_hides_another(jitted)


@pytest.mark.parametrize("length", [64, 61], ids=["in_registers", "by_tiles"])
def test_product_of_a_slice_that_may_be_empty(length, target):
    def fn(x, weight):
        return F.linear((x * 2)[len(x) // 2 + 3 :], weight.float() / 64)

    jitted = sferic.jit(fn, executors=[target.executor], strict=True)
    weight = torch.randint(-8, 8, (40, length), dtype=torch.int8).to(target.device)
    for rows in (12, 14, 8, 6, 4, 30):
        x = target.randn(rows, length)
        torch.testing.assert_close(jitted(x, weight), fn(x, weight), atol=1e-4, rtol=1e-4)
    assert any("mm" in name for name in ran_by(jitted, target.executor))
    if target.executor == "c":
        assert_no_name_hides_another(jitted)


@pytest.fixture
def with_templates(monkeypatch):
    monkeypatch.setattr(choosing, "chosen_among", lambda candidates, *_: candidates)
    return [CExecutor()]


def test_attention_over_a_window_that_moves():
    def fn(query, cache, scale):
        window = (cache + 1)[:, :, cache.shape[2] // 2 :]
        return F.scaled_dot_product_attention(query, window, window, scale=scale)

    jitted = sferic.jit(fn, executors=["c"], strict=True)
    for length, scale in ((8, 0.5), (9, 0.5), (900, 0.5), (11, 0.25), (12, 0.125)):
        args = torch.randn(2, 2, 1, 16), torch.randn(2, 2, length, 16), scale
        torch.testing.assert_close(jitted(*args), fn(*args), atol=1e-4, rtol=1e-4)
    assert "c_attention" in ran_by(jitted, "c") and sferic.stats(jitted).hits


def test_template_with_operands_that_move(with_templates):
    def fn(x, w):
        half = len(x) // 2
        return torch.addmm(x[half, :20], (x * 2)[half:, 3:], w[:, -20:])

    jitted = sferic.jit(fn, executors=with_templates, strict=True, dynamic=True)
    for rows, columns in ((6, 24), (7, 25), (9, 31), (700, 2500)):
        args = torch.randn(rows, 35), torch.randn(32, columns)
        torch.testing.assert_close(jitted(*args), fn(*args), atol=1e-4, rtol=1e-4)
    assert "c_addmm" in ran_by(jitted, "c") and sferic.stats(jitted).hits >= 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_are_planned_once_and_go_with_their_function(dynamic, target):
    def layers(x):
        for _ in range(3):
            x = (x @ x.t() @ x).softmax(-1)
        return x

    jitted = sferic.jit(layers, executors=[target.executor], strict=True, dynamic=dynamic)
    jitted(target.randn(5, 13))
    (launcher,) = map(weakref.ref, set(target.launchers(jitted)))
    del jitted
    gc.collect()
    assert launcher() is None


def test_gradient_of_a_symbolic_slice_of_one_element(target):
    """It is a concatenation whose parts have symbolic sizes, and which has no loop to split."""
    weight = target.randn(8, 5)

    def fn(x, start):
        part = (x[:, 1:].sin() @ weight)[:, start:]
        return torch.cat([part, part], 1)

    jitted = sferic.jit(fn, executors=[target.executor], strict=True)
    for length, start in ((6, 4), (2, 1), (2, 0), (300, 7)):
        x = target.randn(2, length, 8).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(x, start).sum(), x) for f in (jitted, fn)))
    assert ran_by(jitted, target.executor, sferic.last_backward_traces(jitted)[-1])
    assert not any(compilation.fixed_because for compilation in jitted.compilations)
