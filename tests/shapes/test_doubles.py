"""Floats that torch takes as C doubles stay symbolic."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from subclass_zoo import ScaleTensorSubclass
from torch import nn

import sferic
from sferic.ir.recording import doubles


def _attend(x, p):
    layer, eye = x.transpose(0, 1), torch.eye(4)
    weights = eye.repeat(3, 1), None, None, None, False, p, eye, None
    return F.multi_head_attention_forward(layer, layer, layer, 4, 2, *weights)[0]


def _running(norm):
    def call(x, p):
        mean, variance = torch.zeros(3), torch.ones(3)
        return norm(x, mean, variance, None, None, True, p, p / 8) + (mean + variance)[:, None]

    return call


def _classes(x):
    return torch.arange(len(x) * 4).view(-1, 4) % 3


CALLS = {
    "dropout": lambda x, p: F.dropout(x, p) + torch.dropout(x, p / 2, True) + F.dropout(x, p, False),
    "dropout_": lambda x, p: torch.dropout_(x * 2, p, True),
    "dropout1d": F.dropout1d,
    "dropout2d": lambda x, p: F.dropout2d(x[None], p),
    "dropout3d": lambda x, p: F.dropout3d(x[None], p),
    "feature_dropout": lambda x, p: torch.feature_dropout(x, p, True),
    "native_dropout": lambda x, p: torch.native_dropout(x, p, True)[0],
    "scaled_dot_product_attention": lambda x, p: F.scaled_dot_product_attention(x, x, x, dropout_p=p),
    "multi_head_attention_forward": _attend,
    "bernoulli": lambda x, p: x * torch.bernoulli(x.detach(), p),
    "bernoulli_": lambda x, p: x * torch.empty_like(x).bernoulli_(1 - p),
    "uniform_": lambda x, p: x * torch.empty_like(x).uniform_(-p, p),
    "normal": lambda x, p: x * torch.normal(x.detach(), p) * torch.normal(p, p * 2, (4,)),
    "normal_": lambda x, p: x * torch.empty_like(x).normal_(p, std=p * 2),
    "exponential_": lambda x, p: x * torch.empty_like(x).exponential_(p),
    "cross_entropy": lambda x, p: (
        F.cross_entropy(x, _classes(x), label_smoothing=p)
        + F.cross_entropy(x, x.softmax(1), torch.arange(3.0), label_smoothing=p)
        + F.cross_entropy(x[0, 0], torch.tensor(1), label_smoothing=p)
    ),
    "margin_ranking_loss": lambda x, p: F.margin_ranking_loss(x, x.sin(), x.detach().sign(), p),
    "hinge_embedding_loss": lambda x, p: F.hinge_embedding_loss(x, x.detach().sign(), -p),
    "layer_norm": lambda x, p: F.layer_norm(x, (4,), eps=p),
    "group_norm": lambda x, p: F.group_norm(x, 3, eps=p),
    "batch_norm": _running(F.batch_norm),
    "instance_norm": _running(F.instance_norm),
    "huber_loss": lambda x, p: F.huber_loss(x, x.sin(), delta=p),
    "smooth_l1_loss": lambda x, p: F.smooth_l1_loss(x, x.sin(), beta=p),
}


def compare(fn, calls, make=lambda x: x, order=1, **options):
    jitted = sferic.jit(fn, strict=True, **options)
    for rows, p in calls:
        x, outcomes = torch.randn(rows, 3, 4, requires_grad=torch.is_grad_enabled()), []
        for run in (jitted, fn):
            torch.manual_seed(rows)
            outcomes.append([y := run(make(x), p)])
            for again in reversed(range(order * y.requires_grad)):
                outcomes[-1] += [y := torch.autograd.grad(y.sin().sum(), x, create_graph=bool(again))[0]]
        torch.testing.assert_close(*outcomes)
    verify_traces(jitted)
    return jitted


def test_each_row_has_a_call():
    assert {name for name in doubles.ROWS if "fused" not in name} == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_one_trace_serves_all_values(name):
    jitted = compare(CALLS[name], [(2, 0.1), (2, 0.2), (2, 0.45), (2, 0.7)], executors=["torch"])
    assert sferic.stats(jitted).compiles == 2, sferic.explain(jitted)


def test_with_kernels_and_growing_sizes():
    def block(x, p):
        return F.dropout(F.layer_norm(x, (4,), eps=p), p) * F.huber_loss(x, x.sin(), "none", delta=p)

    jitted = compare(block, [(3, 0.2), (4, 0.3), (500, 0.6)], dynamic=True)
    assert sferic.stats(jitted).compiles == 1 and ran_by(jitted, "c")


def test_in_equal_layers_and_a_rolled_loop():
    class Layer(nn.Module):
        def forward(self, x, p):
            return torch.native_dropout(x, p, True)[0].tanh()

    layers = nn.ModuleList(Layer() for _ in range(5))

    def fn(x, p):
        for number, layer in enumerate(layers):
            x = layer(x, p / (number + 1))
        y = x
        for _ in range(400):
            y = F.huber_loss(y, x, reduction="none", delta=p) / 8
        return y

    compare(fn, [(2, 0.1), (2, 0.2), (2, 0.6)], executors=["torch"])


def test_under_torch_func():
    slope = torch.func.grad(lambda x, p: F.smooth_l1_loss(x, x.sin(), beta=p))
    compare(torch.vmap(slope, (0, None)), [(2, 0.1), (2, 0.2), (2, 0.6)], order=0, executors=["torch"])


def test_second_derivatives():
    def fn(x, p):
        return CALLS["native_dropout"](x, p).sin() + F.smooth_l1_loss(x, x.sin(), reduction="none", beta=p)

    compare(fn, [(2, 0.1), (2, 0.2), (2, 0.6)], order=2, executors=["torch"])


def test_in_inference_mode():
    with torch.inference_mode():
        jitted = compare(CALLS["dropout"], [(2, 0.1), (2, 0.2), (2, 0.6)], executors=["torch"])
    assert sferic.stats(jitted).compiles == 2


def test_the_ends_of_the_range_get_their_own_traces():
    jitted = compare(F.dropout, [(2, p) for p in (0.1, 0.2, 0.0, 1.0, 0.3)], executors=["torch"])
    assert sferic.stats(jitted).compiles == 4
    with pytest.raises(ValueError, match="between 0 and 1"):
        jitted(torch.ones(2, 3, 4, requires_grad=True), 1.5)


def test_a_subclass_sees_the_real_value():
    with torch.no_grad():
        scaled = lambda x: ScaleTensorSubclass(x, torch.tensor(2.0))  # noqa: E731
        compare(CALLS["layer_norm"], [(2, 0.1), (2, 0.2), (2, 0.6)], scaled, executors=["torch"])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adam, torch.optim.Adagrad])
def test_a_fused_optimizer_in_half_precision(kind):
    def train(jit):
        weights = [nn.Parameter(torch.ones(4, 6, dtype=torch.bfloat16))]
        optimizer = kind(weights, lr=0.5, weight_decay=0.1, fused=True)
        step = jit(lambda: optimizer.step())
        for n in range(6):
            weights[0].grad = torch.full_like(weights[0], n + 1)
            optimizer.param_groups[0]["lr"] = 1 / (n + 2)
            step()
        return step, weights

    step, got = train(lambda fn: sferic.jit(fn, executors=["torch"], strict=True))
    assert_same(got, train(lambda fn: fn)[1])
    assert sferic.stats(step).compiles <= 3


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ctc_loss_takes_lists_of_lengths(kind, reduction):
    def loss(x, targets, lengths, sizes):
        return F.ctc_loss(x.log_softmax(-1), targets, lengths, target_lengths=sizes, reduction=reduction)

    jitted = sferic.jit(loss, executors=["torch"], strict=True)
    for n in range(5):
        x = torch.randn(12, 2, 5, requires_grad=True)
        args = x, torch.randint(1, 5, (2, 3)), kind([12, 7 + n]), kind([3, 1 + n % 3])
        assert_same(*((y := run(*args), torch.autograd.grad(y.sum(), x)) for run in (jitted, loss)))
    assert sferic.stats(jitted).compiles <= 3, sferic.explain(jitted)
