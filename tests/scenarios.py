"""Differential tests for programs with state.

A scenario takes `jit`, wraps what it likes, changes the world between calls and returns what it saw.
It runs once with a `jit` that does nothing, and once with Sferic's.
"""

import warnings

import torch
from helpers import assert_same, verify_traces

import sferic


def vector():
    return torch.randn(4)


def _compare(scenario, strict):
    made = []

    def jit(fn):
        made.append(sferic.jit(fn, executors=["torch"], strict=strict))
        return made[-1]

    torch.manual_seed(0)
    expected = scenario(lambda fn: fn)
    assert expected is not None, "the scenario observes nothing"
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sferic runs")
        assert_same(scenario(jit), expected)
    return made


def traces(scenario):
    """Decorates a scenario that must agree with eager under `strict=True`."""

    def test():
        compiled = [fn for fn in _compare(scenario, strict=True) if sferic.stats(fn).compiles]
        assert compiled
        assert any(sferic.stats(fn).hits for fn in compiled), "no call was served from the cache"
        for fn in compiled:
            verify_traces(fn)

    return test


def falls_back(reason):
    """Decorates a scenario that must agree with eager by running eagerly, and give this reason."""

    def decorate(scenario):
        def test():
            given = [each for fn in _compare(scenario, strict=False) for each in sferic.stats(fn).fallbacks]
            assert any(reason in each for each in given), given

        return test

    return decorate


def between(jitted, *changes, watch=lambda: None):
    """Call twice on new values, and twice more after each change. Returns each result with `watch()`."""
    seen = []
    for change in (lambda: None, *changes):
        change()
        seen += [(jitted(vector()), watch()) for _ in range(2)]
    return seen
