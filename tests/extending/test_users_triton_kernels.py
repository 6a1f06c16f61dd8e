"""A user's own Triton kernels inside jitted code. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
from helpers import assert_same, check, ran_by

import sferic

triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kernel(fn):
    """`triton.jit`, as it is under TRITON_INTERPRET=1 if there is no GPU."""
    from triton.runtime.interpreter import InterpretedFunction

    return triton.jit(fn) if DEVICE == "cuda" else InterpretedFunction(fn)


@kernel
def axpy(x, y, out, a, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target = out + i
    total = a * tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n)
    tl.store(target, total.to(x.dtype.element_ty), mask=i < n)


def launch(x, y, a=2.0, out=None, launched=axpy, **options):
    out = torch.empty_like(x) if out is None else out
    n = x.numel()
    launched[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, a, n, **options)
    return out


def vectors():
    return torch.randn(100, device=DEVICE), torch.randn(100, device=DEVICE)


def launches(jitted):
    return [bound for bound in sferic.last_traces(jitted)[-1].bound_symbols if bound.sym.name == "axpy"]


def test_launch_is_one_line_between_fused_kernels():
    jitted = check(lambda x, y: launch(x.sin() * 2, y, BLOCK=32).cos() + 1, vectors)
    (bound,) = launches(jitted)
    assert "axpy[(4,)](" in str(bound) and bound.writes == (bound.args[3],)
    assert len(ran_by(jitted, "c" if DEVICE == "cpu" else "triton")) >= 2


def test_one_trace_serves_every_length():
    def f(x):
        return launch(x.sin(), x, BLOCK=32) + 1

    jitted = sferic.jit(f, strict=True, dynamic=True)
    for length in (40, 100, 7):
        x = torch.randn(length, device=DEVICE)
        assert_same(jitted(x), f(x))
    assert sferic.stats(jitted).compiles == 1, sferic.explain(jitted)


def test_reads_stay_on_their_side_of_a_write():
    def f(x, y):
        hidden = x + 1
        before = hidden * 2
        launch(hidden, y, out=hidden, BLOCK=64)
        launch(x, y, out=y, BLOCK=64)
        return before, hidden * 2, y + 1

    assert len(launches(check(f, vectors))) == 2


def test_write_happens_once_when_a_branch_changes():
    def f(x, y):
        launch(x, y, out=y, BLOCK=128)
        return x + 1 if y.sum() > 0 else x - 1

    jitted = sferic.jit(f, strict=True)
    for sign in (1.0, -1.0, 1.0):
        x, y, copy = (torch.full((100,), sign, device=DEVICE) for _ in range(3))
        assert_same((jitted(x, y), y), (f(x, copy), copy))


def test_autotuned_kernel_with_heuristics():
    def bench(call, quantiles):
        call()
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})]
    tuned = triton.autotune(configs, key=["n"], do_bench=bench)(axpy)
    guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"]) // 4})(axpy)
    for launched in (tuned, guessed):
        assert launches(check(lambda x, y, launched=launched: launch(x, y, launched=launched), vectors))


def test_another_kernel_is_another_trace():
    @kernel
    def copy(x, y, out, a, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, mask=i < n), mask=i < n)

    jitted, (x, y) = sferic.jit(launch, strict=True), vectors()
    for launched in (axpy, copy):
        assert_same(jitted(x, y, launched=launched, BLOCK=128), launch(x, y, launched=launched, BLOCK=128))


class Axpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return launch(x, y, BLOCK=64)

    @staticmethod
    def backward(ctx, grad):
        return launch(grad.contiguous(), torch.zeros_like(grad), BLOCK=64), grad


def test_kernels_in_a_custom_function():
    def f(x, y):
        return Axpy.apply(x.sin(), y).square().sum()

    jitted = sferic.jit(f, strict=True)
    for _ in range(2):
        args = [tensor.requires_grad_() for tensor in vectors()]
        torch.testing.assert_close(*(torch.autograd.grad(fn(*args), args) for fn in (jitted, f)))
    assert "axpy" in ran_by(jitted, "torch", sferic.last_backward_traces(jitted)[-1])


def test_compiled_kernel_traces_without_a_driver():
    """The trace is made, and only the launch needs a GPU."""

    class Traced(Exception):
        pass

    def stop(trace):
        raise Traced(str(trace))

    compiled = triton.JITFunction(axpy.fn)
    with pytest.raises(Traced, match=r"axpy\[\(2,\)\]\(x, y, out, 2.0, 100, BLOCK=64\)"):
        sferic.jit(lambda x, y: launch(x, y, launched=compiled, BLOCK=64), transforms=[stop])(*vectors())


def test_pointers_are_followed_to_every_write():
    from sferic.tracing.lookasides.pytorch.triton_kernels import _read_only_parameters

    def body(read, picks, stored, added, passed, blocked, chosen, looped):
        offsets = tl.load(picks)
        value = tl.load(read + offsets).to(read.dtype.element_ty)
        tl.store(stored + offsets, value)
        tl.atomic_add(pointer=added, val=value)
        axpy(passed)
        tl.store(tl.advance(tl.make_block_ptr(base=blocked), (1,)), value)
        first, _ = tl.where(value > 0, chosen, stored), 0
        for each in (looped, first):
            each += 1
            tl.store(each, 0)

    assert _read_only_parameters(body) == {"read", "picks"}
