import pytest
import torch
import torch.nn.functional as F
from helpers import verify_traces
from saved_bytes import saved_activation_bytes
from torch.utils.checkpoint import checkpoint
from workloads import llama_training

import sferic
from sferic import ActivationQuantization


def gradients(fn, args, parameters, buffers=()):
    torch.manual_seed(1)
    saved, loss = saved_activation_bytes(lambda: fn(*args), [*parameters, *args, *buffers])
    return saved, torch.autograd.grad(loss, parameters)


def test_budgets_trade_saved_bytes_and_keep_the_gradients():
    model, args = llama_training("cpu", torch.float32, width=128, layers=2, tokens=(2, 64), vocabulary=500)
    parameters = list(model.parameters())
    in_eager, expected = gradients(model, args, parameters, model.buffers())
    saved = {}
    for budget in (0, 0.4, 1):
        jitted = sferic.jit(model, strict=True, activation_memory_budget=budget)
        saved[budget], got = gradients(jitted, args, parameters, model.buffers())
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
        verify_traces(jitted)
    assert saved[0] == 0
    assert 0.2 * saved[1] < saved[0.4] <= 0.4 * saved[1]
    assert saved[1] <= 0.8 * in_eager


def block(x, w):
    return F.dropout((x @ w).tanh() @ w, 0.5).sin().sum()


def test_checkpoint_and_budget_zero_save_no_activation():
    x, w = torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)
    _, expected = gradients(block, (x, w), [w])
    state = torch.get_rng_state()
    for jitted in (
        sferic.jit(lambda x, w: checkpoint(block, x, w, use_reentrant=False), strict=True),
        sferic.jit(block, strict=True, activation_memory_budget=0),
    ):
        for _ in range(2):
            saved, got = gradients(jitted, (x, w), [w])
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
            assert saved <= state.nbytes
            assert torch.equal(torch.get_rng_state(), state)


def test_backward_frees_saved_tensors_as_it_goes():
    def chain(x, w):
        for _ in range(8):
            x = (x @ w).tanh()
        return x.sum()

    alive, seen, probe = [], [], sferic.OperatorExecutor("probe")

    def product(a, b):
        seen.append(sum(not storage.expired() for storage in alive))
        return a @ b

    def note(tensor):
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    probe.register_operator("product", fn=product, replaces=torch.ops.aten.mm.default)
    jitted = sferic.jit(chain, executors=[probe, "c"], strict=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = jitted(torch.randn(32, 8), torch.randn(8, 8, requires_grad=True))
    seen.clear()
    loss.backward()
    assert seen[0] >= 8
    assert seen[-1] <= 3  # the two inputs, and at most one activation


def test_peak_memory_counts_what_is_alive_at_once():
    jitted = sferic.jit(lambda x: ((x @ x).sin() @ x).cos().t(), strict=True)
    jitted(torch.randn(16, 16))
    assert [
        sferic.peak_memory(trace)
        for trace in sferic.last_traces(jitted)[:: len(sferic.last_traces(jitted)) - 1]
    ] == [2048, 2048]
    with pytest.raises(TypeError, match="takes a trace"):
        sferic.peak_memory(jitted)


def saved_twice_and_returned(x, w):
    y = (x @ w * 1e6).relu()
    return y, ((y @ w) * 1e-6).sum() + ((y * y) @ w).sum() * 1e-12


@pytest.mark.parametrize(
    ("options", "dtypes", "error"),
    [
        (ActivationQuantization(min_bytes=1000), {torch.float8_e5m2}, 0.15),
        (ActivationQuantization(min_bytes=1000, dtype=torch.float8_e4m3fn), {torch.float8_e4m3fn}, 0.08),
        (ActivationQuantization(min_bytes=1000, dtype=torch.bfloat16, scaling=False), {torch.bfloat16}, 0.01),
        (ActivationQuantization(min_bytes=1000, eligible_dtypes=(torch.float16,)), {torch.float32}, 1e-5),
        (True, {torch.float32}, 1e-5),
    ],
)
def test_quantized_activations(options, dtypes, error):
    jitted = sferic.jit(saved_twice_and_returned, strict=True, quantize_activations=options)
    for _ in range(2):
        x, w, saved = torch.randn(128, 32), torch.randn(32, 32, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t) or t, lambda t: t
        ):
            y, loss = jitted(x, w)
        expected_y, expected_loss = saved_twice_and_returned(x, w)
        torch.testing.assert_close(y, expected_y)
        (got,), (expected,) = torch.autograd.grad(loss, w), torch.autograd.grad(expected_loss, w)
        assert (got - expected).norm() <= error * expected.norm()
        assert {t.dtype for t in saved if t.numel() == x.numel() and t is not x} == dtypes
        assert any(t is x for t in saved)
    verify_traces(jitted)


def test_inputs_are_quantized_only_on_request():
    options = ActivationQuantization(min_bytes=1000, skip_inputs=False)
    jitted, saved = sferic.jit(lambda x, w: (x @ w).sum(), strict=True, quantize_activations=options), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        jitted(torch.randn(128, 32), torch.randn(32, 32, requires_grad=True))
    assert torch.float8_e5m2 in saved


def test_without_functionalization_writes_stay_and_calls_stay_whole():
    jitted = sferic.jit(lambda x, w: F.linear(x, w).mul_(2).sin(), strict=True, functionalize=False)
    jitted(torch.randn(2, 3, 4), torch.randn(4, 4))
    assert [bound.sym.name for bound in sferic.last_traces(jitted)[-1].bound_symbols][:2] == [
        "linear",
        "mul_",
    ]


@pytest.mark.parametrize("budget", [-0.1, 1.5, float("nan")])
def test_a_bad_budget_is_refused_at_once(budget):
    with pytest.raises(ValueError, match="from 0 to 1"):
        sferic.jit(torch.sin, activation_memory_budget=budget)


def test_a_bad_dtype_is_refused_at_once():
    with pytest.raises(ValueError, match=r"cannot be saved as torch\.int8.*float8_e5m2"):
        sferic.jit(torch.sin, quantize_activations=ActivationQuantization(dtype=torch.int8))
