"""The short way through a backward pass opens after a first one, and must close on whatever is unusual."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same, ran_by
from torch.utils.checkpoint import checkpoint

import sferic
from sferic.runtime import plain_calls


def fn(x, w):
    return (x * w).tanh()


def tensors(rows=4):
    torch.manual_seed(rows)
    return torch.randn(rows, 8, requires_grad=True), torch.randn(8, requires_grad=True)


@pytest.fixture(scope="module")
def compiled():
    return sferic.jit(fn, strict=True)


@pytest.fixture
def jitted(compiled):
    compiled(*tensors()).backward(torch.ones(4, 8))
    assert ran_by(compiled, "c", sferic.last_backward_traces(compiled)[-1])
    return compiled


@pytest.mark.parametrize("loss", [torch.sum, torch.mean, lambda y: y.T.contiguous().sin().sum()])
def test_later_passes_take_the_short_way(jitted, loss, monkeypatch):
    def gradients(fn, rows):
        inputs = tensors(rows)
        return [torch.autograd.grad(loss(fn(*inputs)) * scale, inputs) for scale in (1, 2, 3)]

    long_ways, go = [], plain_calls._the_long_way
    monkeypatch.setattr(plain_calls, "_the_long_way", lambda *args: long_ways.append(1) or go(*args))
    for rows in (4, 5, 500):
        long_ways.clear()
        torch.testing.assert_close(gradients(jitted, rows), gradients(fn, rows), rtol=1e-4, atol=1e-4)
        assert len(long_ways) <= 1


SEEDS = {
    "transposed": lambda seed: seed.T.contiguous().T,
    "negated": lambda seed: torch.complex(seed, seed).conj().imag,
    "sparse": lambda seed: seed.to_sparse(),
    "offset": lambda seed: torch.cat([seed, seed + 1])[4:],
}


@pytest.mark.parametrize("name", SEEDS)
def test_another_kind_of_gradient(jitted, name):
    for _ in range(2):
        inputs, seed = tensors(), SEEDS[name](torch.rand(4, 8))
        got = torch.autograd.grad(jitted(*inputs), inputs, seed)
        assert_same(got, torch.autograd.grad(fn(*inputs), inputs, seed.to_dense().resolve_neg().contiguous()))


def test_one_graph_goes_both_ways(jitted):
    def scenario(fn):
        (x, w), seed = tensors(), torch.ones(4, 8)
        y = checkpoint(fn, x, w, use_reentrant=False)
        found = [torch.autograd.grad(y, w, seed, retain_graph=True, create_graph=c)[0] for c in (False, True)]
        found += torch.autograd.grad(found[1].sum(), x, retain_graph=True)
        return [t.detach() for t in (*found, *torch.autograd.grad(y, w, seed))]

    assert_same(scenario(jitted), scenario(fn))


def test_a_saved_input_that_has_changed(jitted):
    (x, w), seed = tensors(), torch.ones(4, 8)
    expected, y = torch.autograd.grad(fn(x, w), w, seed), jitted(x, w)
    x.data = x.data.T.contiguous().T
    assert_same(torch.autograd.grad(y, w, seed), expected)
    for change, complaint in [
        (lambda x: x.untyped_storage().resize_(8), "freed or is too small"),
        (lambda x: x.detach().zero_(), "modified by an inplace operation"),
    ]:
        x, w = tensors()
        jitted(x, w).backward(seed)
        y = jitted(x, w)
        change(x)
        with pytest.raises(RuntimeError, match=complaint):
            y.backward(seed)


def test_a_backward_pass_frees_the_inputs_and_cannot_be_repeated(jitted):
    x, w = tensors()
    y, gone = jitted(scaled := x * 2, w), weakref.ref(scaled)
    jitted(x * 2, w).backward(torch.ones(4, 8))
    del scaled
    gc.disable()
    try:
        y.backward(torch.ones(4, 8))
        assert gone() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward(torch.ones(4, 8))


def test_an_error_leaves_gradients_enabled():
    jitted = sferic.jit(lambda w, i: w[i].sin(), executors=["torch"])
    jitted(tensors()[1], torch.tensor([1]))
    with pytest.raises(IndexError):
        jitted(tensors()[1], torch.tensor([9]))
    assert torch.is_grad_enabled()
