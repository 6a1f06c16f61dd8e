"""What backward computes again has the forward pass's bits, wherever the last bit shows."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ran_by, verify_traces
from subclass_zoo import PackedInt4
from torch.utils.checkpoint import checkpoint

import sferic

WIDTH = 64


def products(x, w):
    """With more than enough of them for templates in one pass, and too few in the other."""
    for _ in range(6):
        x = x + F.gelu(x @ w) @ w.t() / WIDTH
    return x


def attention(x, w):
    heads = (x @ w).unflatten(-1, (4, -1)).transpose(1, 2) / 8
    for _ in range(6):
        heads = F.scaled_dot_product_attention(heads, heads, heads)
    return heads.transpose(1, 2).flatten(2) + x


def normalized(x, w):
    y = F.layer_norm(x.transpose(1, 2).contiguous().transpose(1, 2) * w[0], (WIDTH,), w[1], w[2])
    return y.softmax(-1) + y / y.square().sum(-1, keepdim=True)


def composite_call(x, w):
    """Torch runs such a call whole, and backward has its operators."""
    return (
        F.linear(
            F.multi_head_attention_forward(
                x, x, x, WIDTH, 4, w.repeat(3, 1) / 8, None, None, None, False, 0.0, w, w[0]
            )[0].tanh(),
            w,
        ).logsumexp(0, keepdim=True)
        + x
    )


def by_checkpoint(fn):
    return (lambda *args: checkpoint(fn, *args, use_reentrant=False)), {}


def by_budget(fn):
    return fn, {"activation_memory_budget": 0}


def by_default(fn):
    return fn, {}


BODIES = pytest.mark.parametrize("body", [products, attention, normalized, composite_call])


def arguments(rows, dtype=torch.float32):
    return torch.randn(2, rows, WIDTH, dtype=dtype, requires_grad=True), torch.randn(
        WIDTH, WIDTH, dtype=dtype
    )


class CountsDifferences(torch.autograd.Function):
    """The gradient of `probe` counts the elements of `y` that differ from what they were in forward."""

    @staticmethod
    def forward(ctx, y, probe):
        ctx.save_for_backward(y, kept(y))
        return y.sum() + probe

    @staticmethod
    def backward(ctx, grad):
        y, before = ctx.saved_tensors
        return grad.expand(y.shape).to(y.dtype), (y != before).sum() * grad


@torch.library.custom_op("repeated::kept", mutates_args=())
def kept(y: torch.Tensor) -> torch.Tensor:
    """A copy that is always saved, since a custom operator is not run again."""
    return y.clone()


kept.register_fake(torch.empty_like)


def differences(jitted, *args):
    probe = torch.zeros((), requires_grad=True)
    jitted(*args, probe).backward()
    return probe.grad.item()


def counting(fn):
    return lambda x, w, probe: CountsDifferences.apply(fn(x, w), probe)


@BODIES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_same_bits(body, dtype):
    jitted = sferic.jit(counting(body), executors=["c"], strict=True, activation_memory_budget=0)
    assert [differences(jitted, *arguments(rows, dtype)) for rows in (4, 6, 7, 300)] == [0] * 4
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits
    assert "repeated" in str(sferic.last_traces(jitted)[-1])
    verify_traces(jitted)


def written(x, w):
    y = (x @ w).mul_(2)
    y[:, 0] += 1
    return F.dropout(y.softmax(-1)) * y


def routed(x, w):
    weights, experts = (x[x[..., 0] > -1] @ w).softmax(-1).topk(2)
    return w[0][experts] * weights


def under_autocast(x, w):
    with torch.autocast("cpu"):
        return F.layer_norm(F.linear(x, w), (WIDTH,)).softmax(-1)


@pytest.mark.parametrize("body", [written, routed, under_autocast])
def test_same_bits_beside_other_features(body):
    jitted = sferic.jit(counting(body), executors=["c"], strict=True, activation_memory_budget=0)
    assert [differences(jitted, *arguments(rows)) for rows in (4, 6, 300)] == [0] * 3
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits


def test_same_bits_with_a_quantized_weight():
    fn = counting(lambda x, w: F.linear(x.sin(), w).tanh())
    jitted = sferic.jit(fn, executors=["c"], strict=True, activation_memory_budget=0)
    for rows in (4, 4, 100):
        x, w = arguments(rows)
        assert differences(jitted, x, PackedInt4.quantize(w, interleaved=True)) == 0
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits


def test_same_bits_in_triton():
    pytest.importorskip("triton")
    jitted = sferic.jit(counting(normalized), executors=["triton"], strict=True, activation_memory_budget=0)
    assert differences(jitted, *arguments(40)) == 0
    assert ran_by(jitted, "triton")


def test_triton_spells_an_exponential_alike_in_both_passes():
    """A kernel that writes only half types has a quicker one, and the interpreter cannot tell them apart."""
    pytest.importorskip("triton")

    def fn(x):
        return (x.exp() - 2).relu().bfloat16()

    def spellings(trace):
        source = "".join(getattr(line.sym.fn, "source", "") for line in trace.bound_symbols)
        return set(re.findall(r"(\w+)\.exp\(", source))

    jitted = sferic.jit(fn, executors=["triton"], strict=True, activation_memory_budget=0)
    jitted(torch.randn(8, WIDTH, requires_grad=True))
    forward, backward = sferic.last_traces(jitted)[-1], sferic.last_backward_traces(jitted)[-1]
    assert spellings(forward) == spellings(backward) == {"libdevice"}


def test_result_of_a_replaced_call_is_saved_if_it_is_compared():
    mine = sferic.OperatorExecutor("mine")
    mine.register_operator("rough_tanh", fn=lambda x: x.tanh().half().float(), replaces=torch.tanh)
    fn = counting(lambda x, w: torch.tanh(x @ w / 8) * 2)
    jitted = sferic.jit(fn, executors=[mine, "c"], strict=True, activation_memory_budget=0)
    assert differences(jitted, *arguments(8)) == 0
    assert ran_by(jitted, "mine")


ENDINGS = {
    "amax": lambda y: y.amax(1),
    "max": lambda y: y.max(),
    "median": lambda y: y.median(),
    "norm": lambda y: y.norm(torch.inf, dim=1),
}


@pytest.mark.parametrize("repeat", [by_checkpoint, by_budget, by_default])
@pytest.mark.parametrize(("body", "ending"), list(zip([products, attention, normalized, products], ENDINGS)))
def test_gradients_that_look_for_equal_elements(body, ending, repeat):
    inner, options = repeat(body)

    def fn(x, w):
        return ENDINGS[ending](inner(x, w / 8)).sum()

    jitted = sferic.jit(fn, executors=["c"], strict=True, **options)
    for _ in range(2):
        args = arguments(8)
        got, expected = (torch.autograd.grad(f(*args), args[0]) for f in (jitted, fn))
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def test_maximum_over_a_checkpointed_encoder():
    """Forward has too few products for `c` to take small ones, and backward has enough."""
    layers = [torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 128))]
    layers += [copy.deepcopy(layers[0]) for _ in range(3)]

    def encode(x):
        for layer in layers:
            x = x + layer(x)
        return x

    def fn(x):
        return checkpoint(encode, x, use_reentrant=False).amax(1).sum()

    jitted = sferic.jit(fn, executors=["c"], strict=True)
    for length in (32, 32, 33, 200):
        x = torch.randn(2, length, 128, requires_grad=True)
        got, expected = (torch.autograd.grad(f(x), x) for f in (jitted, fn))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert ran_by(jitted, "c") and sferic.stats(jitted).hits == 2


def test_elements_that_are_matched_are_not_quantized():
    def fn(x, w):
        return (x @ w).amax(1).sum()

    jitted = sferic.jit(fn, strict=True, quantize_activations=sferic.ActivationQuantization(min_bytes=0))
    args = arguments(8)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args), args[0]) for f in (jitted, fn)))


def test_values_that_nothing_compares_stay_fused():
    def fn(x, w):
        return (F.gelu(F.layer_norm(x + 1, (WIDTH,))).softmax(-1) @ w).sum()

    jitted = sferic.jit(fn, executors=["c"], strict=True, activation_memory_budget=0)
    x, w = arguments(8)
    jitted(x, w.requires_grad_()).backward()
    assert ran_by(jitted, "c")[0] == "c_add_layer_norm_gelu_softmax"
