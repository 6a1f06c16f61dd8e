"""The hand-written products and attention, and the runs of kernels that are launched with one call."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import C_COMPILERS, assert_same, check, need, ran_by
from torch import nn

import sferic
from sferic.executors.c import CExecutor, routines

TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 2e-5}, torch.bfloat16: {"rtol": 1.6e-2, "atol": 1.6e-2}}


@pytest.fixture(params=C_COMPILERS)
def always_chosen(request, monkeypatch):
    need(request.param.split()[0])
    monkeypatch.setenv("CC", request.param)
    monkeypatch.setattr(routines, "is_faster_here", lambda compiler, product: True)
    monkeypatch.setattr(routines, "FEWEST_SMALL", 1)
    return [CExecutor()]


def matrix(rng, *shape, dtype):
    layout = rng.choice(["rows", "rows", "columns", "columns", "every other"])
    if layout == "columns":
        return torch.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return (
        torch.randn(shape, dtype=dtype) if layout == "rows" else torch.randn(*shape, 2, dtype=dtype)[..., 0]
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_of_any_size_and_layout(always_chosen, dtype):
    rng = random.Random(0)
    for _ in range(40):
        rows, length = (rng.choice([0, 1, 2, 3, 5, 16, 17, 64, 259, 530]) for _ in range(2))
        columns, batch = rng.choice([16, 17, 40, 515, 1031]), rng.choice([(), (), (2,), (3,)])
        a, b = (
            matrix(rng, *batch, rows, length, dtype=dtype),
            matrix(rng, *batch, length, columns, dtype=dtype),
        )
        b.div_(max(1, length) ** 0.5)
        biases = rng.choice(
            [[], [torch.randn(columns, dtype=dtype)], [matrix(rng, rows, columns, dtype=dtype)]]
        )
        fn = [[torch.mm, torch.addmm], [torch.bmm, torch.baddbmm]][len(batch)][len(biases)]
        jitted = sferic.jit(fn, executors=always_chosen, strict=True)
        expected = fn(*(t.double() for t in (*biases, a, b))).to(dtype)
        assert_same(jitted(*biases, a, b), expected, **TOLERANCES[dtype])
        assert_same(
            sferic.last_traces(jitted)[-1].python_callable()(*biases, a, b), expected, **TOLERANCES[dtype]
        )
        assert ran_by(jitted, "c") == [f"c_{fn.__name__}"]


def test_products_forward_and_backward_at_any_number_of_rows(always_chosen):
    layer = nn.Linear(300, 70)
    jitted = sferic.jit(layer, executors=always_chosen, strict=True, dynamic=True)
    for rows in (9, 2, 300, 17):
        x = torch.randn(2, rows, 300, requires_grad=True)
        results = [fn(x) for fn in (jitted, layer)]
        seed = torch.randn_like(results[1]) / rows**0.5
        gradients = [torch.autograd.grad(y, [x, *layer.parameters()], seed) for y in results]
        assert_same((results[0], gradients[0]), (results[1], gradients[1]), **TOLERANCES[torch.float32])
    assert sferic.stats(jitted).compiles == 1
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1]).count("c_mm") == 2


def test_a_weight_that_is_updated_is_read_again(always_chosen):
    x, weight = torch.randn(40, 64), torch.randn(48, 64)
    jitted = sferic.jit(lambda x: F.linear(x, weight), executors=always_chosen, strict=True)
    for _ in range(2):
        assert_same(jitted(x), F.linear(x, weight), rtol=1e-5, atol=1e-4)
        weight.data.mul_(-2)


def test_a_product_that_writes_stays_with_torch(always_chosen):
    def fn(total, out, a, b):
        return total.addmm_(a, b), torch.mm(a, b, out=out), a @ a

    jitted = check(fn, lambda: [torch.randn(16, 16) for _ in range(4)], always_chosen)
    assert ran_by(jitted, "c") == ["c_mm"] and ran_by(jitted, "torch") == ["addmm_", "mm"]


def test_a_few_small_products_stay_with_torch():
    assert ran_by(check(F.linear, lambda: (torch.randn(4, 64), torch.randn(64, 64))), "torch") == ["linear"]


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
