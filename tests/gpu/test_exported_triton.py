"""An export's Triton kernels go through the real compiler, loader and launcher, to the fake driver."""

import pytest
import torch
from helpers import assert_same

import sferic


def fn(x, weight):
    return (x * weight).softmax(-1), x.exp().sum()


def load_on_fake_gpu(folder, driver, monkeypatch):
    import triton

    from sferic.executors.triton.compiling import Request
    from sferic.executors.triton.function import Blocks, Variant

    functions, compile_source = [request.function for request, _ in driver.compiled], triton.compile

    def compile_and_note(source, options):
        """The driver must be told which function a launch is of."""
        function = next(f for f in functions if f.source.strip() == source.fn.src.strip())
        rows, columns, stages, index = source.constants.values()
        aligned = tuple((i,) in source.attrs for i in range(len(function.likely_variant.aligned)))
        blocks, variant = (
            Blocks(rows, columns, options["num_warps"], stages),
            Variant(index.is_int64(), aligned),
        )
        driver.compiled.append(
            (Request(function, blocks, variant, None), compile_source(source, options=options))
        )
        return driver.compiled[-1][1]

    monkeypatch.setattr(triton, "compile", compile_and_note)
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # the fake has one current device for all threads
    return sferic.load(folder)


def test_exported_kernels_launch(driver, tmp_path, monkeypatch):
    from fake_driver import OnFakeGpu

    x, weight = torch.randn(6, 64), torch.randn(64)
    sferic.export(sferic.jit(fn, [OnFakeGpu(1)], dynamic=True), (x, weight), tmp_path)
    loaded = load_on_fake_gpu(tmp_path, driver, monkeypatch)
    for x in (torch.randn(6, 64), torch.randn(9 * 64 + 1)[1:].view(9, 64)):
        driver.launches.clear()
        assert_same(loaded(x, weight), fn(x, weight))
        assert {launch.device for launch in driver.launches} == {1} and driver.device == 0


def test_interpreted_kernels_are_left_to_torch(tmp_path):
    pytest.importorskip("triton")
    args = torch.randn(6, 64), torch.randn(64)
    sferic.export(sferic.jit(fn, ["triton"]), args, tmp_path)
    with pytest.warns(UserWarning, match="need its interpreter"):
        loaded = sferic.load(tmp_path)
    assert_same(loaded(*args), fn(*args))
