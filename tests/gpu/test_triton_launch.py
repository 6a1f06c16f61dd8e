"""The path from a call to the CUDA driver, which here is a fake."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import check, ran_by

import sferic

pytest.importorskip("triton")
from fake_driver import OnFakeGpu

from sferic.executors.triton import blocks, expressions, tuning


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Small kernels get several candidates, and the last is always the fastest. Lists each round's size."""
    rounds = []

    def milliseconds(launches, device):
        rounds.append(len(launches))
        return [(launch(), 1 / position)[1] for position, launch in enumerate(launches, 1)]

    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(blocks, "_LEAST_TUNED", 0)
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    return rounds


def swiglu(x, y):
    return F.silu(x) * y


def pair():
    return torch.randn(4096), torch.randn(4096)


def test_kernels_run_without_tritons_python_entry(driver, monkeypatch):
    def fn(table, ids, keep, scale):
        rows = F.embedding(ids, table).masked_fill(keep, 0) * scale.float()
        return rows.softmax(-1), rows.sum(0)

    def arguments():
        scale = torch.randn(48).to(torch.float8_e4m3fn)
        return torch.randn(9, 48), torch.randint(9, (70,)), torch.rand(48) > 0.5, scale

    monkeypatch.delattr("triton.JITFunction.run")
    jitted = check(fn, arguments, [OnFakeGpu()])
    assert not ran_by(jitted, "torch")
    assert len(driver.launches) == 3 * len(driver.compiled) > 0
    assert not any(compiled.metadata.enable_fp_fusion for _, compiled in driver.compiled)
    assert any("__assertfail" in compiled.asm["ptx"] for _, compiled in driver.compiled)


def test_a_launch_goes_to_the_tensors_device_and_its_current_stream(driver):
    jitted = sferic.jit(swiglu, executors=[OnFakeGpu(index=1)], strict=True)
    for current, stream in (0, 7), (1, 2**40):
        driver.device, driver.streams[1] = current, stream
        torch.testing.assert_close(jitted(*(args := pair())), swiglu(*args))
        assert driver.launches[-1][1:] == (1, stream)
        assert driver.device == current


def test_an_unaligned_tensor_gets_code_that_does_not_assume_alignment(driver):
    jitted, memory = sferic.jit(swiglu, executors=[OnFakeGpu()], strict=True), torch.randn(4100)
    for start in 0, 1, 4, 3:
        x, y = memory[start : start + 4096], torch.randn(4096)
        torch.testing.assert_close(jitted(x, y), swiglu(x, y))
    assert sferic.stats(jitted).compiles == 1
    assert [sum(launch.request.variant.aligned) for launch in driver.launches] == [3, 2, 3, 2]
    assert len(driver.compiled) == 2


def test_code_stays_loaded_for_as_long_as_it_can_be_launched(driver):
    jitted = check(swiglu, pair, [OnFakeGpu()])
    code = weakref.ref(driver.compiled.pop()[1])
    gc.collect()
    assert ran_by(jitted, "triton") and code() is not None
    code().module = None  # so that it does not outlive the fake driver as loaded


def test_the_fastest_candidate_is_kept_and_remembered_on_disk(driver, timings, tmp_path):
    check(swiglu, pair, [OnFakeGpu()])
    fastest = driver.launches[-1].request.function.candidates[-1]
    assert timings == [3] and [launch.request.blocks for launch in driver.launches[-3:]] == [fastest] * 3

    check(swiglu, pair, [OnFakeGpu()])
    assert timings == [3] and driver.launches[-1].request.blocks == fastest
    assert len(driver.compiled) == 3 + 1

    (record,) = (tmp_path / "triton").iterdir()
    record.write_bytes(b"\xff damaged")
    check(swiglu, pair, [OnFakeGpu()])
    assert timings == [3, 3] and record.read_text() == repr(fastest)


def projection(x, weight):
    return F.linear(x, weight).sin()


def attention(q, k):
    return ((q @ k.mT).tanh().softmax(-1) @ k).sin()


CONTESTED = {projection: ((1, 48), (64, 48)), attention: ((2, 16, 16), (2, 32, 16))}


@pytest.mark.parametrize("fn", CONTESTED)
@pytest.mark.parametrize("winner", [0, 1], ids=["the kernel", "torch"])
def test_the_faster_of_a_kernel_and_torchs_library_is_kept_and_remembered(
    driver, timings, monkeypatch, fn, winner
):
    def milliseconds(launches, device):
        before = len(driver.launches)
        launches[-1]()
        if is_contest := len(driver.launches) == before:  # the last one is torch
            contests.append(len(launches))
        return [1 + (i != winner * is_contest) for i in range(len(launches))]

    def libraries():
        jitted = check(
            fn, lambda: [torch.randn(shape) for shape in CONTESTED[fn]], [OnFakeGpu()], atol=1e-4, rtol=1e-4
        )
        assert ran_by(jitted, "triton")
        return ran_by(jitted, "torch")

    contests = []
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    assert [bool(libraries()) for _ in range(2)] == [bool(winner)] * 2 and contests == [2]
    monkeypatch.setenv("SFERIC_AUTOTUNE", "0")
    assert not libraries()


def test_a_contest_with_symbolic_sizes_serves_later_ones(driver, timings):
    jitted = sferic.jit(attention, executors=[OnFakeGpu()], strict=True)
    for length in 32, 48, 400:
        q, k = torch.randn(2, 16, 16), torch.randn(2, length, 16)
        sferic.mark_dynamic(k, 1)
        torch.testing.assert_close(jitted(q, k), attention(q, k))
    assert sferic.stats(jitted).compiles == 1 and len(ran_by(jitted, "torch")) >= 2


def test_nothing_is_timed_during_a_capture_but_later(driver, timings):
    jitted, driver.is_capturing = sferic.jit(swiglu, executors=[OnFakeGpu()], strict=True), True
    torch.testing.assert_close(jitted(*(args := pair())), swiglu(*args))
    assert timings == [] and len(driver.launches) == 1
    driver.is_capturing = False
    jitted(*args)
    assert timings == [3]


@pytest.mark.parametrize("how", ["environment", "determinism"])
def test_tuning_can_be_turned_off(driver, timings, monkeypatch, how):
    if how == "environment":
        monkeypatch.setenv("SFERIC_AUTOTUNE", "0")
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check(swiglu, pair, [OnFakeGpu()])
    assert timings == [] and len(driver.compiled) == 1


def test_determinism_sets_a_tuned_choice_aside(driver, timings, monkeypatch):
    jitted = check(swiglu, pair, [OnFakeGpu()])
    candidates = driver.launches[-1].request.function.candidates
    for is_on, expected in (True, candidates[0]), (False, candidates[-1]):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda is_on=is_on: is_on)
        jitted(*pair())
        assert driver.launches[-1].request.blocks == expected


def test_blocks_that_need_too_much_shared_memory_are_passed_over(driver, timings):
    driver.most_shared_bytes.value = 4096
    check(lambda x: x.t().contiguous() + 1, lambda: [torch.randn(128, 128)], [OnFakeGpu()])
    fitting = [request for request, compiled in driver.compiled if compiled.metadata.shared <= 4096]
    assert 0 < len(fitting) < len(driver.compiled)
    assert all(launch.request in fitting for launch in driver.launches)


def test_a_kernel_that_does_not_compile_leaves_its_work_to_torch(driver, monkeypatch):
    monkeypatch.setitem(expressions._FLOAT, "mul", "tl.no_such_function({0}, {1})")
    with pytest.warns(UserWarning, match="(?s)could not be compiled.*no_such_function"):
        jitted = check(swiglu, pair, [OnFakeGpu()])
    assert ran_by(jitted, "torch") == ["silu", "mul"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the driver starts")
def test_a_driver_that_does_not_start_leaves_the_work_to_torch():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jitted = check(swiglu, pair, [OnFakeGpu()])
    assert ["did not start" in str(warning.message) for warning in caught] == [True]
    assert ran_by(jitted, "torch") == ["silu", "mul"]


def test_asking_for_triton_where_it_is_missing_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("sferic.executors.triton.executor._is_installed", lambda: False)
    with pytest.raises(RuntimeError, match="pip install triton"):
        sferic.jit(swiglu, executors=["triton"])


def test_updates_of_one_shape_are_one_launch_with_wide_accesses(driver):
    def halve(xs, ys):
        torch._foreach_lerp_(xs, ys, 0.5)

    check(halve, lambda: tuple([torch.randn(4096) for _ in range(5)] for _ in range(2)), [OnFakeGpu()])
    assert len(driver.launches) == 3  # one for each call
    assert driver.compiled[-1][1].asm["ptx"].count(".global.v4") == 3
