"""A recording is differentiated, compiled and run by itself, and the interpreter takes no part."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by
from subclass_zoo import ScaleTensorSubclass

import sferic
from sferic.interpreter.machine import Machine
from sferic.ir import verify
from sferic.standalone import NotAsRecorded, Standalone


@pytest.fixture
def alone(monkeypatch):
    """From its first use on, making an interpreter fails the test."""

    def compile_alone(program, *example):
        options = sferic.jit(lambda: None, strict=True).options
        monkeypatch.setattr(Machine, "__init__", lambda *args: pytest.fail("the interpreter has run"))
        compiled = Standalone(program, example, options)
        for trace in compiled.unit.traces:
            verify(trace)
        return compiled

    return compile_alone


def first_trace(fn, *args, **options):
    jitted = sferic.jit(fn, strict=True, **options)
    jitted(*args)
    return sferic.last_traces(jitted)[0]


def assert_fused(compiled):
    training = compiled.unit.training
    for stages in (compiled.unit.traces, *(training.plan.backward_traces if training else [])):
        assert ran_by(None, "c", stages[-1]) and not ran_by(None, "torch", stages[-1])


def with_gradients(fn, *args):
    result = fn(*args)
    return result, torch.autograd.grad(result, args, torch.linspace(-1, 1, result.numel()).view_as(result))


def tracked(rows=8):
    return torch.randn(rows, 64, requires_grad=True), torch.randn(rows, 64, requires_grad=True)


def gated(x, y):
    return F.silu(x) * y.tanh() + x


def test_the_fixture_notices_the_interpreter(alone):
    alone(lambda x: x, torch.ones(1))
    with pytest.raises(pytest.fail.Exception):
        sferic.jit(gated)(*tracked())


@pytest.mark.parametrize("program", ["function", "trace", "symbolic trace"])
def test_both_passes_are_fused_and_equal_eager(program, alone):
    is_symbolic = program == "symbolic trace"
    rows = 300 if is_symbolic else 8
    program = gated if program == "function" else first_trace(gated, *tracked(), dynamic=is_symbolic)
    compiled = alone(program, *tracked(rows))
    assert compiled.unit.training is not None
    assert_fused(compiled)
    for args in (tracked(rows), tracked(rows)):
        assert_same(with_gradients(compiled, *args), with_gradients(gated, *args))


def test_a_trace_made_without_gradients_gets_them(alone):
    with torch.no_grad():
        trace = first_trace(gated, *tracked())
    compiled, args = alone(trace, *tracked()), tracked()
    assert_fused(compiled)
    assert_same(with_gradients(compiled, *args), with_gradients(gated, *args))


def test_a_second_derivative(alone):
    def second(fn, x, y):
        (first,) = torch.autograd.grad(fn(x, y).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (x, y))

    args = tracked()
    assert_same(second(alone(gated, *tracked()), *args), second(gated, *args))


def test_parameters_are_read_on_each_call_and_get_gradients(alone):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU()), torch.randn(3, 4)
    compiled = alone(model, x)
    with torch.no_grad():
        model[0].weight.mul_(2)
    got, expected = (torch.autograd.grad(fn(x).sum(), [*model.parameters()]) for fn in (compiled, model))
    assert_same(got, expected)
    model[0].weight.data = torch.randn(6, 2)
    with pytest.raises(NotAsRecorded, match="`shape` of the captured tensor"):
        compiled(x)


def test_writes_happen_in_each_call_and_not_while_recording(alone):
    def average(state, x, rate):
        state.mul_(1 - rate).add_(x.detach().sin() * rate)
        return {"state": state, "loss": (x * 2).cos().sum()}

    state, x = torch.ones(8, 64), tracked()[0]
    compiled, expected = alone(average, state, x, 0.25), torch.ones(8, 64)
    assert_same(state, expected)
    for _ in range(2):
        got, wanted = compiled(state, x, 0.25), average(expected, x, 0.25)
        assert_same(got, wanted)
        assert got["state"] is state
        assert_same(*(torch.autograd.grad(result["loss"], x) for result in (got, wanted)))
    with pytest.raises(NotAsRecorded, match=r"argument 2 is 0\.5, but was 0\.25"):
        compiled(state, x, 0.5)


def scaled():
    return ScaleTensorSubclass(torch.randn(8, 64), torch.rand(()) + 1)


@pytest.mark.parametrize("is_trace", [False, True])
def test_a_subclass_is_flattened_and_fused(is_trace, alone):
    def fn(w, x):
        return (w * x).tanh(), w.t()

    example = scaled(), tracked()[0]
    compiled = alone(first_trace(fn, *example) if is_trace else fn, *example)
    assert ran_by(None, "c", compiled.unit.traces[-1])
    w, x = scaled(), tracked()[0]
    (got, view), (expected, expected_view) = compiled(w, x), fn(w, x)
    assert_same((got, view.plain), (expected, expected_view.plain))
    assert_same(*(torch.autograd.grad(result.sum(), x) for result in (got, expected)))
    w.x = torch.randn(8, 2)
    with pytest.raises(NotAsRecorded, match="`shape` of `x` of argument 0"):
        compiled(w, x)


def test_a_write_to_a_subclass_counts_as_a_new_version(alone):
    compiled, w = alone(lambda w, x: w.add_(x), scaled(), torch.ones(8, 64)), scaled()
    expected = w.plain + 1
    assert compiled(w, torch.ones(8, 64)) is w and w._version == 1
    assert_same(w.plain, expected)


def test_a_subclass_made_around_arguments_is_made_anew(alone):
    compiled = alone(lambda x, scale: ScaleTensorSubclass(x, scale) + 1, torch.ones(4), torch.tensor(2.0))
    assert_same(compiled(torch.arange(4.0), torch.tensor(3.0)), torch.arange(4.0) * 3 + 1)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


def test_a_custom_function_is_followed_in_a_trace_and_refused_in_python(alone):
    def fn(x, y):
        return Clipped.apply(x).sin() * y

    compiled, args = alone(first_trace(fn, *tracked()), *tracked()), tracked()
    assert_fused(compiled)
    assert_same(with_gradients(compiled, *args), with_gradients(fn, *args))
    with pytest.raises(sferic.UnsupportedError, match="custom function Clipped"):
        alone(fn, *args)


OTHERS = {
    "`shape` of argument 0": lambda: torch.ones(2, 4),
    "`strides` of argument 0": lambda: torch.ones(1).expand(4, 4),
    "`dtype` of argument 0": lambda: torch.ones(4, 4, dtype=torch.float16),
    "`device` of argument 0": lambda: torch.ones(4, 4, device="meta"),
    "`neg` of argument 0": lambda: torch._neg_view(torch.ones(4, 4)),
    "`requires_grad` of argument 0": lambda: torch.ones(4, 4, requires_grad=True),
    "argument 0 is sparse": lambda: torch.ones(4, 4).to_sparse(),
    "argument 0 is ScaleTensorSubclass": lambda: ScaleTensorSubclass(torch.ones(4, 4), torch.ones(())),
    "argument 0 is float": lambda: 1.0,
}


def test_another_call_than_was_recorded_is_an_error(alone):
    x = torch.ones(4, 4)
    trace = first_trace(lambda x: x.sin() + 1, x)
    compiled = alone(trace, x)
    for message, make in OTHERS.items():
        with pytest.raises(NotAsRecorded, match=message):
            compiled(make())
    with pytest.raises(NotAsRecorded, match="number of arguments is 2"):
        compiled(x, x)
    with torch.autocast("cpu"), pytest.raises(NotAsRecorded, match="autocast"):
        compiled(x)
    with pytest.raises(NotAsRecorded, match="`shape` of the example for x"):
        alone(trace, torch.ones(5, 4))
    with pytest.raises(NotAsRecorded, match="argument 1 was the same tensor"):
        alone(torch.sub, x, x)(x, x * 2)


@pytest.mark.parametrize("read", [lambda x: x * (2 if x.min() > 0 else 3), lambda x: x[x > 0]])
def test_another_branch_is_an_error_and_takes_writes_back(read, alone):
    compiled = alone(lambda x: read(x.add_(1)), torch.ones(4))
    assert_same(compiled(torch.full((4,), 2.0)), read(torch.full((4,), 3.0)))
    x = torch.full((4,), -5.0)
    with pytest.raises(NotAsRecorded, match="another branch"):
        compiled(x)
    assert_same(x, torch.full((4,), -5.0))


def test_an_operator_raises_its_own_error(alone):
    compiled = alone(lambda x, index: x[index] + 1, torch.ones(4), torch.tensor([1]))
    with pytest.raises(IndexError):
        compiled(torch.ones(4), torch.tensor([9]))
