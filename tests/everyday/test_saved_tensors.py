"""What the program says about saved tensors: selective checkpoints, buffers in checkpoints, and hooks."""

import collections
import contextlib
import functools

import pytest
import torch
from scenarios import falls_back, traces
from subclass_zoo import ScaleTensorSubclass
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sferic

aten = torch.ops.aten
LENGTHS = (3, 4, 5, 200)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def activations(jitted):
    backward = sferic.last_backward_traces(jitted)[-1]
    return [p for p in backward.args if backward.roles.get(p) == "saved activation"]


def every_other_product():
    counts = collections.defaultdict(int)

    def policy(ctx, op, *args, **kwargs):
        counts[ctx.is_recompute] += op is aten.mm.default
        is_saved = op is aten.mm.default and counts[ctx.is_recompute] % 2 and args[1].shape[1] > 1
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def listing(*ops):
    return functools.partial(create_selective_checkpoint_contexts, list(ops))


def three_layers(x, w):
    return (((x @ w).sin() @ w).sin() @ w).sin()


@pytest.mark.parametrize(
    ("context_fn", "count"),
    [
        (listing(), 0),
        (listing(aten.mm.default), 3),
        (every_other_product, 2),
        (lambda: (contextlib.nullcontext(), contextlib.nullcontext()), 0),
    ],
)
def test_the_policy_chooses_what_is_saved(context_fn, count):
    def f(x, w):
        return checkpoint(three_layers, x, w, use_reentrant=False, context_fn=context_fn).sum()

    jitted, w = sferic.jit(f, strict=True, executors=["torch"]), leaf(4, 4)
    for n in LENGTHS:
        x = leaf(n, 4)
        torch.testing.assert_close(grad(jitted(x, w), (x, w)), grad(f(x, w), (x, w)))
        assert len(activations(jitted)) == count
    assert sferic.stats(jitted).compiles == 2


@falls_back("contexts other than selective ones")
def test_other_contexts(jit):
    def contexts():
        return torch.autocast("cpu"), torch.autocast("cpu")

    f = jit(lambda x: checkpoint(three_layers, x, x, use_reentrant=False, context_fn=contexts))
    return grad(f(x := leaf(2, 2)).sum(), x)


def steps(jit, block, layers, whole=False, **options):
    def f(x):
        loss = sum(y.square().mean() for y in checkpoint(block, x, **options))
        return loss.backward() if whole else loss

    g, seen = jit(f), []
    for i, n in enumerate(LENGTHS):
        loss = g(x := leaf(n, 2, 3))
        for _ in range(0 if whole else i % 3):  # without a backward pass, with one, and with two
            loss.backward(retain_graph=True)
        seen.append((x.grad, [buffer.clone() for buffer in layers.buffers()]))
    return seen


def normalizing(**options):
    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2, **options), nn.ReLU(True), nn.BatchNorm1d(2))


@traces
def test_statistics_are_updated_again_in_each_backward_pass(jit):
    seen = []
    for options in (
        {"use_reentrant": False},
        {"use_reentrant": True},
        {"use_reentrant": False, "whole": True},
    ):
        net = normalizing()
        seen.append(steps(jit, lambda x, net=net: ((y := net(x)).sin(), y * 2), net, **options))
    return seen


@falls_back("a checkpointed function has effects")
def test_a_buffer_that_is_read_too(jit):
    net = normalizing(momentum=None)
    return steps(jit, lambda x: [net(x)], net, use_reentrant=False)


@falls_back("a checkpointed function has effects")
def test_a_write_after_the_last_saved_tensor(jit):
    net = normalizing()
    return steps(
        jit, lambda x: [net(x) + 1, net[1].running_var.add_(1) is None][:1], net, use_reentrant=False
    )


def rounding():
    return saved_tensors_hooks(lambda t: (t.dtype, t.bfloat16()), lambda packed: packed[1].to(packed[0]))


@traces
def test_hooks_change_the_gradients_as_in_eager(jit):
    layer, sizes = nn.Linear(4, 4), []
    weight = ScaleTensorSubclass(torch.randn(4, 4), torch.tensor(2.0))

    def f(x):
        x = x.sin()
        with rounding():
            x = layer(x).tanh()
            with saved_tensors_hooks(lambda t: sizes.append(t.shape[-1]) or t, lambda t: t * 2):
                x = (x @ weight).cos()
            x = x.square()
        return x.exp().sum()

    g = jit(f)
    return [(grad(g(x := leaf(n, 4)), (x, layer.weight)), len(sizes)) for n in LENGTHS]


def test_what_a_hook_has_packed_is_what_is_saved():
    def f(x):
        with rounding():
            return x.sin().sin().sum()

    jitted = sferic.jit(f, strict=True)
    loss = jitted(x := leaf(8))
    assert [p.dtype for p in activations(jitted)] == [torch.bfloat16] * 2
    with pytest.raises(sferic.UnsupportedError, match="hooks that change saved tensors"):
        grad(loss, x, create_graph=True)


@traces
def test_hooks_that_copy_allow_second_derivatives(jit):
    def f(x):
        with save_on_cpu(pin_memory=True):
            return x.sin().exp().sum()

    g = jit(f)
    return [grad(grad(g(x := leaf(3)), x, create_graph=True)[0].sum(), x) for _ in range(2)]


@falls_back("an unpack hook changes a Python object")
def test_an_unpack_hook_with_effects(jit):
    log = []

    def f(x):
        with saved_tensors_hooks(lambda t: t, lambda t: log.append(1) or t):
            return x.sin().sum()

    loss = jit(f)(x := leaf(3))
    return len(log), grad(loss, x), len(log), grad(x.cos().sum(), x), len(log)
