"""Each stated limit has a clear message, and below the limits the work of compiling grows linearly."""

import sys

import pytest
import scaling
import torch

import sferic
from sferic.ir.recording import recorder


def many_operations(x):
    for _ in range(200):
        x = x + 1
    return x


class Long(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: many_operations(x))


def many_branches(x):
    for _ in range(30):
        x = x + 1 if (x > 0).all() else x
    return x


@pytest.mark.parametrize(
    ("limit", "fn", "message"),
    [
        ("_MOST_OPERATIONS", many_operations, "more than 20 operations"),
        ("_MOST_OPERATIONS", lambda x: Long.apply(x), "more than 20 operations"),
        ("_MOST_VALUE_GUARDS", many_branches, "more than 20 values"),
    ],
)
def test_a_trace_that_is_too_long(monkeypatch, limit, fn, message):
    monkeypatch.setattr(recorder, limit, 20)
    x = torch.ones(2)
    with pytest.raises(sferic.UnsupportedError, match=rf"test_limits.py:\d+: .*{message}"):
        sferic.jit(fn, strict=True)(x)
    jitted = sferic.jit(fn)
    with pytest.warns(UserWarning, match=message) as caught:
        assert all(torch.equal(jitted(x), fn(x)) for _ in range(2))
    assert len(caught) == 1


class Nested:
    def __init__(self, depth):
        self.depth = depth

    @property
    def value(self):
        return Nested(self.depth - 1).value + 1 if self.depth else 0


def descend(depth):
    return descend(depth - 1) + 1 if depth else 0


@pytest.fixture
def deep_recursion_allowed():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(200_000)
    yield
    sys.setrecursionlimit(before)


def test_recursion_is_traced_as_deep_as_python_allows(deep_recursion_allowed):
    jitted = sferic.jit(lambda x: x + descend(5000) + Nested(2000).value, strict=True)
    assert jitted(torch.zeros(())) == 7000


def test_endless_recursion_raises_as_in_eager():
    with pytest.raises(RecursionError):
        sferic.jit(lambda x: x + descend(-1))(torch.zeros(()))


@pytest.mark.parametrize("name", ["training", "view_chain", "cache_writes", "branches"])
def test_ten_times_the_layers_take_at_most_twelve_times_the_function_calls(name):
    def function_calls(layers):
        return scaling.function_calls(scaling.first_call(name, layers))

    function_calls(2)
    assert function_calls(20) <= scaling.MOST_GROWTH * function_calls(2)
