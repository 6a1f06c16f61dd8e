"""A trace prints as the Python that runs."""

import re
import time

import pytest
import torch
from helpers import assert_same, check
from int8_weight import quantize
from scenarios import vector
from torch import nn

import sferic


def example(a, b):
    hidden = torch.mul(a, 2)
    return torch.add(torch.sin(hidden), b)


def traces_of_example(executors=("torch",)):
    return sferic.last_traces(check(example, lambda: torch.randn(2, 2, 2).unbind(), executors=executors))


def test_form_and_names():
    lines = [line.strip() for line in str(traces_of_example()[0]).splitlines()]
    assert lines[1:] == [
        "def computation(a, b):",
        '# a: "cpu f32[2, 2]"',
        '# b: "cpu f32[2, 2]"',
        'hidden = torch.mul(a, 2)  # hidden: "cpu f32[2, 2]"',
        't0 = torch.sin(hidden)  # t0: "cpu f32[2, 2]"',
        't1 = torch.add(t0, b)  # t1: "cpu f32[2, 2]"',
        "return t1",
    ]


def test_each_trace_names_the_pass_that_made_it():
    origins = [str(trace).splitlines()[0] for trace in traces_of_example()]
    assert origins[0] == "# Made by the interpreter"
    assert len(set(origins)) == len(origins) and all(origin.startswith("# ") for origin in origins)


def test_del_follows_the_last_use():
    text = str(traces_of_example()[-1])
    assert re.search(r"torch.sin\(hidden\).*\n +del hidden\n.*torch.add\(t0, b\).*\n +del .*t0", text)


def test_printed_text_and_every_stage_compute_the_same():
    a, b = torch.randn(2, 2, 2)
    traces, namespace = traces_of_example(None), {"torch": torch}
    exec(str(traces[0]), namespace)
    for fn in (namespace["computation"], *(trace.python_callable() for trace in traces)):
        assert_same(fn(a, b), example(a, b))


def test_first_trace_runs_on_its_own_proxies():
    trace = traces_of_example()[0]
    with sferic.detached_trace() as detached:
        result = trace.python_callable()(*trace.args)
    assert result.shape == (2, 2)
    assert [b.sym.name for b in detached.bound_symbols] == [b.sym.name for b in trace.bound_symbols]
    with pytest.raises(TypeError, match="detached_trace"):
        trace.python_callable()(*trace.args)


def test_parameters_are_named_by_their_path():
    jitted = sferic.jit(nn.ModuleDict({"head": nn.Linear(4, 2)}).head)
    jitted(vector())
    assert {"weight", "bias"} <= {arg.name for arg in sferic.last_traces(jitted)[0].args}


def test_variables_may_have_the_names_that_a_trace_uses():
    def f(torch, F, aten):
        t0 = torch + F
        computation = t0.sin() + aten
        prims = slice = nn.functional.relu(computation)
        return prims[1:], slice.sum(), t0

    for executors in (["torch"], None):
        check(f, lambda: (vector(), vector(), vector()), executors=executors)


ODD_TEXTS = [
    "a b",
    "class",
    "1st",
    "",
    "{0}",
    "{",
    "%s",
    "a'\"b",
    "\\",
    "a\n1 / 0",
    "#",
    "größe",
    "ﬁ",
    "None",
]


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_odd_names_and_strings_stay_data(text):
    holder, sink = type(text, (), {})(), {}
    setattr(holder, text, vector())

    def f(table, label, **keywords):
        sink[text] = table[text] + keywords[text] + getattr(holder, text)
        return {label: sink[text] * 2}, label

    f.__name__ = f.__qualname__ = text
    jitted = sferic.jit(f, strict=True)
    for size in (4, 4, 1):
        args, kwargs = ({text: torch.randn(size)}, text), {text: vector()}
        assert_same(jitted(*args, **kwargs), f(*args, **kwargs))
    assert (sferic.stats(jitted).hits, sferic.explain(jitted).count("Compilation")) == (1, 2)


def test_prologue_and_epilogue_print():
    log = []
    jitted = sferic.jit(lambda x: log.append(x + 1))
    jitted(vector())
    assert ".shape == (4,)" in str(sferic.last_prologue_traces(jitted)[0])
    assert "append(" in str(sferic.last_epilogue_traces(jitted)[0])


def test_explain_and_stats():
    def f(x, pause=False):
        if pause:
            time.sleep(0)
        return (x + 1).relu().cumsum(0)

    jitted = sferic.jit(f)
    for size in (4, 4, 5):
        jitted(torch.randn(size))
    before = sferic.stats(jitted)
    with pytest.warns(UserWarning, match="time.sleep"):
        jitted(vector(), True)
    assert (before.compiles, before.hits, before.fallbacks) == (2, 1, [])
    assert len(sferic.stats(jitted).fallbacks) == 1
    text = str(sferic.explain(jitted))
    for expected in ("first call", "args[0].shape == (4,)", "time.sleep", "The c executor", "cumsum"):
        assert expected in text


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(4, 6), nn.LayerNorm(6)

    def forward(self, x):
        return self.norm(self.up(x)).flatten(0, 1)[:, :4].sin().unflatten(0, x.shape[:2])


@pytest.mark.parametrize("stage", [0, -1])
def test_a_comment_marks_each_change_of_module(stage):
    jitted = sferic.jit(nn.Sequential(Block(), Block()), strict=True)
    jitted(torch.randn(2, 3, 4))
    comments = re.findall(r"# ([\w.]+), (\w+\.py:\d+)$", str(sferic.last_traces(jitted)[stage]), re.MULTILINE)
    assert {place for _, place in comments} == {
        f"test_printing.py:{Block.forward.__code__.co_firstlineno + 1}"
    }
    paths = [path for path, _ in comments]
    assert (
        paths == ["0.up", "0.norm", "0", "1.up", "1.norm", "1"] if stage == 0 else {"0.up", "1.up"} < {*paths}
    )


def test_a_subclass_shows_its_class():
    jitted = sferic.jit(lambda weight: weight.t(), strict=True)
    jitted(quantize(torch.randn(4, 8)))
    assert 'weight: "Int8Weight cpu f32[4, 8]"' in str(sferic.last_traces(jitted)[0])


def test_a_long_prologue_prints_as_a_summary():
    jitted = sferic.jit(nn.Sequential(*(Block() for _ in range(12))), ["torch"], strict=True)
    jitted(torch.randn(2, 3, 4))
    prologue = sferic.last_prologue_traces(jitted)[0]
    summary, whole = str(prologue), prologue.format()
    assert summary.count("\n") < 30 < 500 < whole.count("\n") and "on fn.*.up: weight, bias" in summary
    assert sum(map(int, re.findall(r"# +(\d+) on ", summary))) == whole.count("if not (")


def test_explain_covers_each_trace_and_names_what_forced_it():
    def f(x, sort):
        return nn.Unflatten(0, (2, -1))(x.sort().values if sort else x + 1).sum(0).expand(3, 3)

    jitted = sferic.jit(lambda x, sort: f(x, sort) if len(x) == 6 else x.cos(), strict=True, dynamic=False)
    for size, sort in [(6, False), (6, True), (7, True)]:
        jitted(torch.randn(size), sort)
    _, first, second, third = sferic.explain(jitted).split("\nTrace ")
    assert "x sort" in second and "x sort" not in first and "which ran last" in third and "c_cos" in third


def test_explain_names_the_operator_and_the_line_inside_a_library():
    net = nn.Sequential(nn.Tanh(), nn.Softmax(-1))  # a long row gets another kernel
    jitted = sferic.jit(lambda x: net(x), strict=True, dynamic=True)
    for length in (8, 70_000):
        jitted(torch.randn(3, length))
    place = r"`_softmax` at \S+test_printing.py:\d+, in net.1, inside torch/nn/modules/activation.py:\d+"
    assert re.search(f"Trace 2, which ran last, forced by {place}", sferic.explain(jitted))
