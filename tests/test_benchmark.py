"""The benchmark's own logic. Nothing here is timed, and no engine is needed."""

import bench
import engines
import pytest
import torch
import workloads
from bench_report import EAGER, OURS, print_group
from epilogues import EPILOGUES

import sferic


def names(chosen):
    return [workload.name for workload in chosen]


def test_lines_are_chosen_by_group_or_by_name():
    assert len(workloads.BY_NAME) == len(workloads.WORKLOADS)
    assert names(workloads.matching(["epilogues"])) == list(EPILOGUES)
    assert names(workloads.matching(["resnet_float32", "autocast"])) == ["llama_autocast", "resnet_float32"]
    assert {w.dtype for w in workloads.matching(["engines"])} == {"float32", "bfloat16"}


def test_missing_engines_are_skipped_with_one_line(monkeypatch, capsys):
    monkeypatch.setattr(engines, "are_installed", lambda: False)
    assert names(bench.runnable_here(workloads.matching(["engines", "gpt2"]), "cpu")) == ["gpt2"]
    [line] = capsys.readouterr().out.splitlines()
    assert "make engines" in line


def test_an_export_is_reused_only_for_the_same_weights_and_shapes():
    model, (x,) = workloads.load("conv2d_relu_bias")
    path = engines.export_path(model, (x,))
    assert engines.export_path(*workloads.load("conv2d_relu_bias")) == path
    assert engines.export_path(model, (x[:1],)) != path
    model.first.bias.data += 1
    assert engines.export_path(model, (x,)) != path


def test_a_group_is_measured_against_the_faster_engine_of_each_line(capsys):
    def row(*seconds):
        contenders = EAGER, OURS, engines.ONNX_RUNTIME, engines.OPENVINO
        return {name: {"seconds": s} for name, s in zip(contenders, seconds, strict=True)}

    print_group("engines", {"ahead": row(9, 1, 8, 10), "behind": row(8, 2, 3, 1)})
    printed = capsys.readouterr().out
    assert "| 9.00x | 8.00x |" in printed and "| 4.00x | 0.50x |" in printed
    assert "| 6.00x | 2.00x |" in printed
    assert "The worst line is behind, at 0.50x over the faster engine." in printed


@pytest.mark.parametrize("name", ["conv2d_group_norm_max_pool", "linear_batch_norm_swish"])
def test_the_check_passes_a_right_result_and_fails_a_wrong_one(name):
    model, (x,) = workloads.load(name)
    with torch.no_grad():
        expected = model(x[:2])
        bench.check(OURS, sferic.jit(model, strict=True)(x[:2]), expected, 1e-4)
        model.others[0].reset_parameters()
        with pytest.raises(AssertionError, match=engines.OPENVINO):
            bench.check(engines.OPENVINO, model(x[:2]), expected, 1e-4)
