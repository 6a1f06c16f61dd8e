"""Frozen codes of four bits that are stored a byte each are repacked."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch import nn

import sferic


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Quantized(nn.Module):
    def __init__(self, low, high, dtype=torch.int8, length=128, shows_codes=False):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(low, high + 1, (48, length), dtype=dtype))
        self.zeros = nn.Buffer(torch.zeros(48, length // 8, 1, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(48, length // 8, 1) / 64)
        self.shows_codes = shows_codes

    def forward(self, x):
        weight = (self.codes.view(48, -1, 8).float() - self.zeros) * self.scales
        return F.linear(x, weight.view(48, -1)), self.codes[:2] if self.shows_codes else None


def compare(jitted, model, x):
    """Returns whether the call read packed codes."""
    assert_same(jitted(x), model(x), rtol=1e-5, atol=1e-5)
    assert ran_by(jitted, "c")
    verify_traces(jitted)
    return "pack_codes" in str(sferic.last_traces(jitted)[-1].preparation)


@pytest.fixture(autouse=True)
def _no_room_for_expanded_weights(monkeypatch):
    """As for weights of a real size."""
    monkeypatch.setattr("sferic.ir.passes.hoisting._SPARE_BYTES", 0)


@pytest.mark.parametrize(
    ("arguments", "is_packed"),
    [
        ((-8, 7), True),
        ((0, 15), True),
        ((0, 15, torch.uint8), True),
        ((-8, 8), False),
        ((-8, 7, torch.int8, 136), False),
        ((-8, 7, torch.int8, 128, True), False),
    ],
)
def test_codes_are_packed_where_they_fit(arguments, is_packed):
    model = Quantized(*arguments)
    jitted, length = sferic.jit(model, frozen=True, strict=True), model.codes.shape[1]
    assert compare(jitted, model, torch.randn(1, length)) == is_packed
    for rows in (2, 3, 400):
        compare(jitted, model, torch.randn(rows, length))
    assert not compare(sferic.jit(model, strict=True), model, torch.randn(1, length))


@pytest.mark.parametrize(
    ("change", "stays_packed", "compiles"),
    [
        (lambda model: model.codes.copy_(model.codes.flip(0)), True, 1),
        (lambda model: model.codes.add_(8), True, 2),
        (lambda model: model.zeros.add_(1), True, 2),
        (lambda model: model.codes[5, 9:10].fill_(100), False, 2),
    ],
    ids=["other codes", "unsigned codes", "zero points", "a wide code"],
)
def test_changed_weights_give_eagers_result(change, stays_packed, compiles):
    model = Quantized(-8, 7)
    jitted = sferic.jit(model, frozen=True, strict=True)
    assert compare(jitted, model, torch.randn(1, 128))
    change(model)
    for _ in range(2):
        assert compare(jitted, model, torch.randn(1, 128)) == stays_packed
    assert sferic.stats(jitted).compiles == compiles


def test_torchaos_int4():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(256, 96))
    quantization.quantize_(model, quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)))
    jitted = sferic.jit(model, frozen=True, strict=True)
    for _ in range(2):
        assert compare(jitted, model, torch.randn(1, 256))
