"""Runs of kernels that are launched with one call."""

import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from torch import nn

import sferic

TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 2e-5}, torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2}}


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(10, 24), nn.ModuleList(nn.Linear(24, 48) for _ in range(20))

    def forward(self, picks, rate):
        x, kept = self.table(picks), []
        for layer in self.layers:
            gate, up = layer(x).chunk(2, -1)
            x = F.layer_norm(x + gate.tanh() * up * rate, (24,))
            kept.append(up[:, 1:])
        return x, kept[::7]


def calls_during(run):
    names = []
    sys.setprofile(lambda frame, event, arg: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return names


@torch.no_grad()
def test_a_run_of_kernels_is_one_launch_and_keeps_no_result():
    model = Tower()
    jitted = sferic.jit(model, strict=True)
    calls = [(torch.randint(10, (3,)), rate) for rate in (0.5, 0.25, 0.125, 0.75)]
    results = [jitted(*args) for args in calls]
    assert_same(results, [model(*args) for args in calls], rtol=1e-4, atol=1e-4)
    assert len(ran_by(jitted, "c")) > 40 and not ran_by(jitted, "torch")
    assert calls_during(lambda: jitted(*calls[0])).count("launch") == 1
    with pytest.raises(IndexError):
        jitted(torch.tensor([1, 10, 2]), 0.5)


@torch.no_grad()
def test_a_profiler_sees_each_kernel_of_a_run():
    model, args = Tower(), (torch.randint(10, (3,)), 0.5)
    jitted = sferic.jit(model, strict=True)
    expected = jitted(*args)
    with torch.profiler.profile() as profile:
        assert_same(jitted(*args), expected)
    assert [event.name for event in profile.events()].count("sferic::c_addmm") == 20


def test_runs_take_symbolic_sizes_and_gradients():
    model = Tower()
    jitted = sferic.jit(model, strict=True, dynamic=True)
    for count in (3, 7, 2):
        picks = torch.randint(10, (count,))
        results = [fn(picks, 0.1 * count) for fn in (jitted, model)]
        losses = [x[:, 0].sum() + kept[1].sum() for x, kept in results]
        gradients = [torch.autograd.grad(loss, [*model.parameters()]) for loss in losses]
        assert_same((results[0], gradients[0]), (results[1], gradients[1]), rtol=1e-4, atol=1e-4)
    assert sferic.stats(jitted).compiles == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_large_kernels_on_transposed_inputs_and_ragged_rows(dtype, dynamic):
    def fn(x, other, bias):
        return F.silu(x) * other, F.layer_norm(x, bias.shape, None, bias), (other + bias).softmax(-1)

    jitted = sferic.jit(fn, strict=True, dynamic=dynamic)
    for rows, columns in ((531, 300), (77, 45)):
        x, other, bias = (
            torch.randn(shape, dtype=dtype) for shape in ((columns, rows), (rows, columns), columns)
        )
        args, results = (x.t(), other, bias.requires_grad_(dtype is torch.float32)), []
        for function in (jitted, fn):
            outputs = function(*args)
            loss = (outputs[2] * other).sum()
            results.append((outputs, bias.requires_grad and torch.autograd.grad(loss, bias)))
        assert_same(*results, **TOLERANCES[dtype])
        sources = [getattr(b.sym.fn, "source", "") for b in sferic.last_traces(jitted)[-1].bound_symbols]
        assert rows < 100 or any("band0" in source for source in sources)
    assert sferic.stats(jitted).compiles == (1 if dynamic else 2)
