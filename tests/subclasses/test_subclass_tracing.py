import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import PackedInt4, ScaleTensorSubclass, opened, wrap
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir import SubclassTensorProxy


def scaled(*shape):
    return ScaleTensorSubclass(torch.randn(shape or (2, 2)), torch.rand(()) + 1)


def two(*shape):
    return TwoTensor(torch.randn(shape or (2, 2)), torch.randn(shape or (2, 2)))


def check(fn, make_args):
    """Results and arguments afterwards match eager's, inner tensors included, with one compilation."""
    jitted = sferic.jit(fn, strict=True)
    for seed in range(3):
        observed = []
        for run in (jitted, fn):
            torch.manual_seed(seed)
            args = make_args()
            observed.append(opened((run(*args), args)))
        assert_same(*observed)
        verify_traces(jitted)
    assert sferic.stats(jitted).compiles == 1
    last = sferic.last_traces(jitted)[-1]
    assert not any(isinstance(arg, SubclassTensorProxy) for arg in last.args)
    return jitted


def plain_pair():
    return torch.randn(2, 2), torch.rand(()) + 1


def test_constructor_prints_as_a_prim_first_and_as_the_call_last():
    jitted = check(lambda x, scale: ScaleTensorSubclass(x, scale), plain_pair)
    first, *_, last = sferic.last_traces(jitted)
    assert "prims.tensor_subclass_ctor(ScaleTensorSubclass, " in str(first)
    assert 't0 = ScaleTensorSubclass(x, scale)  # t0: "ScaleTensorSubclass cpu f32[2, 2]"' in str(last)


@pytest.mark.parametrize(
    ("fn", "make_args"),
    [
        (lambda x, scale: ScaleTensorSubclass(x.sin(), scale).t(), plain_pair),
        (lambda a, b: (a + b).relu() + a.x, lambda: (scaled(), scaled())),
        (lambda a: (a * 2).a + 1, lambda: (two(),)),
    ],
)
def test_first_trace_runs_on_proxies_and_on_tensors(fn, make_args):
    first = sferic.last_traces(check(fn, make_args))[0]
    with sferic.detached_trace() as again:
        result = first.python_callable()(*first.args)
    assert (type(result), result.describe()) == (type(first.output), first.output.describe())
    sferic.ir.verify(again)
    args = make_args()
    assert_same(opened(first.python_callable()(*args)), opened(fn(*args)))


def test_constructor_inside_a_custom_function():
    class Wrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return ScaleTensorSubclass(x * 2, scale)

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    check(lambda x, scale: (Wrap.apply(x, scale), Wrap.apply(x, scale) + 1), plain_pair)


def test_a_traced_wrapper_answers_as_the_real_one():
    def fn(x, scale, given):
        made = ScaleTensorSubclass(x, scale)
        return [
            (
                type(t) is ScaleTensorSubclass,
                isinstance(t, torch.Tensor),
                t.shape,
                t.plain,
                hasattr(t, "nope"),
            )
            for t in (made, given, made.t())
        ]

    check(fn, lambda: (*plain_pair(), scaled()))


def test_local_classes_of_one_name():
    def make(factor):
        class Local(ScaleTensorSubclass):
            @property
            def plain(self):
                return self.x * self.scale * factor

        return Local

    first, second = make(2), make(3)
    jitted = check(lambda x, s: (first(x, s), second(x, s), first(x, s) + 0, second(x, s) + 0), plain_pair)
    made = jitted(*plain_pair())
    assert (type(made[0]), type(made[1])) == (first, second)


def test_a_constructor_that_computes_gives_way_to_unflatten():
    class Normalized(ScaleTensorSubclass):
        def __new__(cls, x, scale=None):
            return wrap(cls, x)

        def __init__(self, x, scale=None):
            self.scale = x.abs().amax() if scale is None else scale
            self.x = x / self.scale if scale is None else x

    jitted = check(lambda x: Normalized(x), lambda: (torch.randn(2, 2),))
    assert "Normalized.__tensor_unflatten__({'x': " in str(sferic.last_traces(jitted)[-1])


def test_attributes_set_after_construction_survive():
    def fn(x, scale):
        made = ScaleTensorSubclass(x, scale)
        made.scale, made.label = scale * 2, "late"
        return made

    assert check(fn, plain_pair)(*plain_pair()).label == "late"


def test_a_constructor_with_an_effect_has_it_once_for_each_call():
    made = []

    class Counted(ScaleTensorSubclass):
        def __init__(self, x, scale):
            super().__init__(x, scale)
            made.append(1)

    jitted = sferic.jit(lambda x, scale: Counted(x, scale), strict=True)
    for _ in range(3):
        assert type(jitted(*plain_pair())) is Counted
    assert len(made) == 3


class Slotted(ScaleTensorSubclass):
    __slots__ = ("scale", "x")

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            return args[0].x.cos()
        return super().__torch_function__(func, types, args, kwargs or {})


def test_a_class_with_slots_and_both_handlers():
    def fn(given, x, scale):
        return torch.sin(given), given.t(), Slotted(x, scale), given * x

    first = sferic.last_traces(check(fn, lambda: (Slotted(*plain_pair()), *plain_pair())))[0]
    with sferic.detached_trace():
        assert [p.describe() for p in first.python_callable()(*first.args)] == [
            p.describe() for p in first.output
        ]


def test_nested_subclasses_in_and_out():
    def nested():
        return (TwoTensor(two(), two()), ScaleTensorSubclass(two(), torch.tensor(2.0)))

    jitted = check(lambda a, b: (a.sin() * a, a.t(), b.t(), b + 1), nested)
    assert ran_by(jitted, "c")


def test_in_place_updates_and_views():
    def fn(a, b, c):
        a += 2
        a.t()[0].add_(b[1])
        b.x.mul_(3)
        row = c[0]
        row.mul_(2)
        c -= 1
        return a, row, b * 1

    jitted = check(fn, lambda: (scaled(), scaled(), two()))
    a, b, c = scaled(), scaled(), two()
    same, row, _ = jitted(a, b, c)
    assert same is a
    assert c._version > 0
    row.zero_()
    assert not c.a[0].any()
    assert not c.b[0].any()


def test_no_handler_runs_on_a_cached_call():
    weight, x = PackedInt4.quantize(torch.randn(8, 64), interleaved=True), torch.randn(20, 64)
    jitted = sferic.jit(lambda x, weight, other: F.linear(x, weight) + other.sum(), strict=True)
    other, called = scaled(), []
    jitted(x, weight, other)
    sys.setprofile(lambda frame, event, arg: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        jitted(x, weight, other)
    finally:
        sys.setprofile(None)
    assert "computation" in called
    assert not {"__torch_function__", "__torch_dispatch__", "__tensor_flatten__", "dequantize"} & set(called)


def test_swapping_a_weight_its_context_or_an_inner_tensor_takes_effect():
    layer, x = torch.nn.Linear(64, 8).requires_grad_(False), torch.randn(3, 64)
    jitted = sferic.jit(layer, strict=True)

    def swap(weight):
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)

    steps = [
        (lambda: None, 1),
        (lambda: swap(PackedInt4.quantize(torch.randn(8, 64), interleaved=True)), 2),
        (lambda: swap(PackedInt4.quantize(torch.randn(8, 64), interleaved=True)), 2),
        (lambda: setattr(layer.weight, "scales", layer.weight.scales * 2), 2),
        (lambda: layer.weight.packed.add_(1), 2),
        (lambda: setattr(layer.weight, "interleaved", False), 3),
        (lambda: swap(PackedInt4.quantize(torch.randn(8, 64), interleaved=False, group=16)), 4),
        (lambda: swap(scaled(8, 64)), 5),
    ]
    for change, compiles in steps:
        change()
        torch.testing.assert_close(jitted(x), layer(x), rtol=1e-4, atol=1e-4)
        assert sferic.stats(jitted).compiles == compiles


def test_a_subclass_without_the_protocol_runs_eagerly_and_says_why():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            return result.as_subclass(cls) if isinstance(result, torch.Tensor) else result

    jitted, x = sferic.jit(lambda x: x.sin() + 1), torch.randn(3).as_subclass(Tagged)
    with pytest.warns(UserWarning, match="Tagged lacks __tensor_flatten__"):
        result = jitted(x)
    assert type(result) is Tagged
    assert torch.equal(result, x.sin() + 1)
    assert "lacks __tensor_flatten__ and __tensor_unflatten__" in sferic.explain(jitted)


class MissingInner(ScaleTensorSubclass):
    def __tensor_flatten__(self):
        return ["x", "scales"], None


class WrongSize(ScaleTensorSubclass):
    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["x"][:1], inner["scale"])


class WrongDtype(ScaleTensorSubclass):
    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["x"].double(), inner["scale"])


class WrongStride(ScaleTensorSubclass):
    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["x"].t(), inner["scale"])


@pytest.mark.parametrize("as_input", [True, False])
@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (MissingInner, r"MissingInner.*'scales': expected a tensor, got no such attribute"),
        (WrongSize, r"WrongSize.*size.*expected \(2, 2\), got \(1, 2\)"),
        (WrongDtype, r"WrongDtype.*dtype: expected torch.float32, got torch.float64"),
        (WrongStride, r"WrongStride.*stride: expected \(2, 1\), got \(1, 2\)"),
    ],
)
def test_a_broken_subclass_is_named(cls, message, as_input):
    fn, args = (lambda t: t + 1, [cls(*plain_pair())]) if as_input else (cls, plain_pair())
    with pytest.raises(sferic.BrokenSubclassError, match=message):
        sferic.jit(fn)(*args)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_wrapper_sees_a_write_that_follows_its_making(dynamic, needs_grad):
    def f(x, weight):
        inner = x.a.detach().sin()
        made = TwoTensor(inner, inner * 2)
        inner.add_(1)
        return (x @ weight).mul_(0.5), made

    jitted = sferic.jit(f, strict=True, dynamic=dynamic)
    for rows in (3, 3, 300):
        x = TwoTensor(torch.randn(rows, 1, 4), torch.randn(rows, 1, 4))
        weight = torch.randn(4, 4, requires_grad=needs_grad)
        for ours, eagers in zip(jitted(x, weight), f(x, weight)):
            torch.testing.assert_close((ours.a, ours.b), (eagers.a, eagers.b))
    assert ran_by(jitted, "c")
