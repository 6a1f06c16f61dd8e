"""Threads that compile side by side, and the switch that stops compiling."""

import contextlib
import gc
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same

import sferic
from sferic.executors.c.executor import CExecutor

PATIENCE = 60


class Slow(CExecutor):
    """Its first build lasts until the test lets it go."""

    def __init__(self):
        super().__init__()
        self.is_building, self.may_finish = threading.Event(), threading.Event()

    def finish(self, claimed):
        if not self.is_building.is_set():
            self.is_building.set()
            assert self.may_finish.wait(PATIENCE)
        super().finish(claimed)


def chain(x):
    return (x * 2).relu() + 1


@contextlib.contextmanager
def while_building(x):
    executor = Slow()
    jitted = sferic.jit(chain, [executor], strict=True)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(jitted, x)
        try:
            assert executor.is_building.wait(PATIENCE)
            yield jitted
            assert not result.done()
        finally:
            executor.may_finish.set()
    assert_same(result.result(), chain(x))


def test_a_build_holds_up_no_other_function():
    x, thresholds = torch.randn(8), gc.get_threshold()
    with while_building(x):
        other = sferic.jit(chain, ["c"], strict=True)
        for _ in range(3):
            assert_same(other(x), chain(x))
        assert sferic.last_traces(other)[-1].bound_symbols[0].sym.executor.name == "c"
    assert gc.get_threshold() == thresholds


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_can_compile_what_its_parent_was_building():
    x = torch.randn(8)
    with while_building(x) as jitted:
        if not (child := os.fork()):
            try:
                threading.Timer(PATIENCE / 2, os._exit, [2]).start()
                os._exit(int(not torch.equal(jitted(x), chain(x))))
            finally:
                os._exit(3)
        assert os.waitpid(child, 0)[1] == 0


def test_threads_compile_each_function_once():
    def train(jitted, seed):
        x = torch.linspace(-1, seed, 6, requires_grad=True)
        return torch.autograd.grad(jitted(x).sum(), x)

    functions = [chain, lambda x: x.sin() * x, lambda x: x.softmax(0) * x]
    jitted = [sferic.jit(fn, ["torch"], strict=True) for fn in functions]
    filters = list(warnings.filters)
    with ThreadPoolExecutor(9) as pool:
        results = list(pool.map(train, jitted * 3, range(9)))
    assert_same(results, list(map(train, functions * 3, range(9))))
    assert [sferic.stats(fn).compiles for fn in jitted] == [1, 1, 1]
    assert warnings.filters == filters


@pytest.fixture
def set_compiling():
    yield sferic.set_compiling
    sferic.set_compiling(True)


def test_an_unknown_call_runs_eagerly_while_compiling_is_off(set_compiling):
    jitted, known, unknown = sferic.jit(chain, ["torch"]), torch.randn(4), torch.randn(2, 2)
    jitted(known)
    set_compiling(False)
    with pytest.warns(UserWarning, match="compiling is switched off") as caught:
        for x in (known, unknown, unknown, known):
            assert_same(jitted(x), chain(x))
    assert (sferic.stats(jitted).compiles, sferic.stats(jitted).hits, len(caught)) == (1, 2, 1)
    set_compiling(True)
    assert_same(jitted(unknown), chain(unknown))
    assert sferic.stats(jitted).compiles == 2


def test_an_unknown_branch_writes_once_while_compiling_is_off(set_compiling):
    def step(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else x * 3

    jitted, x = sferic.jit(step, ["torch"]), torch.full((2,), -5.0)
    jitted(torch.ones(2))
    set_compiling(False)
    with pytest.warns(UserWarning, match="compiling is switched off"):
        assert (jitted(x).tolist(), x.tolist()) == ([-12, -12], [-4, -4])


def test_strict_raises_while_compiling_is_off(set_compiling):
    set_compiling(False)
    with pytest.raises(sferic.UnsupportedError, match="compiling is switched off"):
        sferic.jit(chain, strict=True)(torch.ones(2))
    with pytest.raises(TypeError, match="True or False, got 0"):
        set_compiling(0)
