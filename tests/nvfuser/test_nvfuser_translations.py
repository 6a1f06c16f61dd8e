"""Every translation defines, compiles for an H100, and computes what eager does."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, ran_by
from nvfuser_programs import PROGRAMS, VIEWS, awkward, binary, ints, on_bools, on_integers, unary
from without_gpu import WithoutGpu

import sferic
from sferic.ir import prims

pytestmark = pytest.mark.filterwarnings("error:.*nvFuser refused")

randn = torch.randn
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def fused(fn, make_args, compiles=True, **tolerance):
    """Compare with eager, leaving nothing to torch. Returns the definitions that were compiled."""
    executor = WithoutGpu(compiles)
    jitted = check(fn, make_args, [executor], calls=2, **tolerance)
    assert ran_by(jitted, "torch") == [] and ran_by(jitted, "nvfuser")
    return executor.compiled


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    fused(unary, lambda: (awkward(dtype),))
    fused(binary, lambda: (awkward(dtype), awkward(dtype).flip(0)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    fused(on_integers, lambda: (ints(4, 9, dtype=dtype), ints(9, dtype=dtype)))


def test_bools():
    fused(on_bools, lambda: (ints(4, 9) > 0, ints(9) > 0))


def test_those_programs_cover_every_elementwise_prim():
    programs = [(unary, randn(3)), (binary, randn(3), randn(3)), (on_integers, ints(3), ints(3))]
    seen = set()
    for fn, *args in programs:
        jitted = sferic.jit(fn, [WithoutGpu(compiles=False)])
        jitted(*args)
        seen.update(re.findall(r"prims\.(\w+)", sferic.last_traces(jitted)[-1].format(depth=3)))
    elementwise = {name for name, prim in vars(prims).items() if isinstance(prim, prims.Elementwise)}
    assert elementwise - seen == {"bits", "logaddexp"}  # parts of `argmax` and of a scan


@pytest.mark.parametrize("fn", [lambda x: (x * 2).argmax(-1), lambda x: (x * 2).logcumsumexp(-1)])
def test_argmax_and_scans_are_left_to_torch(fn):
    jitted = check(fn, lambda: (randn(3, 8),), [WithoutGpu(compiles=False)], calls=2)
    assert {"argmax", "logcumsumexp"}.intersection(ran_by(jitted, "torch"))


def test_casts():
    dtypes = [*FLOATS, torch.int32, torch.int64, torch.bool]

    def casts(x):
        x = x * 3
        return [x.to(source).to(target) for source in dtypes for target in dtypes if source is not target]

    fused(casts, lambda: (randn(33),))


def test_the_absolute_value_of_zero_has_no_sign():
    (definition,) = fused(lambda x: 1 / x.abs(), lambda: (torch.zeros(4),))
    assert re.search(r"(\w+) = fd.ops.abs.*\n.*ops.add\(\1, fd.define_scalar\(0.0", definition)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    fn, *shapes = PROGRAMS[name]
    assert fused(fn, lambda: [randn(shape) for shape in shapes])


@pytest.mark.parametrize("name", ["softmax", "layer norm", "rotary", "stack and pad", "sums"])
def test_programs_in_bfloat16(name):
    fn, *shapes = PROGRAMS[name]
    assert fused(fn, lambda: [randn(shape).bfloat16() for shape in shapes])


@pytest.mark.parametrize("name", VIEWS)
def test_views_inside_a_fusion(name):
    definitions = fused(lambda x: VIEWS[name](x.exp()) * 2, lambda: (randn(4, 6, 8),))
    assert len(definitions) == 1


@pytest.mark.parametrize("name", VIEWS)
def test_strided_inputs(name):
    fused(lambda x: x.exp() * 2, lambda: (VIEWS[name](randn(4, 6, 8)),))


def test_views_of_inputs_may_have_any_strides():
    fused(lambda x: x.unfold(1, 3, 2).sum(-1) + x.diagonal()[:, None], lambda: (randn(9, 9)[1:, 1:],))


def test_channels_last():
    fused(
        lambda x, w: F.relu(x.exp()[:, :4] * w).flatten(2).sum(2),
        lambda: (randn(2, 8, 3, 5).to(memory_format=torch.channels_last), randn(4, 1, 1)),
    )


@pytest.mark.parametrize("name", ["softmax", "layer norm", "rms norm", "rotary", "variance"])
def test_gradients(name):
    fn, *shapes = PROGRAMS[name]
    executor = WithoutGpu()
    jitted = sferic.jit(fn, [executor], strict=True)
    for _ in range(2):
        args = [randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        got, expected = (sum(y.sin().sum() for y in f(*args)) for f in (jitted, fn))
        assert_same(torch.autograd.grad(got, args), torch.autograd.grad(expected, args))
    backward = sferic.last_backward_traces(jitted)[-1]
    assert ran_by(jitted, "nvfuser", backward) and ran_by(jitted, "torch", backward) == []
