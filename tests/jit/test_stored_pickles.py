"""What a release pickled still loads. The files in `pickles` are named for the release, and never remade."""

import pickle
from pathlib import Path

import pytest
import torch
from helpers import assert_same, ran_by

import sferic


@pytest.fixture(scope="module")
def stored():
    """Jitted modules and functions by name, and an input with a dimension that is marked dynamic."""
    return pickle.loads(Path(__file__).with_name("pickles").joinpath("44f5842.pkl").read_bytes())


@pytest.mark.parametrize("name", ["module", "module with options", "module with a jitted forward"])
def test_modules(name, stored):
    module, x = stored[0][name], stored[1]
    linear = module[0]
    expected = torch.nn.functional.gelu(linear(x))
    assert_same(module(x), expected)
    assert_same(*(torch.autograd.grad(y.sum(), linear.weight) for y in (module(x), expected)))
    assert ran_by(module.forward if "forward" in name else module, "c")


def test_options(stored):
    options = stored[0]["module with options"].sferic_function.options
    assert (options.dynamic, options.functionalize, options.activation_memory_budget) == (True, False, 0.5)
    assert options.strict and options.verify and options.quantization == sferic.ActivationQuantization()


@pytest.mark.parametrize(
    ("name", "eager", "executor"),
    [("function", torch.nn.functional.silu, "c"), ("function with an executor", torch.sin, "own")],
)
def test_functions(name, eager, executor, stored):
    function = stored[0][name]
    for x in (stored[1], torch.randn(9, 4)):
        assert_same(function(x), eager(x))
    assert ran_by(function, executor) and sferic.stats(function).compiles == 1
