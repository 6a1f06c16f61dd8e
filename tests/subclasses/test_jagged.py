"""Jagged nested tensors, over batches whose sizes all change."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, ran_by, verify_traces
from torch.utils import _pytree as pytree

import sferic

WIDTH = 8


def all_lengths(count):
    rng = random.Random(0)
    return [[rng.randint(1, 9) for _ in range(rng.randint(2, 6))] for _ in range(count)]


def from_rows(lengths):
    return torch.nested.nested_tensor([torch.randn(n, WIDTH) for n in lengths], layout=torch.jagged)


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def from_offsets(lengths):
    """Unlike `from_rows`, this leaves the longest row's length unknown."""
    return torch.nested.nested_tensor_from_jagged(
        torch.randn(sum(lengths), WIDTH), offsets_of(lengths)
    ).detach()


def opened(tree):
    def open_one(tensor):
        if not tensor.is_nested:
            return tensor.detach().contiguous()
        return (
            str(tensor.shape),
            tensor.requires_grad,
            tensor.values().detach().contiguous(),
            tensor.offsets(),
        )

    return pytree.tree_map_only(torch.Tensor, open_one, tree)


def observed(fn, args, leaves):
    results = fn(*args)
    tracked = [t for t in pytree.tree_leaves(results) if t.requires_grad]
    loss = sum((t.values() if t.is_nested else t).sin().sum() for t in tracked)
    return opened((results, torch.autograd.grad(loss, leaves, allow_unused=True) if tracked else ()))


def compare(fn, jitted, args, leaves=()):
    assert_same(observed(jitted, args, leaves), observed(fn, args, leaves), rtol=1e-4, atol=1e-4)
    verify_traces(jitted)


@pytest.mark.parametrize("make", [from_rows, from_offsets])
def test_twenty_batches_compile_at_most_three_times(make):
    layers = (
        torch.nn.LayerNorm(WIDTH),
        torch.nn.Linear(WIDTH, 16),
        torch.nn.GELU(),
        torch.nn.Linear(16, WIDTH),
    )
    model = torch.nn.Sequential(*layers)

    def fn(x):
        return x + model(x)

    jitted = sferic.jit(fn, strict=True)
    for lengths in all_lengths(20):
        x = make(lengths).requires_grad_()
        compare(fn, jitted, [x], [x, *model.parameters()])
    assert sferic.stats(jitted).compiles <= 3
    assert ran_by(jitted, "c") and ran_by(jitted, "c", sferic.last_backward_traces(jitted)[-1])


def attention(x, w):
    q, k, v = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in (x @ w, x.sin(), x * 2))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(-2)


def by_shape(x, w):
    batch, length, width = x.shape
    assert x.shape == (x * 2).shape and x.is_nested and x.offsets() is (x * 2).offsets()
    return (x @ w).view(batch, length, 2, width // 2).softmax(-1)


def two_heads(x, w):
    trunk = (x @ w).tanh()
    return trunk.sin().values().sum(), trunk.cos()


PROGRAMS = {
    "pooling": lambda x, w: (x @ w).amax(1) + x.detach().mean(1),
    "whole sum": lambda x, w: (x @ w).relu().values().sum(),
    "softmax over rows": lambda x, w: (x.detach() @ w.detach()).softmax(1),
    "a dense operand": lambda x, w: x * w.detach()[0] + x.detach().sum(1, keepdim=True),
    "padding": lambda x, w: torch.nested.to_padded_tensor(x @ w, 0.0),
    "splitting": lambda x, w: torch.cat((x @ w).chunk(2, -1)[::-1], -1),
    "norm": lambda x, w: F.rms_norm(x, (WIDTH,), w[0]),
    "rewrapping": lambda x, w: x + torch.nested.nested_tensor_from_jagged(x.values() @ w, x.offsets()),
    "attention": attention,
    "by shape": by_shape,
    "two heads": two_heads,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_eager(name):
    fn, weight = PROGRAMS[name], torch.randn(WIDTH, WIDTH, requires_grad=True)
    jitted = sferic.jit(fn, executors=[], strict=True)
    for lengths in all_lengths(7):
        x = from_rows(lengths).requires_grad_()
        compare(fn, jitted, [x, weight], [x, weight])
    assert sferic.stats(jitted).compiles <= 3, sferic.explain(jitted)
    assert "again under torch's autograd" not in sferic.explain(jitted)


def test_a_jagged_tensor_made_from_plain_arguments(monkeypatch):
    # As in a process whose first jagged tensor is made while tracing.
    monkeypatch.setattr("torch.nested._internal.nested_tensor._dummy_instance", None)

    def fn(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values.exp(), offsets)
        return x.sin(), x.detach().softmax(1)

    jitted = sferic.jit(fn, executors=[], strict=True)
    for lengths in all_lengths(7):
        values = torch.randn(sum(lengths), WIDTH, requires_grad=True)
        compare(fn, jitted, [values, offsets_of(lengths)], [values])
    assert sferic.stats(jitted).compiles <= 3, sferic.explain(jitted)


def test_inference_mode_with_every_size_dynamic():
    def fn(x):
        return x.sin().softmax(-1).unsqueeze(-1)

    jitted = sferic.jit(fn, executors=[], strict=True, dynamic=True)
    with torch.inference_mode():
        for lengths in all_lengths(5):
            compare(fn, jitted, [from_rows(lengths)])
    assert sferic.stats(jitted).compiles == 1


def test_rows_with_holes_and_unbinding():
    def fn(x):
        return [row.sum(0) for row in (x * 2).unbind()], x.cos()

    jitted = sferic.jit(fn, executors=[], strict=True)
    for lengths in ([2, 3, 1], [4, 2, 3], [3, 3, 4]):
        x = torch.nested.nested_tensor_from_jagged(
            torch.randn(12, 4), offsets_of([4] * 3), torch.tensor(lengths)
        )
        compare(fn, jitted, [x])


def test_writing_to_a_jagged_input():
    jitted = sferic.jit(lambda x: x.mul_(2), strict=True)
    for lengths in all_lengths(3):
        x = from_rows(lengths)
        before = x.values().clone()
        assert jitted(x) is x
        assert_same(x.values(), before * 2)


def test_whether_two_inputs_share_their_rows_is_guarded():
    def fn(x, y):
        return x + y if x.shape == y.shape else x * 3

    jitted, x = sferic.jit(fn, executors=[], strict=True), from_rows([2, 3])
    for y in (from_rows([2, 3]), x.sin(), from_rows([2, 3])):
        compare(fn, jitted, [x, y])


def test_a_ragged_size_cannot_leave_a_trace():
    jitted = sferic.jit(lambda x: x.sin().shape)
    with pytest.warns(UserWarning, match="ragged size"):
        for lengths in all_lengths(2):
            assert jitted(x := from_rows(lengths)) == x.shape


def test_a_second_derivative():
    def second(fn, x, w):
        (gradient,) = torch.autograd.grad(fn(x, w).values().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.values().square().sum(), x)[0].values()

    def fn(x, w):
        return (x * w).sin()

    x, w = from_rows([2, 3]).requires_grad_(), torch.randn(WIDTH)
    assert_same(second(sferic.jit(fn, strict=True), x, w), second(fn, x, w))
