"""One trace for every size, with users' executors, transforms, Triton kernels and the tools that look on."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces

import sferic
from sferic.diagnostics.report.page import format_page
from sferic.diagnostics.report.recording import Recording
from sferic.ir import rewrite


def check_sizes(fn, eager=None, compiles=1, rows=(5, 9, 12), **options):
    jitted = sferic.jit(fn, strict=True, dynamic=True, **options)
    for count in rows:
        x = torch.randn(count, 6, requires_grad=True)
        got, expected = jitted(x), (eager or fn)(x)
        assert_same(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (got, expected)))
    verify_traces(jitted)
    assert sferic.stats(jitted).compiles == compiles, sferic.explain(jitted)
    return jitted


def executor_with(**operator):
    executor = sferic.OperatorExecutor("mine")
    executor.register_operator("fast", **operator)
    return [executor, *sferic.default_executors()]


def scaled(x, factor):
    return x * factor


@pytest.mark.parametrize("meta", [None, lambda x, factor: torch.empty_like(x)])
def test_operator_with_a_gradient(meta):
    executors = executor_with(
        fn=lambda x, factor: (x * factor).t().contiguous().t(),  # strides that have to be put right
        replaces=scaled,
        checker=lambda x, factor: factor > 0,
        meta=meta,
        grad=lambda grad, x, factor: grad * factor,
    )
    jitted = check_sizes(
        lambda x: scaled(x.sin(), x.shape[0] + 1).view(-1).cos(), executors=executors, verify=True
    )
    assert ran_by(jitted, "mine") == ["fast"] and ran_by(jitted, "verify")
    assert "fast_backward" in ran_by(jitted, "mine", sferic.last_backward_traces(jitted)[-1])


def test_checker_that_looks_at_a_size_is_a_guard():
    executors = executor_with(fn=torch.sin, replaces=torch.sin, checker=lambda x: x.shape[0] % 4 == 0)
    jitted = check_sizes(lambda x: torch.sin(x), compiles=2, rows=(4, 8, 7, 12, 5), executors=executors)
    assert not ran_by(jitted, "mine") and re.search(r"Compilation 2 .* % 4", sferic.explain(jitted))


@pytest.mark.parametrize("grad", [None, lambda grad, x: grad * x.cos()])
def test_checker_that_needs_plain_ints_gets_them(grad):
    executors = executor_with(
        fn=torch.sin, replaces=torch.sin, checker=lambda x: x.shape[0] in {5, 9}, grad=grad
    )
    jitted = check_sizes(lambda x: torch.sin(x), compiles=2, rows=(5, 9), executors=executors)
    assert ran_by(jitted, "mine") and "Fixed, though it varies" in sferic.explain(jitted)


def test_wrong_shape_is_caught_at_any_size():
    executors = executor_with(fn=lambda x: x[:5].sin(), replaces=torch.sin)
    jitted = sferic.jit(lambda x: torch.sin(x), executors=executors, dynamic=True)
    jitted(torch.randn(5))
    with pytest.raises(RuntimeError, match=r"gave cpu f32\[5\], where the trace expects cpu f32\[7\]"):
        jitted(torch.randn(7))


@pytest.mark.parametrize("takes_symbolic_sizes", [False, True])
def test_a_region_has_symbolic_numbers_only_if_its_executor_asks(takes_symbolic_sizes):
    class Arithmetic(sferic.FusionExecutor):
        def can_fuse(self, bound):
            return bound.sym.name in ("sin", "div")

        def fuse(self, region):
            return [region.bind(sferic.Symbol("fused", region.as_trace().python_callable(), executor=self))]

    executor = Arithmetic("mine")
    executor.takes_symbolic_sizes = takes_symbolic_sizes
    compiles = 1 if takes_symbolic_sizes else 3
    assert ran_by(
        check_sizes(lambda x: x.sin() / x.shape[0], compiles=compiles, executors=[executor]), "mine"
    )


def test_transform():
    def negate(trace):
        parts = [
            rewrite(b, lambda x, n: -(x.t() / n).contiguous().t()) if b.sym.name == "div" else [b]
            for b in trace.bound_symbols
        ]
        return trace.derive([bound for part in parts for bound in part], "Made by negate")

    check_sizes(lambda x: x / x.shape[0], lambda x: -x / x.shape[0], transforms=[negate])


def selected(x):
    hidden = F.layer_norm(x, (6,)).sin() / x.shape[0]
    return hidden[hidden[:, 0] > -2].exp() * 2


def test_verify_and_the_report_with_sizes_from_data():
    recording = Recording()
    with recording.observing():
        jitted = check_sizes(selected, verify=True)
    data = re.search(r'application/json">(.*?)</script>', format_page(recording, "sizes"))[1]
    forward = json.loads(data)["functions"][0]["versions"][0]["programs"][0]
    peak = sferic.peak_memory(sferic.last_traces(jitted)[-1])
    assert max(operation["bytes"] for operation in forward["operations"]) == peak >= 2 * 5 * 6 * 4
