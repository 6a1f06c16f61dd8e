"""An export's Triton kernels go through the real compiler, loader and launcher, to the fake driver."""

import pytest
import torch
from helpers import assert_same

import sferic


def fn(x, weight):
    return (x * weight).softmax(-1), x.exp().sum()


def test_exported_kernels_launch(driver, tmp_path, monkeypatch):
    from fake_driver import OnFakeGpu, load_on_fake_gpu

    x, weight = torch.randn(6, 64), torch.randn(64)
    sferic.export(sferic.jit(fn, [OnFakeGpu(1)], dynamic=True), (x, weight), tmp_path)
    loaded = load_on_fake_gpu(tmp_path, driver, monkeypatch)
    for x in (torch.randn(6, 64), torch.randn(9 * 64 + 1)[1:].view(9, 64)):
        driver.launches.clear()
        assert_same(loaded(x, weight), fn(x, weight))
        assert {launch.device for launch in driver.launches} == {1} and driver.device == 0


def test_a_kernel_whose_parsing_fails_once_is_built_again(driver, tmp_path, monkeypatch):
    import triton
    from fake_driver import OnFakeGpu, load_on_fake_gpu

    def jit(function, jit=triton.jit):
        if failures:
            raise failures.pop()
        return jit(function)

    args, failures = (
        (torch.randn(6, 64), torch.randn(64)),
        [SystemError("AST constructor recursion depth mismatch")],
    )
    sferic.export(sferic.jit(fn, [OnFakeGpu()]), args, tmp_path)
    monkeypatch.setattr(triton, "jit", jit)
    assert load_on_fake_gpu(tmp_path, driver, monkeypatch).uses_kernels and not failures


def test_interpreted_kernels_are_left_to_torch(tmp_path):
    pytest.importorskip("triton")
    args = torch.randn(6, 64), torch.randn(64)
    sferic.export(sferic.jit(fn, ["triton"]), args, tmp_path)
    with pytest.warns(UserWarning, match="need its interpreter"):
        loaded = sferic.load(tmp_path)
    assert_same(loaded(*args), fn(*args))
