import platform
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import check, ran_by

from sferic.executors.c import matmul
from sferic.executors.c.compiler import find_compiler


@pytest.fixture(params=["gcc", "clang"])
def always_chosen(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CC", request.param)
    if platform.machine() != "x86_64" or "__FMA__" not in find_compiler().identity:
        pytest.skip("the product is written for x86 processors with FMA")
    monkeypatch.setattr(matmul, "is_faster_here", lambda compiler: True)


@pytest.mark.parametrize(("rows", "columns", "length"), [(8, 8192, 128), (37, 1031, 1021), (300, 2729, 389)])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_products_of_odd_sizes(always_chosen, rows, columns, length, has_bias, is_transposed):
    def make_args():
        x = torch.randn(length, rows).t() if is_transposed else torch.randn(1, rows, length)
        return x, torch.randn(columns, length) / length**0.5, *[torch.randn(columns)] * has_bias

    jitted = check(F.linear, make_args, rtol=1e-5, atol=2e-5)
    assert ran_by(jitted, "c") == ["c_addmm" if has_bias else "c_mm"]


def test_small_weights_stay_with_torch(always_chosen):
    assert ran_by(check(F.linear, lambda: (torch.randn(64, 256), torch.randn(256, 256))), "torch") == [
        "linear"
    ]
