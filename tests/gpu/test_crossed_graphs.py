"""The fuzzer's crossed programs on fake CUDA graphs. GRAPH_SEEDS=0:300 draws more of them."""

import dataclasses
import functools
import os
import types

import pytest
import torch

pytest.importorskip("torchao")
from fake_graphs import FakeCuda
from fuzzing.crossed.programs import CrossedProgram

import sferic
from sferic.runtime.graphs import program, runner

USUAL_SEEDS = range(3)
SEEDS = range(*map(int, given.split(":"))) if (given := os.environ.get("GRAPH_SEEDS")) else USUAL_SEEDS


@pytest.mark.skipif(torch.cuda.is_available(), reason="the programs are for the CPU")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_crossed_program_gives_eagers_results_when_it_is_replayed(seed, monkeypatch):
    cuda, drawn = FakeCuda(monkeypatch), CrossedProgram.random(seed)
    monkeypatch.setattr(sferic, "jit", functools.partial(sferic.jit, executors=["torch"], cuda_graphs=True))
    for module in program, runner:  # a graph may step aside
        monkeypatch.setattr(module, "warnings", types.SimpleNamespace(warn=lambda *args, **kwargs: None))
    # A replay of the fake cannot raise in the place of a bad index, as a GPU would not either.
    calls = [call[:2] for call in drawn.settings.calls[:2] for _ in range(4)]
    mode = drawn.settings.mode.replace("export", "no_grad")
    settings = dataclasses.replace(drawn.settings, calls=calls, mode=mode, stored=False, threads=1)
    dataclasses.replace(drawn, settings=settings).check()
    assert cuda.replays or seed not in USUAL_SEEDS
