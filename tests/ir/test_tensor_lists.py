"""The `_foreach_` operators are recorded as one operator for each tensor."""

import copy

import pytest
import torch
from helpers import assert_same, check, ran_by
from torch.testing._internal.two_tensor import TwoTensor

import sferic
from sferic.ir.private import torch_private

SHAPES = [(3, 5), (7,), ()]
WHOLE = {"addcdiv.Tensor", "addcmul.Tensor", "addcdiv_.Tensor", "addcmul_.Tensor", "powsum.Scalar"}


def tensors(dtype=torch.float32):
    return [(torch.rand(shape) * 0.8 + 0.1).to(dtype) for shape in SHAPES]


def example(parameter):
    makers = {
        "List[Tensor]": tensors,
        "List[number]": lambda: [0.5, 2, -1.5],
        "number": lambda: 3,
        "Tensor": lambda: torch.rand(len(SHAPES) if parameter.name == "scalars" else ()),
    }
    return makers.get(str(parameter.type), lambda: parameter.default_value)()


def overloads():
    for name in dir(torch):
        if name.startswith(torch_private.FOREACH) and name != "_foreach_mm":
            packet = getattr(torch.ops.aten, name)
            yield from (getattr(packet, o) for o in packet.overloads() if not o.endswith("out"))


def traced_parts(jitted):
    return [op.sym.name for call in sferic.last_traces(jitted)[0].bound_symbols for op in call.operators()]


def test_every_operator_gives_eagers_values_and_versions():
    for op in overloads():
        parameters = torch_private.schema(op).arguments
        fn = getattr(torch, op.overloadpacket.__name__)
        ours = [example(p) for p in parameters if not p.kwarg_only]
        named = {p.name: example(p) for p in parameters if p.kwarg_only}
        jitted, eagers = sferic.jit(fn, executors=["torch"], strict=True), copy.deepcopy(ours)
        before = [[x._version for x in args[0]] for args in (ours, eagers) if isinstance(args[0], list)]
        assert_same((jitted(*ours, **named), ours), (fn(*eagers, **named), eagers))
        moved = {tuple(x._version - n for x, n in zip(args[0], b)) for args, b in zip((ours, eagers), before)}
        assert len(moved) <= 1, op
        name = op.name().partition(torch_private.FOREACH)[2]
        is_whole = any(part.startswith(torch_private.FOREACH) for part in traced_parts(jitted))
        assert is_whole == (name in WHOLE), op
        assert ran_by(jitted, "torch") == [op.overloadpacket.__name__]  # nothing fuses, so it stays one call


def chain(xs, ys, factor):
    scaled = torch._foreach_mul(xs, factor)
    torch._foreach_addcmul_(scaled, xs, ys, [factor, 2.0, -factor])
    torch._foreach_maximum_(scaled, 0.25)
    return torch._foreach_sqrt(scaled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chain_is_one_kernel_for_each_tensor(dtype):
    jitted = check(chain, lambda: (tensors(dtype), tensors(dtype), 0.5))
    assert len(ran_by(jitted, "c")) <= len(SHAPES) and not ran_by(jitted, "torch")


def test_sizes_and_factors_may_change():
    jitted = sferic.jit(chain, strict=True)
    for n in (2, 3, 4, 5000):
        args = [torch.rand(n, 4) for _ in SHAPES], [torch.rand(4) for _ in SHAPES], 1 / n
        assert_same(jitted(*args), chain(*args))
    assert sferic.stats(jitted).compiles == 2 and ran_by(jitted, "torch") == ["size"]


def test_gradients():
    def fn(xs, ys):
        return sum(torch._foreach_norm(torch._foreach_lerp(torch._foreach_exp(xs), ys, 0.3)))

    xs, ys = ([x.requires_grad_() for x in tensors()] for _ in range(2))
    jitted = sferic.jit(fn, strict=True)
    assert_same(torch.autograd.grad(jitted(xs, ys), xs + ys), torch.autograd.grad(fn(xs, ys), xs + ys))
    assert ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def test_autograd_notices_a_write_inside_the_call():
    def fn(x):
        y = x.exp()
        with torch.no_grad():
            torch._foreach_mul_([y], 2)
        y.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sferic.jit(fn)(torch.rand(3, requires_grad=True))


def test_a_subclass_gets_the_operator_whole():
    pairs = [TwoTensor(torch.rand(4), torch.rand(4)) for _ in range(2)]
    jitted = sferic.jit(lambda xs: torch._foreach_add(torch._foreach_mul(xs, 2), xs), strict=True)
    for got, x in zip(jitted(pairs), pairs, strict=True):
        assert_same((got.a, got.b), (x.a * 3, x.b * 3))
    assert ran_by(jitted, "torch") == ["TwoTensor"] * 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (lambda: (tensors(), tensors()[:2]), "same number of tensors"),
        (lambda: (tensors(), [1.0]), "same number of elements"),
        (lambda: (tensors(), torch.ones(1)), "0 dim"),
        (lambda: ([], 2), "at least one tensor"),
    ],
)
def test_lists_that_do_not_match_raise_eagers_error(args, message):
    with pytest.raises(RuntimeError, match=message):
        sferic.jit(lambda a, b: torch._foreach_mul(a, b))(*args())
