"""Another package's executor can write its launches with the toolkit's Launcher."""

import gc
import inspect
import linecache
import sys

import pytest
import torch
from helpers import assert_same, ran_by

import sferic
from sferic.executors.toolkit import Launcher, composite, define_function


class Sines(sferic.executors.FusionExecutor):
    """Its kernel notes the two frames above it."""

    takes_symbolic_sizes = True

    def __init__(self):
        super().__init__("sines")
        self.callers = []

    def can_fuse(self, bound):
        return bound.sym.fn is torch.ops.aten.sin.default

    def kernel(self, x, out):
        self.callers = sys._getframe(1).f_code, sys._getframe(2).f_code
        torch.sin(x, out=out)

    def fuse(self, region):
        (x,), (out,), (bound,) = region.inputs, region.outputs, region.bound_symbols
        launcher = Launcher([x], x.device, source="out = sin(x)")
        launcher.namespace["kernel"] = self.kernel
        launcher.check(x)
        launcher.allocate(out, "out")
        launcher.add(f"kernel({launcher.names[x]}, out)")
        launcher.define("out")
        symbol = launcher.symbol("sine", self)
        return [composite(symbol, [x, *launcher.numbers], {}, out, [bound], mode=bound.mode)]


def fn(x):
    return (x.t() * 2).sin() + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_trace_calls_the_launchers_function_with_no_frame_between(dynamic):
    executor = Sines()
    jitted = sferic.jit(fn, [executor], strict=True, dynamic=dynamic)
    for shape in [(3, 5), (300, 70) if dynamic else (3, 5)]:
        x = torch.randn(shape)
        assert_same(jitted(x), fn(x))
    assert ran_by(jitted, "sines") == ["sine"] and sferic.stats(jitted).compiles == 1
    (launcher,) = (b.sym.fn for b in sferic.last_traces(jitted)[-1].bound_symbols if b.sym.name == "sine")
    assert launcher.source == "out = sin(x)" and bool(launcher.numbers) == dynamic
    nearest, above = executor.callers
    assert nearest is launcher.function.__code__
    assert " = sine(" in "".join(linecache.getlines(above.co_filename))
    assert "kernel(in0, out)" in inspect.getsource(launcher.function)


def test_generated_source_is_known_for_as_long_as_its_function_lives():
    source = "def twice(x):\n    return factor * x\n"
    twice = define_function(source, "example", {"factor": 2})
    filename = twice.__code__.co_filename
    assert twice(4) == 8 and inspect.getsource(twice) == source
    del twice
    gc.collect()
    assert filename not in linecache.cache
