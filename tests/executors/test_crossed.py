"""The fuzzer of crossed programs reaches what it claims to, and notices what goes wrong."""

import os
import random
import signal
import types

import pytest

pytest.importorskip("torchao")

from fuzzing.crossed import features, sweep
from fuzzing.crossed.programs import Builder, CrossedProgram
from fuzzing.crossed.settings import Settings
from fuzzing.programs import Step

import sferic
from sferic.executors.c import CExecutor, expressions

GROWING = [(1, 4), (1, 5, "bad labels"), (1, 400)]
WEIGHTS = {"head": "weight('int8', 40, 32, seed=0)", "layers": "weight('plain', 6, 32, 32, seed=0)"}


def program(*texts, calls=GROWING, **settings):
    """Each text is an expression of `{a}`, the step before."""
    names = ["x", *(f"v{i}" for i in range(len(texts)))]
    steps = [Step(v, f"{v} = {text.format(a=a)}", (a,), set()) for a, v, text in zip(names, names[1:], texts)]
    return CrossedProgram(WEIGHTS, steps, names[-1:], Settings(calls, **settings))


def failures(*programs, workers=1):
    found = {number: failure for number, _, failure, _ in sweep.verdicts(enumerate(programs), workers)}
    return [found[number] for number in range(len(programs))]


def test_eager_accepts_every_row():
    """A row with a mistake in it would be drawn again for ever, and its feature never tested."""
    for row in {row for group in (*features.TRAINING_STEPS, features.TOWERS) for row in group}:
        builder = Builder(random.Random(0), Settings([(2, 6)], mode="gradients"))
        builder.try_step(features.POINTWISE[0])  # a leaf could not be written to
        assert any(builder.try_step(row) or builder.steps[1:] for _ in range(10)), row


def test_eager_accepts_every_row_on_weights():
    for row in features.ON_WEIGHTS:
        builder = Builder(random.Random(0), Settings([(2, 6)]))
        builder.try_step(row)
        assert builder.steps, row


def test_a_seed_names_one_program():
    texts = [str(CrossedProgram.random(seed)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.parametrize(
    ("crossed", "reached"),
    [
        (
            program("({a} * 2)[:, -1:]", "F.linear({a}, head)", sizes="marked", threads=7),
            {"fused dequantizing products", "a trace used again at 80 times the length or more"},
        ),
        (
            program("checkpoint(tower, {a}, layers, use_reentrant=False)", mode="gradients", sizes="fixed"),
            {"product templates", "linked runs", "gradients"},
        ),
        (
            program("attend_by_hand({a}, {a})", calls=[(1, 9), (1, 400)], sizes="marked"),
            {"attention templates"},
        ),
        (program("{a}.tanh() + 1", mode="export", sizes="marked"), {"an export with kernels"}),
        (program("{a} + F.embedding(labels, layers[0, :16])"), {"an error", "C kernels with symbolic sizes"}),
        (program("F.linear({a}, layers[0].sin())", frozen=True), {"prepared copies"}),
    ],
    ids=["quantized", "checkpoint", "attention", "export", "error", "frozen"],
)
def test_what_ran_is_counted(crossed, reached):
    assert reached <= crossed.check()


def test_what_did_not_run_is_not_counted():
    assert program("{a}.tanh() + 1", calls=GROWING[:1]).check() == {"C kernels"}


def test_a_wrong_kernel_is_found_and_the_program_shrunk(monkeypatch):
    monkeypatch.setitem(expressions._FLOAT, "add", "{0} + {1} * 1.001f")
    wrong = program("{a} * 2", "{a} + 1", calls=GROWING[:2], width=64)
    (failure,) = failures(wrong)
    smallest, failure = sweep.shrunk(wrong, failure)
    assert "result 0: Tensor-likes are not close" in failure
    assert [step.text for step in smallest.steps] == ["v1 = x + 1"]
    assert smallest.settings == Settings(GROWING[1:2])


def test_a_gradient_that_is_slightly_wrong_is_found(monkeypatch):
    crossed = program("{a}.tril() - {a}.flip(1)", calls=GROWING[:1], mode="gradients")
    monkeypatch.setitem(expressions._FLOAT, "neg", "{0} * -1.001f")
    with pytest.raises(AssertionError, match="the gradient of x"):
        crossed.check()


def test_a_bug_that_sferic_works_round_is_a_failure(monkeypatch, internal_errors):
    def fails_on_symbolic_sizes(self, kernel, build=CExecutor.build):
        launcher = build(self, kernel)
        return 1 / 0 if kernel.numbers else launcher

    monkeypatch.setattr(CExecutor, "build", fails_on_symbolic_sizes)
    with pytest.raises(sferic.InternalErrorWarning, match="ZeroDivisionError"):
        program("{a}.flip(1) + 1", sizes="marked").check()
    internal_errors.clear()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_outlives_a_crash_and_a_hang(monkeypatch, workers):
    monkeypatch.setattr(sweep, "_PATIENCE", 1)
    programs = [types.SimpleNamespace(check=check) for check in (crash, signal.pause, set)]
    crashed, hung, passed = failures(*programs, workers=workers)
    assert crashed.startswith("The process ended with SIGKILL") and "its last words" in crashed
    assert hung.startswith("The process ended with SIGALRM") and "in _verdict" in hung
    assert passed is None


def crash():
    os.write(2, b"its last words")
    os.kill(os.getpid(), signal.SIGKILL)
