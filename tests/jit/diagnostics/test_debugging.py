"""Source lines, tracebacks, pdb, the profiler, `explain` and the progress line."""

import io
import os
import pdb
import sys
import time
import traceback

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.diagnostics import progress


def block(x, weight):
    hidden = x.tanh() + 1
    hidden[0] *= 2
    normed = F.layer_norm(hidden @ weight, (8,))
    return F.dropout(normed, 0.5).exp().t()


def line_of(fn, offset):
    return fn.__code__.co_filename, fn.__code__.co_firstlineno + offset


def inputs(requires_grad=False):
    return torch.randn(4, 8), torch.randn(8, 8, requires_grad=requires_grad)


def everything_in(bound_symbols):
    for bound in bound_symbols:
        if bound.sym.name not in ("return", "del"):
            yield bound
            yield from everything_in(bound.parts)


@pytest.mark.parametrize("options", [{}, {"activation_memory_budget": 0}, {"quantize_activations": True}])
def test_every_bound_symbol_keeps_its_line(options):
    jitted = sferic.jit(block, strict=True, **options)
    jitted(torch.randn(2048, 8, requires_grad=True), inputs(True)[1])
    lines = {line_of(block, offset) for offset in range(1, 5)}
    for trace in (*sferic.last_traces(jitted), *sferic.last_backward_traces(jitted)):
        strays = [bound for bound in everything_in(trace.bound_symbols) if bound.location not in lines]
        assert not strays, trace.origin
    backward = {b.sym.name: b.location for b in sferic.last_backward_traces(jitted)[0].bound_symbols}
    assert backward["tanh_backward"] == line_of(block, 1)
    assert backward["native_layer_norm_backward"] == line_of(block, 3)


def two_results(x):
    shifted = x + 1
    squashed = shifted.tanh()
    return shifted, squashed


@pytest.mark.parametrize("executor", ["c", "triton"])
def test_kernel_knows_the_source_of_its_outputs_and_lines(executor):
    pytest.importorskip("triton") if executor == "triton" else None
    for _ in range(2):  # the second kernel is the first one's, planned for other proxies
        jitted = sferic.jit(two_results, executors=[executor], strict=True)
        jitted(torch.randn(9))
        kernel = sferic.last_traces(jitted)[-1].bound_symbols[0]
        sources = {result.name: kernel.source_of(result).location for result in kernel.results}
        assert sources == {"shifted": line_of(two_results, 1), "squashed": line_of(two_results, 2)}
        listing = kernel.sym.executor.listing(kernel)
        assert [text for text, _ in listing] == kernel.sym.fn.source.splitlines()
        assert {part.location for text, part in listing if "tanh" in text} == {line_of(two_results, 2)}


def test_traceback_shows_the_line_of_the_trace():
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("fragile", fn=lambda x: 1 / 0, replaces=torch.Tensor.tanh)
    with pytest.raises(ZeroDivisionError) as caught:
        sferic.jit(two_results, executors=[mine])(torch.randn(3))
    shown = "".join(traceback.format_exception(caught.value))
    assert "squashed = fragile(shifted)" in shown and "{}:{}".format(*line_of(two_results, 2)) in shown


def test_pdb_steps_through_a_trace():
    jitted, x = sferic.jit(two_results, executors=[], strict=True), torch.zeros(2)
    jitted(x)
    commands = io.StringIO("next\nlonglist\np shifted\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=(output := io.StringIO()), nosigint=True, readrc=False)
    function, tracer = sferic.last_traces(jitted)[-1].compile().function, sys.gettrace()
    try:
        debugger.runcall(function, x)
    finally:
        sys.settrace(tracer)
    assert "-> squashed = shifted.tanh()" in output.getvalue()
    assert "def computation(x):" in output.getvalue() and "tensor([1., 1.])" in output.getvalue()


def kernels_of(*traces):
    return [b.sym for trace in traces for b in trace.bound_symbols if b.sym.name.startswith("c_")]


def python_calls(fn, *args):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_filename))
    try:
        fn(*args)
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("is_compiled_before", [False, True])
def test_profiler_shows_kernels_by_name_and_leaves_nothing_behind(is_compiled_before):
    jitted, args = sferic.jit(block, strict=True), inputs(True)
    if is_compiled_before:
        jitted(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        jitted(*args).sum().backward()
    kernels = kernels_of(sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1])
    shown = [event.name for event in profile.events() if event.name.startswith("sferic::")]
    assert kernels and sorted(shown) == sorted(f"sferic::{kernel.name}" for kernel in kernels)
    hooks = ("observing", "profiler", "verification", "stopwatch", "progress", "report")
    assert not [name for name in python_calls(jitted, *args) if any(hook in name for hook in hooks)]
    assert sferic.stats(jitted).compiles == 1


def test_explain_says_why_operations_are_left_to_torch():
    picky = sferic.OperatorExecutor("picky")
    picky.register_operator("big_mm", fn=torch.mm, replaces=torch.ops.aten.mm, checker=lambda a, b: False)
    jitted = sferic.jit(block, executors=[picky, "c"], strict=True)
    jitted(*inputs())
    text = sferic.explain(jitted)
    assert "1 x matmul at {}:{}".format(*line_of(block, 3)) in text
    assert "picky: the checker of big_mm declined; c: `mm` has no form as loops" in text
    assert "draws random numbers" in text
    assert all(stage in text for stage in ("s tracing", "s claiming and fusing", "s building for c"))


def test_explain_says_why_kernels_stay_apart():
    def f(x):
        early = x.sin()
        ordered = early.sort(0).values
        return (early * 2) / (early * 2).sum(0).exp().sum(), ordered + 1

    jitted = sferic.jit(f, strict=True)
    jitted(torch.randn(300, 300))
    text = sferic.explain(jitted)
    assert "`sort` at {}:{} needs its result".format(*line_of(f, 2)) in text
    assert "more than one pass over memory" in text


def test_explain_names_the_guard_behind_each_compilation():
    settings = {"mode": "plain"}

    def f(x, scale):
        return x.sin() if settings["mode"] == "plain" else x * len(scale)

    jitted = sferic.jit(f, strict=True)
    jitted(torch.randn(3), "a")
    jitted(torch.randn(3).double(), "a")
    jitted(torch.randn(3, 3).double(), "a")
    settings["mode"] = "scaled"
    jitted(torch.randn(3), "a")
    reasons = [line for line in sferic.explain(jitted).splitlines() if line.startswith("Compilation")]
    expected = ("first call", "dtype", "shape", "settings['mode']")
    assert all(word in reason for word, reason in zip(expected, reasons, strict=True)), reasons


def test_explain_blames_the_version_that_comes_closest():
    names = ["sin"]
    jitted = sferic.jit(lambda x: getattr(x, names[0])(), dynamic=False, executors=[])
    jitted(torch.randn(3)), jitted(torch.randn(4))
    names[0] = "cos"
    jitted(torch.randn(3))
    assert "names[0] == 'sin'" in sferic.explain(jitted).splitlines()[3]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_compilation_shows_progress_on_a_terminal(monkeypatch, is_terminal):
    class Slow(sferic.OperatorExecutor):
        def finish(self, claimed):
            deadline = time.monotonic() + (20 if is_terminal else 0.2)
            while "building for slow" not in screen.getvalue() and time.monotonic() < deadline:
                time.sleep(0.01)

    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setitem(os.environ, "TERM", "xterm")
    sferic.jit(two_results, executors=[Slow("slow")])(torch.randn(3))
    if is_terminal:
        assert "Sferic is compiling two_results" in screen.getvalue()
        assert "building for slow" in screen.getvalue() and screen.getvalue().endswith("\r\x1b[K")
    else:
        assert screen.getvalue() == ""
