"""`verify=True` and `sferic.testing.check_executor`: they catch wrong executors, and let right ones be."""

import runpy
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by

import sferic
from sferic.executors.c import executor as c_executor
from sferic.executors.c.emitter import emit
from sferic.testing import check_executor


def make_fuser(fault, functions=("sin", "cos", "mul")):
    """The class is local, as one in a user's script would be to another process."""

    class Faulty(sferic.FusionExecutor):
        def can_fuse(self, bound):
            return bound.sym.name in functions

        def fuse(self, region):
            exact = region.as_trace().python_callable()
            names = [bound.sym.name for bound in region.bound_symbols]

            def run(*inputs):
                return tuple(fault(out) if "cos" in names else out for out in exact(*inputs))

            return [region.bind(sferic.Symbol("_".join(names), run, executor=self))]

    return Faulty("faulty")


def waves(x):
    first = x.sin().cumsum(0)
    second = first.cos() * 2
    return second.cumsum(0).cos()


def test_first_region_that_disagrees_is_named_and_reproduced():
    jitted = sferic.jit(waves, executors=[make_fuser(lambda out: out * 1.001)], verify=True)
    with pytest.raises(sferic.VerificationError) as caught:
        jitted(torch.randn(6, 8).t())
    line = waves.__code__.co_firstlineno + 2
    caught.match(rf"cos_mul of the faulty executor disagrees with torch on `cos`, `mul` at .*py:{line}")
    caught.match(r'In second: "cpu f32\[8, 6\]"')
    assert caught.value.script in str(caught.value)
    done = subprocess.run([sys.executable, caught.value.script], capture_output=True, text=True)
    assert done.returncode == 1 and "elements differ" in done.stderr
    assert "cos_mul(" in done.stdout  # the executor itself ran again


def test_every_call_is_verified_on_its_own_values():
    jitted = sferic.jit(waves, executors=[make_fuser(torch.nan_to_num)], verify=True)
    x = torch.randn(5)
    assert_same(jitted(x), waves(x))
    with pytest.raises(sferic.VerificationError, match=r"gave 0\.0 where torch gives nan"):
        jitted(torch.full((5,), torch.inf))


def test_backward_and_tiny_values_are_verified():
    jitted = sferic.jit(torch.sin, executors=[make_fuser(lambda out: out * 1.01)], verify=True)
    loss = jitted(torch.randn(5, requires_grad=True)).sum() * 1e-9
    with pytest.raises(sferic.VerificationError, match="`cos`"):
        loss.backward()


def test_replaced_operator_is_verified():
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("rough", fn=lambda x: F.gelu(x, approximate="tanh"), replaces=F.gelu)
    with pytest.raises(sferic.VerificationError, match=r"rough of the mine executor .* `gelu`"):
        sferic.jit(lambda x: F.gelu(x), executors=[mine], verify=True)(torch.randn(50))


def double(x):
    return x * 2


@pytest.mark.parametrize("can_be_pickled", [True, False])
def test_script_for_a_replaced_function(can_be_pickled, capsys):
    lock = None if can_be_pickled else threading.Lock()
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("triple", fn=lambda x: lock is ... or x * 3, replaces=double)
    with pytest.raises(sferic.VerificationError) as caught:
        sferic.jit(lambda x: double(x), executors=[mine], verify=True)(torch.randn(5))
    with pytest.raises(AssertionError, match="5 of 5 elements differ"):
        runpy.run_path(caught.value.script)
    assert ("= triple(x)" if can_be_pickled else "could not run here") in capsys.readouterr().out


def test_fault_in_a_built_in_executor_gets_a_script(monkeypatch, capsys):
    def f(x, y):
        hidden = x.t() + 1
        hidden.relu_()
        return hidden[1:] * y

    monkeypatch.setattr(c_executor, "emit", lambda kernel: emit(kernel).replace("1.0f", "2.0f"))
    monkeypatch.setattr(sferic.default_executors()[-2], "_plans", {})
    with pytest.raises(sferic.VerificationError, match="c_add_relu_mul of the c executor") as caught:
        sferic.jit(f, verify=True)(torch.randn(9, 4), torch.randn(9))
    with pytest.raises(AssertionError, match="elements differ"):
        runpy.run_path(caught.value.script)
    assert "= c_add_relu_mul(" in (printed := capsys.readouterr().out) and "could not" not in printed


def delicate(x, weight, table, picks):
    """Rounding alone changes every digit of the first result, and some of the second by a whole step."""
    noise = (x - x.mean()).sum()
    steps = (x.exp().log() * 8).floor()
    hidden = F.layer_norm(x + table[picks], x.shape[-1:], weight)
    x.mul_(0.5)
    return noise, steps, F.dropout(hidden.softmax(-1) @ table.t(), 0.5).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_correct_kernels_pass_and_change_nothing(dtype):
    plain, verified = (sferic.jit(delicate, strict=True, verify=verify) for verify in (False, True))
    for seed in range(3):
        results = []
        for jitted in (plain, verified):
            torch.manual_seed(seed)
            x = (torch.randn(64, 500) * 8).round().to(dtype) / 8 + 100
            weight, table = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (500, (9, 500)))
            outputs = jitted(x, weight, table, torch.randint(9, (64,)))
            results.append((outputs, x, torch.autograd.grad(outputs[-1], (weight, table))))
        assert_same(*results, rtol=0, atol=0)
    assert ran_by(verified, "verify") and ran_by(verified, "c") == ran_by(plain, "c")
    assert not ran_by(plain, "verify")


# ----- check_executor


def replacing(replaced, fn, **options):
    executor = sferic.OperatorExecutor("mine")
    executor.register_operator("fast", fn=fn, replaces=replaced, **options)
    return executor


def square(x):
    return x * x


def cube_in_numpy(x):
    return torch.from_numpy(x.detach().numpy() ** 3)


def test_right_executors_pass():
    checked = check_executor(replacing(square, torch.square, grad=lambda g, x: 2 * g * x))
    assert checked.keys() == {"fast", "fast_backward"}
    assert check_executor(make_fuser(torch.clone), (waves, torch.randn(5))).keys() >= {"sin", "cos_mul"}
    assert check_executor("c", (F.softmax, torch.randn(4, 9), 1))
    opaque = replacing(None, cube_in_numpy, meta=torch.empty_like, grad=lambda g, x: 3 * g * x * x)
    assert "fast_backward" in check_executor(opaque, (cube_in_numpy, torch.randn(4, 9)))


def ignoring_strides(x):
    return x.as_strided((x.numel(),), (1,)).sin().view(x.shape)


@pytest.mark.parametrize(
    ("executor", "complaint"),
    [
        (
            replacing(torch.sin, torch.cos),
            r"mine executor \(fast\) is wrong in result 0: .*\nin sin\(cpu f32",
        ),
        (replacing(torch.sin, ignoring_strides), r"wrong in result 0: .*\nin sin.* strides \(1, 5\)"),
        (replacing(torch.sin, lambda x: x.sin_().clone()), "wrong in tensor argument 0, afterwards"),
        (
            replacing(torch.sin, torch.sin, grad=lambda g, x: x.cos()),
            r"fast_backward\) is wrong in the gradient",
        ),
        (replacing(torch.sin, lambda x: x.sin()[1:]), r"mine executor, for `sin`.* gave cpu f32\[4, 37\]"),
        (replacing(torch.sin, lambda x: x.sin().half()), "mine executor, for `sin`.* gave cpu f16"),
        (replacing(torch.sin, lambda x: 1 / 0), "ZeroDivisionError: fast of the mine executor, for `sin`"),
        (make_fuser(lambda out: out + 1e-3, ["cos"]), r"faulty executor \(cos\) is wrong"),
    ],
)
def test_wrong_executor_is_named_with_the_operation(executor, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_executor(executor)


def test_gradient_that_eager_lacks_is_checked_numerically():
    executor = replacing(None, cube_in_numpy, meta=torch.empty_like, grad=lambda g, x: 2 * g * x * x)
    with pytest.raises(AssertionError, match="has a gradient of"):
        check_executor(executor, (cube_in_numpy, torch.randn(4, 9)))


def test_approximation_needs_a_tolerance():
    rough, call = replacing(F.gelu, lambda x: F.gelu(x, approximate="tanh")), (F.gelu, torch.randn(99))
    assert check_executor(rough, call, tolerance=1e-2)
    with pytest.raises(AssertionError, match="is wrong"):
        check_executor(rough, call)


def test_checking_nothing_is_an_error():
    with pytest.raises(AssertionError, match="claimed nothing"):
        check_executor(replacing(torch.sin, torch.sin), (torch.cos, torch.randn(3)))
    with pytest.raises(TypeError, match="tuple of a function"):
        check_executor("c", torch.sin)


def test_a_kernel_that_writes_is_verified_on_copies(monkeypatch):
    def update(average, x, index):
        average[1:].lerp_(x, 0.25)
        return x.index_add(0, index, average[1:])

    ours, eagers = (
        [torch.ones(4, 8), torch.arange(24.0).view(3, 8), torch.tensor([2, 0, 2])] for _ in range(2)
    )
    jitted = sferic.jit(update, executors=["c"], strict=True, verify=True)
    for _ in range(2):
        assert_same([jitted(*ours), ours], [update(*eagers), eagers])
    assert ran_by(jitted, "torch") == []

    monkeypatch.setattr(c_executor, "emit", lambda kernel: emit(kernel).replace("0.25f", "0.26f"))
    with pytest.raises(sferic.VerificationError, match=r"disagrees with torch on `getitem`, `lerp_`"):
        sferic.jit(update, executors=[c_executor.CExecutor()], strict=True, verify=True)(*ours)
