"""Executors, transforms and lookasides written by a user."""

import zlib

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from scenarios import vector

import sferic
from sferic.executors import registry
from sferic.ir import InvalidTraceError
from sferic.tracing.lookasides import user


def replacing(replaced, fn, name="mine", **options):
    executor = sferic.OperatorExecutor(name)
    executor.register_operator("replacement", fn=fn, replaces=replaced, **options)
    return executor


def test_operator_executor_takes_what_its_checker_accepts():
    shapes = []

    def gelu(x, **options):
        shapes.append(x.shape)
        return F.gelu(x, **options)

    mine = replacing(F.gelu, gelu, checker=lambda x, **_: x.ndim == 2)
    jitted = check(
        lambda x: F.gelu(x + 1, approximate="tanh") * F.gelu(x[0]),
        lambda: (torch.randn(3, 4),),
        executors=[mine, *sferic.default_executors()],
    )
    assert shapes == [(3, 4)] * 3
    assert ran_by(jitted, "mine") == ["replacement"] and ran_by(jitted, "c")


def test_earlier_executor_wins():
    first, second = (replacing(torch.sin, torch.sin, name) for name in ("first", "second"))
    jitted = check(lambda x: torch.sin(x), lambda: (vector(),), executors=["torch", first, second])
    assert (ran_by(jitted, "first"), ran_by(jitted, "second")) == (["replacement"], [])


def swish(x):
    return x * x.sigmoid()


@pytest.mark.parametrize(
    ("replaced", "fn", "program"),
    [
        (swish, F.silu, lambda x: swish(x) + 1),
        (torch.Tensor.exp, torch.exp, lambda x: x.exp()),
        (torch.ops.aten.mm, torch.mm, lambda x: x @ x),
    ],
)
def test_what_can_be_replaced(replaced, fn, program):
    jitted = check(program, lambda: (torch.randn(3, 3),), executors=[replacing(replaced, fn)])
    assert ran_by(jitted, "mine") == ["replacement"]


def test_replacement_with_the_wrong_shape_is_named():
    jitted = sferic.jit(lambda x: torch.sin(x), executors=[replacing(torch.sin, lambda x: x[:1])])
    with pytest.raises(RuntimeError, match="replacement of the mine executor"):
        jitted(vector())


def test_registered_executor_is_found_by_name(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    sferic.register_executor(replacing(torch.sin, torch.sin))
    assert ran_by(check(lambda x: torch.sin(x), lambda: (vector(),), executors=["mine"]), "mine")
    with pytest.raises(ValueError, match="built-in"):
        sferic.register_executor(sferic.OperatorExecutor("c"))


class Trigonometry(sferic.FusionExecutor):
    def can_fuse(self, bound):
        return bound.sym.name in ("sin", "cos")

    def fuse(self, region):
        def run(*inputs):
            values = dict(zip(region.inputs, inputs))
            for bound in region.bound_symbols:
                values[bound.output] = getattr(torch, bound.sym.name)(values[bound.args[0]])
            return tuple(values[output] for output in region.outputs)

        return [region.bind(sferic.Symbol(f"fused_{len(region.bound_symbols)}", run, executor=self))]


def test_fusion_executor_gets_regions():
    jitted = check(
        lambda x: x.sin().cos().sin().cumsum(0).cos(), lambda: (vector(),), executors=[Trigonometry("mine")]
    )
    assert (ran_by(jitted, "mine"), ran_by(jitted, "torch")) == (["fused_3", "fused_1"], ["cumsum"])


def test_transform_changes_what_runs():
    def sine_to_cosine(trace):
        def rewritten(bound):
            if bound.sym.name != "sin":
                return bound
            return bound.replace(sym=sferic.Symbol("cos", torch.cos), subsymbols=())

        return trace.derive(map(rewritten, trace.bound_symbols), "Made by sine_to_cosine")

    jitted = sferic.jit(lambda x: x.sin() * 2, transforms=[sine_to_cosine], strict=True)
    for x in (vector(), vector()):
        assert_same(jitted(x), x.cos() * 2)
    assert "sine_to_cosine" in str(sferic.last_traces(jitted)[1])


@pytest.mark.parametrize(
    ("transform", "error"),
    [
        (lambda trace: None, TypeError),
        (lambda trace: trace.derive(trace.bound_symbols[1:], "Drops a definition"), InvalidTraceError),
    ],
)
def test_broken_transform_is_refused(transform, error):
    with pytest.raises(error):
        sferic.jit(lambda x: x.sin() * 2, transforms=[transform])(vector())


def test_lookaside_makes_a_c_function_traceable(monkeypatch):
    monkeypatch.setattr(user, "REPLACEMENTS", {})

    def f(x):
        return x + zlib.adler32(b"a") % 65536

    with pytest.raises(sferic.UnsupportedError, match="adler32"):
        sferic.jit(f, strict=True)(vector())

    @sferic.register_lookaside(zlib.adler32)
    def adler32(data):
        sums = [1 + sum(data[: i + 1]) for i in range(len(data))]
        return sum(sums) << 16 | sums[-1]

    check(f, lambda: (vector(),))


def test_lookaside_may_call_the_original(monkeypatch):
    monkeypatch.setattr(user, "REPLACEMENTS", {})
    sferic.register_lookaside(swish)(lambda x: swish(x) + 1)
    x = vector()
    assert_same(sferic.jit(lambda x: swish(x), strict=True)(x), swish(x) + 1)
