"""A trace can be an operand of a bound symbol."""

import pytest
import torch
from helpers import assert_same, check, ran_by, verify_traces
from int8_weight import quantize

import sferic
from sferic.ir import InvalidTraceError, TensorProxy, outline, verify


def program(x, y):
    z = x + y
    half = (z.sin() * z.shape[0])[: z.shape[0] // 2 + 1].relu()
    return half @ y.T, z


def outlining(first, last):
    def transform(trace):
        names = [bound.sym.name for bound in trace.bound_symbols]
        return outline(trace, trace.bound_symbols[names.index(first) : names.index(last) + 1], "middle")

    return transform


def call_in(trace):
    (call,) = (bound for bound in trace.bound_symbols if bound.sym.name == "call")
    return call


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_nested_trace_prints_runs_and_fuses(dynamic):
    jitted = sferic.jit(program, strict=True, dynamic=dynamic, transforms=[outlining("sin", "relu")])
    for rows in (6, 8, 700):
        x, y = torch.randn(2, rows, 5)
        assert_same(jitted(x, y), program(x, y), atol=1e-2, rtol=1e-4)
    verify_traces(jitted)
    final = sferic.last_traces(jitted)[-1]
    body, *operands = call_in(final).args
    assert "    def middle(z" in str(final) and "= middle(z" in str(final) and ran_by(jitted, "c", body)
    assert len(operands) == (3 if dynamic else 1) and sferic.stats(jitted).compiles == (1 if dynamic else 3)


def test_gradients_flow_through():
    jitted = sferic.jit(program, strict=True, transforms=[outlining("sin", "relu")])
    for _ in range(2):
        x, y = (torch.randn(6, 5, requires_grad=True) for _ in range(2))
        assert_same(*(torch.autograd.grad(f(x, y)[0].sum(), (x, y)) for f in (jitted, program)))


@torch.no_grad()
def test_beside_a_subclass_and_a_write():
    def f(x, weight):
        y = torch.nn.functional.linear(x, weight)
        x.add_(1)
        return y.cos().tanh(), x

    jitted = sferic.jit(f, strict=True, transforms=[outlining("cos", "tanh")])
    for _ in range(2):
        x, weight = torch.randn(3, 8), quantize(torch.randn(4, 8))
        assert_same(jitted(x.clone(), weight), f(x, weight))


def test_a_nested_trace_that_only_makes_a_view():
    def fn(x):
        y = x * 2
        y[:, -1:].add_(x[:, :1].sin())
        return y, x.t().cos()

    transforms = [outlining("getitem", "getitem"), outlining("t", "t")]
    jitted = sferic.jit(fn, strict=True, transforms=transforms)
    for shape in (3, 4), (3, 4), (1, 1), (50, 7):
        x = torch.randn(shape)
        assert_same(jitted(x), fn(x))
    assert ran_by(jitted, "c")


def test_an_index_out_of_range_inside_raises_eagers_error():
    jitted = sferic.jit(lambda x, i: x[i].sin(), transforms=[outlining("getitem", "sin")])
    assert_same(jitted(torch.ones(3), torch.tensor([1])), torch.ones(1).sin())
    with pytest.raises(IndexError):
        jitted(torch.ones(3), torch.tensor([3]))


def first_trace(fn, *args):
    return sferic.last_traces(check(fn, lambda: [a.clone() for a in args], ["torch"]))[0]


def test_another_functions_trace_is_handed_to_a_symbol():
    def repeat(body, x, times):
        return x if not times else repeat(body, body(x), times - 1)

    x = torch.ones(3)
    step = first_trace(lambda repeat: (repeat * 2).cos(), x)  # its argument must not hide the global
    result = TensorProxy(step.args[0].layout)
    outer = first_trace(lambda x: x + 0, x)
    line = sferic.Symbol("repeat", repeat).bind(step, outer.args[0], 3, output=result)
    outer = outer.derive([line, outer.bound_symbols[-1].replace(args=(result,))], "Made by hand")
    verify(outer)
    assert_same(outer.python_callable()(x), repeat(lambda x: (x * 2).cos(), x, 3))


def test_a_nested_trace_must_take_its_variables():
    jitted = sferic.jit(program, ["torch"], dynamic=True, transforms=[outlining("sin", "relu")])
    jitted(*torch.randn(2, 6, 5))
    trace = sferic.last_traces(jitted)[1]
    body = call_in(trace).args[0]
    body.args = body.args[:1]
    with pytest.raises(InvalidTraceError, match="does not take it"):
        verify(trace)


def test_lines_that_cannot_be_outlined():
    trace = first_trace(lambda x: x.add_(1).sin().cos(), torch.ones(3))
    write, _, cos, final = trace.bound_symbols
    for lines in ([], [write, cos], [cos, final]):
        with pytest.raises(InvalidTraceError, match="follow each other"):
            outline(trace, lines)
    with pytest.raises(InvalidTraceError, match="writes"):
        outline(trace, [write])
