"""Products of quantized activations and frozen codes of four bits are summed in integers."""

import platform

import pytest
import torch
import torch.nn.functional as F
from helpers import C_COMPILERS, assert_same, need, ran_by, verify_traces
from torch import nn

import sferic
from sferic.executors.c import CExecutor

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or platform.machine() != "x86_64",
    reason="needs AVX2",
)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Layer(nn.Module):
    def __init__(self, columns=40, length=128, group=32, low=-8):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(low, 8, (columns, length), dtype=torch.int8))
        self.zeros = nn.Buffer(torch.zeros(columns, length // group, 1, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(columns, length // group, 1) / 64)
        self.bias = nn.Buffer(torch.randn(columns))

    def weight(self):
        return ((self.codes.view(*self.scales.shape[:2], -1).float() - self.zeros) * self.scales).flatten(1)

    def forward(self, levels, zero, scale):
        return F.linear((levels.int() - zero) * scale, self.weight(), self.bias)


def activations(rows, length=128):
    levels, zero = (torch.randint(-128, 128, (rows, n), dtype=torch.int8) for n in (length, 1))
    return levels, zero, torch.rand(rows, 1) / 128


def is_in_integers(jitted, model, *args):
    assert_same(jitted(*args), model(*args), rtol=1e-5, atol=1e-5)
    verify_traces(jitted)
    return any("quantized_mm" in name for name in ran_by(jitted, "c"))


@pytest.mark.parametrize("compiler", [*C_COMPILERS, "gcc -mno-avx512f -mno-avxvnni"])
def test_any_number_of_rows_and_extreme_bytes(compiler, monkeypatch):
    need(compiler.split()[0])
    monkeypatch.setenv("CC", compiler)
    model = Layer(columns=300)
    model.codes[0], model.codes[1] = -8, 7
    jitted = sferic.jit(model, frozen=True, strict=True, dynamic=True, executors=[CExecutor()])
    for rows in (3, 2, 15, 203):
        levels, zero, scale = activations(rows)
        levels[0], zero[0], levels[1], zero[1] = -128, 127, 127, -128
        assert is_in_integers(jitted, model, levels, zero, scale)
    assert sferic.stats(jitted).compiles == 1


class Varied(Layer):
    def __init__(self, fn, **sizes):
        super().__init__(**sizes)
        self.fn = fn

    def forward(self, levels, zero, scale):
        return self.fn(levels, zero, scale, self.weight())


def written_meanwhile(q, z, s, w):
    x = q * s
    s.neg_()
    return x @ w.t() + s.neg_()


@pytest.mark.parametrize(
    ("fn", "sizes", "expected"),
    [
        (lambda q, z, s, w: ((s[0] * q) @ w.t()).t().contiguous(), {"group": 128}, True),
        (lambda q, z, s, w: F.linear((q.float() - z[2]) * s, w)[None].relu(), {"group": 64}, True),
        (lambda q, z, s, w: F.linear((q - z) * s, w), {}, True),  # which wraps around in int8
        (lambda q, z, s, w: F.linear(q * s, w), {"group": 16}, False),
        (lambda q, z, s, w: F.linear(q * s, w), {"low": -9}, False),
        (lambda q, z, s, w: F.linear(q * s.expand(4, 32).reshape(-1), w), {}, False),
        (lambda q, z, s, w: F.linear((q.float() - q[0]) * s, w), {}, False),
        (lambda q, z, s, w: F.linear(torch.sub(q.float(), z, alpha=2) * s, w), {}, False),
        (lambda q, z, s, w: F.linear((q * s).bfloat16().float(), w), {}, False),
        (lambda q, z, s, w: F.linear((q * s).int().float(), w), {}, False),
        (lambda q, z, s, w: F.linear((q * s).view(128, 4).t(), w), {}, False),
        (written_meanwhile, {}, False),
    ],
)
def test_only_the_same_arithmetic_is_replaced(fn, sizes, expected):
    model = Varied(fn, **sizes)
    assert is_in_integers(sferic.jit(model, frozen=True, strict=True), model, *activations(4)) == expected


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        (lambda model: (model.codes.copy_(model.codes.flip(0)), model.scales.mul_(3)), True),
        (lambda model: model.scales[3, 1].fill_(torch.inf), True),
        (lambda model: model.zeros.add_(1), False),
        (lambda model: model.codes[5, 9:10].fill_(100), False),
    ],
)
def test_changed_weights_give_eagers_result(change, stays):
    model = Layer()
    jitted = sferic.jit(model, frozen=True, strict=True)
    assert is_in_integers(jitted, model, *activations(1))
    change(model)
    assert is_in_integers(jitted, model, *activations(1)) == stays


def test_torchaos_layers_share_a_kernel_and_pass_on_what_is_not_finite():
    quantization = pytest.importorskip("torchao.quantization")

    class Gated(nn.ModuleList):
        def forward(self, x):
            return F.silu(self[0](x)) * self[1](x)

    model = Gated([nn.Linear(256, 96), nn.Linear(256, 96, bias=False)])
    config = quantization.Int8DynamicActivationIntxWeightConfig(torch.int4, quantization.PerGroup(32))
    quantization.quantize_(model, config)
    jitted, x = sferic.jit(model, frozen=True, strict=True), torch.randn(1, 5, 256)
    x[0, 1, 7], x[0, 2, 0], x[0, 3] = torch.inf, torch.nan, 0
    assert is_in_integers(jitted, model, x)
    assert sum("quantized_mm" in name for name in ran_by(jitted, "c")) == 1
